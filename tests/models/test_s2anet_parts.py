"""S2ANet's heads with other assigners, losses, convolutions and anchors."""

import importlib.util
import itertools
import math

import pytest
import torch

from mmext import ops
from mmext.export.network import ExportableDetector
from mmext.hooks.model_accuracy.positives import PositiveCounter
from mmext.models import ORConv2d, RotatedBBoxHead
from mmext.models.heads import strides
from mmext.registry import MODELS
from mmext.utils import UserError
from tests.device.processes import in_own_process
from tests.models import test_obbnet as obb
from tests.models import test_s2a_head as by_hand
from tests.models.test_s2anet import BOXES, CONFIGS, batch, build, small_config

# isort: split
from mmcv.cnn import ConvModule
from mmengine import Config, ConfigDict
from mmengine.structures import InstanceData

ROTATED = dict(iou_calculator=dict(type="mmext.RBboxOverlaps2D"))
ASSIGNERS = {
    "max_iou": dict(type="mmext.MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.4, **ROTATED),
    "task_aligned": dict(type="mmext.TaskAlignedRotatedAssigner", topk=4),
    "dynamic": dict(type="mmdet.DynamicSoftLabelAssigner", **ROTATED),
}
CLASS_LOSSES = {
    "focal": dict(type="mmdet.FocalLoss", use_sigmoid=True),
    "quality": dict(type="mmdet.QualityFocalLoss", use_sigmoid=True),
    "varifocal": dict(type="mmdet.VarifocalLoss", use_sigmoid=True),
}
BOX_LOSSES = {
    "l1": dict(loss_bbox=dict(type="mmdet.SmoothL1Loss", beta=0.11)),
    "probiou": dict(loss_bbox=dict(type="mmext.ProbIoULoss"), reg_decoded_bbox=True),
    "kld": dict(loss_bbox=dict(type="mmext.GDLoss", loss_type="kld"), reg_decoded_bbox=True),
    "iou": dict(loss_bbox=dict(type="mmext.RotatedIoULoss"), reg_decoded_bbox=True),
}
ATSS = dict(type="mmrotate.RotatedATSSAssigner", topk=5, **ROTATED)
THEIR_BOX_LOSSES = {
    "gwd": dict(type="mmrotate.GDLoss", loss_type="gwd"),
    "kld_v1": dict(type="mmrotate.GDLoss_v1", loss_type="kld", fun="log1p"),
    "iou": dict(type="mmrotate.RotatedIoULoss"),
}
# Every pair of an assigner and a class loss, with the box losses in turn.
COMBINATIONS = [
    (*pair, box)
    for pair, box in zip(itertools.product(ASSIGNERS, CLASS_LOSSES), itertools.cycle(BOX_LOSSES))
]
OBJECT = torch.tensor([[27.0, 21, 34, 14, 0.5]])
# The last row of cells is padding, so every assigner also meets anchors that are left out.
META = dict(img_shape=(40, 48), pad_shape=(40, 48))
STEPS = 40


def make_heads(assigner=ASSIGNERS["max_iou"], first=(), second=(), **options):
    torch.manual_seed(0)
    coder = dict(type="mmext.DeltaXYWHTRBBoxCoder", angle_version="le135", proj_xy=True)
    shared = dict(num_classes=2, in_channels=8, feat_channels=32, stacked_convs=1, bbox_coder=coder)
    shared |= dict(train_cfg=ConfigDict(assigner=assigner), test_cfg=dict(score_thr=0), **options)
    anchors = dict(type="mmext.RotatedAnchorGenerator", strides=[8, 16], scales=[3])
    align = dict(type="mmext.AlignConv", strides=[8, 16])
    configs = (
        dict(type="mmext.S2AHead", anchor_generator=anchors, **shared) | dict(first),
        dict(type="mmext.S2ARefineHead", frm_cfg=align, **shared) | dict(second),
    )
    heads = torch.nn.ModuleList(MODELS.build(config) for config in configs)
    for head in heads:
        head.init_weights()
    return heads


def learn(heads):
    """Train on fixed features. Give the label, score and IoU of each head's best detection."""
    x = [torch.randn(1, 8, n, n) for n in (6, 3)]
    objects = [InstanceData(bboxes=OBJECT, labels=torch.tensor([1]))]
    optimizer = torch.optim.Adam(heads.parameters(), betas=(0.8, 0.9), fused=True)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.012 * (1 - step / STEPS)
        first = heads[0](x)
        rois = heads[0].refine_bboxes(first[1])
        stages = [(first, None), (heads[1](heads[1].feature_refine(x, rois)), rois)]
        optimizer.zero_grad()
        for head, (outputs, anchors) in zip(heads, stages, strict=True):
            sum(head.loss_by_feat(*outputs, objects, [META], rois=anchors).values()).backward()
        optimizer.step()
    results = []
    for head, (outputs, anchors) in zip(heads, stages, strict=True):
        (found,) = head.predict_by_feat(*outputs, batch_img_metas=[META], rois=anchors)
        iou = ops.box_iou_rotated(found.bboxes[:1], OBJECT)
        results.append((found.labels[0].item(), found.scores[0].item(), iou.item()))
    return results


def assert_learnt(results):
    # No anchor has an IoU of 0.5 with the object, and the scores start at 0.01.
    assert all(label == 1 and score > 0.3 and iou > 0.8 for label, score, iou in results), results


@pytest.mark.parametrize(("assigner", "classes", "boxes"), COMBINATIONS)
def test_both_heads_learn_a_box(assigner, classes, boxes):
    heads = make_heads(ASSIGNERS[assigner], loss_cls=CLASS_LOSSES[classes], **BOX_LOSSES[boxes])
    assert_learnt(learn(heads))


LAYERS = {
    "plain": dict(
        second=dict(rotations=1, frm_cfg=dict(type="mmext.AlignConv", strides=[8, 16], align=False))
    ),
    "or_conv": dict(conv_cfg=dict(type="mmext.ORConv2d"), norm_cfg=dict(type="GN", num_groups=2)),
    "prior_box": dict(
        first=dict(
            anchor_generator=dict(
                type="mmext.PriorBoxGenerator", strides=[8, 16], ratios=[], min_sizes=[24, 48]
            )
        )
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_other_layers_and_anchors_learn_a_box(name):
    assert_learnt(learn(make_heads(**LAYERS[name])))


def refusal(**options):
    try:
        make_heads(**options)
    except UserError as error:
        return str(error)
    return "no error"


def with_mmrotate():
    from mmext.compat import mend

    mend()
    import mmrotate.models  # noqa: F401

    theirs = dict(iou_calculator=dict(type="mmrotate.RBboxOverlaps2D"))
    gwd = dict(loss_bbox=THEIR_BOX_LOSSES["gwd"], reg_decoded_bbox=True)
    cases = {
        "atss": dict(assigner=ATSS),
        "atss quality gwd": dict(assigner=ATSS | theirs, loss_cls=CLASS_LOSSES["quality"], **gwd),
        "ddod varifocal": dict(assigner=ATSS | dict(alpha=0.8), loss_cls=CLASS_LOSSES["varifocal"]),
        "kfiou": dict(loss_bbox=dict(type="mmrotate.KFLoss", fun="ln")),
    }
    upright = dict(iou_calculator=dict(type="mmrotate.FakeRBboxOverlaps2D"))
    make_heads(ASSIGNERS["max_iou"] | upright)
    learnt = {name: learn(make_heads(**options)) for name, options in cases.items()}
    head = obb.head_of(ATSS, loss_bbox=THEIR_BOX_LOSSES["gwd"])
    losses = head.loss_by_feat(*obb.outputs(), [obb.objects(*obb.BOXES)], [obb.META])
    refusals = [refusal(loss_bbox=loss) for loss in THEIR_BOX_LOSSES.values()]
    return learnt, refusals, [loss.item() for loss in losses.values()]


@pytest.mark.skipif(not importlib.util.find_spec("mmrotate"), reason="MMRotate is not installed")
def test_mmrotates_parts():
    learnt, refusals, of_obb_head = in_own_process(with_mmrotate)
    assert all(0 < loss < math.inf for loss in of_obb_head)
    for results in learnt.values():
        assert_learnt(results)
    assert all("Set reg_decoded_bbox=True" in message for message in refusals), refusals


@pytest.mark.parametrize("name", ["probiou", "kld", "iou"])
def test_a_loss_on_boxes_is_never_given_deltas(name):
    loss = BOX_LOSSES[name]["loss_bbox"]
    assert "Set reg_decoded_bbox=True" in refusal(second=dict(loss_bbox=loss))
    coder = dict(type="mmext.DeltaXYWHTRBBoxCoder")
    options = dict(bbox_coder=coder, loss_bbox=loss, loss_cls=dict(type="mmdet.CrossEntropyLoss"))
    RotatedBBoxHead(2, 1, fc_out_channels=2, reg_decoded_bbox=True, **options)
    with pytest.raises(UserError, match="Set reg_decoded_bbox=True"):
        RotatedBBoxHead(2, 1, fc_out_channels=2, **options)


@pytest.mark.parametrize("loss_weight", [0, 1])
@pytest.mark.parametrize("kind", ["BalancedL1Loss", "MSELoss"])
def test_other_losses_on_deltas_are_accepted(kind, loss_weight):
    assert refusal(loss_bbox=dict(type=f"mmdet.{kind}", loss_weight=loss_weight)) == "no error"


UNEVEN = dict(type="mmext.PriorBoxGenerator", strides=[8, 16], ratios=[[], [2]], min_sizes=[8, 16])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(assigner=dict(type="mmdet.DynamicSoftLabelAssigner")), "mmext.RBboxOverlaps2D"),
        (dict(assigner=dict(type="mmdet.ATSSAssigner", topk=9, **ROTATED)), "did not match"),
        (dict(assigner=dict(type="mmdet.SimOTAAssigner", **ROTATED)), "did not match"),
        (dict(assigner=dict(type="mmdet.TaskAlignedAssigner", topk=9, **ROTATED)), "did not match"),
        (dict(loss_bbox=dict(type="mmdet.GIoULoss"), reg_decoded_bbox=True), "cannot compare"),
        (dict(bbox_coder=dict(type="mmdet.DeltaXYWHBBoxCoder")), "DeltaXYWHTRBBoxCoder"),
        (dict(first=dict(anchor_generator=UNEVEN)), "[1, 3] anchors a cell"),
        (dict(second=dict(rotations=3)), "1, 2, 4 or 8"),
    ],
)
def test_what_cannot_work_says_why_when_it_is_built(options, message):
    assert message in refusal(**options)


