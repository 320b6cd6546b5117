"""Which detectors join the export. `benchmarks/export_families.py` writes each family's file."""

import importlib.util
from dataclasses import replace

import pytest
import torch
from torch import nn

from mmext.engine.config import scope_of
from mmext.export.check import check_export
from mmext.export.description import describe, level_sizes, with_nms
from mmext.export.preprocessing import ExportInput
from mmext.models import DensePrediction, ExportableDetector, ExportableS2ANet
from mmext.utils import UserError
from tests.docs.pages import ROOT, Page
from tests.export.families import FAMILIES, small

# isort: split
from mmdet.models import DetDataPreprocessor
from mmdet.registry import MODELS
from mmengine.model import BaseModel
from mmengine.structures import InstanceData

IMAGES = ExportInput((96, 64), 1.0, {}, ())
SSD = "ssd/ssd_tiny_scenes.py"


def described(name, options=None, images=IMAGES, dynamic=True):
    if name.startswith("mmrotate") and importlib.util.find_spec("mmrotate") is None:
        pytest.skip("MMRotate is not installed")
    cfg, model = small(name, options)
    with scope_of(cfg):
        return model, describe(model, "abc", images, dynamic=dynamic, opset=18)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gives_its_own_detections_at_any_size(name):
    model, found = described(name)
    metadata, network = found.metadata, found.network
    assert metadata["angle_version"] == FAMILIES[name][1]
    boxes, scores = network(torch.zeros(2, 3, 70, 131))
    cells = sum(level_sizes(metadata, 70, 131))
    assert (boxes.shape, scores.shape) == ((2, cells, 5), (2, cells, 3))
    assert max(check_export(model, found.shape, network, lambda: network)) < 1e-4
    assert ("pads to 32" in " ".join(found.notes)) == ("rtmdet" in name)


def test_the_threshold_comes_before_a_score_factor():
    model, found = described("mmdet/fcos", {"model.test_cfg.score_thr": 0.5}, dynamic=False)
    scores = found.network(torch.full((1, *found.shape), 200.0))[1]
    assert found.metadata["test_cfg"]["score_thr"] == 0
    assert (scores == 0).any()
    assert ((scores > 0) & (scores < 0.5)).any()
    assert model.bbox_head.test_cfg.score_thr == 0.5


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mmdet/gfl", {}, "Cannot decode the outputs of GFLHead.*predict_dense"),
        (SSD, {"model.test_cfg.nms.type": "soft_nms"}, "test_cfg.nms.type='soft_nms'"),
        (SSD, {"model.neck.level_paddings": (0,)}, "--dynamic needs levels whose sizes follow"),
    ],
)
def test_what_cannot_be_described_is_refused(name, options, message):
    with pytest.raises(UserError, match=message):
        described(name, options)


def test_a_size_that_the_model_cannot_take_is_named():
    with pytest.raises(UserError, match=r"(?s)fails on an image of 70x50.*--size"):
        described("mmdet/rtmdet", images=replace(IMAGES, size=(70, 50)), dynamic=False)


def test_nms_needs_a_limit():
    with pytest.raises(UserError, match="max_per_img=2000"):
        with_nms({"test_cfg": {"max_per_img": -1}})


class Bare(BaseModel):
    """A detector that has nothing of MMDetection's but the preprocessor."""

    shift = 0

    def __init__(self):
        super().__init__(DetDataPreprocessor(mean=[128] * 3, std=[64] * 3))
        self.conv = nn.Conv2d(3, 7, 16, 16)

    def cells(self, inputs):
        cells = self.conv(inputs).flatten(2).transpose(1, 2).sigmoid()
        return cells[..., :5] * 50, cells[..., 5:]

    def forward(self, inputs, data_samples, mode):
        for sample, boxes, scores in zip(data_samples, *self.cells(inputs), strict=True):
            best, labels = scores.max(dim=1)
            boxes = boxes + self.shift
            sample.pred_instances = InstanceData(bboxes=boxes, scores=best, labels=labels)
        return data_samples


class Own(Bare):
    def predict_dense(self, batch_inputs, img_shape):
        boxes, scores = self.cells(batch_inputs)
        return DensePrediction(boxes, scores, [boxes.size(1)], [16], angle_version="oc")


def test_a_detector_of_ones_own_joins_by_one_method():
    with pytest.raises(UserError, match=r"Cannot export Bare.*predict_dense"):
        ExportableDetector(Bare())
    model = Own().eval()
    found = describe(model, "ab", IMAGES, dynamic=False, opset=18)
    assert (found.metadata["angle_version"], found.metadata["level_sizes"]) == ("oc", [24])
    assert max(check_export(model, found.shape, found.network, lambda: None)) < 1e-4
    model.shift = 0.5
    with pytest.raises(UserError, match="Own detects boxes or scores that are not among"):
        describe(model, "ab", IMAGES, dynamic=False, opset=18)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda dense: (dense.boxes, dense.scores), "predict_dense returns a tuple"),
        (lambda dense: replace(dense, level_sizes=[5]), r"do not fit .* level_sizes=\[5\]"),
        (lambda dense: replace(dense, boxes=dense.boxes[..., :3]), r"\[1, 24, 3\]"),
        (lambda dense: replace(dense, score_factors=dense.boxes), "do not fit"),
    ],
)
def test_a_malformed_prediction_is_named(spoil, message):
    class Spoilt(Own):
        def predict_dense(self, *args):
            return spoil(super().predict_dense(*args))

    with pytest.raises(UserError, match=message):
        describe(Spoilt().eval(), "ab", IMAGES, dynamic=False, opset=18)


def test_the_documented_head_joins():
    (block,) = (b for b in Page(ROOT / "docs/how_to/export.md").blocks() if "my_head.py" in b.code)
    exec(block.code, {})
    try:
        _, found = described("mmdet/gfl", {"model.bbox_head.type": "DenseGFLHead"})
    finally:
        del MODELS.module_dict["DenseGFLHead"]
    assert found.metadata["boxes_per_cell"] == [1] * 5


def test_a_second_stage_is_refused():
    model = Bare()
    model.roi_head = nn.Identity()
    with pytest.raises(UserError, match="Bare has a second stage"):
        ExportableDetector(model)


def test_the_released_name_remains():
    assert ExportableS2ANet is ExportableDetector
