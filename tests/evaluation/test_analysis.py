"""The analysis of errors, against cases that are worked out on paper."""

import math

import numpy as np
import pytest

from mmext.evaluation import Detections, GroundTruth, analyse_errors, score_detections
from mmext.evaluation.angle_error import angle_errors
from mmext.evaluation.average_precision import iou_thresholds
from mmext.evaluation.outcomes import FALSE_ALARMS, MISSES, MatchOutcome
from mmext.utils import UserError


def box(x, w=40, h=10, degrees=0):
    return [x, 50, w, h, math.radians(degrees)]


def image(detections, objects, ignored=()):
    """Detections are (box, label, score), and objects are (box, label)."""

    def columns(rows):
        boxes = np.array([row[0] for row in rows], np.float32).reshape(-1, 5)
        return boxes, np.array([row[1] for row in rows], np.int64)

    found = Detections(*columns(detections), np.array([row[2] for row in detections], np.float32))
    return found, GroundTruth(*columns(objects), np.isin(range(len(objects)), ignored))


def words(outcomes):
    return [MatchOutcome(value).words for value in outcomes]


def one_of_each():
    """Seven objects, 100 px apart. The last is difficult."""
    detections = [
        (box(102), 0, 0.8),  # A second box on the first object.
        (box(100), 0, 0.9),
        (box(200), 1, 0.7),
        (box(320), 0, 0.7),  # An IoU of 1/3.
        (box(400), 0, 0.2),
        (box(536), 0, 0.6),  # An IoU of 1/19.
        (box(600), 1, 0.6),
        (box(700), 0, 0.95),
    ]
    labels = [0, 0, 0, 0, 0, 1, 0]
    return image(detections, [(box(100 + 100 * i), x) for i, x in enumerate(labels)], [6])


def test_each_kind_of_mistake():
    images = [image([], [(box(100), 1)]), one_of_each(), image([], [])]
    analysis = analyse_errors(images, 2, score_thr=0.6)
    found, objects = analysis.outcomes[1]
    assert words(found) == [
        *("duplicate", "hit", "wrong class", "poor box"),
        *("low score", "background", "hit", "ignored"),
    ]
    assert words(objects) == [
        *("hit", "wrong class", "poor box", "low score"),
        *("unseen", "hit", "ignored"),
    ]
    assert analysis.detections[:, FALSE_ALARMS].tolist() == [[0, 1, 1, 1], [1, 0, 0, 0]]
    assert analysis.objects[:, MISSES].tolist() == [[1, 1, 1, 0, 1], [0, 0, 0, 0, 1]]
    assert analysis.confusions == {(0, 1): 1}
    assert analysis.worst_images(5) == [(1, 4, 4), (0, 1, 0)]
    assert analysis.worst_images(1) == [(1, 4, 4)]


def test_an_object_is_unseen_only_if_nothing_came_near():
    detections = [
        (box(120), 0, 0.2),  # An IoU of 1/3.
        (box(200), 1, 0.2),
        (box(300), 0, 0.9),  # Also an IoU of 1/3 with the next object.
        (box(436), 0, 0.2),  # An IoU of 1/19.
    ]
    objects = [(box(x), 0) for x in (100, 200, 300, 320, 400)]
    [(_, outcomes)] = analyse_errors([image(detections, objects)], 2, score_thr=0.5).outcomes
    assert words(outcomes) == ["near miss", "near miss", "hit", "near miss", "unseen"]


def test_the_threshold_of_the_best_f1():
    # Of 6 objects, 1 is found with no false alarm at 0.9 (F1 2/7), 2 with 4 at 0.6 (4/12), and 3
    # with 4 at 0.2 (6/13).
    analysis = analyse_errors([one_of_each()], 2)
    assert analysis.score_thr == 0.2
    assert [one.best_threshold() for one in analysis.class_tradeoffs] == [0.2, 0.6]
    assert analysis.tradeoff.hits[[0, 200, 201, 600, 900, 901]].tolist() == [3, 3, 2, 2, 1, 0]
    assert analysis.tradeoff.false_alarms[[0, 600, 700, 701, 801]].tolist() == [4, 4, 3, 1, 0]


def test_a_model_with_swapped_classes_shows_them():
    analysis = analyse_errors([image([(box(0), 1, 0.01)], [(box(0), 0)])], 2)
    assert (analysis.score_thr, analysis.confusions) == (0, {(0, 1): 1})