def test_a_class_loss_that_takes_no_known_labels_says_so():
    class Pairs(torch.nn.Module):
        def __init__(self, use_sigmoid):
            super().__init__()

        def forward(self, first, second):
            return (first - second).sum()

    assert "Pairs, takes neither" in refusal(loss_cls=dict(type=Pairs, use_sigmoid=True))


def test_trying_a_part_leaves_no_trace():
    class Counting(torch.nn.Module):
        calls = 0

        def forward(self, pred, target, avg_factor):
            self.calls += 1
            return (pred - target + torch.rand(())).abs().sum()

    make_heads()
    state = torch.get_rng_state()
    heads = make_heads(loss_bbox=dict(type=Counting))
    assert torch.equal(torch.get_rng_state(), state)
    assert [head.loss_bbox.calls for head in heads] == [0, 0]


@pytest.mark.parametrize("assigner", ["max_iou", "dynamic"])
def test_soft_labels_are_ious_and_weigh_the_boxes_of_an_assigner_that_gave_them(assigner):
    head = by_hand.make_head(loss_cls=CLASS_LOSSES["quality"], assigner=ASSIGNERS[assigner])
    iou, log2 = 7 / 8, math.log(2)
    classes = (iou - 0.5) ** 2 * log2 + 39 * 0.25 * log2
    boxes = math.log(8 / 7) - 0.055
    expected = classes, boxes * (iou if assigner == "dynamic" else 1)
    assert by_hand.losses(head, by_hand.objects((8, 8, 8, 7, 0))) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("assigner", ["task_aligned", "dynamic"])
