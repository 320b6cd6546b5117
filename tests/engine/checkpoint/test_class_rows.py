"""Each kind of head gives the same detections, by name, once its rows have been moved."""

import copy
from types import SimpleNamespace

import mmengine
import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.registry import MODELS, DefaultScope

from mmext.compat import mend
from mmext.engine.checkpoint import classes
from mmext.engine.checkpoint.fit import load_into_model
from mmext.utils import UserError

OLD = ("car", "ship", "plane", "truck")
TEST = dict(nms_pre=10**6, min_bbox_size=0, score_thr=-1, max_per_img=10**6, conf_thr=-1)
DENSE = dict(in_channels=4, feat_channels=4, stacked_convs=1)
ROI = dict(in_channels=4, roi_feat_size=1, fc_out_channels=4)
# With four anchors, four classes and four numbers to a box, shapes alone cannot tell the layout.
ANCHORS = dict(type="AnchorGenerator", scales=[1, 2], ratios=[1, 2], strides=[8])
HEADS = {
    "sigmoid, four anchors": dict(type="RetinaHead", anchor_generator=ANCHORS, **DENSE),
    "softmax, anchors by level": dict(
        type="SSDHead",
        in_channels=(4, 4),
        anchor_generator=dict(
            type="SSDAnchorGenerator",
            strides=[8, 16],
            ratios=[[2], [2, 3]],
            min_sizes=[8, 16],
            max_sizes=[16, 32],
        ),
    ),
    "no anchors": dict(type="FCOSHead", strides=[8], norm_cfg=None, **DENSE),
    "box before classes": dict(type="YOLOV3Head", in_channels=[4] * 3, out_channels=[4] * 3),
    "boxes by class": dict(type="Shared2FCBBoxHead", **ROI),
    "seesaw": dict(
        type="Shared2FCBBoxHead", loss_cls=dict(type="SeesawLoss", num_classes=None), **ROI
    ),
    "oriented boxes by class": dict(
        type="mmext.RotatedBBoxHead",
        bbox_coder=dict(type="mmext.DeltaXYWHTRBBoxCoder"),
        reg_class_agnostic=False,
        **ROI,
    ),
}


class Heads(torch.nn.Module):
    """A list of heads, as a cascade has."""

    def __init__(self, heads):
        super().__init__()
        self.heads = torch.nn.ModuleList(MODELS.build(head) for head in heads)


class Unknown(torch.nn.Linear):
    def __init__(self, num_classes):
        super().__init__(2, 3 * num_classes)
        self.num_classes = num_classes


@pytest.fixture(autouse=True)
def warnings(monkeypatch):
    mend()
    monkeypatch.setattr(classes, "warn", (said := []).append)
    with DefaultScope.overwrite_default_scope("mmdet"):
        yield said


def build(head, count):
    head = {**copy.deepcopy(head), "num_classes": count}
    if "loss_cls" in head:
        head["loss_cls"]["num_classes"] = count
    settings = ConfigDict(type=Heads, heads=[head, copy.deepcopy(head)])
    model = MODELS.build(copy.deepcopy(settings)).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return model, settings


def load(source, head, names, purpose, with_config=True):
    model, settings = build(head, len(names))
    checkpoint = {"state_dict": source.state_dict(), "meta": {"dataset_meta": {"classes": OLD}}}
    dataset = SimpleNamespace(metainfo={"classes": names})
    classes.match_classes(checkpoint, model, settings if with_config else None, dataset, purpose)
    load_into_model(model, checkpoint, fine_tuning=purpose == "fine-tuning")
    return model


@torch.no_grad()
def detections(model, names, monkeypatch):
    """Each class's boxes and scores, through the head's own decoding, with no NMS."""
    head, x = model.heads[1], torch.linspace(-1, 1, 16).view(1, 4, 2, 2)
    meta = {"img_shape": (64, 64), "scale_factor": (1, 1)}
    if hasattr(head, "fc_cls"):
        size = head.bbox_coder.encode_size
        scores, deltas = head(x.view(4, 4, 1, 1))
        if head.custom_cls_channels:
            scores = head.loss_cls.get_activation(scores)
        # Both MMDetection and mmext take a RoI's deltas in this shape.
        deltas = deltas.view(4, len(names), size)
        return {n: torch.cat([scores[:, [i, -1]], deltas[:, i]], 1) for i, n in enumerate(names)}
    monkeypatch.setattr(head, "_bbox_post_process", lambda results, **_: results)
    outputs = head([x] * head.prior_generator.num_levels)
    options = dict(batch_img_metas=[meta], cfg=ConfigDict(TEST), with_nms=False)
    found = head.predict_by_feat(*outputs, **options)[0]
    table = torch.cat([found.scores[:, None], found.bboxes], 1)
    return {n: table[found.labels == i].sort(0).values for i, n in enumerate(names)}


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_another_order_detects_the_same(head, warnings, monkeypatch):
    torch.manual_seed(0)
    source, names = build(head, 4)[0], sorted(OLD, reverse=True)
    expected = detections(source, OLD, monkeypatch)
    assert all(len(rows) for rows in expected.values())
    found = detections(load(source, head, names, "testing"), names, monkeypatch)
    torch.testing.assert_close(found, expected)
    assert not warnings


