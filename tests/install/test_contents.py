"""The wheel that is built from the sdist holds all the code, templates, kernels and configs."""

import shutil
import sys
from pathlib import Path

from tests.install.contents import AUTOLOAD, SHIPPED, not_shipped
from tests.install.environment import run

ROOT = Path(__file__).parents[2]
FILES = ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py", *AUTOLOAD)
# torch is hidden, as it is from pip's isolated build, so nothing is compiled.
BUILD = (
    "import sys; sys.modules['torch'] = None; import setuptools.build_meta as b; b.build_{}('.')"
)


def test_every_file_is_shipped_and_one_that_is_not_is_noticed(tmp_path):
    checkout = tmp_path / "checkout"
    for folder in SHIPPED:
        shutil.copytree(
            ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so")
        )
    for name in FILES:
        shutil.copy(ROOT / name, checkout)
    # Data ships only from a folder called templates, and code only from a package.
    strays = ["mmext/apis/stray.json", "mmext/without_init/stray.py"]
    for name in [*strays, "mmext/datasets/templates/deeper/new.html"]:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).touch()

    run(sys.executable, "-I", "-c", BUILD.format("sdist"), cwd=checkout)
    shutil.unpack_archive(next(checkout.glob("*.tar.gz")), tmp_path / "sdist")
    (unpacked,) = (tmp_path / "sdist").iterdir()
    run(sys.executable, "-I", "-c", BUILD.format("wheel"), cwd=unpacked)
    shutil.unpack_archive(next(unpacked.glob("*-py3-none-any.whl")), tmp_path / "site", "zip")

    assert not_shipped(checkout, tmp_path / "site") == strays