def test_empty_images_and_objects_without_area_add_no_positive(assigner):
    head = by_hand.make_head(loss_cls=CLASS_LOSSES["varifocal"], assigner=ASSIGNERS[assigner])
    flat, solid = (8, 8, 0, 5, 0), (16, 16, 12, 9, 0.3)
    images = [by_hand.objects(*boxes) for boxes in ([], [solid], [flat], [flat, solid])]
    counter = PositiveCounter(head)
    counter.attach([image.labels for image in images])
    assert by_hand.losses(head, *images[:2]) == by_hand.losses(head, *images[2:])
    counter.detach()
    (counts,) = counter.take().values()
    assert (counts.objects, counts.unmatched) == (2, 0)


def test_without_rotations_and_alignment_the_convolutions_are_plain():
    head = make_heads(**LAYERS["plain"])[1]
    x = [torch.randn(1, 8, n, n) for n in (6, 3)]
    aligned = head.feature_refine(x, torch.rand(1, 45, 5))[0]
    weight = head.feat_refine_module.deform_conv.weight
    torch.testing.assert_close(aligned, torch.conv2d(x[0], weight, padding=1).relu())
    plain = torch.conv2d(aligned, head.or_conv.weight.squeeze(2), head.or_conv.bias, padding=1)
    torch.testing.assert_close(head.or_pool(head.or_conv(aligned)), plain)