@pytest.mark.parametrize("names", [("plane", "bus", "Car"), ("bus", *OLD), ("truck",)])
@pytest.mark.parametrize("kind", ["sigmoid, four anchors", "box before classes", "boxes by class"])
def test_fine_tuning_keeps_the_classes_that_remain(kind, names, warnings, monkeypatch):
    torch.manual_seed(0)
    source = build(HEADS[kind], 4)[0]
    expected = detections(source, OLD, monkeypatch)
    found = detections(load(source, HEADS[kind], names, "fine-tuning"), names, monkeypatch)
    if "bus" in names:
        new = found.pop("bus")
        assert not any(torch.allclose(new, rows) for rows in expected.values())
    torch.testing.assert_close(found, {name: expected[name.lower()] for name in found})
    [warning] = warnings
    assert ("Only the data set has 'bus'." in warning) == ("bus" in names)
    assert ("Only the checkpoint has" in warning) == (len(names) < 4)


@pytest.mark.parametrize("purpose", ["testing", "fine-tuning", "resuming"])
def test_a_renamed_class_keeps_its_place(purpose, warnings):
    head = HEADS["no anchors"]
    source = build(head, 4)[0]
    loaded = load(source, head, ("car", "boat", "plane", "truck"), purpose)
    torch.testing.assert_close(loaded.state_dict(), source.state_dict())
    assert "Only the checkpoint has 'ship'. Only the data set has 'boat'." in warnings[0]


def test_a_test_gives_a_renamed_class_the_row_that_is_left():
    head = HEADS["no anchors"]
    source = build(head, 4)[0]
    loaded = load(source, head, ("boat", "car", "plane", "truck"), "testing")
    assert torch.equal(loaded.heads[0].conv_cls.bias, source.heads[0].conv_cls.bias[[1, 0, 2, 3]])


@pytest.mark.parametrize(
    ("head", "with_config"), [({"type": Unknown}, True), (HEADS["no anchors"], False)]
)
def test_rows_that_cannot_be_told_are_not_guessed(head, with_config, warnings):
    source = build(head, 4)[0]
    with pytest.raises(UserError, match=r"cannot tell which rows .* order: \['car', 'ship'"):
        load(source, head, sorted(OLD), "testing", with_config)
    loaded = load(source, head, sorted(OLD), "fine-tuning", with_config)
    torch.testing.assert_close(loaded.state_dict(), source.state_dict())
    assert "cannot tell which rows" in warnings[0]


@pytest.mark.parametrize(
    ("in_file", "trained_with", "rows"),
    [
        (OLD, "other.json", [0, 1, 2, 3]),
        (OLD[::-1], "other.json", [3, 2, 1, 0]),
        # The checkpoint's list need not have been in its file's order either.
        (OLD[::-1], "val.json", [0, 1, 2, 3]),
    ],
)
def test_a_coco_data_set_numbers_classes_as_its_file_does(tmp_path, in_file, trained_with, rows):
    from mmdet.datasets import CocoDataset

    categories = [{"id": 9 - i, "name": name} for i, name in enumerate(in_file)]
    image = {"id": 1, "file_name": "a.png", "width": 8, "height": 8}
    mmengine.dump(
        dict(images=[image], annotations=[], categories=categories), tmp_path / "val.json"
    )
    where = {"data_root": str(tmp_path), "ann_file": "val.json", "data_prefix": {"img": ""}}
    dataset = CocoDataset(**where, metainfo={"classes": sorted(OLD)}, test_mode=True)
    model, settings = build(HEADS["no anchors"], 4)
    cfg = {"val_dataloader": {"dataset": {**where, "ann_file": trained_with}}}
    checkpoint = {"state_dict": model.state_dict(), "meta": {"CLASSES": OLD, "cfg": cfg}}
    classes.match_classes(checkpoint, model, settings, dataset, "testing")
    bias = checkpoint["state_dict"]["heads.0.conv_cls.bias"]
    assert torch.equal(bias, model.heads[0].conv_cls.bias[rows])
