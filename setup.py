"""What pyproject.toml cannot say: the data that ships in the package, and the kernels' build.

The kernels are compiled ahead of time under ``MMEXT_PREBUILD=1``, or when the build runs in the
user's own environment (``pip install --no-build-isolation``). Otherwise their first use compiles
them, which is when the nvcc of the extra ``cuda`` is there.
"""

import importlib.util
import os
import shutil
import sys
import types
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
HAS_TORCH = importlib.util.find_spec("torch") is not None
PREBUILD = HAS_TORCH or os.environ.get("MMEXT_PREBUILD") == "1"
AUTOLOAD = "mmext-autoload.pth"


def compile_kernels(package: Path) -> None:
    sys.path.insert(0, str(ROOT))
    # An empty stand-in for the package, whose own import would start a first-use build.
    sys.modules["mmext.ops"] = types.ModuleType("mmext.ops")
    sys.modules["mmext.ops"].__path__ = [str(ROOT / "mmext" / "ops")]
    from mmext.ops.build.compiler import compile_library, packaged_library, units
    from mmext.ops.build.toolkit import toolkit_for_build

    torch_has_cuda = HAS_TORCH and importlib.import_module("torch").version.cuda is not None
    toolkit = toolkit_for_build(torch_has_cuda=torch_has_cuda)
    cuda = toolkit is not None
    compile_library(units(cuda=cuda), package / packaged_library(cuda=cuda), toolkit)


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
        if PREBUILD:
            compile_kernels(package)


class BuildWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        """The library is for a platform, but for any Python."""
        return "py3", "none", super().get_tag()[2]


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return PREBUILD


setup(
    packages=find_packages(include=["mmext", "mmext.*"]),
    cmdclass={"build_py": BuildPackage, "bdist_wheel": BuildWheel},
    distclass=PlatformDistribution,
)
