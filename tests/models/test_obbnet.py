import math

import pytest
import torch

from mmext import ops
from mmext.apis import find_config, load_config
from mmext.engine.checkpoint.class_rows import ClassRows, find_class_rows
from mmext.models import OBBHead, TopDownNeck
from mmext.models.heads.obb_code import decode, encode_turn
from mmext.registry import MODELS
from mmext.utils import UserError

# isort: split
from mmengine import DefaultScope
from mmengine.structures import InstanceData

ALIGNED = dict(type="mmext.TaskAlignedRotatedAssigner", min_size=8)
BY_IOU = dict(
    type="mmext.MaxIoUAssigner",
    pos_iou_thr=0.4,
    neg_iou_thr=0.4,
    iou_calculator=dict(type="mmext.RBboxOverlaps2D"),
)
SOFT = dict(type="mmdet.DynamicSoftLabelAssigner", iou_calculator=BY_IOU["iou_calculator"])
META = dict(img_shape=(48, 64), pad_shape=(48, 64))
# A thin box, a square, and one that lies between the cells' centres.
BOXES = [[16.0, 20, 28, 6, -1.0], [46, 28, 16, 16, 0.6], [32, 4, 3, 2, 0.3]]


def head_of(assigner=ALIGNED, **options):
    return OBBHead(3, 8, strides=[4, 8], train_cfg=dict(assigner=assigner), **options)


def outputs(images=1):
    sizes = [(12, 16), (6, 8)]
    logits = [torch.full((images, 3, *size), -3.0, requires_grad=True) for size in sizes]
    return logits, [torch.zeros(images, 7, *size, requires_grad=True) for size in sizes]


def objects(*boxes):
    return InstanceData(bboxes=torch.tensor(boxes).view(-1, 5), labels=torch.arange(len(boxes)))


def test_a_box_has_one_code_however_it_is_written_and_comes_back_from_it():
    generator = torch.Generator().manual_seed(0)
    boxes = torch.rand(200, 5, generator=generator) * torch.tensor([0, 0, 30, 30, 9]) + 2
    boxes[:50, 3] = boxes[:50, 2]
    swapped = boxes[:, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, math.pi / 2])
    torch.testing.assert_close(encode_turn(swapped), encode_turn(boxes), atol=1e-4, rtol=0)

    sizes = (boxes[:, 2:3] * boxes[:, 3:4]).sqrt()
    codes = torch.cat([boxes[:, :2] / 8, (sizes / 16).log(), encode_turn(boxes)], dim=1)
    decoded = decode(torch.tensor([0.0, 0, 16, 16, 0]), codes)
    assert ops.box_iou_rotated(decoded, boxes, aligned=True).min() > 0.999


@pytest.mark.parametrize("assigner", [ALIGNED, BY_IOU], ids=["aligned", "by IoU"])
def test_the_losses_lead_to_the_objects(assigner):
    head, (logits, codes), truth = head_of(assigner), outputs(), objects(*BOXES)
    optimizer = torch.optim.Adam([*logits, *codes], 0.15, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    for _ in range(100):
        optimizer.zero_grad()
        sum(head.loss_by_feat(logits, codes, [truth], [META]).values()).backward()
        optimizer.step(), schedule.step()
    metas = [dict(META, scale_factor=(2, 2))]
    cfg = dict(score_thr=0.5)
    (found,) = head.predict_by_feat(logits, codes, batch_img_metas=metas, cfg=cfg, rescale=True)
    assert sorted(found.labels.tolist()) == [0, 1, 2]
    wanted = truth.bboxes[found.labels] / torch.tensor([2, 2, 2, 2, 1])
    assert ops.box_iou_rotated(found.bboxes, wanted, aligned=True).min() > 0.9


def test_another_assigner_that_reads_predictions_serves():
    losses = head_of(SOFT).loss_by_feat(*outputs(), [objects(*BOXES)], [META])
    assert all(0 < loss < math.inf for loss in losses.values())


def test_a_loss_of_another_package_serves_as_in_s2anet():
    head, (logits, codes) = head_of(loss_bbox=dict(type="mmdet.SmoothL1Loss")), outputs()
    assert head.loss_by_feat(logits, codes, [objects(*BOXES)], [META])["loss_bbox"] > 0
    empty = head.loss_by_feat(logits, codes, [objects()], [META])["loss_bbox"]
    assert (empty, empty.requires_grad) == (0, True)


def test_ignored_regions_and_padding_are_not_background():
    logits, codes = outputs(2)
    regions = [objects([8.0, 8, 16, 16, 0]), None]
    metas = [META, dict(pad_shape=(48, 32))]
    losses = head_of().loss_by_feat(logits, codes, [objects(), objects()], metas, regions)
    sum(losses.values()).backward()
    taught = torch.ones(2, 12, 16, dtype=torch.bool)
    taught[0, :4, :4] = taught[1, :, 8:] = False
    assert torch.equal(logits[0].grad[:, 0] > 0, taught)
    # DDP waits for a gradient for every parameter, even in a batch without objects.
    assert losses["loss_bbox"] == losses["loss_angle"] == codes[0].grad.abs().sum() == 0


def test_half_precision_and_objects_without_area_give_finite_gradients():
    head, maps = head_of(), [torch.randn(1, 8, 12, 16), torch.randn(1, 8, 6, 8)]
    with torch.autocast("cpu", torch.bfloat16):
        losses = head.loss_by_feat(*head(maps), [objects(BOXES[0], [9, 9, 0, 5, 0])], [META])
    sum(losses.values()).backward()
    assert all(loss.dtype == torch.float32 and loss > 0 for loss in losses.values())
    assert all(weight.grad.isfinite().all() for weight in head.parameters())


def test_the_neck_takes_odd_sizes_and_its_coarsest_level_reaches_the_finest():
    maps = [torch.randn(2, 4, 9, 13), torch.randn(2, 6, 5, 7, requires_grad=True)]
    (finest,) = TopDownNeck([4, 6], 8, num_outs=1)(maps)
    assert finest.shape == (2, 8, 9, 13)
    assert torch.autograd.grad(finest.square().sum(), maps[1])[0].abs().sum() > 0


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: TopDownNeck([4, 6], 8)([torch.zeros(1, 4, 2, 2)]), r"backbone gives \[4\]"),
        (lambda: TopDownNeck([4, 6], 8, num_outs=3), "num_outs must be .* from 1 to 2"),
        (lambda: head_of()([torch.zeros(1, 8, 2, 2)]), "2 strides but got 1"),
        (lambda: head_of(loss_bbox=dict(type="mmdet.GIoULoss")), "cannot compare .* rotated boxes"),
        (lambda: head_of(angle_version="le45"), "angle_version must be"),
        (lambda: head_of(test_cfg=dict(score=0.1)), "score"),
        (lambda: OBBHead(3, 8, strides=[4]).loss_by_feat([], [], [], []), "model.train_cfg"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()


def test_its_classes_can_be_matched_and_a_foreign_checkpoint_is_refused():
    settings = load_config(find_config("obbnet/obbnet_tiny_scenes.py")).model
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(settings)
        rows = find_class_rows(model, settings, 3)
    assert rows == {f"bbox_head.conv_cls.{name}": ClassRows() for name in ("weight", "bias")}
    with pytest.raises(UserError, match="does not fit"):
        model.load_state_dict({"fc.weight": torch.zeros(1)}, strict=False)
