"""The box losses and the task-aligned assigner, as heads use them."""

import importlib.util
import math

import pytest
import torch

from mmext.models import GDLoss, ProbIoULoss, RotatedIoULoss, TaskAlignedRotatedAssigner
from mmext.ops import box_iou_rotated
from mmext.ops.specs.samples import Draw
from mmext.structures import RotatedBoxes
from mmext.utils import UserError
from tests.device import standin
from tests.device.processes import in_own_process
from tests.ops.test_gaussian_box_loss import pairs
from tests.ops.test_task_aligned_assign import fresh_head

# isort: split
from mmdet.registry import MODELS, TASK_UTILS
from mmengine import ConfigDict
from mmengine.structures import InstanceData

CONFIGS = {
    "probiou": dict(type="mmext.ProbIoULoss"),
    "kld": dict(type="mmext.GDLoss", loss_type="kld", tau=1),
    "gwd": dict(type="mmext.GDLoss", loss_type="gwd"),
    "iou": dict(type="mmext.RotatedIoULoss"),
}
every_loss = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
needs_mmrotate = pytest.mark.skipif(
    importlib.util.find_spec("mmrotate") is None, reason="MMRotate is not installed"
)


def both_passes(loss, pred, *args, **options):
    pred = pred.clone().requires_grad_()
    value = loss(pred, *args, **options)
    return value.detach(), *torch.autograd.grad(value.sum(), pred)


@every_loss
def test_weights_are_masks(config):
    loss, (pred, target) = MODELS.build(config), pairs(8)
    weight = torch.tensor([0, 0, 0, 1, 0.5, 2, 1, 1], dtype=torch.float64)
    each, slopes = both_passes(loss, pred, target, reduction_override="none")
    pred[0], target[1], pred[2], target[2] = math.nan, math.inf, 0, 0
    for given in (weight, weight[:, None].expand(8, 5)):
        value, grad = both_passes(loss, pred, target, given, avg_factor=torch.tensor(4.0))
        torch.testing.assert_close(value, (each * weight).sum() / 4, rtol=1e-6, atol=0)
        torch.testing.assert_close(grad, slopes * weight[:, None] / 4, rtol=1e-6, atol=0)
    assert loss(pred, target, weight > 0).isfinite()
    assert loss(pred, target).isnan()


@every_loss
def test_nothing_to_learn_gives_zero_with_a_gradient(config):
    loss, (pred, target) = MODELS.build(config), pairs(3)
    for args in ((pred[:0], target[:0]), (pred, target, torch.zeros(3))):
        assert not any(result.any() for result in both_passes(loss, *args))


@every_loss
def test_batches_box_types_and_low_precision(config):
    loss = MODELS.build({**config, "reduction": "none", "loss_weight": 2})
    pred, target = pairs(6, torch.bfloat16)
    with torch.autocast("cpu"):
        batched = loss(pred.view(2, 3, 5), RotatedBoxes(target.view(2, 3, 5)), torch.ones(2, 3))
    plain = MODELS.build(config)(pred.float(), target.float(), reduction_override="none")
    torch.testing.assert_close(batched, 2 * plain.view(2, 3))


@every_loss
def test_thin_square_and_degenerate_boxes_give_finite_gradients(config):
    sides = torch.tensor([[9, 9], [1000, 1e-3], [1e-6, 1e-6], [9, 0], [0, 0], [-1, 5]])
    boxes = torch.cat([torch.full((6, 2), 5), sides, torch.full((6, 1), 0.7)], 1)
    results = both_passes(MODELS.build(config), boxes.repeat(6, 1), boxes.repeat_interleave(6, 0))
    assert all(result.isfinite().all() for result in results)


def angle_errors(loss):
    """In degrees, after all five fields of boxes that start 35 degrees off have been optimised."""
    target = torch.tensor([[0, 0, 20, height, 0.3] for height in (20, 19.8, 19, 17)])
    fields = (target + torch.tensor([2, -1, 4, -3, math.radians(35)])).requires_grad_()
    optimizer = torch.optim.SGD([fields], lr=1)
    for step in range(150):
        optimizer.zero_grad()
        loss(fields, target, reduction_override="sum").backward()
        fields.grad *= torch.tensor([20, 20, 20, 20, 0.1]) * (1 - step / 150)
        optimizer.step()
    assert (fields - target)[:, :2].abs().max() < 0.5
    return (((fields - target)[:, 4].rad2deg() + 45) % 90 - 45).abs()


