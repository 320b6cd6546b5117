import numpy as np
import pytest
import torch
from shapely import affinity, box

from mmext import ops
from mmext.evaluation import Detections, GroundTruth, matching, score_detections


def polygon(cx, cy, w, h, angle):
    upright = box(cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2)
    return affinity.rotate(upright, angle, use_radians=True)


def slow_ap(images, label, threshold, mode):
    """The PASCAL VOC procedure, one detection at a time, on shapely."""
    queue = [
        (score, index, polygon(*values))
        for index, (found, _) in enumerate(images)
        for values, own, score in zip(found.boxes, found.labels, found.scores, strict=True)
        if own == label
    ]
    total = sum(((truth.labels == label) & ~truth.ignored).sum() for _, truth in images)
    taken, alarms, curve = set(), 0, []
    for _, index, shape in sorted(queue, key=lambda entry: -entry[0]):
        truth = images[index][1]
        others = {i: polygon(*truth.boxes[i]) for i in np.flatnonzero(truth.labels == label)}
        ious = {i: (shape & other).area / (shape | other).area for i, other in others.items()}
        best = max(ious, key=ious.get, default=None)
        matched = best is not None and ious[best] >= threshold
        if matched and truth.ignored[best]:
            continue
        if matched and (index, best) not in taken:
            taken.add((index, best))
        else:
            alarms += 1
        curve.append((len(taken) / total, len(taken) / (len(taken) + alarms)))
    levels = np.arange(0, 1.1, 0.1) if mode == "11points" else np.arange(1, total + 1) / total
    return np.mean([max((p for r, p in curve if r >= level), default=0) for level in levels])


@pytest.mark.parametrize("mode", ["11points", "area"])
def test_scores_equal_a_plain_loop(mode, monkeypatch):
    monkeypatch.setattr(matching, "_MAX_PAIRS", 40)
    rng = np.random.default_rng(0)
    images = []
    for count in (8, 0, 12, 5, 9, 10):
        boxes = rng.uniform((0, 0, 20, 10, -2), (60, 60, 40, 20, 2), (count + 2, 5))
        labels = rng.integers(2, size=count + 2)
        picks = rng.integers(count + 2, size=0 if count == 5 else 20)
        noisy = boxes[picks] + rng.normal(0, (1.5, 1.5, 1, 1, 0.08), (len(picks), 5))
        images.append(
            (
                Detections(noisy, labels[picks], rng.random(len(picks)).round(1)),
                GroundTruth(boxes[:count], labels[:count], rng.random(count) < 0.25),
            )
        )
    for threshold, row in zip(
        (0.5, 0.75), score_detections(images, 3, (0.5, 0.75), mode), strict=True
    ):
        for label in range(2):
            assert 0.05 < row[label].ap < 0.95
            assert row[label].ap == pytest.approx(slow_ap(images, label, threshold, mode))
        assert np.isnan(row[2].ap)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e9])
@pytest.mark.parametrize("limit", [1, 10**6])
def test_pruning_loses_no_match(scale, limit, monkeypatch):
    monkeypatch.setattr(matching, "_MAX_PAIRS", limit)
    rng = np.random.default_rng(0)
    images, overlaps, targets = [], [], []
    for image in range(3):
        boxes = rng.uniform((-150, -50, 1, 1, -2), (150, 50, 90, 30, 2), (100, 5))
        boxes = (boxes * [scale, scale, scale, scale, 1]).astype(np.float32)
        labels = rng.integers(2, size=100)
        # Equal objects, of which the first must win, and boxes that overlap nothing.
        boxes[20:30], labels[20:30] = boxes[10:20], labels[10:20]
        boxes[[0, 1, 2, 3, 4, 40, 41, 42], [0, 2, 0, 3, 2, 0, 2, 0]] = [
            *(np.nan, np.nan, -np.inf, -5, np.inf if image else 0),
            *(np.nan, np.inf, np.inf),
        ]
        found = Detections(boxes[40:], labels[40:], np.ones(60))
        images.append((found, GroundTruth(boxes[:40], labels[:40], np.zeros(40, bool))))
        iou = ops.box_iou_rotated(torch.tensor(boxes[40:]), torch.tensor(boxes[:40])).numpy()
        iou *= labels[40:, None] == labels[:40]
        overlaps.extend(iou.max(axis=1))
        targets.extend(iou.argmax(axis=1) + 40 * image)
    found_overlaps, found_targets = matching.best_matches(images)
    touching = np.array(overlaps) > 0
    assert 90 < touching.sum() < 171
    np.testing.assert_allclose(found_overlaps, overlaps, rtol=0, atol=1e-6)
    assert found_targets[touching].tolist() == np.array(targets)[touching].tolist()


def test_no_detections_and_no_objects():
    boxes, labels = np.array([[0, 0, 9, 5, 0.0]]), np.zeros(1, int)
    for found, objects in [(0, 1), (1, 0), (0, 0)]:
        detections = Detections(boxes[:found], labels[:found], np.ones(found))
        truth = GroundTruth(boxes[:objects], labels[:objects], np.zeros(objects, bool))
        [[score]] = score_detections([(detections, truth)], 1)
        assert (score.detections, score.objects) == (found, objects)
        assert score.ap == 0 if objects else np.isnan(score.ap)


def test_a_curve_worked_out_on_paper():
    first, second, difficult, nothing = ([x, 0, 20, 10, 0.3] for x in (0, 50, 100, 150))
    truth = GroundTruth(np.array([first, second, difficult]), np.zeros(3, int), np.arange(3) == 2)
    boxes = np.array([difficult, first, first, difficult, nothing, second, [np.nan] * 5])
    found = Detections(boxes, np.zeros(7, int), np.array([9, 8, 7, 6, 5, 4, np.nan]))
    [[score]] = score_detections([(found, truth)], 1)
    assert (score.objects, score.detections) == (2, 7)
    assert score.recall.tolist() == [0.5, 0.5, 0.5, 1, 1]
    assert score.precision.tolist() == [1, 1 / 2, 1 / 3, 2 / 4, 2 / 5]
    assert score.ap == pytest.approx((6 + 5 * 0.5) / 11)
    assert score_detections([(found, truth)], 1, eval_mode="area")[0][0].ap == 0.75
