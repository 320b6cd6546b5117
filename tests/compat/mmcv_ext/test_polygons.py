"""MMCV's own Python wrappers of the polygon operators, on the stand-in for its extension."""

import math
import sys

import pytest
import torch

from mmext import ops
from mmext.compat import install_mmcv_ext
from mmext.ops.specs.samples import Draw

install_mmcv_ext()
theirs = pytest.importorskip("mmcv.ops")
pytestmark = pytest.mark.skipif(
    sys.modules["mmcv._ext"].__spec__.origin != "mmext", reason="a compiled MMCV is installed"
)


def draw(dtype=torch.float32):
    return Draw(dtype, torch.device("cpu"))


@pytest.mark.parametrize("count", [30, 0])
def test_the_wrappers_give_our_results(count):
    source = draw()
    quads, sets = source.quadrilaterals(count), source.point_sets(count)
    scores, labels = source.normal(count), source.integers(3, count)
    calls = [
        ("box_iou_quadri", quads, quads[:7], "iof"),
        ("box_iou_quadri", quads, quads.flip(0), "iou", True),
        ("points_in_polygons", sets[:, :2], quads[:7]),
        ("min_area_polygons", sets),
        ("convex_iou", sets, quads[:7]),
        ("convex_giou", sets, quads),
    ]
    if count:
        config = {"type": "nms_quadri", "iou_threshold": 0.1}
        calls += [("nms_quadri", quads, scores, 0.1, each) for each in (None, labels)]
        calls += [("batched_nms", quads, scores, labels, config)]
    for name, *args in calls:
        results = (getattr(library, name)(*args) for library in (theirs, ops))
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_their_differentiable_iou_agrees_with_the_fused_one():
    source = draw(torch.float64)
    boxes = [
        source.rotated_boxes(100).view(2, 50, 5) * torch.tensor([0.2, 0.2, 1, 1, 1]) for _ in "12"
    ]
    boxes = [each.requires_grad_() for each in boxes]
    results = []
    for library in (theirs, ops):
        iou = library.diff_iou_rotated_2d(*boxes)
        results.append([iou, torch.autograd.grad(iou.sin().sum(), boxes)])
    assert (iou > 0).sum() > 50
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("noise", [0, 1e-7, 1e-6])
@pytest.mark.parametrize("angle", [0, math.pi])
def test_corners_that_come_twice_are_sorted(noise, angle):
    source = draw(torch.float64)
    first = source.rotated_boxes(200)[None]
    second = first + noise * source.normal(1, 200, 5) * torch.tensor([1, 1, 1, 1, 0.1])
    second[..., 4] += angle
    # A wrong order can only lose area. MMCV's own crossings of parallel edges may add some.
    assert theirs.diff_iou_rotated_2d(first, second).min() > 1 - 1e-4


def test_their_iou_in_three_dimensions():
    cube = torch.tensor([[[0.0, 0, 0, 2, 2, 2, 0]]])
    others = torch.tensor(
        [[[0, 0, 1, 2, 2, 2, 0], [1, 1, 1, 2, 2, 2, 0], [0, 0, 0, 2, 2, 2, math.pi / 4], [9.0] * 7]]
    )
    iou = theirs.diff_iou_rotated_3d(cube.expand(1, 4, 7), others)
    assert iou[0].tolist() == pytest.approx([1 / 3, 1 / 15, 0.5**0.5, 0], abs=1e-6)
