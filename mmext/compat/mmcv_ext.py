"""The functions of ``mmcv._ext``, on mmext's kernels.

Names, argument order and keywords are those that ``mmcv.ops`` uses. MMCV passes in the tensors that
receive the results, and its Python supplies the autograd formulas.
"""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import mmcv
import torch
from torch import Tensor

_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def look_up(name: str) -> Callable[..., Any]:
    """Serve as the stand-in module's ``__getattr__``."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    if name not in _names_in_mmcv_ops():
        raise AttributeError(f"module 'mmcv._ext' has no attribute {name!r}")

    def missing(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"mmcv._ext.{name} is not among the operators that mmext supplies for mmcv-lite. "
            "To use it, replace mmcv-lite with a compiled MMCV: "
            "pip uninstall mmcv-lite, then pip install --no-build-isolation 'mmcv>=2.1,<2.2'."
        )

    return missing


@functools.cache
def _names_in_mmcv_ops() -> frozenset[str]:
    """What the installed ``mmcv.ops`` asks ``load_ext`` for, read from its source."""
    sources = (path.read_text("utf-8") for path in Path(mmcv.__path__[0], "ops").glob("*.py"))
    calls = (call for text in sources for call in re.findall(r"load_ext\(([^)]*)\)", text))
    return frozenset(name for call in calls for name in re.findall(r"['\"]([a-z]\w*)['\"]", call))


def _supplied(function: Callable[..., Any]) -> Callable[..., Any]:
    _FUNCTIONS[function.__name__] = function
    return function


def _ops() -> Any:
    # Imported late: a program that only imports mmdet.models must not wait for a build.
    import mmext.ops  # noqa: F401

    return torch.ops.mmext


@_supplied
def get_compiler_version() -> str:
    return f"mmext, {_ops().compiler_version()}"


@_supplied
def get_compiling_cuda_version() -> str:
    return str(torch.version.cuda) if _ops().has_cuda_kernels() else "not available"


@_supplied
def active_rotated_filter_forward(input: Tensor, indices: Tensor, output: Tensor) -> None:
    output.copy_(_ops().active_rotated_filter(input, indices))


@_supplied
def active_rotated_filter_backward(grad_out: Tensor, indices: Tensor, grad_in: Tensor) -> None:
    grad_in.copy_(_ops().active_rotated_filter_backward(grad_out, indices))


@_supplied
def box_iou_rotated(
    boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool
) -> None:
    mode = ("iou", "iof")[mode_flag]
    ious.copy_(_ops().box_iou_rotated(boxes1, boxes2, mode, aligned, True).view_as(ious))


@_supplied
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return _ops().nms(boxes, scores, iou_threshold, offset)


@_supplied
def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    labels: Tensor,
    iou_threshold: float,
    multi_label: bool,
) -> Tensor:
    if multi_label:  # mmcv.ops has appended the labels as a last column.
        return _ops().nms_rotated(dets[:, :-1], scores, iou_threshold, labels.long(), True)
    return _ops().nms_rotated(dets, scores, iou_threshold, None, True)


def _geometry(settings: dict[str, int], *names: str) -> tuple[Any, ...]:
    """Stride, padding and dilation, each from two of ``names``, then the two group counts."""
    values = [settings[name] for name in names]
    return values[:2], values[2:4], values[4:], settings["group"], settings["deformable_group"]


_PLAIN = ("dH", "dW", "padH", "padW", "dilationH", "dilationW")
_MODULATED = ("stride_h", "stride_w", "pad_h", "pad_w", "dilation_h", "dilation_w")


@_supplied
def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *_: Tensor, **settings: int
) -> None:
    output.copy_(_ops().deform_conv2d(input, offset, weight, *_geometry(settings, *_PLAIN)))


@_supplied
def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    *_: Tensor,
    **settings: int,
) -> None:
    grads = _ops().deform_conv2d_backward(
        grad_output, input, offset, weight, *_geometry(settings, *_PLAIN), [True, True, False]
    )
    grad_input.copy_(grads[0])
    grad_offset.copy_(grads[1])


@_supplied
def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    *_: Tensor,
    scale: float,
    **settings: int,
) -> None:
    # The weight's gradient needs only the weight's shape and type, which its own buffer has.
    grads = _ops().deform_conv2d_backward(
        grad_output, input, offset, grad_weight, *_geometry(settings, *_PLAIN), [False, False, True]
    )
    grad_weight.add_(grads[2], alpha=scale)


@_supplied
def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    *,
    with_bias: bool,
    **settings: int,
) -> None:
    tensors = (input, offset, mask, weight, bias if with_bias else None)
    output.copy_(_ops().modulated_deform_conv2d(*tensors, *_geometry(settings, *_MODULATED)))


@_supplied
def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    *,
    with_bias: bool,
    **settings: int,
) -> None:
    tensors = (grad_output, input, offset, mask, weight)
    grads = _ops().modulated_deform_conv2d_backward(
        *tensors, *_geometry(settings, *_MODULATED), [True, True, True, True, with_bias]
    )
    buffers = (grad_input, grad_offset, grad_mask, grad_weight, grad_bias)
    for buffer, grad in zip(buffers, grads, strict=True):
        buffer.copy_(grad)


def _input_of(grad_input: Tensor) -> tuple[torch.Size, bool]:
    """MMCV's buffer for the gradient tells the input's size, and is never channels-last."""
    return grad_input.shape, False


@_supplied
def roi_pool_forward(
    input: Tensor, rois: Tensor, output: Tensor, argmax: Tensor, *, spatial_scale: float, **_: int
) -> None:
    values, indices = _ops().roi_pool(input, rois, output.shape[2:], spatial_scale, "mmcv")
    output.copy_(values)
    argmax.copy_(indices)


@_supplied
def roi_pool_backward(
    grad_output: Tensor, rois: Tensor, argmax: Tensor, grad_input: Tensor, **_: float
) -> None:
    grad_input.copy_(_ops().roi_pool_backward(grad_output, rois, argmax, *_input_of(grad_input)))


def _sampling(settings: dict[str, Any], *names: str) -> list[Any]:
    return [settings[name] for name in ("spatial_scale", "sampling_ratio", *names)]


@_supplied
def roi_align_forward(
    input: Tensor, rois: Tensor, output: Tensor, argmax_y: Tensor, argmax_x: Tensor, **settings: Any
) -> None:
    mode = ("max", "avg")[settings["pool_mode"]]
    values, points = _ops().roi_align(
        input, rois, output.shape[2:], *_sampling(settings), mode, settings["aligned"]
    )
    output.copy_(values)
    if mode == "max":
        argmax_y.copy_(points[:, : input.shape[1]])
        argmax_x.copy_(points[:, input.shape[1] :])


@_supplied
def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    **settings: Any,
) -> None:
    points = torch.cat([argmax_y, argmax_x], 1) if settings["pool_mode"] == 0 else None
    rest = (*_input_of(grad_input), *_sampling(settings, "aligned"))
    grad_input.copy_(_ops().roi_align_backward(grad_output, rois, points, *rest))


@_supplied
def roi_align_rotated_forward(input: Tensor, rois: Tensor, output: Tensor, **settings: Any) -> None:
    rest = _sampling(settings, "aligned", "clockwise")
    output.copy_(_ops().roi_align_rotated(input, rois, output.shape[2:], *rest))


@_supplied
def roi_align_rotated_backward(
    grad_output: Tensor, rois: Tensor, grad_input: Tensor, **settings: Any
) -> None:
    rest = (*_input_of(grad_input), *_sampling(settings, "aligned", "clockwise"))
    grad_input.copy_(_ops().roi_align_rotated_backward(grad_output, rois, *rest))
