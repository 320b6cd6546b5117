"""What a start imports, and from where. ``benchmarks/start_up.py`` has the times."""

import ast
import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import _mmext_autoload
from mmext.compat.import_hooks import MODULES

ROOT = Path(__file__).parents[2]


def imported_by(code, after, *flags):
    program = (
        f"import sys; {after}; before = set(sys.modules)\n{code}\n"
        "new = sorted(set(sys.modules) - before); import json; print(json.dumps(new))"
    )
    env = {k: v for k, v in os.environ.items() if k not in ("MMEXT_NO_AUTOLOAD", "MMEXT_MEND")}
    command = [sys.executable, *flags, "-c", program]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=env))


def test_the_pth_file_imports_one_small_module_and_no_other():
    # With -S no other .pth file has imported anything first.
    new = imported_by((ROOT / "mmext-autoload.pth").read_text(), "import site", "-S")
    assert new == ["_mmext_autoload"]


def test_the_start_up_waits_for_every_package_that_is_mended():
    assert {module.split(".")[0] for module in MODULES} <= set(_mmext_autoload.PACKAGES)


def _checkout(folder):
    """All that the import hooks may import of mmext."""
    modules = ("__init__", "import_hooks", "mending", "patch_table", "patching", "releases")
    for name in ("mmext/__init__.py", *(f"mmext/compat/{module}.py" for module in modules)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.fixture
def site(tmp_path):
    """The site-packages of a new environment, with the start-up files and an empty mmcv-lite."""
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    for name in ("mmext-autoload.pth", "_mmext_autoload.py"):
        shutil.copy(ROOT / name, site)
    (site / "mmcv").mkdir()
    (site / "mmcv/__init__.py").touch()
    return site


def _run_script(site, folder, code):
    folder.mkdir(exist_ok=True)
    (folder / "script.py").write_text(code)
    command = [site.parents[2] / "bin/python", folder / "script.py"]
    return subprocess.check_output(command, env={}, text=True).split()


SUPPLIER = """
import importlib.util, sys
spec = importlib.util.find_spec("mmcv._ext")
print(sys.modules["mmext"].__file__, spec and spec.origin)
"""


@pytest.mark.parametrize("first", ["", "import mmext"])
def test_a_script_in_a_second_checkout_gets_that_checkout(site, tmp_path, first):
    installed, second = _checkout(site), _checkout(tmp_path / "second")
    for folder, used in ((second, second), (tmp_path / "elsewhere", installed)):
        found = _run_script(site, folder, first + SUPPLIER)
        assert found == [str(used / "mmext/__init__.py"), "mmext"]


def test_a_script_beside_a_checkout_named_mmext_gets_its_editable_install(site, tmp_path):
    checkout = _checkout(tmp_path / "mmext")
    # As in setuptools' editable installs, the finder comes after Python's own.
    (site / "editable.pth").write_text("import editable")
    (site / "editable.py").write_text(
        "import sys, types; from importlib.machinery import PathFinder\n"
        f"def find(name, *_): return PathFinder.find_spec(name, [{str(checkout)!r}])\n"
        "sys.meta_path.append(types.SimpleNamespace(find_spec=find))"
    )
    assert _run_script(site, tmp_path, SUPPLIER) == [str(checkout / "mmext/__init__.py"), "mmext"]


def test_the_start_up_can_be_undone_before_it_has_acted(site, tmp_path):
    _checkout(site)
    code = "import mmext.compat; mmext.compat.uninstall_mmcv_ext()" + SUPPLIER
    assert _run_script(site, tmp_path, code)[1] == "None"


# The likelier parts of the standard library that Windows or macOS lacks.
UNIX_ONLY = {
    *("curses", "fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"),
    *(f"signal.SIG{name}" for name in ("ALRM", "CHLD", "CONT", "HUP", "KILL", "PIPE", "STOP")),
    *("os.fork", "os.getuid", "os.killpg", "os.register_at_fork", "os.sysconf", "os.uname"),
    *("os.sched_getaffinity", "os.RTLD_GLOBAL", "os.RTLD_NOW", "select.epoll", "select.poll"),
    "ctypes.CDLL(None)",
}


def unix_only_at_import(node):
    """The names of ``UNIX_ONLY`` in the code that importing a module runs."""
    if isinstance(node, ast.Import):
        yield from UNIX_ONLY & {alias.name for alias in node.names}
    elif isinstance(node, ast.ImportFrom) and node.level == 0:
        yield from UNIX_ONLY & {node.module, *(f"{node.module}.{a.name}" for a in node.names)}
    elif isinstance(node, ast.Attribute | ast.Call):
        yield from UNIX_ONLY & {ast.unparse(node)}
    children = ast.iter_child_nodes(node)
    if isinstance(node, ast.FunctionDef):
        children = [node.args, *node.decorator_list]
    for child in children:
        yield from unix_only_at_import(child)


def test_no_module_needs_linux_to_be_imported():
    files = [ROOT / "_mmext_autoload.py", *(ROOT / "mmext").rglob("*.py")]
    found = {file: list(unix_only_at_import(ast.parse(file.read_bytes()))) for file in files}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("import os, fcntl", ["fcntl"]),
        ("from signal import SIGKILL", ["signal.SIGKILL"]),
        ("class A:\n def f(n=signal.SIGSTOP): import resource", ["signal.SIGSTOP"]),
        ("prctl = ctypes.CDLL(None).prctl", ["ctypes.CDLL(None)"]),
    ],
)
def test_a_need_of_linux_is_noticed(code, names):
    assert list(unix_only_at_import(ast.parse(code))) == names


def test_the_operators_import_no_package_and_no_part_of_torch_that_torch_has_not():
    """``torch._dynamo``, sympy or ``torch.utils.cpp_extension`` alone would take too long."""
    new = imported_by("import mmext.ops", "import torch")
    assert "mmext.ops" in new
    assert [m for m in new if m.split(".")[0] not in {"mmext", *sys.stdlib_module_names}] == []
