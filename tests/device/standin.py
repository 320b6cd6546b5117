"""A stand-in accelerator, for tests on a machine that has none.

Its tensors say that they are on ``standin:0`` and keep their numbers in a CPU tensor. As on CUDA,
they do not mix with the CPU's, and have no NumPy view. torch cannot take a device back, so
:func:`install` is for a process of its own.
"""

import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from mmext.compat.mending import import_mmdet
from mmext.ops.runtime import fallback

NAME = "standin"
SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

aten = torch.ops.aten
_CPU = torch.device("cpu")
_TORCH_FOLDER = Path(torch.__file__).parent
# No tensor of the device is among their arguments, so __torch_dispatch__ does not see them.
_FACTORIES = (
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.eye.default,
    aten.eye.m,
    aten.linspace.default,
    aten.randperm.default,
    aten.tril_indices.default,
    aten.triu_indices.default,
)
_INDEXING = {"aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}
# On CUDA these give the host a number, or need one for the shape of their result.
_WAITING = {
    "aten::_local_scalar_dense",
    "aten::_unique2",
    "aten::bincount",
    "aten::equal",
    "aten::masked_select",
    "aten::nonzero",
    "aten::repeat_interleave",
    "aten::unique_consecutive",
    "aten::unique_dim",
    "mmext::batched_nms",
    "mmext::nms",
    "mmext::nms_quadri",
    "mmext::nms_rotated",
    "mmext::soft_nms",
}


class Backend:
    """What torch finds as ``torch.standin``, and the stand-in's settings.

    Attributes:
        has_float64: If false, making a float64 tensor raises a ``TypeError``, as on MPS.
        waits: How often the host would have waited for a GPU, by ``(file:line, cause)``.
    """

    def __init__(self):
        self.has_float64 = True
        self.waits = Counter()

    @contextmanager
    def counting_waits(self):
        """Yield a counter of the waits in the block."""
        before, self.waits = self.waits, Counter()
        try:
            yield self.waits
        finally:
            self.waits = before + self.waits

    def synchronize(self, device=None):
        _wait("synchronize")

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    # Random numbers come from the CPU's generator.
    def manual_seed_all(self, seed):
        pass

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def _is_in_bad_fork(self):
        return False


_backend = Backend()
_checked_tables = weakref.WeakKeyDictionary()
_kernels = torch.library.Library("aten", "IMPL")
_fallbacks = torch.library.Library("_", "IMPL")


def install(*, as_gpu=False, has_float64=True):
    """Add the device to torch, and return its :class:`Backend`.

    Args:
        as_gpu: mmext's operators run as if they had kernels here, with no warning and no copy, and
            wait only where their CUDA kernels do. MMDetection's focal loss takes its CUDA branch.
            Otherwise mmext does not know the device.
        has_float64: See :class:`Backend`.
    """
    _backend.has_float64 = has_float64
    if as_gpu:
        fallback.on_cpu_copies = _on_held_tensors
        fallback.warn_once = lambda *_: None
        _take_focal_loss_kernel()
    backend_registration._setup_privateuseone_for_python_backend(NAME, _backend)
    for op in _FACTORIES:
        _kernels.impl(op, _factory(op), "PrivateUse1")
    # torch.tensor(..., device=) fills its result with __torch_dispatch__ turned off.
    _kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    _kernels.impl("fill_.Scalar", _fill, "PrivateUse1")
    # Under autocast, only the convolutions are lowered.
    _fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _kernels.impl("conv2d", _lowered_conv2d, "AutocastPrivateUse1")
    return _backend


class StandInTensor(torch.Tensor):
    """A tensor of the device. ``held`` has its numbers."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        if held.dtype in (torch.float64, torch.complex128) and not _backend.has_float64:
            raise TypeError(f"{NAME} has no {held.dtype}.")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            held.shape,
            strides=held.stride(),
            storage_offset=held.storage_offset(),
            dtype=held.dtype,
            device=torch.device(NAME, 0),
        )
        # The wrapper has no flag for a conjugation that is still to be done.
        tensor.held = held.resolve_conj()
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})

    def __setitem__(self, index, value):
        # torch leaves a number on the host for CUDA alone.
        if isinstance(value, int | float):
            value = torch.tensor(value, dtype=self.dtype)
        super().__setitem__(index, value)

    # torch refuses these for any subclass, or would do them without the dispatcher.
    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"A tensor on {self.device} has no NumPy view. Call cpu() first.")
        return self.cpu().numpy(force=True)

    def __format__(self, spec):
        return format(self.item(), spec) if self.dim() == 0 else repr(self)

    def __repr__(self):
        return f"StandInTensor({self.held})"

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(twin, twin.requires_grad) if is_parameter else twin


def _on_device(value):
    return isinstance(value, StandInTensor)


def _to_host(value):
    if isinstance(value, torch.device):
        return _CPU
    return value.held if _on_device(value) else value


def _dispatch(op, args, kwargs):
    name = op._schema.name
    if name in _WAITING and kwargs.get("output_size") is None:
        _wait(name)
    if name.startswith("mmext::active_rotated_filter"):
        _check_table_once(args[1])
    if op.namespace == "mmext":
        # This is the kernel that torch would choose for the tensors of a real back end.
        return op.redispatch(DispatchKeySet(DispatchKey.PrivateUse1), *args, **kwargs)
    stays = kwargs.get("device") is None or kwargs["device"].type == NAME
    if name == "aten::copy_":
        return _copy_from(args[1], args[0], *args[2:], **kwargs)
    if name == "aten::_to_copy":
        if not stays and args[0].numel() and not kwargs.get("non_blocking"):
            _wait("copy")
    elif name in _INDEXING:
        _check_indexing(op, *args[:3])
    else:
        _refuse_host_tensors(op, tree_leaves((args, kwargs)))

    result = op(*tree_map(_to_host, args), **tree_map(_to_host, kwargs))
    if result is None or not stays:
        return result
    result = tree_map_only(torch.Tensor, StandInTensor, result)
    if op.namespace != "aten":
        return result
    return return_and_correct_aliasing(op, args, kwargs, result)


def _check_table_once(indices):
    """Filter rotation's CUDA side reads each version of its table once."""
    if _on_device(indices):
        version = 0 if indices.is_inference() else indices._version
        if _checked_tables.get(indices.held.untyped_storage()) != version:
            _checked_tables[indices.held.untyped_storage()] = version
            _wait("a new table of rotations")


def _take_focal_loss_kernel():
    """MMDetection's ``FocalLoss`` calls MMCV's operator, and so mmext's, only for CUDA tensors."""
    import_mmdet()
    from mmdet.models.losses import focal_loss

    on_cpu = focal_loss.py_sigmoid_focal_loss

    def by_device(pred, target, *args, **kwargs):
        if not _on_device(pred) or target.is_floating_point():
            return on_cpu(pred, target, *args, **kwargs)
        # The caller has made the labels one-hot, with a row of zeros for the background.
        labels = target.argmax(dim=1).where(target.any(dim=1), target.size(1))
        return focal_loss.sigmoid_focal_loss(pred, labels, *args, **kwargs)

    focal_loss.py_sigmoid_focal_loss = by_device


def _on_held_tensors(kernel, device, *args):
    return tree_map_only(torch.Tensor, StandInTensor, kernel(*tree_map(_to_host, args)))


def _refuse_host_tensors(op, values):
    """CUDA takes a CPU tensor only if it has no dimensions, as a number."""
    if any(isinstance(v, torch.Tensor) and not _on_device(v) and v.dim() for v in values):
        raise RuntimeError(f"{op} got tensors on two devices, {NAME}:0 and cpu.")


def _check_indexing(op, tensor, indices, values=None):
    """Indices may be on the CPU, at the price of a copy."""
    if not _on_device(tensor):
        raise RuntimeError(f"{op} got a tensor on cpu, and indices or values on {NAME}:0.")
    _refuse_host_tensors(op, [values])
    indices = [index for index in indices if index is not None]
    masks = [index for index in indices if index.dtype == torch.bool]
    one_number = values is not None and not _on_device(values)
    # torch turns `tensor[mask] = number` into masked_fill_.
    fills = one_number and len(indices) == len(masks) == 1
    for index in indices:
        if not _on_device(index):
            _wait("index on the host")
        elif index.dtype == torch.bool and not fills:
            _wait("mask")
    if one_number and not fills:
        _wait("copy")


def _factory(op):
    def make(*args, **kwargs):
        return StandInTensor(op(*args, **{**kwargs, "device": _CPU}))

    return make


def _copy_from(source, target, non_blocking=False):
    if _on_device(source) != _on_device(target) and source.numel() and not non_blocking:
        _wait("copy")
    _to_host(target).copy_(_to_host(source))
    return target


def _fill(tensor, value):
    tensor.held.fill_(value)
    return tensor


def _lowered_conv2d(*args):
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return torch.conv2d(*tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), args))


def _wait(cause):
    """Charge a wait to the innermost line that is neither torch's nor this file's."""
    frame = sys._getframe()
    while frame is not None:
        file = Path(frame.f_code.co_filename)
        if file != Path(__file__) and not file.is_relative_to(_TORCH_FOLDER):
            _backend.waits[f"{file}:{frame.f_lineno}", cause] += 1
            return
        frame = frame.f_back
    _backend.waits["backward pass", cause] += 1  # Autograd's thread has no Python caller.
