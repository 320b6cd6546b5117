"""``make check-gpu``: prove mmext on this machine's GPU, and write one report.

It runs in this Python as it is. What that lacks is unpacked from the kit into a temporary folder.
"""

import argparse
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distributions

from mmext import __version__
from tests.gpu import kernels, kit, runs, speed
from tests.gpu.box import ROOT, Box
from tests.gpu.report import PASSED, REPORT, CannotRun, Report, succeeded

FOLDER = ROOT / "work_dirs/check-gpu"
PARTS = {
    "build": kernels.build,
    "operators": kernels.operators,
    "sanitizer": kernels.sanitizer,
    "training": runs.training,
    "commands": runs.commands,
    "demo": runs.demo,
    "speed": speed.speed,
    "step": speed.step,
    "mmcv": speed.mmcv,
}
_PACKAGES = ("torch", "torchvision", "numpy", "mmcv", "mmcv-lite", "mmengine", "mmdet", "mmrotate")
# Two would let a wrong kernel pass. NVIDIA's containers set the third, which rounds all products.
_UNSET = ("MMEXT_CPU_FALLBACK", "MMEXT_NO_SELFCHECK", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")


def describe_code():
    """A digest, since a copy of the checkout may have no git history, or changes of its own."""
    digest = hashlib.sha256()
    for pattern in ("mmext/**/*.py", "configs/**/*.py", "csrc/*/*"):
        for path in sorted(ROOT.glob(pattern)):
            digest.update(path.read_bytes())
    return f"mmext {__version__} (sources {digest.hexdigest()[:8]})"


def describe_packages():
    found = ((name, next(iter(distributions(name=name)), None)) for name in _PACKAGES)
    return ", ".join(f"{name} {package.version}" for name, package in found if package)


def find_device(device):
    """A line about the device, and the variables that build for it."""
    try:
        import torch
    except ImportError as error:
        raise CannotRun(f"{sys.executable} has no torch ({error}). Set PYTHON") from None
    if device == "cpu":
        return f"{os.cpu_count()} CPU cores", {"FORCE_CUDA": "0", "CUDA_VISIBLE_DEVICES": ""}
    if not torch.cuda.is_available():
        raise CannotRun(f"torch {torch.__version__} sees no GPU. DEVICE=cpu rehearses without one")
    card = torch.cuda.get_device_properties(0)
    line = f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        line += f", driver {subprocess.run(query, capture_output=True, text=True).stdout.strip()}"
    # The list is in the build's cache key, so every command must have the same.
    cards = os.environ.get("TORCH_CUDA_ARCH_LIST") or f"{card.major}.{card.minor}"
    variables = {"FORCE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": cards}
    return f"{line}, torch's CUDA {torch.version.cuda}", variables


def environment(site, **variables):
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")]), site]
    return {
        **{name: value for name, value in os.environ.items() if name not in _UNSET},
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        **variables,
    }


def _refusal(why):
    def refuse():
        raise CannotRun(why)

    return [("all checks", refuse)]


def run(args, site):
    obstacle, from_kit = None, []
    try:
        device, variables = find_device(args.device)
        from_kit = kit.unpack(kit.FOLDER, site)
    except CannotRun as error:
        device, variables, obstacle = "No device", {}, str(error)
    sys.path.append(site)
    setting = [
        f"{describe_code()}, Python {platform.python_version()}, {platform.machine()}",
        device,
        describe_packages(),
    ]
    if from_kit:
        print(f"From the kit: {', '.join(from_kit)}")
    folder = FOLDER / args.device
    report, results = Report(folder, PARTS, setting, rehearsal=args.device == "cpu"), {}
    chosen = [part for part in PARTS if part in (args.parts or PARTS)]
    # No part may run before the build has shown that the kernels are not the CPU's, on copies.
    for part in dict.fromkeys(["build", *chosen]):
        box = Box(args.device, folder / part, environment(site, **variables), args.minutes)
        results[part] = report.run(part, _refusal(obstacle) if obstacle else PARTS[part](box))
        if not obstacle and results["build"].status != PASSED:
            obstacle = "the build failed"
    print(f"\n{report}\n\nThis is {folder / REPORT}. Each part's log.txt is in a folder beside it.")
    return succeeded(results[part] for part in chosen)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)"
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--minutes", type=float, default=8, help="a part's limit (default: 8)")
    args = parser.parse_args(argv)
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. The parts are {', '.join(PARTS)}.")
    if not 0 < args.minutes < float("inf"):
        parser.error(f"--minutes must be a positive number, got {args.minutes}.")
    with tempfile.TemporaryDirectory(prefix="mmext-kit-") as site:
        return 0 if run(args, site) else 1


if __name__ == "__main__":
    sys.exit(main())
