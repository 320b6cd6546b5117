"""The head's losses and detections, from outputs made by hand."""

import math

import pytest
import torch

from mmext.models import S2AHead
from mmext.structures import RotatedBoxes
from mmext.utils import UserError

# isort: split
from mmengine.structures import InstanceData

META = dict(img_shape=(32, 32), pad_shape=(32, 32), img_path="a.png")
# The focal loss of a logit of 0, for a wanted 1 and a wanted 0.
HIT, MISS = 0.25 * 0.25 * math.log(2), 0.75 * 0.25 * math.log(2)


def make_head(train_cfg=(), assigner=None, **options):
    """Two classes, and anchors that tile the image: 4 x 4 of side 8, then 2 x 2 of side 16."""
    assigner = assigner or dict(
        type="mmdet.MaxIoUAssigner",
        pos_iou_thr=0.5,
        neg_iou_thr=0.4,
        min_pos_iou=0,
        ignore_iof_thr=0.5,
        iou_calculator=dict(type="mmext.RBboxOverlaps2D"),
    )
    return S2AHead(
        2,
        4,
        feat_channels=4,
        anchor_generator=dict(type="mmext.RotatedAnchorGenerator", strides=[8, 16], scales=[1]),
        bbox_coder=dict(type="mmext.DeltaXYWHTRBBoxCoder", angle_version="le90"),
        train_cfg=dict(assigner=assigner, **dict(train_cfg)),
        **options,
    )


def outputs(logit=0.0, images=1):
    scores = [torch.full((images, 2, n, n), logit) for n in (4, 2)]
    return scores, [torch.zeros(images, 5, n, n) for n in (4, 2)]


def objects(*boxes, label=1):
    return InstanceData(bboxes=RotatedBoxes(boxes), labels=torch.full((len(boxes),), label))


def losses(head, *images, meta=META, ignored=None):
    result = head.loss_by_feat(*outputs(images=len(images)), images, [meta] * len(images), ignored)
    return result["loss_cls"].item(), result["loss_bbox"].item()


@pytest.mark.parametrize("box", [(10, 8, 8, 7, 0), (10, 8, 7, 8, 2.5 * math.pi)])
def test_the_losses_of_one_object_however_it_is_written(box):
    box_loss = (2 / 8 - 0.055) + (math.log(8 / 7) - 0.055)
    assert losses(make_head(), objects(box)) == pytest.approx((HIT + 39 * MISS, box_loss), 1e-5)
    both = losses(make_head(), objects(box), objects())
    assert both == pytest.approx(((HIT + 79 * MISS) / 2, box_loss / 2), 1e-5)


def test_loss_options():
    head = make_head(
        dict(pos_weight=3),
        loss_cls=dict(type="mmdet.FocalLoss", use_sigmoid=True, activated=True, loss_weight=2),
        loss_bbox=dict(type="mmdet.L1Loss"),
        reg_decoded_bbox=True,
    )
    expected = (2 * (3 * (HIT + MISS) + 38 * MISS), 2 + 1)
    assert losses(head, objects((10, 8, 8, 7, 0))) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("boxes", [[], [(8, 8, 0, 5, 0)], [(900, 900, 8, 5, 0)]])
def test_what_no_anchor_touches_leaves_all_as_background(boxes):
    assert losses(make_head(), objects(*boxes)) == pytest.approx((40 * MISS, 0))


def test_padding_borders_and_ignored_regions_are_left_out():
    small = dict(img_shape=(12, 32), pad_shape=(16, 32))
    assert losses(make_head(), objects(), meta=small)[0] == pytest.approx(20 * MISS)
    bordered = make_head(dict(allowed_border=0))
    assert losses(bordered, objects(), meta=dict(img_shape=(20, 20)))[0] == pytest.approx(26 * MISS)
    ignored = [objects((24, 24, 8, 8, 0))]
    loss = losses(make_head(), objects((8, 8, 8, 7, 0)), ignored=ignored)[0]
    assert loss == pytest.approx(HIT + 37 * MISS)


@pytest.mark.parametrize(
    ("instances", "message"),
    [
        (objects((8, 8, 8, 4, 0), label=2), "a.png has the label 2.*num_classes=2"),
        (objects((8, 8, 8, 4, 0), label=-1), "label -1"),
        (objects((8, 8, math.nan, 4, 0)), "a.png has a box with NaN"),
        (InstanceData(bboxes=torch.ones(1, 4), labels=torch.tensor([0])), r"\[1, 4\]"),
        (InstanceData(), "Load the annotations"),
    ],
)
def test_bad_ground_truth(instances, message):
    with pytest.raises(UserError, match=message):
        losses(make_head(), instances)


def detect(meta=META, rescale=False, **cfg):
    """One object seen as both classes and again by a neighbour, and one on the second level."""
    scores, deltas = outputs(logit=-9.0)
    scores[0][0, :, 1, 1] = torch.tensor([0.9, 0.8]).logit()
    scores[0][0, 0, 1, 2] = torch.tensor(0.7).logit()
    scores[1][0, 1, 1, 1] = torch.tensor(0.6).logit()
    deltas[0][0, :, 1, 1] = torch.tensor([0, 0, math.log(0.5), 0, 0.3])
    deltas[0][0, :, 1, 2] = torch.tensor([-1, 0, math.log(0.5), 0, 0.4])
    deltas[1][0, :, 1, 1] = torch.tensor([9, 0, math.log(2), 0, 0])
    return make_head(test_cfg=cfg).predict_by_feat(
        scores, deltas, batch_img_metas=[meta], rescale=rescale
    )[0]


def test_detections_are_regular_and_in_the_original_image():
    found = detect(dict(META, scale_factor=(0.5, 0.5)), rescale=True)
    first = [16, 16, 16, 8, 0.3 - math.pi / 2]
    torch.testing.assert_close(found.bboxes, torch.tensor([first, first, [62, 32, 64, 32, 0]]))
    assert found.labels.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("cfg", "scores"),
    [
        (dict(), [0.9, 0.8, 0.6]),
        (dict(nms=dict(iou_threshold=0.99)), [0.9, 0.8, 0.7, 0.6]),
        (dict(nms=dict(class_agnostic=True)), [0.9, 0.6]),
        (dict(nms_pre=1), [0.9, 0.6]),
        (dict(max_per_img=2), [0.9, 0.8]),
        (dict(min_bbox_size=5), [0.6]),
        (dict(score_thr=0.85), [0.9]),
        (dict(score_thr=0.95), []),
    ],
)
def test_test_cfg(cfg, scores):
    found = detect(**cfg)
    assert found.scores.tolist() == pytest.approx(scores)
    assert found.bboxes.shape == (len(scores), 5)
