"""Gather the wheels that a GPU box without a network lacks for ``make check-gpu``.

Such a box is taken to have torch, torchvision and the usual scientific packages.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

from mmext.compat.releases import LITE

FOLDER = Path(__file__).parents[2] / "gpu-kit"
MAX_MB = 30
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
_PURE = (
    *LITE.values(),
    *("mmrotate==1.0.0rc1", "e2cnn"),
    "filelock>=3.30",
    *("addict", "platformdirs", "termcolor", "terminaltables", "yapf"),
)
_COMPILED = ("pycocotools", "shapely")


def gather(folder, machine):
    """Replace the wheels in ``folder``. The compiled ones come for each Python."""
    platforms = [f"--platform=manylinux{glibc}_{machine}" for glibc in ("_2_28", "_2_17", "2014")]
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "download"]
    with tempfile.TemporaryDirectory() as fresh:
        flags = ["--no-deps", "--only-binary=:all:", *platforms, "--dest", fresh]
        for python, names in [(PYTHONS[0], _PURE), *((python, _COMPILED) for python in PYTHONS)]:
            if subprocess.run([*pip, *flags, "--python-version", python, *names]).returncode:
                sys.exit(f"pip could not download the wheels for Python {python} on {machine}.")
        wheels = list(Path(fresh).iterdir())
        megabytes = sum(wheel.stat().st_size for wheel in wheels) / 1e6
        if megabytes >= MAX_MB:
            sys.exit(f"The wheels take {megabytes:.1f} MB, and must stay under {MAX_MB}.")
        for old in folder.glob("*.whl"):
            old.unlink()
        shutil.copytree(fresh, folder, dirs_exist_ok=True)
    print(f"{folder} has {len(wheels)} wheels, {megabytes:.1f} MB. Copy it with the checkout.")


def unpack(folder, site):
    """Unpack into ``site`` the packages that this Python lacks, and return their names.

    One that is installed is left alone, so mmcv-lite never hides a compiled MMCV. This takes no
    pip, which an environment made by uv does not have.
    """
    from packaging.tags import sys_tags
    from packaging.utils import parse_wheel_filename

    supported, taken = set(sys_tags()), {}
    wheels = [(*parse_wheel_filename(path.name), path) for path in folder.glob("*.whl")]
    for name, version, _, tags, path in sorted(wheels, key=lambda wheel: wheel[:2]):
        module = name.removesuffix("-lite")
        # torch brings a filelock, which may be too old for the work folder's lock.
        if tags & supported and (find_spec(module) is None or module == "filelock"):
            taken[module] = (f"{name} {version}", path)
    for _, path in taken.values():
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(site)
    return [label for label, _ in taken.values()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machine", choices=["x86_64", "aarch64"], default="x86_64")
    gather(FOLDER, parser.parse_args().machine)
