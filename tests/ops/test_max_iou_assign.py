"""tests/models/test_max_iou_assigner.py holds the operator to MMDetection's assigner."""

import pytest
import torch

from mmext.ops import max_iou_assign
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import observing
from mmext.ops.specs.samples import Draw

pytestmark = pytest.mark.usefixtures("device")


def spans(*pairs):
    """Horizontal boxes of height 1."""
    return torch.tensor([[left, 0.0, right, 1] for left, right in pairs]).view(-1, 4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(match_low_quality=False), [1, -1, 0, 0, 0]),
        (dict(min_pos_iou=0.1), [2, -1, 3, 3, 0]),
        (dict(min_pos_iou=0.1, gt_max_assign_all=False), [2, -1, 3, 0, 0]),
        (dict(min_pos_iou=0.3), [2, -1, 0, 0, 0]),
        # The last object touches nothing, and so ties with every anchor.
        (dict(min_pos_iou=0.0), [4, 4, 4, 4, 4]),
    ],
)
def test_the_rule(options, expected):
    anchors = spans((0, 8), (0, 3), (20, 28), (22, 30), (50, 51))[None]
    objects = spans((0, 8), (0, 8), (24, 26), (90, 91))
    match, best = max_iou_assign(anchors, [objects], 0.5, 0.3, **options)
    assert match.tolist() == [expected]
    assert best.tolist() == [[1, 0.375, 0.25, 0.25, 0]]


def test_unusable_anchors_images_without_objects_and_broken_boxes():
    anchors = spans((0, 8), (0, 2), (torch.nan, 8)).expand(2, -1, -1)
    usable = torch.tensor([[False, True, True]] * 2)
    objects = [spans((0, 8), (0, torch.inf)), spans()]
    match, best = max_iou_assign(anchors, objects, 0.5, 0.3, 0.1, usable=usable)
    assert match.tolist() == [[-1, 1, 0], [-1, 0, 0]]
    assert best.tolist() == [[-1, 0.25, 0], [-1, 0, 0]]


def test_more_images_than_one_launch_takes():
    objects = [spans(*[(50, 51)] * (image % 3), (0, 8)) for image in range(70)]
    match, _ = max_iou_assign(spans((0, 8)).expand(70, -1, -1), objects, 0.5, 0.3, 0.1)
    assert match.flatten().tolist() == [image % 3 + 1 for image in range(70)]


@pytest.mark.parametrize("kind", ["rotated_boxes", "horizontal_boxes"])
def test_a_large_call_is_checked_on_a_part_and_repeats_on_any_threads(kind, device, with_threads):
    draw = Draw(torch.float32, device)
    anchors = torch.stack([getattr(draw, kind)(100) for _ in range(24)]).view(2, 1200, -1)
    objects, calls = [getattr(draw, kind)(count) for count in (30, 70)], []

    def run():
        return max_iou_assign(anchors, objects, 0.5, 0.3, 0.1, usable=anchors[..., 0] > 10)

    with observing(calls.append):
        match, best = with_threads(1, run)
    torch.testing.assert_close(with_threads(3, run), (match, best), rtol=0, atol=0)
    spec, args = calls[0].spec, calls[0].args
    unclaimed = max_iou_assign(anchors, objects, 0.5, 0.3, 2.0, usable=args[3])[0]
    for seed in range(3):
        assert check(spec, args, (match, best), seed=seed).passed
        assert not check(
            spec, args, (match.where(match <= 0, match % 30 + 1), best), seed=seed
        ).passed
    assert not all(check(spec, args, (unclaimed, best), seed=seed).passed for seed in range(8))


def test_refusals():
    anchors = spans((0, 8))[None]
    with pytest.raises(ValueError, match=r"each of objects must be .* got \[1, 5\]"):
        max_iou_assign(anchors, [torch.ones(1, 5)], 0.5, 0.3)
    with pytest.raises(ValueError, match="objects in each of 1 images"):
        max_iou_assign(anchors, [spans(), spans()], 0.5, 0.3)
    with pytest.raises(ValueError, match="pos_iou_thr must be a number"):
        max_iou_assign(anchors, [spans()], torch.nan, 0.3)
