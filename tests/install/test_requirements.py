"""What the package declares agrees with what it imports, checks and says."""

import ast
import re
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from mmengine.config import Config
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from mmext.cli.main import main
from mmext.compat.releases import LITE, check_version
from mmext.engine.config_checks import require_scope_package
from mmext.engine.errors import user_message
from mmext.utils import UserError
from tests.install.environment import NEWEST_TORCH, OLDEST_TORCH

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def imported_packages():
    for path in (ROOT / "mmext").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                yield node.module.split(".")[0]


def test_every_package_that_mmext_imports_is_declared():
    requirements = [*PROJECT["dependencies"], *(r for extra in EXTRAS.values() for r in extra)]
    declared = {canonicalize_name(Requirement(r).name) for r in requirements}
    # The user's choice of MMCV brings OpenCV. MMRotate serves only its own configs, and the
    # others are the benchmark's peers.
    optional = {"mmrotate", "paddle", "torchvision"}
    brought = {"mmext", "mmcv", "cv2", *optional, *sys.stdlib_module_names}
    owners = packages_distributions()
    assert [
        name
        for name in sorted(set(imported_packages()) - brought)
        if declared.isdisjoint(map(canonicalize_name, owners.get(name, [name])))
    ] == []


def test_no_folder_that_several_distributions_own_is_a_hard_requirement():
    assert [r for r in PROJECT["dependencies"] if re.match("mm|onedl|opencv", r)] == []
    assert EXTRAS["lite"] == list(LITE.values())
    assert EXTRAS["mmdet"] == [LITE["mmdet"]]


def test_check_install_tries_the_ends_of_the_range_of_torch_that_the_readme_names():
    assert f"torch>={OLDEST_TORCH}" in PROJECT["dependencies"]
    named = set(re.findall(r"(?<![\d.])2\.\d+(?:\.\d+)?", (ROOT / "README.md").read_text()))
    assert {OLDEST_TORCH, NEWEST_TORCH} <= named


def _distribution(site, name, module):
    """The record of a distribution that owns the folder ``module``."""
    folder = site / f"{name.replace('-', '_')}-1.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (folder / "top_level.txt").write_text(module)


@pytest.mark.parametrize(
    ("module", "version"),
    [("mmengine", "0.10.7"), ("mmengine", "0.10.12"), ("mmdet", "3.3.0"), ("mmdet", "3.5.1")],
)
def test_the_versions_of_openmmlab_and_of_onedl_are_accepted(module, version):
    assert check_version(module, version) is None


@pytest.mark.parametrize(
    ("module", "version"),
    [("mmengine", "0.10.4"), ("mmengine", "0.11.0rc1"), ("mmengine", "0.11.0"), ("mmdet", "3.2.0")],
)
def test_another_version_is_refused_with_a_remedy_that_keeps_the_distribution(
    module, version, tmp_path, monkeypatch
):
    _distribution(tmp_path, f"{module}-fork", module)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=f"{version}. Run `pip install --no-deps '{module}-fork>="):
        check_version(module, version)


@pytest.mark.parametrize("module", LITE)
def test_the_remedy_for_a_missing_package_names_none_that_is_there(module):
    advice = user_message(ModuleNotFoundError(name=module))
    assert advice.endswith(f" is not installed. Run `pip install '{LITE[module]}'`.")


def test_beside_a_fork_the_remedy_names_the_fork(tmp_path, monkeypatch):
    _distribution(tmp_path, "onedl-mmcv", "mmcv")
    monkeypatch.syspath_prepend(tmp_path)
    assert "`pip install onedl-mmdetection`" in user_message(ModuleNotFoundError(name="mmdet"))
    monkeypatch.setitem(sys.modules, "mmrotate", None)
    with pytest.raises(UserError, match="pip install onedl-mmrotate"):
        require_scope_package(Config({"default_scope": "mmrotate"}))


@pytest.mark.parametrize(
    "package", ["datasets", "evaluation", "models", "structures", "visualization"]
)
def test_an_import_without_the_lite_extra_gives_one_command_for_all(package):
    # With -S, nothing that is installed can be found.
    command = [sys.executable, "-S", "-c", f"from mmext.{package} import *"]
    last = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr.splitlines()[-1]
    assert last == (
        "ModuleNotFoundError: MMCV, MMEngine and MMDetection are not installed. Run `pip install "
        "'mmcv-lite>=2.1,<2.2' 'mmengine>=0.10.7,<0.11' 'mmdet>=3.3,<3.4'`."
    )


@pytest.mark.parametrize("config", ["ssd/ssd300_coco.py", "s2anet/s2anet_tiny_scenes.py"])
def test_a_config_that_needs_mmdetection_gives_the_command(config, monkeypatch, capsys):
    """The first inherits from one of MMDetection's, and the second has its hooks."""
    monkeypatch.setitem(sys.modules, "mmdet", None)
    assert main(["train", f"mmext::{config}", "--show-hooks"]) == 1
    assert f"Run `pip install '{LITE['mmdet']}'`" in capsys.readouterr().err
