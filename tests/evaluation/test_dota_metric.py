import zipfile

import numpy as np
import pytest
import torch
from mmengine.evaluator import Evaluator
from mmengine.structures import BaseDataElement, InstanceData

from mmext.evaluation import Detections, DOTAMetric
from mmext.evaluation.submission import submission_names, write_submission
from mmext.structures import RotatedBoxes
from mmext.utils import UserError

CLASSES = ("car", "ship", "../big plane")
A, B = [30, 20, 40, 10, 0], [130, 20, 40, 10, 0]


def instances(boxes, labels, wrap=RotatedBoxes, **more):
    boxes = wrap(torch.tensor(boxes, dtype=torch.float32).reshape(-1, 5))
    return InstanceData(bboxes=boxes, labels=torch.tensor(labels, dtype=torch.long), **more)


def sample(boxes, labels, truth=None, ignored=None, name="P1", wrap=torch.clone):
    scores = 0.75 - 0.125 * torch.arange(len(labels), dtype=torch.bfloat16)
    return BaseDataElement(
        metainfo={"img_id": name},
        pred_instances=instances(boxes, labels, wrap, scores=scores),
        gt_instances=InstanceData() if truth is None else truth,
        ignored_instances=InstanceData() if ignored is None else ignored,
    )


def evaluate(samples, classes=CLASSES, **options):
    evaluator = Evaluator(DOTAMetric(**options))
    evaluator.dataset_meta = {"classes": classes}
    evaluator.process(samples)
    return evaluator.evaluate(len(samples))


@pytest.fixture
def logged(monkeypatch):
    messages = []
    for module in ("mmext.evaluation.dota_metric", "mmext.datasets.messages"):
        monkeypatch.setattr(f"{module}.print_log", lambda text, **_: messages.append(text))
    return messages


@pytest.mark.parametrize("wrap", [torch.clone, RotatedBoxes])
def test_metrics_and_table(wrap, logged):
    samples = [
        # Only a difficult object: detecting it is no false alarm.
        sample([A], [0], instances([], []), instances([A], [0]), wrap=wrap),
        # The ship's IoU is 0.6, and the third class has no objects.
        sample([A, [140, 20, 40, 10, 0], A], [0, 1, 2], instances([A, B], [0, 1]), wrap=wrap),
        sample([], [], instances([], []), wrap=wrap),
    ]
    assert evaluate(samples, iou_thrs=[0.55, 0.75]) == {
        "dota/mAP": 0.75,
        "dota/AP55": 1,
        "dota/AP75": 0.5,
        "dota/car_AP55": 1,
        "dota/ship_AP55": 1,
        "dota/car_AP75": 1,
        "dota/ship_AP75": 0,
    }
    assert logged[0].splitlines()[3].split() == ["ship", "1", "1", "1.000", "1.000", "0.000"]


def test_no_detections_score_zero():
    metrics = evaluate([sample([], [], instances([A], [0]))])
    assert metrics == {"dota/mAP": 0, "dota/AP50": 0, "dota/car_AP50": 0}


def test_unlabelled_data_is_written_and_not_scored(tmp_path, logged):
    assert evaluate([sample([A, [float("nan")] * 5], [2, 0])], out_dir=str(tmp_path)) == {}
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "Task1_car.txt": "",
        "Task1_ship.txt": "",
        "Task1_..-big-plane.txt": "P1 0.750000 10.00 15.00 50.00 15.00 50.00 25.00 10.00 25.00\n",
    }
    assert "1 detection(s) with a NaN" in logged[0]
    assert "nothing to score" in logged[-1]


def test_labelled_data_is_scored_too_unless_format_only(tmp_path):
    samples = [sample([A], [0], instances([A], [0]))]
    assert evaluate(samples, out_dir=str(tmp_path), format_only=True) == {}
    assert (tmp_path / "Task1_car.txt").read_text().startswith("P1 0.75")
    assert evaluate(samples, out_dir=str(tmp_path))["dota/mAP"] == 1


def test_an_object_on_several_tiles_is_written_once(tmp_path):
    samples = [
        sample([[900, 20, 40, 10, 0]] * 2, [1, 0], name="P__1__1024__0___0"),
        sample([[76, 20, 40, 10, 0]], [0], name="P__1__1024__824___0"),
        sample([[50, 5, 20, 5, 0]], [0], name="P__1__0.5__400___5"),
        sample([], [], name="P2__1024__0___0"),
    ]
    evaluate(samples, out_dir=str(tmp_path), merge_patches=True)
    line = b"P__1 0.750000 880.00 15.00 920.00 15.00 920.00 25.00 880.00 25.00\n"
    with zipfile.ZipFile(tmp_path / "Task1.zip") as packed:
        assert packed.read("Task1_car.txt") == packed.read("Task1_ship.txt") == line


def test_mistakes_get_a_message(tmp_path):
    out = str(tmp_path)
    with pytest.raises(UserError, match="no ground truth to score"):
        evaluate([sample([A], [0])])
    with pytest.raises(UserError, match="num_classes"):
        evaluate([sample([A], [3])])
    with pytest.raises(UserError, match=r"\[N, 5\]"):
        evaluate([sample([A], [0], wrap=lambda boxes: boxes[:, :3])])
    with pytest.raises(UserError, match="box_type='hbox'"):
        evaluate([sample([A], [0], instances([A], [0]), wrap=lambda boxes: boxes[:, :4])])
    with pytest.raises(UserError, match="merge_patches needs tiles"):
        evaluate([sample([A], [0])], out_dir=out, merge_patches=True)
    with pytest.raises(UserError, match="would both be written"):
        evaluate([sample([A], [0])], classes=("a/b", "a:b"), out_dir=out)
    for name, value in {"format_only": True, "iou_thrs": 50, "eval_mode": "voc"}.items():
        with pytest.raises(UserError, match=name):
            DOTAMetric(**{name: value})


@pytest.mark.parametrize("as_tensor", [False, True])
def test_horizontal_boxes_are_scored(as_tensor):
    def upright(boxes):
        boxes = RotatedBoxes(boxes).convert_to("hbox")
        return boxes.tensor if as_tensor else boxes

    # The ship's IoU is 0.6.
    found = [A, [140, 20, 40, 10, 0]]
    samples = [
        sample(found, [0, 1], instances([A, B], [0, 1], upright), wrap=upright),
        sample([], [], instances([], [], upright), instances([A], [0], upright), wrap=upright),
    ]
    metrics = evaluate(samples, iou_thrs=[0.55, 0.65])
    assert (metrics["dota/AP55"], metrics["dota/car_AP65"], metrics["dota/ship_AP65"]) == (1, 1, 0)


def test_class_names_that_are_too_long_for_a_file(tmp_path):
    classes = ["船" * 100, "船" * 99 + "车", "船" * 81 + "ab"]
    found = Detections(np.array([[50, 30, 40, 10, 0]]), np.array([1]), np.array([0.9]))
    write_submission(tmp_path, [("a", found)], classes, archive=True)
    files = [tmp_path / name for name in submission_names(classes)]
    assert [bool(file.read_text()) for file in files] == [False, True, False]
    assert files[2].name == f"Task1_{classes[2]}.txt"  # It just fits.