@pytest.mark.parametrize(
    "loss", [ProbIoULoss(), GDLoss("kld", tau=1, angle_weight=0.3), RotatedIoULoss(mode="linear")]
)
def test_a_near_square_object_learns_its_angle(loss):
    assert angle_errors(loss).max() < 1


def test_without_the_angle_term_it_does_not():
    assert angle_errors(ProbIoULoss(angle_weight=0))[:2].min() > 20


def test_the_iou_loss_has_its_three_modes():
    pred, target = pairs(9)
    iou = box_iou_rotated(pred, target, aligned=True).clamp(min=0.1)
    for mode, expected in {"log": -iou.log(), "linear": 1 - iou, "square": 1 - iou**2}.items():
        loss = RotatedIoULoss(eps=0.1, reduction="none", mode=mode)
        torch.testing.assert_close(loss(pred, target), expected)
    assert RotatedIoULoss(linear=True).mode == "linear"


def assign_and_compare(losses, points, logits, boxes, objects):
    """One image's box losses, as a head computes them in fixed shapes."""
    (match,), (quality,) = TaskAlignedRotatedAssigner().assign_batch(points, logits, boxes, objects)
    targets = torch.cat([boxes.new_zeros(1, 5), objects[0].bboxes])[match]
    return sum(loss(boxes[0], targets, quality, quality.sum().clamp(min=1)) for loss in losses)


def step(function, device="cpu"):
    points, logits, boxes = (tensor.to(device) for tensor in fresh_head())
    truth = torch.tensor([[20, 22, 30, 9, 1], [47, 49, 2, 2, 0.2]])
    objects = [InstanceData(bboxes=truth, labels=torch.tensor([1, 0])).to(device)]
    losses = [MODELS.build(config) for config in CONFIGS.values()]
    return lambda: both_passes(lambda leaf: function(losses, points, logits, leaf, objects), boxes)


def test_assignment_and_losses_compile_as_one_graph():
    compiled = torch.compile(assign_and_compare, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(step(compiled)(), step(assign_and_compare)())


def waits_of_a_step():
    standin.install(as_gpu=True)
    run = step(assign_and_compare, standin.NAME)
    with torch.standin.counting_waits() as waits:
        results = run()
    torch.testing.assert_close([one.cpu() for one in results], step(assign_and_compare)())
    return [place for place, _ in waits.elements()]


def test_they_never_wait_for_a_gpu():
    assert in_own_process(waits_of_a_step) == []


@pytest.mark.parametrize("count", [0, 2])
def test_one_image_is_assigned_as_in_a_batch(count):
    assigner = TASK_UTILS.build(dict(type="mmext.TaskAlignedRotatedAssigner", topk=3))
    points, logits, boxes = fresh_head()
    truth = RotatedBoxes(torch.tensor([[20, 22, 30, 9, 1], [47, 49, 2, 2, 0.2]])[:count])
    objects = InstanceData(bboxes=truth, labels=torch.tensor([1, 0])[:count])
    (match,), (quality,) = assigner.assign_batch(points, logits, boxes, [objects])
    assert (match > 0).sum() == 3 * count
    for priors in (points, boxes[0], RotatedBoxes(boxes[0])):
        predictions = InstanceData(priors=priors, scores=logits[0], bboxes=boxes[0])
        result = assigner.assign(predictions, objects)
        assert torch.equal(result.gt_inds, match)
        assert torch.equal(result.max_overlaps, quality)
        assert torch.equal(result.labels, torch.tensor([-1, 1, 0])[match])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ProbIoULoss("l3"), "ProbIoULoss: mode must be 'l1' or 'l2'"),
        (lambda: GDLoss("bcd"), "loss_type must be 'gwd', "),
        (lambda: GDLoss("kld", "xy_stddev_pearson"), "representation must be 'xy_wh_r'"),
        (lambda: GDLoss("kld", alpha=0), "alpha must be above 0"),
        (lambda: GDLoss("gwd", sqrt=False), "sqrt must be left out for the loss_type 'gwd'"),
        (lambda: RotatedIoULoss(reduction="max"), "reduction must be"),
        (lambda: RotatedIoULoss()(torch.ones(2, 4), torch.ones(2, 4)), "must be rotated boxes"),
        (lambda: ProbIoULoss()(*pairs(3), torch.ones(3, 1)), r"weight must be of shape \[3\] or"),
        (lambda: TaskAlignedRotatedAssigner(topk=0), "topk must be a whole number from 1 to 256"),
        (
            lambda: TaskAlignedRotatedAssigner().assign(
                InstanceData(priors=torch.ones(1, 5)), None
            ),
            "needs the predicted scores and bboxes",
        ),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(UserError, match=message):
        make()


