"""Small calls of ``mmcv.ops``, and a record of what the observers are told of them."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from mmext.compat import install_mmcv_ext
from mmext.compat.mmcv_watch import watch_mmcv
from mmext.ops import rotation_indices
from mmext.ops.runtime.observers import observing
from tests.hooks.toy import Toy

install_mmcv_ext()
theirs = pytest.importorskip("mmcv.ops")

# The first starts above the map, where MMCV and mmext record a maximum's point differently.
ROIS = torch.tensor([[0, 1.2, -1.1, 11.3, 2.4, 0.3], [1, 4.1, 3.3, 7.2, 19.1, -1]])
UPRIGHT = ROIS[:, :5].contiguous()
CONVOLUTION = ((2, 1), (1, 2), (1, 2), 2, 3)
LEVELS = torch.tensor([[3, 4], [2, 1]]), torch.tensor([0, 12])
UNEXPORTED = {
    "ms_deform_attn": theirs.multi_scale_deform_attn.MultiScaleDeformableAttnFunction.apply
}
# The recorded answers rest on this stream, which NumPy keeps the same in every release.
_random = np.random.RandomState(0)


def leaf(*shape):
    return torch.from_numpy(_random.standard_normal(shape)).float().requires_grad_()


def rand(*shape):
    return torch.from_numpy(_random.random_sample(shape)).float()


def boxes():
    return rand(40, 5) * 20 + 2


def corners():
    near = rand(40, 2) * 20
    return torch.cat([near, near + rand(40, 2) * 20], 1)


def rectangles(count):
    upright = corners()[:count, [0, 1, 2, 1, 2, 3, 0, 3]].view(-1, 4, 2)
    return (upright @ torch.tensor([[0.8, 0.6], [-0.6, 0.8]])).flatten(1)


def modulated(bias):
    tensors = (leaf(2, 6, 7, 8), leaf(2, 36, 4, 8), leaf(2, 18, 4, 8), leaf(4, 3, 2, 3))
    return *tensors, leaf(4) if bias else None, *CONVOLUTION


# An operator's name, perhaps with a variant, and its arguments.
CALLS = {
    "active_rotated_filter": lambda: (leaf(2, 3, 4, 3, 3), rotation_indices(4, 8)),
    "box_iou_rotated": lambda: (boxes(), boxes()[:7], "iof", False, False),
    "box_iou_rotated-aligned": lambda: (boxes(), boxes(), "iou", True),
    "box_iou_rotated-scored": lambda: (torch.cat([boxes(), rand(40, 1)], 1), boxes()),
    "nms": lambda: (corners(), rand(40), 0.3, 1),
    "nms_rotated": lambda: (boxes(), rand(40), 0.2),
    "deform_conv2d": lambda: (leaf(2, 6, 7, 8), leaf(2, 36, 4, 8), leaf(4, 3, 2, 3), *CONVOLUTION),
    "modulated_deform_conv2d": lambda: modulated(bias=False),
    "modulated_deform_conv2d-bias": lambda: modulated(bias=True),
    "roi_pool": lambda: (leaf(2, 3, 8, 9), UPRIGHT, (2, 3), 0.5),
    "roi_align": lambda: (leaf(2, 3, 8, 9), UPRIGHT, (2, 3), 0.5, 0, "avg", False),
    "roi_align-max": lambda: (leaf(2, 3, 8, 9), UPRIGHT, (2, 3), 0.5, 2, "max", True),
    "roi_align_rotated": lambda: (leaf(2, 3, 8, 9), ROIS, (2, 3), 0.5, 2, True, True),
    "box_iou_quadri": lambda: (rectangles(40), rectangles(7), "iof"),
    "nms_quadri": lambda: (rectangles(40), rand(40), 0.2),
    "points_in_polygons": lambda: (rand(30, 2) * 20, rectangles(9)),
    "min_area_polygons": lambda: (rectangles(9)[:, [*range(8), *range(8), 0, 1]],),
    "convex_iou": lambda: (rand(9, 18) * 20, rectangles(5)),
    "convex_giou": lambda: (rand(9, 18) * 20, rectangles(9)),
    "rotated_feature_align": lambda: (leaf(2, 3, 4, 5), boxes().view(2, 4, 5, 5), 0.25, 5),
    "riroi_align_rotated": lambda: (leaf(2, 8, 8, 9), ROIS, (2, 3), 0.5, 2, 4, True),
    "chamfer_distance": lambda: (leaf(2, 4, 2), leaf(2, 8, 2)),
    "ms_deform_attn": lambda: (
        leaf(2, 14, 3, 4),
        *LEVELS,
        leaf(2, 5, 3, 2, 4, 2),
        leaf(2, 5, 3, 2, 4),
        64,
    ),
    "sigmoid_focal_loss": lambda: (leaf(6, 3), torch.arange(6) % 3, 1.5, 0.3, rand(3)),
    "soft_nms": lambda: (corners(), rand(40), 0.3, 0.5, 0.1, "gaussian", 1),
}


def operator(case):
    return case.split("-")[0]


def run(case, between=lambda: None):
    """The outputs of a seeded call, then its gradients."""
    _random.seed(0)
    args = CALLS[case]()
    try:
        output = (UNEXPORTED.get(case) or getattr(theirs, operator(case)))(*args)
    except RuntimeError as error:
        if "implementation for device cpu not found" not in str(error):
            raise
        pytest.skip("MMCV has no CPU kernel")
    outputs = list(output) if isinstance(output, tuple) else [output]
    between()
    leaves = [arg for arg in args if getattr(arg, "requires_grad", False)]
    if not leaves:
        return outputs
    loss = sum(out.sin().sum() for out in outputs if out.requires_grad)
    return [*outputs, *torch.autograd.grad(loss, leaves)]


@contextmanager
def watched():
    calls = []

    def keep(call):  # mmcv.ops may go on to change the outputs in place.
        calls.append(replace(call, outputs=tuple(output.clone() for output in call.outputs)))

    with observing(keep), watch_mmcv():
        yield calls


def names(calls):
    return [call.spec.name for call in calls]


class Pooled(Toy):
    def __init__(self):
        super().__init__()
        self.pool = theirs.RoIAlign(2, 0.5)

    def forward(self, inputs, mode):
        theirs.nms_match(torch.tensor([[0, 0, 2, 2, 0.5]]), 0.5)
        loss = self.pool(self.first(inputs), UPRIGHT).square().mean()
        return {"loss": loss} if mode == "loss" else [{} for _ in inputs]
