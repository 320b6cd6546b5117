"""What makes a start slow is what it imports. ``benchmarks/start_up.py`` has the times."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def imported_by(code, after, *flags):
    program = (
        f"import sys; {after}; before = set(sys.modules)\n{code}\n"
        "new = sorted(set(sys.modules) - before); import json; print(json.dumps(new))"
    )
    env = {k: v for k, v in os.environ.items() if k not in ("MMEXT_NO_AUTOLOAD", "MMEXT_MEND")}
    command = [sys.executable, *flags, "-c", program]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=env))


def test_the_pth_file_imports_three_small_modules_of_mmexts_and_no_other():
    # With -S no other .pth file has imported anything first.
    new = imported_by((ROOT / "mmext-autoload.pth").read_text(), "import site", "-S")
    assert new == ["mmext", "mmext.compat", "mmext.compat.autoload"]


def test_the_operators_import_no_package_and_no_part_of_torch_that_torch_has_not():
    """``torch._dynamo``, sympy or ``torch.utils.cpp_extension`` alone would take too long."""
    new = imported_by("import mmext.ops", "import torch")
    assert "mmext.ops" in new
    assert [m for m in new if m.split(".")[0] not in {"mmext", *sys.stdlib_module_names}] == []