def gaps_from_mmrotate(theirs):
    """The greatest relative difference of a value or a gradient, for each set of arguments."""
    settings = [
        ("GDLoss", dict(loss_type=kind, fun=fun, tau=tau, alpha=alpha, loss_weight=3, **extra))
        for kind in ("gwd", "kld", "jd", "kld_symmax", "kld_symmin")
        for fun, tau, alpha in (("log1p", 0, 1), ("sqrt", 2, 0.5), ("none", 1, 3))
        for extra in ({}, {"normalize" if kind == "gwd" else "sqrt": False})
    ] + [("RotatedIoULoss", dict(mode=mode)) for mode in ("log", "linear", "square")]
    pred, target = pairs(40)
    # These are small enough for MMRotate's clamps to matter.
    pred[:5, :4] /= 300
    target[:5, :4] /= 300
    weight = Draw(torch.float64, torch.device("cpu")).uniform(0, 1, 40, 5)
    gaps = {}
    for name, options in settings:
        losses = (
            MODELS.build(dict(type=f"mmext.{name}", **options)),
            getattr(theirs, name)(**options),
        )
        results = [
            [
                *both_passes(loss, pred, target, reduction_override="none"),
                loss(pred, target, weight),
                loss(pred, target, weight[:, 0], avg_factor=7),
            ]
            for loss in losses
        ]
        gaps[f"{name} {options}"] = max(
            ((a - b).abs() / (b.abs() + 1e-6)).max().item() for a, b in zip(*results, strict=True)
        )
    return gaps


def rtmdet_ious(loss_bbox):
    """Each object's IoU with its class's first detection, once MMRotate's RTMDet head has
    overfitted one image with mmext's parts. One object lies between the points."""
    from mmrotate.registry import MODELS
    from mmrotate.structures import RotatedBoxes

    assigner = dict(type="mmext.TaskAlignedRotatedAssigner", topk=4)
    config = ConfigDict(
        type="RotatedRTMDetHead",
        num_classes=2,
        in_channels=16,
        feat_channels=64,
        stacked_convs=1,
        anchor_generator=dict(type="mmdet.MlvlPointGenerator", offset=0, strides=[8]),
        bbox_coder=dict(type="DistanceAnglePointCoder", angle_version="le90"),
        loss_cls=dict(type="mmdet.QualityFocalLoss", use_sigmoid=True),
        loss_bbox=loss_bbox,
        with_objectness=False,
        train_cfg=dict(assigner=assigner, allowed_border=-1, pos_weight=-1),
    )
    torch.manual_seed(0)
    head, features = MODELS.build(config), [torch.randn(1, 16, 8, 8)]
    head.init_weights()
    truth = RotatedBoxes(torch.tensor([[20, 22, 30, 12, 1], [44, 45, 5, 4, 0.2]]))
    objects = [InstanceData(bboxes=truth, labels=torch.tensor([1, 0]))]
    metas = [dict(img_shape=(64, 64), pad_shape=(64, 64))]
    optimizer = torch.optim.Adam(head.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
    for _ in range(50):
        losses = head.loss_by_feat(*head(features), objects, metas)
        optimizer.zero_grad()
        sum(losses["loss_cls"] + losses["loss_bbox"]).backward()
        optimizer.step()
        schedule.step()
    (found,) = head.predict_by_feat(
        *head(features), batch_img_metas=metas, cfg=ConfigDict(score_thr=0), with_nms=False
    )
    best = [int((found.scores * (found.labels == label)).argmax()) for label in (1, 0)]
    return box_iou_rotated(found.bboxes.tensor[best], truth.tensor, aligned=True).tolist()


def beside_mmrotate():
    from mmext.compat import mend

    mend()
    from mmrotate.models import losses
    from mmrotate.utils import register_all_modules

    register_all_modules()
    trained = {name: rtmdet_ious(config) for name, config in CONFIGS.items()}
    return {"gaps": gaps_from_mmrotate(losses), "rtmdet": trained}


@pytest.fixture(scope="module")
def found():
    return in_own_process(beside_mmrotate)


@needs_mmrotate
def test_values_and_gradients_are_mmrotates(found):
    assert len(found["gaps"]) == 33
    assert {name: gap for name, gap in found["gaps"].items() if not gap < 1e-7} == {}


@needs_mmrotate
@pytest.mark.parametrize("name", CONFIGS)
def test_mmrotates_rtmdet_head_learns_with_them(found, name):
    large, tiny = found["rtmdet"][name]
    assert large > 0.9
    # That head's box must hold its point, which lies outside this object.
    assert tiny > 0.4
