"""What pyproject.toml cannot say: the data that ships in the package, and the kernels' build.

The kernels are compiled ahead of time when the build can import torch
(``pip install --no-build-isolation``). Otherwise their first use compiles them.
"""

import importlib.util
import shutil
import sys
import types
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
HAS_TORCH = importlib.util.find_spec("torch") is not None
AUTOLOAD = "mmext-autoload.pth"


def compile_kernels(folder: Path) -> None:
    sys.path.insert(0, str(ROOT))
    # An empty stand-in for the package, whose own import would start a first-use build.
    sys.modules["mmext.ops"] = types.ModuleType("mmext.ops")
    sys.modules["mmext.ops"].__path__ = [str(ROOT / "mmext" / "ops")]
    from mmext.ops.build import compile_library, library_name, units
    from mmext.ops.toolkit import toolkit_for_build

    toolkit = toolkit_for_build()
    plan = units(cuda=toolkit is not None)
    compile_library(plan, folder / library_name(plan), toolkit)


class BuildPackage(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            # An editable install reads everything else from the checkout.
            site = Path(self.get_finalized_command("install").install_lib)
            shutil.copy(ROOT / AUTOLOAD, site)
            return
        shutil.copy(ROOT / AUTOLOAD, self.build_lib)
        package = Path(self.build_lib, "mmext")
        for source, target in (("csrc", "csrc"), ("configs", ".mim/configs")):
            shutil.rmtree(package / target, ignore_errors=True)
            shutil.copytree(ROOT / source, package / target)
        for stale in package.glob("ops/libmmext-*.so"):
            stale.unlink()
        if HAS_TORCH:
            compile_kernels(package / "ops")


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return HAS_TORCH


setup(
    packages=find_packages(include=["mmext", "mmext.*"]),
    cmdclass={"build_py": BuildPackage},
    distclass=PlatformDistribution,
)
