"""What the package declares agrees with what it imports, checks and says."""

import ast
import re
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from mmext.apis.failures import user_message
from mmext.compat.releases import MMCV_LITE, MMENGINE, check_mmengine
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
    # The user's choice of MMCV brings OpenCV. The others are the benchmark's peers.
    brought = {"mmext", "mmcv", "cv2", "paddle", "torchvision", *sys.stdlib_module_names}
    owners = packages_distributions()
    assert [
        name
        for name in sorted(set(imported_packages()) - brought)
        if declared.isdisjoint(map(canonicalize_name, owners.get(name, [name])))
    ] == []


def test_nothing_that_a_full_mmcv_brings_is_a_hard_requirement():
    assert [r for r in PROJECT["dependencies"] if re.match("mmcv|mmengine|opencv", r)] == []
    assert EXTRAS["lite"] == [MMCV_LITE, MMENGINE]


def test_check_install_tries_the_ends_of_the_range_of_torch_that_the_readme_names():
    assert f"torch>={OLDEST_TORCH}" in PROJECT["dependencies"]
    named = set(re.findall(r"(?<![\d.])2\.\d+(?:\.\d+)?", (ROOT / "README.md").read_text()))
    assert {OLDEST_TORCH, NEWEST_TORCH} <= named


@pytest.mark.parametrize("version", ["0.10.4", "0.11.0rc1", "0.11.0"])
def test_another_mmengine_is_refused_with_the_remedy(version):
    with pytest.raises(UserError, match=f"MMEngine {version}.*pip install"):
        check_mmengine(version)


@pytest.mark.parametrize("module", ["mmcv", "mmengine"])
def test_an_install_without_the_lite_extra_gets_the_remedy(module):
    advice = user_message(ModuleNotFoundError(name=module))
    assert MMCV_LITE in advice
    assert MMENGINE in advice