@pytest.mark.parametrize(
    ("first", "second", "degrees", "square"),
    [
        ((40, 10, 10), (40, 10, 3), 7, False),
        ((40, 10, 89), (40, 10, -89), 2, False),
        ((40, 10, 5 + 720), (40, 10, -180), 5, False),
        ((10, 40, 93), (40, 10, 0), 3, False),
        ((10, 40, 0), (40, 10, 0), 90, False),
        ((40, 10, 134), (10, 40, 46), 2, False),
        ((20, 20, 90), (20, 20, 0), 0, True),
        ((20, 21, 4), (21, 20, 0), 4, True),
        ((20, 20, 80), (40, 10, 0), 10, True),
        ((40, 10, 50), (20, 20, 0), 40, True),
        ((25, 20, 80), (25, 20, 0), 80, False),
    ],
)
def test_angle_errors(first, second, degrees, square):
    errors, near_square = angle_errors(np.array([box(0, *first)]), np.array([box(0, *second)]))
    assert (errors[0], near_square[0]) == (pytest.approx(degrees, abs=1e-9), square)


def test_angles_include_the_boxes_that_are_too_far_turned_to_be_hits():
    detections = [
        (box(100, degrees=60), 0, 0.9),  # The object's hit is measured, and not this.
        (box(100, degrees=5), 0, 0.8),
        (box(200, 10, 40, -20), 0, 0.7),
        (box(200, degrees=50), 0, 0.6),
        (box(300, 12, 4, 30), 0, 0.9),  # Too small at any angle.
        (box(400, degrees=3), 0, 0.1),
        (box(500, degrees=80), 0, 0.9),  # On a difficult object.
    ]
    objects = [(box(x), 0) for x in range(100, 600, 100)]
    angles = analyse_errors([image(detections, objects, [4])], 1, score_thr=0.5).angles
    assert angles.degrees == pytest.approx([5, 70], abs=1e-4)


def test_ap_by_size():
    objects = [(box(100, 30, 30), 0), (box(200, 20, 20), 0), (box(300, 64, 16), 0)]
    detections = [
        (box(500, 50, 50), 0, 0.9),  # A medium false alarm.
        (box(100, 34, 34), 0, 0.8),  # Medium itself, but its object is small.
        (box(600, 8, 8), 0, 0.75),
        (box(300, 64, 16), 0, 0.7),  # Exactly 32 x 32 in area, so medium.
    ]
    by_size = analyse_errors([image(detections, objects)], 1, eval_mode="area").by_size
    assert [score.objects for [score] in by_size.values()] == [0, 2, 1, 0]
    assert by_size["small"][0].precision.tolist() == [1]
    assert by_size["medium"][0].precision.tolist() == [0, 0.5]
    assert (by_size["small"][0].ap, by_size["medium"][0].ap) == (0.5, 0.5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(5))
def test_the_counts_are_those_of_the_metric(seed):
    rng = np.random.default_rng(seed)
    images = []
    for count in 20, 0, 30:
        boxes = rng.uniform((0, 0, 5, 5, -4), (200, 200, 120, 60, 4), (40, 5)).astype(np.float32)
        noisy = boxes[rng.integers(40, size=90)] + rng.normal(0, (2, 2, 1, 1, 0.1), (90, 5))
        noisy[[0, 1, 2], [0, 2, 4]] = np.nan, np.inf, np.inf
        scores = np.append(np.nan, rng.random(89).round(1))[rng.permutation(90)]
        truth = GroundTruth(boxes[:count], rng.integers(2, size=count), rng.random(count) < 0.2)
        images.append((Detections(noisy, rng.integers(3, size=90), scores), truth))
    analysis = analyse_errors(images, 3, 0.6)
    [scores] = score_detections(images, 3, [0.6])
    np.testing.assert_array_equal([s.ap for s in analysis.scores], [s.ap for s in scores])
    for label, score in enumerate(scores[:2]):
        hits = analysis.objects[label, MatchOutcome.HIT]
        alarms = analysis.detections[label, FALSE_ALARMS].sum()
        assert hits == analysis.detections[label, MatchOutcome.HIT] > 0
        assert hits + analysis.objects[label, MISSES].sum() == score.objects
        assert score.recall[hits + alarms - 1] == hits / score.objects
        assert sum(row[label].objects for row in analysis.by_size.values()) == score.objects
    assert np.isfinite(analysis.angles.degrees).all()


def test_ranges_of_thresholds():
    assert iou_thresholds("0.5:0.95") == [0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95]
    assert iou_thresholds(".25:.3") == iou_thresholds(np.array([0.25, 0.3])) == [0.25, 0.3]
    for text in "coco", "0.95:0.5", "0.5:0.93", "50:95", "0.5:0.05:0.95", "0.0:0.5", "0.5:1.5":
        with pytest.raises(UserError, match="iou_thrs must be"):
            score_detections([one_of_each()], 2, text)
