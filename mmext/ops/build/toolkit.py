"""Finding a CUDA toolkit. No GPU is touched or needed.

The library carries its own CUDA runtime, so the toolkit need not be of the release that torch is
for. It must not be newer than the driver's major version.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from mmext.utils import UserError

# A card runs the code for any lower number of its major version. Atomic sums of float64 need sm_60.
_CARDS = (60, 70, 75, 80, 90, 100, 120)
_CARD = re.compile(r"(\d+)\.(\d[af]?)(\+PTX)?")
# The names that torch also takes in TORCH_CUDA_ARCH_LIST.
_FAMILIES = {
    "Pascal": "6.0;6.1+PTX",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}
_FROM_PYPI = "nvidia/cu13/bin/nvcc"


class NoToolkitError(UserError):
    """The CUDA kernels cannot be built here. The message says why, and what to do."""


@dataclass(frozen=True)
class Toolkit:
    """``architectures`` is ``$TORCH_CUDA_ARCH_LIST``, and empty if that is not set."""

    nvcc: str
    version: str
    architectures: str

    @property
    def libraries(self) -> Path:
        """PyPI's toolkit keeps its runtime here, where its nvcc does not look."""
        return Path(self.nvcc).parents[1] / "lib"

    def architecture_flags(self) -> list[str]:
        """For the listed cards, or else for all that this toolkit knows, and PTX for later ones."""
        flags = []
        for card in self._cards():
            if not (parts := _CARD.fullmatch(card)):
                raise UserError(
                    f"mmext cannot read TORCH_CUDA_ARCH_LIST={self.architectures!r} (at {card!r}). "
                    "Write it as in TORCH_CUDA_ARCH_LIST='8.0;9.0+PTX'."
                )
            number = parts[1] + parts[2]
            for kind in ("sm", "compute") if parts[3] else ("sm",):
                flags.append(f"-gencode=arch=compute_{number},code={kind}_{number}")
        return flags

    def _cards(self) -> list[str]:
        if self.architectures:
            words = re.findall(r"[^;,\s]+", self.architectures)
            return [card for word in words for card in _FAMILIES.get(word, word).split(";")]
        known = set(map(int, re.findall(r"sm_(\d+)", _ask(self.nvcc, "--list-gpu-code"))))
        *cards, last = (f"{number / 10}" for number in _CARDS if number in known)
        return [*cards, f"{last}+PTX"]


def _ask(nvcc: str, option: str) -> str:
    try:
        return subprocess.run([nvcc, option], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise NoToolkitError(
            f"{nvcc} does not run ({error}). Set CUDA_HOME to a working CUDA toolkit."
        ) from None


def find_toolkit() -> Toolkit:
    """The toolkit in ``$CUDA_HOME``, or else that from PyPI, on ``PATH`` or in its usual place."""
    if os.environ.get("FORCE_CUDA") == "0":
        raise NoToolkitError("FORCE_CUDA=0 turns them off. Unset it.")
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        places = [str(Path(home, "bin", "nvcc"))]
        advice = f"There is no {places[0]}. Set CUDA_HOME to a CUDA toolkit, or unset it."
    else:
        places = [str(Path(folder, _FROM_PYPI)) for folder in sys.path if folder]
        places += ["nvcc", "/usr/local/cuda/bin/nvcc"]
        advice = (
            "There is no nvcc. Install mmext's binary wheel, or install mmext with its extra "
            "`cuda`, which brings nvcc, or set CUDA_HOME to a CUDA toolkit."
        )
    nvcc = next(filter(None, map(shutil.which, places)), None)
    if nvcc is None:
        raise NoToolkitError(advice)
    release = re.search(r"release (\d+)\.\d+", _ask(nvcc, "--version"))
    if release is None or int(release[1]) < 11:
        raise NoToolkitError(f"{nvcc} is not of CUDA 11 or later. Set CUDA_HOME to such a toolkit.")
    return Toolkit(nvcc, release[0], os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip())


def toolkit_for_build(*, torch_has_cuda: bool) -> Toolkit | None:
    """None leaves CUDA out of a build. ``FORCE_CUDA=1`` forbids that, whatever the torch."""
    forced = os.environ.get("FORCE_CUDA") == "1"
    try:
        return find_toolkit() if forced or torch_has_cuda else None
    except NoToolkitError as error:
        if forced:
            raise UserError(f"FORCE_CUDA=1, but mmext cannot build CUDA kernels. {error}") from None
        return None