def test_or_conv_can_count_channels_as_any_conv_cfg_must():
    conv_cfg = dict(type="mmext.ORConv2d", arf_config=(4, 8), count_channels=True)
    block = ConvModule(12, 16, 3, padding=1, conv_cfg=conv_cfg, norm_cfg=dict(type="BN"))
    assert block(torch.rand(2, 12, 5, 5)).size(1) == block.out_channels == 16
    assert block.conv.weight.shape == (2, 3, 4, 3, 3)
    with pytest.raises(ValueError, match=r"multiples of .* 8 rotations"):
        ORConv2d(12, 12, count_channels=True)


def test_or_conv_serves_as_the_conv_cfg_of_s2anets_neck():
    config = small_config()
    conv_cfg = dict(type="mmext.ORConv2d", count_channels=True)
    config.neck.update(conv_cfg=conv_cfg, norm_cfg=dict(type="BN"))
    model = build(config)
    sum(model(**batch(model, ((64, 64), BOXES)), mode="loss").values()).backward()
    assert model.neck.fpn_convs[0].conv.weight.grad.any(dim=1).all()


def test_plain_convolutions_are_exported_and_their_checkpoints_told_apart():
    config = small_config()
    config.bbox_head_refine.rotations, config.bbox_head_refine.frm_cfg.align = 1, False
    model, images = build(config).eval(), torch.rand(1, 3, 64, 64)
    exported = ExportableDetector(model).model
    torch.testing.assert_close(exported.last_stage(images), model.last_stage(images))
    assert model.options_to_match(small_config()) == ["model.bbox_head_refine.frm_cfg.align=True"]


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize("family", ["s2anet", "oriented_rcnn", "obbnet"])
def test_wrong_strides_get_one_warning_at_the_first_step(family, factor, monkeypatch):
    if family == "s2anet":
        config = small_config()
        parts = [config.bbox_head_init.anchor_generator, config.bbox_head_refine.frm_cfg]
    else:
        config = Config.fromfile(CONFIGS / family / f"{family}_tiny_scenes.py").model
        parts = [config.bbox_head if family == "obbnet" else config.rpn_head.anchor_generator]
    right = parts[0].strides
    for part in parts:
        part.strides = [stride * factor for stride in right]
    model, logged = build(config), []
    monkeypatch.setattr(strides, "print_log", lambda message, *_: logged.append(message))
    for _ in range(2):
        model(**batch(model, ((64, 64), BOXES)), mode="loss")
        assert len(logged) == (factor != 1)
    assert all(f"which are strides {list(right)}" in message for message in logged)
