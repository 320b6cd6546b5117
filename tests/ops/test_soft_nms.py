import math

import pytest
import torch

from mmext.ops import batched_nms, nms, soft_nms
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import observing
from mmext.ops.specs.samples import Draw

pytestmark = pytest.mark.usefixtures("device")

# The first two have an IoU of one half.
BOXES = [[0.0, 0, 4, 2], [0, 0, 2, 2], [9, 9, 10, 10]]


def kept(boxes, scores, *settings, **options):
    """Each kept index and its score, in order."""
    dets, keep = soft_nms(torch.tensor(boxes), torch.tensor(scores), *settings, **options)
    torch.testing.assert_close(dets[:, :4], torch.tensor(boxes)[keep], equal_nan=True)
    return keep.tolist(), pytest.approx(dets[:, 4].tolist(), nan_ok=True)


def test_the_methods_and_an_iou_at_the_threshold():
    scores = [0.9, 0.8, 0.45]
    assert kept(BOXES, scores, 0.5, method="naive") == ([0, 2], [0.9, 0.45])
    assert kept(BOXES, scores, 0.5) == ([0, 2, 1], [0.9, 0.45, 0.4])
    assert kept(BOXES, scores, 0.51) == ([0, 1, 2], scores)
    assert kept(BOXES, scores, 0.51, offset=1) == ([0, 2, 1], [0.9, 0.45, 0.8 * 0.4])
    assert kept(BOXES, scores, 0.9, 0.25, 0, "gaussian") == ([0, 2, 1], [0.9, 0.45, 0.8 / math.e])


def test_the_best_box_stays_however_low_its_score():
    assert kept(BOXES, [0.1, 0.3, 0.2], min_score=0.5) == ([1], [0.3])


def test_ties_go_by_index_and_nan_last():
    assert kept(BOXES, [0.5, 0.5, 0.5]) == ([0, 2, 1], [0.5, 0.5, 0.25])
    assert kept(BOXES, [math.nan, 0.5, 0.6]) == ([2, 1, 0], [0.6, 0.5, math.nan])


@pytest.mark.parametrize("box", [[1, 1, 1, 1], [4, 2, 0, 0], [0, 0, math.inf, 2], [math.nan] * 4])
def test_a_broken_box_overlaps_nothing(box):
    scores = [0.9, 0.8, 0.7]
    assert kept([box, BOXES[0], box], scores, method="gaussian") == ([0, 1, 2], scores)


def test_the_naive_method_is_nms(device):
    boxes, scores = Draw(torch.float32, device).horizontal_boxes(200), torch.rand(200) + 0.1
    torch.testing.assert_close(
        soft_nms(boxes, scores, 0.2, method="naive"), nms(boxes, scores, 0.2)
    )


def test_a_large_call_is_checked_on_its_best_boxes(device):
    boxes, calls = Draw(torch.float32, device).horizontal_boxes(400), []
    with observing(calls.append):
        soft_nms(boxes, torch.rand(400), method="gaussian", idxs=torch.arange(400) % 2)
    ((spec, args, (keep, scores)),) = [(call.spec, call.args, call.outputs) for call in calls]
    assert check(spec, args, (keep, scores)).passed
    assert not check(spec, args, (keep[1:], scores[1:])).passed


def test_batched():
    boxes, scores, labels = torch.tensor(BOXES), torch.tensor([0.9, 0.8, 0.45]), torch.arange(3)

    def lowered(**settings):
        config = {"type": "soft_nms", "iou_threshold": 0.5, "split_thr": 2, **settings}
        dets, keep = batched_nms(boxes, scores, labels, config)
        return keep.tolist(), pytest.approx(dets[:, 4].tolist())

    assert lowered() == ([0, 1, 2], [0.9, 0.8, 0.45])
    assert lowered(class_agnostic=True) == ([0, 2, 1], [0.9, 0.45, 0.4])
    assert lowered(max_num=1) == ([0], [0.9])
    assert lowered(min_score=0.85) == ([0], [0.9])
    with pytest.raises(ValueError, match=r"'soft_nms' may have .*got .*'clockwise'"):
        lowered(clockwise=True)


@pytest.mark.parametrize(
    "setting",
    [
        {"method": "hard"},
        {"sigma": 0},
        {"min_score": math.nan},
        {"offset": 2},
        {"iou_threshold": -1},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=f"soft_nms: {next(iter(setting))} must be"):
        kept(BOXES, [0.9, 0.8, 0.7], **{"method": "gaussian", **setting})
