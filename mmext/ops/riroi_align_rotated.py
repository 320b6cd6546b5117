"""The rotation-invariant RoIAlign of ReDet (Han et al., 2021)."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .roi_align import RoIAlignBase
from .runtime.dispatch import operator, register_fake
from .runtime.gradients import gradients_by_autograd, refuse_tangents
from .runtime.layouts import Size, pairs
from .runtime.registry import register_spec
from .spec import Args, Cost, Outputs
from .specs import roi
from .specs.roi_align import fake_rotated, mean_of_samples, sampling_flops
from .specs.samples import Draw

_FORWARD = operator("riroi_align_rotated")
_BACKWARD = operator("riroi_align_rotated_backward")


def riroi_align_rotated(
    features: Tensor,
    rois: Tensor,
    out_size: Size,
    spatial_scale: float,
    num_samples: int = 0,
    num_orientations: int = 8,
    clockwise: bool = False,
) -> Tensor:
    """:func:`roi_align_rotated` with ``aligned=False``, and orientations shifted by the angle.

    With ``angle * num_orientations / (2 * pi)`` split into a whole part ``i`` and a fraction ``f``,
    orientation ``o`` is ``1 - f`` of the pooled orientation ``o - i`` plus ``f`` of ``o - i + 1``,
    both wrapped round. That is MMCV's blend, which jumps at each whole step and does not depend on
    ``clockwise``. Broken RoIs and wrong batch indices are treated as in :func:`roi_align`.

    Args:
        features: ``[N, C, H, W]``, contiguous or channels-last. Each run of ``num_orientations``
            channels is one filter's orientations.
        rois: ``[K, 6]``, as ``(batch, cx, cy, w, h, angle)`` with the angle in radians.
        out_size: The bins, as ``(height, width)`` or one number for both.
        spatial_scale: Cells for each unit of the RoIs.
        num_samples: Samples along a bin's side, up to 1024, or 0 for about one a cell.
        num_orientations: A divisor of C.
        clockwise: Whether a positive angle turns a RoI clockwise on screen.

    Returns:
        ``[K, C, height, width]``, in the features' type and layout.
    """
    refuse_tangents("riroi_align_rotated", features)
    (size,) = pairs("riroi_align_rotated", out_size=out_size)
    return _FORWARD(features, rois, size, spatial_scale, num_samples, num_orientations, clockwise)


class RiRoIAlignRotated(RoIAlignBase):
    """:func:`riroi_align_rotated` with its settings. Call it with the features and the RoIs.

    Args:
        out_size: The bins, as ``(height, width)`` or one number for both.
        spatial_scale: Cells for each unit of the RoIs.
        num_samples: Samples along a bin's side, up to 1024, or 0 for about one a cell.
        num_orientations: A divisor of C.
        clockwise: Whether a positive angle turns a RoI clockwise on screen.
    """

    _SETTINGS = ("out_size", "spatial_scale", "num_samples", "num_orientations", "clockwise")

    def __init__(
        self,
        out_size: Size,
        spatial_scale: float,
        num_samples: int = 0,
        num_orientations: int = 8,
        clockwise: bool = False,
    ) -> None:
        super().__init__()
        (self.out_size,) = pairs("RiRoIAlignRotated", out_size=out_size)
        self.spatial_scale, self.num_samples = float(spatial_scale), num_samples
        self.num_orientations, self.clockwise = num_orientations, clockwise

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        """Pool the features of each RoI.

        Args:
            features: ``[N, C, H, W]``, contiguous or channels-last. Each run of
                ``num_orientations`` channels is one filter's orientations.
            rois: ``[K, 6]``, as ``(batch, cx, cy, w, h, angle)`` with the angle in radians.

        Returns:
            ``[K, C, height, width]``, in the input's type and layout.
        """
        return riroi_align_rotated(features, rois, *self._settings())


register_fake(_FORWARD, fake_rotated)


roi.register_backward(_FORWARD, _BACKWARD, lambda _, *settings: ((), settings))


def _reference(
    input: Tensor,
    rois: Tensor,
    size: Sequence[int],
    scale: float,
    samples: int,
    orientations: int,
    clockwise: bool,
) -> Tensor:
    pooled = mean_of_samples(input, rois, size, scale, samples, False, clockwise)
    steps = (rois[:, 5].double() * orientations / math.tau).nan_to_num(0, 0, 0)
    turned = [
        (1 - step % 1) * groups.roll(math.floor(step) % orientations, 1)
        + step % 1 * groups.roll((math.floor(step) - 1) % orientations, 1)
        for groups, step in zip(
            pooled.unflatten(1, (-1, orientations)), steps.tolist(), strict=True
        )
    ]
    return torch.stack(turned).flatten(1, 2) if turned else pooled


def _reference_backward(
    grad: Tensor, rois: Tensor, input_size: Sequence[int], _: bool, *settings: Any
) -> Outputs:
    def forward(input: Tensor) -> Tensor:
        return _reference(input, rois, grad.shape[2:], *settings)

    return gradients_by_autograd(forward, [grad.new_zeros(input_size)], grad, [True])


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    first, (_, *second), empty = roi.sample_calls(dtype, device, rotated=True)
    yield first[0][..., :3, :4].contiguous(), *first[1:3], 0.04, 2, 3, True
    wide = Draw(dtype, device).normal(2, 24, 9, 8).contiguous(memory_format=torch.channels_last)
    yield wide, *second, 0, 8, False
    yield *empty, 2, 2, False


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    return roi.shrink(args, outputs, rng, group=args[5])


def _shrink_backward(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    return roi.shrink_backward(args, outputs, rng, group=args[6])


def _flops(samples: int) -> int:
    return sampling_flops(samples) + 3


def _cost(input: Tensor, rois: Tensor, size: Sequence[int], *settings: Any) -> Cost:
    return roi.cost(input, rois, size, _flops(settings[1]), record_bytes=0)


register_spec(_FORWARD, _reference, _cost, _samples, shrink=_shrink)
register_spec(
    _BACKWARD,
    reference=_reference_backward,
    cost=lambda *args: roi.cost_backward(args, _flops(args[5])),
    samples=lambda dtype, device: (
        roi.backward_sample(args, (), args[3:]) for args in _samples(dtype, device)
    ),
    shrink=_shrink_backward,
)
