"""What pyproject.toml cannot say: the data that ships in the package, and the kernels' build.

The kernels are compiled ahead of time when the build can import torch
(``pip install --no-build-isolation``). Otherwise their first use compiles them.
"""

import importlib.util
import runpy
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
HAS_TORCH = importlib.util.find_spec("torch") is not None
AUTOLOAD = "mmext-autoload.pth"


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
            sys.path.insert(0, str(ROOT))
            # By path, since importing mmext.ops would start a first-use build.
            build = runpy.run_path(str(ROOT / "mmext/ops/build.py"))
            plan = build["units"]()
            build["compile_library"](plan, package / "ops" / build["library_name"](plan))


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return HAS_TORCH


setup(
    packages=find_packages(include=["mmext", "mmext.*"]),
    cmdclass={"build_py": BuildPackage},
    distclass=PlatformDistribution,
)
