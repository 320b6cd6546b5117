"""Filter rotation."""

import weakref

import torch
from torch import Tensor

from ..runtime.checks import bad_value, expect_floating, expect_int32, show
from ..runtime.dispatch import define
from ..runtime.library import Entry, is_capturing, on_gpu
from ..runtime.tensors import cast, compute_type, dense, new_tensor

_FORWARD = Entry("active_rotated_filter")
_BACKWARD = Entry("active_rotated_filter_backward")
_CHECK_TABLE = Entry("check_rotation_table")

# For the memory of each table on a GPU, the version of each view of it that has passed.
_passed: "weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, int]]"
_passed = weakref.WeakKeyDictionary()


@define("active_rotated_filter(Tensor input, Tensor indices) -> Tensor", differentiable=True)
def forward(input: Tensor, indices: Tensor) -> Tensor:
    shape = input.shape
    if len(shape) != 5:
        raise bad_value("input", "of shape [outputs, inputs, orientations, k, k]", shape)
    expect_floating("input", input)
    outputs, inputs, planes, height, width = shape
    if height != width:
        raise bad_value("input", "a square filter", shape)
    if 0 in shape:
        raise bad_value("input", "not empty", shape)
    orientations, size, rotations = _table_shape(indices)
    if planes != orientations or height != size:
        expected = f"the first three of indices, {show(indices.shape[:3])}"
        raise bad_value("the last three sizes of input", expected, shape[2:])

    copies = new_tensor(input, outputs * rotations, inputs * planes, size, size)
    table = _checked_on_gpu(indices) if on_gpu(input) else indices.contiguous()
    _FORWARD(input, input.contiguous(), copies, outputs, inputs, planes * size**2, rotations, table)
    return copies


@define("active_rotated_filter_backward(Tensor grad_output, Tensor indices) -> Tensor")
def backward(grad_output: Tensor, indices: Tensor) -> Tensor:
    planes, size, rotations = _table_shape(indices)
    expect_floating("grad_output", grad_output)
    shape = tuple(grad_output.shape)
    if shape[2:] != (size, size) or 0 in shape or shape[0] % rotations or shape[1] % planes:
        expected = f"[outputs * {rotations}, inputs * {planes}, {size}, {size}]"
        raise bad_value("grad_output", f"of shape {expected} and not empty", shape)

    outputs, inputs = shape[0] // rotations, shape[1] // planes
    if on_gpu(grad_output):
        copies, table = grad_output.contiguous(), _checked_on_gpu(indices)
    else:
        copies, table = dense(grad_output, compute_type(grad_output)), indices.contiguous()
    sums = new_tensor(copies, outputs, inputs, planes, size, size)
    _BACKWARD(copies, copies, sums, outputs, inputs, planes * size**2, rotations, table)
    return cast(sums, grad_output.dtype)


def _table_shape(indices: Tensor) -> tuple[int, int, int]:
    """Its orientations, kernel size and rotations."""
    shape = indices.shape
    if len(shape) != 4:
        raise bad_value("indices", "of shape [orientations, k, k, rotations]", shape)
    expect_int32("indices", indices)
    orientations, size, width, rotations = shape
    if size != width:
        raise bad_value("indices", "for a square filter", shape)
    if size not in (1, 3):
        raise bad_value("the kernel size of indices", "1 or 3", size)
    if orientations not in (1, 2, 4, 8, 16, 32, 64, 128):
        raise bad_value("the orientations of indices", "a power of two up to 128", orientations)
    if rotations not in (1, 2, 4, 8):
        raise bad_value("the rotations of indices", "1, 2, 4 or 8", rotations)
    return orientations, size, rotations


def _checked_on_gpu(indices: Tensor) -> Tensor:
    """Reading a table synchronises, so that is done once for each version of a tensor.

    If a later write corrupts the table without changing its version, the kernels give NaN.
    """
    versions = _passed.setdefault(indices.untyped_storage(), {})
    view = (indices.storage_offset(), indices.shape, indices.stride())
    version = 0 if indices.is_inference() else indices._version
    if versions.get(view) != version and not is_capturing(indices.device):
        table = indices.cpu().contiguous()
        _CHECK_TABLE(torch.empty(0), table, table.shape[:3].numel(), table.shape[3], on_cpu=True)
        versions[view] = version
    return indices.contiguous()
