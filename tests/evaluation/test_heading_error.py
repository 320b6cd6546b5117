import math

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from mmext.evaluation import DOTAMetric
from mmext.visualization import RotatedVisualizer


def sample(found, truth, heading_labels=(0,), name="a"):
    """Each object is ``(x, degrees, label)``."""

    def instances(rows, **meta):
        boxes = torch.tensor([[x, 50, 20, 40, math.radians(turn)] for x, turn, _ in rows])
        labels = torch.tensor([row[2] for row in rows], dtype=torch.long)
        return InstanceData(metainfo=meta, bboxes=boxes.reshape(-1, 5), labels=labels)

    predicted = instances(found, **({"heading_labels": heading_labels} if heading_labels else {}))
    predicted.scores = torch.linspace(0.9, 0.5, len(found))
    return DetDataSample(
        metainfo={"img_id": name}, gt_instances=instances(truth), pred_instances=predicted
    )


def evaluate(*samples, **options):
    metric = DOTAMetric(**options)
    metric.dataset_meta = {"classes": ("ship", "tank")}
    metric.process(None, [one.to_dict() for one in samples])
    return {key.removeprefix("dota/"): x for key, x in metric.evaluate(len(samples)).items()}


FOUND = [(200, 7, 1), (100, 182, 0), (50, 355, 0), (300, 90, 0), (50, 175, 0)]
TRUTH = [(50, 5, 0), (100, 2, 0), (200, 187, 1), (400, 0, 0)]


def test_only_the_hits_of_classes_with_a_heading_count():
    images = [(FOUND, TRUTH), ([], []), ([(50, 270, 0)], [(50, -95, 0)])]
    metrics = evaluate(*(sample(*image) for image in images))
    plain = evaluate(*(sample(*image, heading_labels=None) for image in images))
    assert {key: metrics.pop(key) for key in plain} == plain
    figures = {"heading_acc20": 2 / 3, "heading_error": (180 + 10 + 5) / 3}
    assert metrics == pytest.approx(figures | {f"ship_{key}": x for key, x in figures.items()})


def test_without_hits_there_is_no_figure():
    assert not [key for key in evaluate(sample([], TRUTH)) if "heading" in key]


def test_a_merged_submission_starts_at_the_front_left(tmp_path):
    tile = sample([(50, 180, 0)], [], name="P1__1024__100___0")
    evaluate(tile, out_dir=str(tmp_path), merge_patches=True, format_only=True)
    corners = [*map(float, (tmp_path / "Task1_ship.txt").read_text().split()[2:])]
    assert corners == [160, 70, 140, 70, 140, 30, 160, 30]


@pytest.mark.parametrize("panel", ["draw_gt", "draw_pred"])
def test_an_arrow_is_drawn_from_the_centre_to_the_front(panel):
    def picture(heading_labels):
        objects = [(50, 90, 0), (150, 90, 1)]
        visualizer = RotatedVisualizer(min_size=1)
        shown = {"draw_gt": False, "draw_pred": False, panel: True}
        image = np.zeros((100, 200, 3), np.uint8)
        visualizer.add_datasample("a", image, sample(objects, objects, heading_labels), **shown)
        return visualizer.get_image()

    changed = np.flatnonzero((picture((0,)) != picture(None)).any(axis=(0, 2)))
    assert [changed.min(), changed.max()] == pytest.approx([48, 72], abs=3)
