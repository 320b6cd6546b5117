import subprocess
import sys

import pytest
import torch

from mmext import ops
from mmext.cli.main import main
from mmext.ops.runtime.dispatch import ROUTES


def test_it_passes_with_no_openmmlab_package():
    code = (
        "import sys; sys.modules.update(mmcv=None, mmdet=None, mmengine=None)\n"
        "from mmext.cli.main import main; sys.exit(main(['selfcheck']))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    checks = 4 * len(ops.registered_ops())
    assert f"{checks} of {checks} checks passed" in printed
    assert f"torch {torch.__version__}" in printed
    assert f"CPU ({ops.instruction_set()})" in printed


def test_a_fault_in_one_type_is_shown_and_fails_the_command(capsys, monkeypatch):
    (spec,) = (s for s in ops.registered_ops() if s.kernel.name() == "mmext::deform_conv2d")
    monkeypatch.setattr(ops, "registered_ops", lambda: [spec])

    def faulty(input, *rest):
        return (spec.reference(input, *rest) * (1.1 if input.dtype == torch.half else 1)).to(input)

    monkeypatch.setattr(ROUTES[spec.kernel], "kernel", faulty)
    assert main(["selfcheck"]) == 1
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "FAILED" in line)
    assert row.split()[:2] + row.split()[2::2] == [
        "deform_conv2d",
        "forward",
        "ok",
        "ok",
        "FAILED",
        "ok",
    ]


@pytest.mark.parametrize(
    ("device", "message"), [("cuda:99", "There is no cuda:99"), ("x", "must be cpu")]
)
def test_a_device_that_is_not_there(device, message, capsys):
    assert main(["selfcheck", "--device", device]) == 1
    assert message in capsys.readouterr().err
