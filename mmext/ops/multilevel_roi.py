"""Pooling each RoI from its own level of a feature pyramid, in one call."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from .kernels.roi import MOST_LEVELS
from .roi_align import RoIAlign, RoIAlignRotated
from .roi_pool import RoIPool
from .runtime.gradients import refuse_tangents
from .specs.multilevel_roi import FORWARD, padded

_ALIGN_METHODS = {"avg": "align", "max": "align_max"}
_POOL_METHODS = {"mmcv": "pool", "torchvision": "pool_torchvision"}


def multilevel_roi_extract(
    inputs: Sequence[Tensor], rois: Tensor, levels: Tensor, layers: Iterable[nn.Module]
) -> Tensor:
    """Row ``k`` is what ``layers[levels[k]]`` pools from ``inputs[levels[k]]`` for RoI ``k``.

    One kernel serves all the levels, and the host does not wait for a GPU. A level without RoIs
    gets a gradient of zeros.

    Args:
        inputs: Up to 8 maps ``[N, C, H, W]``, with the same N and C.
        rois: ``[K, 5]`` or ``[K, 6]``, as the layers take them.
        levels: ``[K]`` integers. One that is out of range means the nearest level.
        layers: A :class:`RoIPool`, :class:`RoIAlign` or :class:`RoIAlignRotated` for each map. They
            may differ only in ``spatial_scale``. Their settings are read; they are not called.

    Returns:
        ``[K, C, height, width]``, in the first map's type and layout.
    """
    refuse_tangents("multilevel_roi_extract", *inputs)
    modules: list[Any] = list(layers)
    if len(modules) != len(inputs) or not can_extract_at_once(modules):
        raise ValueError(
            "multilevel_roi_extract: layers must be a RoIPool, RoIAlign or RoIAlignRotated for "
            f"each of 1 to {MOST_LEVELS} inputs, alike but for spatial_scale, got {modules} for "
            f"{len(inputs)}"
        )
    size, *settings = _settings(modules[0])
    scales = [module.spatial_scale for module in modules]
    return FORWARD(inputs[0], rois, levels, size, scales, *settings, *padded(inputs[1:]))[0]


def can_extract_at_once(layers: Iterable[nn.Module]) -> bool:
    """Whether :func:`multilevel_roi_extract` takes these layers."""
    each = [_settings(layer) for layer in layers]
    return 0 < len(each) <= MOST_LEVELS and all(one[1] and one == each[0] for one in each)


def _settings(layer: Any) -> tuple[Any, str | None, int, bool, bool]:
    """The bins, the method and its options. A subclass may compute anything, and has no method."""
    if type(layer) is RoIPool:
        return layer.output_size, _POOL_METHODS.get(layer.convention), 0, False, False
    if type(layer) is RoIAlign:
        method = _ALIGN_METHODS.get(layer.pool_mode)
        return layer.output_size, method, layer.sampling_ratio, layer.aligned, False
    if type(layer) is RoIAlignRotated:
        options = layer.sampling_ratio, layer.aligned, layer.clockwise
        return layer.output_size, "align_rotated", *options
    return None, None, 0, False, False
