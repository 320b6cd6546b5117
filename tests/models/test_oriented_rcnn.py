import math

import pytest
import torch

from mmext.structures import RotatedBoxes, regularize_boxes
from mmext.utils import UserError
from tests.models.test_s2anet import BOXES, CONFIGS, batch, build

# isort: split
from mmengine import Config
from mmengine.structures import InstanceData


def small_model(**options):
    config = Config.fromfile(CONFIGS / "oriented_rcnn/oriented_rcnn_tiny_scenes.py")
    config.merge_from_dict({f"model.{key}": value for key, value in options.items()})
    return build(config.model)


def total_loss(model, data):
    return model.parse_losses(model(**data, mode="loss"))[0]


@pytest.mark.parametrize("boxes", [BOXES, [], [[20.0, 24, 30, 0, 0.5]], [[900.0, 900, 9, 9, 0]]])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"data_preprocessor.boxtype2tensor": False},
        {"roi_head.bbox_head.reg_class_agnostic": False},
        {"roi_head.bbox_head.reg_decoded_bbox": True},
    ],
)
def test_every_parameter_gets_a_finite_gradient(boxes, options):
    model = small_model(**options)
    data = batch(model, ((70, 100), boxes), ((20, 9), []))
    data["data_samples"][0].ignored_instances = InstanceData(bboxes=RotatedBoxes(BOXES[:1]))
    total_loss(model, data).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("agnostic", [False, True])
@pytest.mark.parametrize("nms", ["nms", "nms_rotated"])
def test_detections_are_regular_sorted_and_rescaled(agnostic, nms):
    options = {"roi_head.bbox_head.reg_class_agnostic": agnostic, "test_cfg.rpn.nms.type": nms}
    model = small_model(**options).eval()
    data = batch(model, ((64, 96), []))
    plain = model(**data, mode="predict")[0].pred_instances
    assert len(plain) > 0
    assert plain.scores.diff().max() <= 0
    assert (plain.bboxes[:, 2] >= plain.bboxes[:, 3]).all()
    assert plain.bboxes[:, 4].abs().max() <= math.pi / 2 + 1e-6
    data["data_samples"][0].set_metainfo(dict(scale_factor=(0.5, 0.5)))
    enlarged = model(**data, mode="predict")[0].pred_instances
    torch.testing.assert_close(enlarged.bboxes[:, :4], 2 * plain.bboxes[:, :4])


def test_no_proposals_give_no_detections():
    model = small_model(**{"test_cfg.rpn.min_bbox_size": 1000}).eval()
    data = batch(model, ((64, 64), []), ((64, 64), []))
    assert model(**data, mode="predict")[0].pred_instances.bboxes.shape == (0, 5)
    data["data_samples"][0].proposals = InstanceData(bboxes=torch.zeros(0, 5))
    data["data_samples"][1].proposals = InstanceData(bboxes=torch.tensor(BOXES))
    none, some = (sample.pred_instances for sample in model(**data, mode="predict"))
    assert none.bboxes.shape == (0, 5)
    # The untrained head hardly moves its RoIs.
    assert RotatedBoxes.overlaps(RotatedBoxes(some.bboxes), RotatedBoxes(BOXES)).amax(1).min() > 0.9


def test_boxes_stay_precise_under_autocast():
    model = small_model()
    data = batch(model, ((64, 96), BOXES))
    with torch.autocast("cpu", torch.bfloat16):
        loss = total_loss(model, data)
        found = model.eval()(**data, mode="predict")[0].pred_instances
    loss.backward()
    assert loss.isfinite()
    assert found.bboxes.dtype == found.scores.dtype == torch.float32
    torch.testing.assert_close(found.bboxes[:, :4], regularize_boxes(found.bboxes, "le90")[:, :4])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("neck.num_outs", 3, "2 strides but got 3"),
        ("rpn_head.bbox_coder", dict(_delete_=True, type="mmdet.DeltaXYWHBBoxCoder"), "Midpoint"),
        ("roi_head.bbox_head.num_classes", 1, "has the label 1"),
        ("roi_head.bbox_head.roi_feat_size", 7, r"\[16, 5, 5\], but bbox_head takes \[16, 7, 7\]"),
        ("roi_head.bbox_head.with_reg", False, "both predictors"),
        ("train_cfg", None, "cannot train without"),
        ("train_cfg.rpn.assigner.iou_calculator.type", "BboxOverlaps2D", "RBbox2HBboxOverlaps2D"),
        ("train_cfg.rcnn.assigner.iou_calculator.type", "BboxOverlaps2D", "RBboxOverlaps2D"),
        ("train_cfg.rcnn.samplers", {}, "no setting 'samplers'"),
        ("train_cfg.rpn_proposal.max_num", 10, "no setting 'max_num'"),
        ("test_cfg.score_thr", 0.1, "It takes: rpn, rcnn"),
        ("test_cfg.rpn.nms.type", "soft_nms", "'nms' or 'nms_rotated'"),
        ("test_cfg.rcnn.nms.type", "nms", "must be 'nms_rotated'"),
    ],
)
def test_config_mistakes_are_named(key, value, message):
    def train():
        model = small_model(**{key: value})
        total_loss(model, batch(model, ((64, 64), BOXES)))

    with pytest.raises(UserError, match=message):
        train()
