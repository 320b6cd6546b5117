"""Finding a CUDA toolkit that suits the running torch. No GPU is touched or needed."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

from mmext.utils import UserError


class NoToolkitError(UserError):
    """The CUDA kernels cannot be built here. The message says why, and what to do."""


@dataclass(frozen=True)
class Toolkit:
    """``architectures`` is ``$TORCH_CUDA_ARCH_LIST``, and empty if that is not set."""

    nvcc: str
    version: str
    architectures: str

    def architecture_flags(self) -> list[str]:
        """For the listed cards, or else for those that both torch and this toolkit support."""
        if self.architectures:
            from torch.utils.cpp_extension import _get_cuda_arch_flags

            try:
                return _get_cuda_arch_flags()
            except ValueError as error:
                raise UserError(
                    f"mmext cannot read TORCH_CUDA_ARCH_LIST={self.architectures!r} ({error}). "
                    "Write it as in TORCH_CUDA_ARCH_LIST='8.0;9.0+PTX'."
                ) from None
        known = set(re.findall(r"sm_(\d+)", _ask(self.nvcc, "--list-gpu-code")))
        # torch.cuda.get_arch_list() is empty where no GPU is visible.
        torch_has = set(re.findall(r"sm_(\d+)", torch._C._cuda_getArchFlags() or ""))
        # Atomic sums of float64 need sm_60.
        cards = sorted(n for n in map(int, known & torch_has or known) if n >= 60)
        flags = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in cards]
        return [*flags, f"-gencode=arch=compute_{cards[-1]},code=compute_{cards[-1]}"]


def _ask(nvcc: str, option: str) -> str:
    try:
        return subprocess.run([nvcc, option], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise NoToolkitError(
            f"{nvcc} does not run ({error}). Set CUDA_HOME to a working CUDA toolkit."
        ) from None


def find_toolkit() -> Toolkit:
    """The toolkit in ``$CUDA_HOME``, or else on ``PATH`` or in its usual place."""
    if os.environ.get("FORCE_CUDA") == "0":
        raise NoToolkitError("FORCE_CUDA=0 turns them off. Unset it.")
    wanted = torch.version.cuda
    if wanted is None:
        raise NoToolkitError(
            f"torch {torch.__version__} has no CUDA support. Install a CUDA build of torch."
        )
    major = wanted.split(".")[0]
    remedy = f"Install a CUDA {major}.x toolkit, and set CUDA_HOME to it."
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [str(Path(home, "bin", "nvcc"))] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, map(shutil.which, places)), None)
    if nvcc is None:
        raise NoToolkitError(f"There is no {' or '.join(places)}. {remedy}")
    release = re.search(r"release (\d+\.\d+)", _ask(nvcc, "--version"))
    version = release[1] if release else "unknown"
    if version.split(".")[0] != major:
        raise NoToolkitError(
            f"{nvcc} is of CUDA {version}, but torch {torch.__version__} is for {wanted}. {remedy}"
        )
    return Toolkit(nvcc, version, os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip())


def toolkit_for_build() -> Toolkit | None:
    """None leaves CUDA out of a build, which ``FORCE_CUDA=1`` makes an error."""
    try:
        return find_toolkit()
    except NoToolkitError as error:
        if os.environ.get("FORCE_CUDA") == "1":
            raise UserError(f"FORCE_CUDA=1, but mmext cannot build CUDA kernels. {error}") from None
        return None
