"""The metric beside the installed MMRotate's, on the same samples."""

import importlib.util
from multiprocessing import dummy

import numpy as np
import pytest

from mmext.compat import mend
from tests.evaluation.test_dota_metric import evaluate, instances, sample

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("mmrotate") is None, reason="MMRotate is not installed"
)

# The fourth has no objects, and the fifth only difficult ones.
CLASSES = ("a", "b", "c", "d", "e")
THRESHOLDS = [0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95]


def scenes(only_difficult):
    """Crowded images as (boxes, labels, difficult, detections, their labels, their scores)."""
    rng = np.random.default_rng(0)
    # MMRotate ranks equal scores in no set order.
    scores = rng.permutation(12 * 60).reshape(12, 60).astype(np.float32) / (12 * 60)
    for index in range(12):
        boxes = rng.uniform((0, 0, 20, 10, -2), (150, 150, 50, 25, 2), (25, 5))
        labels = rng.choice([0, 1, 2, 4], 25)
        difficult = (rng.random(25) < 0.25) | (labels == 4) | (only_difficult and index < 3)
        picks = rng.integers(25, size=0 if index == 5 else 60)
        noise = rng.normal(0, (2, 2, 2, 1, 0.1), (len(picks), 5)) * rng.random((len(picks), 1))
        given = np.where(rng.random(len(picks)) < 0.1, rng.integers(5), labels[picks])
        objects = slice(0 if index == 4 else None)
        yield (
            *(part[objects] for part in (boxes.astype(np.float32), labels, difficult)),
            (boxes[picks] + noise).astype(np.float32),
            given,
            scores[index, : len(picks)],
        )


def ours(images, **options):
    samples = []
    for boxes, labels, difficult, found, given, scores in images:
        parts = [instances(boxes[part], labels[part]) for part in (~difficult, difficult)]
        samples.append(sample(found, given, *parts))
        samples[-1].pred_instances.scores = samples[-1].pred_instances.bboxes.new_tensor(scores)
    return evaluate(samples, CLASSES, **options)


@pytest.fixture
def theirs(monkeypatch):
    mend()
    from mmrotate.evaluation.functional import mean_ap

    def score(images, iou_thr, mode="11points"):
        found = [
            [np.column_stack([boxes, scores])[given == label] for label in range(len(CLASSES))]
            for *_, boxes, given, scores in images
        ]
        truth = [
            {"bboxes": boxes[~difficult], "labels": labels[~difficult]}
            | {"bboxes_ignore": boxes[difficult], "labels_ignore": labels[difficult]}
            for boxes, labels, difficult, *_ in images
        ]
        options = {"iou_thr": iou_thr, "use_07_metric": mode == "11points", "logger": "silent"}
        return mean_ap.eval_rbbox_map(found, truth, nproc=1, **options)

    # Threads for its workers, since each new process would import torch.
    monkeypatch.setattr(mean_ap, "get_context", lambda _: dummy)
    return score


@pytest.mark.parametrize("mode", ["11points", "area"])
@pytest.mark.parametrize("only_difficult", [False, True])
def test_every_ap_equals_mmrotates(theirs, mode, only_difficult):
    images = list(scenes(only_difficult))
    expected, means = {}, []
    for threshold in THRESHOLDS:
        mean, classes = theirs(images, threshold, mode)
        key = f"AP{round(100 * threshold)}"
        means.append(mean)
        expected[f"dota/{key}"] = mean
        for name, one in zip(CLASSES, classes, strict=True):
            if one["num_gts"]:
                expected[f"dota/{name}_{key}"] = one["ap"]
    expected["dota/mAP"] = np.mean(means)
    assert 0.9 > means[0] > means[5] > means[9] > 0
    found = ours(images, iou_thrs="0.5:0.95", eval_mode=mode, like_mmrotate=only_difficult)
    assert found == pytest.approx(expected, abs=1e-6)


def test_the_default_spares_detections_in_images_of_only_difficult_objects(theirs):
    images = list(scenes(only_difficult=True))
    assert ours(images)["dota/mAP"] > theirs(images, 0.5)[0] + 0.02


@pytest.mark.parametrize(("width", "ap"), [(16, 1), (15.99, 0)])
def test_an_iou_of_exactly_the_threshold_is_a_match_as_in_mmrotate(theirs, width, ap):
    truth, found = (np.array([[64, 64, w, 8, 0]], np.float32) for w in (32, width))
    label = np.zeros(1, np.int64)
    images = [(truth, label, np.zeros(1, bool), found, label, np.ones(1, np.float32))]
    assert ours(images)["dota/mAP"] == pytest.approx(ap)
    assert theirs(images, 0.5)[0] == pytest.approx(ap)
