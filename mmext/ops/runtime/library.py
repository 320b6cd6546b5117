"""Loading the compiled library, and calling its entries. ``csrc/common/entry.h`` is the other side.

It is plain C, so it serves any torch and Python. Tensors cross as addresses and sizes.
"""

import ctypes
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmext.utils import UserError

from ..build.cache import find_library
from .checks import FLOATING, ArgumentError


def _load(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise UserError(
            f"mmext cannot load its compiled operators ({error}). Install mmext again, or delete "
            "that file if it is in MMEXT_CACHE."
        ) from None
    for name in ("last_error", "compiler_version", "gpu_device_type"):
        getattr(library, f"mmext_{name}").restype = ctypes.c_char_p
    library.mmext_advise_huge_pages.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return library


def _share_torchs_threads(library: ctypes.CDLL) -> None:
    """Hand over the OpenMP runtime that torch is bound to. GNU's, LLVM's and Intel's all serve."""
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    # The loader looks in the same order: at what is global, and then at torch's dependencies.
    for scope in (ctypes.CDLL(None), ctypes.CDLL(torch._C.__file__)):
        if all(hasattr(scope, name) for name in names):
            library.mmext_use_openmp(*(getattr(scope, name) for name in names))
            return
    warnings.warn(
        "This torch has no OpenMP threads to share, so mmext's CPU kernels run on one thread. "
        "The builds of torch on PyPI and conda-forge have them.",
        stacklevel=1,
    )


PATH = find_library(torch_has_cuda=torch.version.cuda is not None)
LIBRARY = _load(PATH)
_share_torchs_threads(LIBRARY)

_GPU_DEVICE_TYPE = LIBRARY.mmext_gpu_device_type().decode()
HAS_GPU_KERNELS = bool(_GPU_DEVICE_TYPE)
# Tests build the CUDA kernels for the host, where they take the CPU's tensors.
GPU_ON_HOST = _GPU_DEVICE_TYPE == "cpu"
# There a tensor's device cannot tell that a call has been moved to the CPU's kernels, so this does.
CPU_KERNELS_CHOSEN = ContextVar("cpu_kernels_chosen", default=False)

_SETS = ("baseline", "avx2", "avx512")[: LIBRARY.mmext_widest_isa() + 1]
_isa = min({"AVX2": 1, "AVX512": 2}.get(torch.backends.cpu.get_cpu_capability(), 0), len(_SETS) - 1)
_TYPES = {dtype: number for number, dtype in enumerate(FLOATING)}
_BAD_ARGUMENT = -1
_threads = torch.get_num_threads


class Entry:
    """One function of the library, by its name in ``MMEXT_ENTRY``."""

    def __init__(self, name: str) -> None:
        self._function = getattr(LIBRARY, f"mmext_{name}")
        self._function.restype = ctypes.c_int64
        describe = getattr(LIBRARY, f"mmext_{name}_format")
        describe.restype = ctypes.c_char_p
        letters = describe().decode()
        self._pack = struct.Struct(f"=qqqQ{letters}").pack
        self._tensors = [i for i, kind in enumerate(re.findall("[Qqd?]", letters)) if kind == "Q"]

    def __call__(self, like: Tensor, *args: Any, on_cpu: bool = False) -> int:
        """Run on the device and in the type of ``like``. A tensor argument may be None.

        ``on_cpu`` marks an entry that has no GPU form, for where the CPU stands in for a GPU.
        """
        words = list(args)
        for place in self._tensors:
            tensor = words[place]
            words[place] = 0 if tensor is None else tensor.data_ptr()
        if like.is_cuda:
            with torch.cuda.device(like.device):
                stream = current_stream(like.device)
                result = self._function(self._pack(_TYPES[like.dtype], -1, 0, stream, *words))
        else:
            isa = -1 if GPU_ON_HOST and not on_cpu and on_gpu(like) else _isa
            result = self._function(self._pack(_TYPES[like.dtype], isa, _threads(), 0, *words))
        if result < 0:
            message = LIBRARY.mmext_last_error().decode()
            raise ArgumentError(message) if result == _BAD_ARGUMENT else RuntimeError(message)
        return result


def on_gpu(tensor: Tensor) -> bool:
    """Whether the GPU kernels take a tensor that has reached an operator's kernel."""
    return tensor.is_cuda or (GPU_ON_HOST and not CPU_KERNELS_CHOSEN.get())


def current_stream(device: torch.device) -> int:
    # torch.cuda.current_stream takes longer than a launch. This is what Triton and Inductor call.
    return 0 if GPU_ON_HOST else torch._C._cuda_getCurrentRawStream(device.index)


def is_capturing(device: torch.device) -> bool:
    """Whether the device's stream is being recorded into a graph, when nothing may synchronise."""
    with torch.cuda.device(-1 if GPU_ON_HOST else device):
        return bool(LIBRARY.mmext_is_capturing(ctypes.c_void_p(current_stream(device))))


def gpu_problem(device: torch.device) -> str | None:
    """What CUDA says if the library's kernels cannot run on a device."""
    LIBRARY.mmext_gpu_problem.restype = ctypes.c_char_p
    with torch.cuda.device(-1 if GPU_ON_HOST else device):
        problem = LIBRARY.mmext_gpu_problem()
    return problem and problem.decode()


def compiler_version() -> str:
    return LIBRARY.mmext_compiler_version().decode()


def instruction_sets() -> list[str]:
    """List the instruction sets that the CPU kernels can use on this machine.

    Returns:
        Those of ``'baseline'``, ``'avx2'`` and ``'avx512'`` that this CPU can run.
    """
    return list(_SETS)


def instruction_set() -> str:
    """Give the instruction set that the CPU kernels use.

    It follows torch's choice, which ``ATEN_CPU_CAPABILITY`` lowers.

    Returns:
        ``'baseline'``, ``'avx2'`` or ``'avx512'``.
    """
    return _SETS[_isa]


def set_instruction_set(name: str) -> None:
    global _isa
    if name not in _SETS:
        raise ValueError(
            f"use_instruction_set: name must be one that this CPU has ({', '.join(_SETS)}), "
            f"got '{name}'"
        )
    _isa = _SETS.index(name)


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Run the CPU kernels of the whole process on one instruction set inside a ``with`` block.

    Args:
        name: One of :func:`instruction_sets`.

    Yields:
        Nothing. The earlier instruction set is restored on exit.

    Example:
        >>> from mmext.ops import instruction_set, use_instruction_set
        >>> with use_instruction_set("baseline"):
        ...     instruction_set()
        'baseline'
    """
    before = instruction_set()
    set_instruction_set(name)
    try:
        yield
    finally:
        set_instruction_set(before)
