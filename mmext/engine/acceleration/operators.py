"""The measures that give stock modules mmext's operators, in place of MMCV's or of plain torch."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

from mmext import ops
from mmext.models.layers.cpu.conv2d import convolve_3x3, is_same_3x3
from mmext.models.layers.cpu.methods import is_fast_on_this_cpu
from mmext.models.layers.rotation_pooling import RotationInvariantPooling
from mmext.models.losses import GDLoss, RotatedIoULoss
from mmext.models.module_hooks import has_hooks
from mmext.ops.kernels.roi import MOST_LEVELS
from mmext.utils import UserError

from .measure import Edits, Measure
from .stock import children_named, is_eager_on_cpu, modules_named, on_contiguous, stock_name

Method = Callable[..., Any]


def _replacing(forwards: dict[str, Method]) -> Callable[[nn.Module, Edits], int]:
    """A measure that wraps the ``forward`` of each module with one of these names."""

    def apply(model: nn.Module, edits: Edits) -> int:
        modules = modules_named(model, *forwards)
        for module in modules:
            edits.wrap(module, "forward", forwards[stock_name(module)])
        return len(modules)

    return apply


def _deform(conv: Any, forward: Method, x: Tensor, offset: Tensor) -> Tensor:
    """MMCV changes the layout, and computes the gradient of offsets that need none."""
    if not _takes(conv, x, offset):
        return forward(x, offset)
    # Under autocast MMCV works in the offsets' type, which the code after it may count on.
    return ops.deform_conv2d(x, offset, conv.weight, *_geometry(conv)).to(offset.dtype)


def _deform_modulated(conv: Any, forward: Method, x: Tensor, offset: Tensor, mask: Tensor) -> Any:
    if not _takes(conv, x, offset) or mask.shape[2:] != offset.shape[2:]:
        return forward(x, offset, mask)
    output = ops.modulated_deform_conv2d(x, offset, mask, conv.weight, conv.bias, *_geometry(conv))
    return output.to(offset.dtype)


def _deform_pack(conv: Any, forward: Method, x: Tensor) -> Tensor:
    if not is_eager_on_cpu(x):
        return forward(x)
    return ops.deform_conv2d(x, conv.conv_offset(x), conv.weight, *_geometry(conv))


def _deform_modulated_pack(conv: Any, forward: Method, x: Tensor) -> Tensor:
    if not is_eager_on_cpu(x):
        return forward(x)
    maps = conv.conv_offset(x)
    offset, logits = maps.tensor_split([maps.size(1) // 3 * 2], dim=1)
    rest = conv.weight, conv.bias, *_geometry(conv)
    return ops.modulated_deform_conv2d(x, offset, logits.sigmoid(), *rest)


def _geometry(conv: Any) -> tuple[Any, ...]:
    return conv.stride, conv.padding, conv.dilation, conv.groups, conv.deform_groups


def _takes(conv: Any, x: Tensor, offset: Tensor) -> bool:
    """MMCV also takes a map that is smaller than the kernel, and offsets of a larger map."""
    if not is_eager_on_cpu(x):
        return False
    axes = zip(x.shape[2:], conv.kernel_size, *map(_pair, _geometry(conv)[:3]), strict=False)
    return offset.shape[2:] == tuple(
        (side + 2 * padding - dilation * (size - 1) - 1) // stride + 1 if side >= size else None
        for side, size, stride, padding, dilation in axes
    )


def _oriented_conv(conv: Any, forward: Method, input: Tensor) -> Tensor:
    if not (is_eager_on_cpu(input) and is_same_3x3(conv)):
        return forward(input)
    filters = ops.active_rotated_filter(conv.weight, conv.indices)
    if is_fast_on_this_cpu():
        return convolve_3x3(input, filters, conv.bias)
    return nn.functional.conv2d(input, filters, conv.bias, padding=1)


def _orientation_pool(pool: Any, forward: Method, x: Tensor) -> Tensor:
    if not is_eager_on_cpu(x):
        return forward(x)
    return RotationInvariantPooling(None, pool.nOrientation).forward(x)


def _fuse_extraction(model: nn.Module, edits: Edits) -> int:
    flattened: list[nn.Module] = []
    for head in model.modules():
        box_head, extractor = children_named(head, "bbox_head", "bbox_roi_extractor")
        if box_head is not None and extractor is not None:
            convolves = any(isinstance(layer, nn.Conv2d) for layer in box_head.modules())
            flattened += [] if convolves else extractor.modules()
    extractors = modules_named(model, *_EXTRACTORS)
    for extractor in extractors:
        edits.wrap(extractor, "forward", functools.partial(_extract, extractor in flattened))
    for head in modules_named(model, *_VIEWING_HEADS) if extractors else ():
        edits.wrap(head, "forward", on_contiguous)
    return len(extractors)


def _extract(
    flattened: bool,
    extractor: Any,
    forward: Method,
    feats: Sequence[Tensor],
    rois: Tensor,
    roi_scale_factor: Any = None,
) -> Tensor:
    layers = [_own_layer(layer) for layer in extractor.roi_layers[: len(feats)]]
    fits = 1 < len(feats) == len(layers) <= MOST_LEVELS and None not in layers
    if not (fits and is_eager_on_cpu(rois)):
        return forward(feats, rois, roi_scale_factor)
    given, rois = rois, rois.to(torch.promote_types(feats[0].dtype, torch.float32))
    levels = extractor.map_roi_levels(rois, len(feats))
    if not torch.equal(levels, levels.clamp(0, len(feats) - 1)):
        return forward(feats, given, roi_scale_factor)  # A negative area has no level.
    if roi_scale_factor is not None:
        rois = extractor.roi_rescale(rois, roi_scale_factor)
    if flattened and not torch.is_grad_enabled():
        # The result has the first map's layout. So a copy of the smallest map spares the head a
        # copy of all that is pooled.
        feats, layers = [feats[-1].contiguous(), *feats[-2::-1]], layers[::-1]
        levels = len(feats) - 1 - levels
    return ops.multilevel_roi_extract(feats, rois, levels, layers)


def _own_layer(layer: Any) -> Any:
    """mmext's module with the settings of one of MMCV's, if there is one."""
    if has_hooks(layer) or getattr(layer, "use_torchvision", False):
        return None
    if stock_name(layer) == "mmcv.RoIAlign":
        rest = layer.sampling_ratio, layer.pool_mode, layer.aligned
        return ops.RoIAlign(layer.output_size, layer.spatial_scale, *rest)
    if stock_name(layer) == "mmcv.RoIAlignRotated":
        rest = layer.sampling_ratio, layer.aligned, layer.clockwise
        return ops.RoIAlignRotated(layer.output_size, layer.spatial_scale, *rest)
    return None


def _rotated_loss(
    loss: Any, forward: Method, pred: Tensor, target: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    known = kwargs.keys() <= {"weight", "avg_factor", "reduction_override"}
    weight = args[0] if args else kwargs.get("weight")
    # mmext's losses pass no gradient back to a weight.
    if known and is_eager_on_cpu(pred) and not getattr(weight, "requires_grad", False):
        with suppress(UserError):  # MMRotate takes any settings, and broadcasts a weight.
            if (own := _own_loss(loss)) is not None:
                return own.forward(pred, target, *args, **kwargs)
    return forward(pred, target, *args, **kwargs)


def _own_loss(loss: Any) -> Any:
    """mmext's loss with the present settings of MMRotate's, if it takes them."""
    shared = {"reduction": loss.reduction, "loss_weight": loss.loss_weight}
    if stock_name(loss) == "mmrotate.RotatedIoULoss":
        return RotatedIoULoss(eps=loss.eps, mode=loss.mode, **shared)
    if loss.preprocess is not loss.BAG_PREP["xy_wh_r"]:
        return None
    (kind,) = (name for name, function in loss.BAG_GD_LOSS.items() if function is loss.loss)
    return GDLoss(kind, fun=loss.fun, tau=loss.tau, alpha=loss.alpha, **shared, **loss.kwargs)


_DEFORMABLE: dict[str, Method] = {
    "mmcv.DeformConv2d": _deform,
    "mmcv.DeformConv2dPack": _deform_pack,
    "mmcv.ModulatedDeformConv2d": _deform_modulated,
    "mmcv.ModulatedDeformConv2dPack": _deform_modulated_pack,
}
_ORIENTED: dict[str, Method] = {
    "mmrotate.ORConv2d": _oriented_conv,
    "mmrotate.RotationInvariantPooling": _orientation_pool,
}
_EXTRACTORS = ("mmdet.SingleRoIExtractor", "mmrotate.RotatedSingleRoIExtractor")
# These flatten maps by view(), which fails on the layout that the fused extraction keeps.
_VIEWING_HEADS = (
    "mmdet.DoubleConvFCBBoxHead",
    "mmdet.GridHead",
    "mmdet.SABLHead",
    "mmrotate.GVBBoxHead",
)
_LOSSES = ("mmrotate.RotatedIoULoss", "mmrotate.GDLoss")

OPERATOR_MEASURES = (
    Measure("deformable_convolution", _replacing(_DEFORMABLE)),
    Measure("oriented_convolution", _replacing(_ORIENTED)),
    Measure("roi_extraction", _fuse_extraction),
    Measure("rotated_losses", _replacing(dict.fromkeys(_LOSSES, _rotated_loss))),
)
