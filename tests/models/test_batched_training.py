"""The heads' ways round MMDetection's waits give MMDetection's results, from the same seed."""

import pytest
import torch

from mmext.models import OrientedRPNHead, RotatedBBoxHead, StandardRoIHead
from mmext.models.constants import constant
from mmext.models.heads.anchors import AnchorCache
from mmext.models.task_modules.sampling import draw_samples
from mmext.utils import UserError
from tests.models.test_oriented_rcnn import small_model
from tests.models.test_s2anet import BOXES, batch

# isort: split
from mmdet.models import BBoxHead, RPNHead, roi_heads
from mmdet.models.task_modules import AnchorGenerator, AssignResult, RandomSampler
from mmengine.structures import InstanceData


@pytest.mark.parametrize("neg_pos_ub", [-1, 0, 1.5])
def test_the_draws_are_the_random_samplers(neg_pos_ub):
    sampler = RandomSampler(16, 0.25, neg_pos_ub, add_gt_as_proposals=False)
    torch.manual_seed(0)
    matches = [torch.randint(-1, most, (n,)) for most, n in ((300, 900), (3, 90), (1, 50), (3, 7))]
    matches.append(torch.zeros(0).long())
    torch.manual_seed(1)
    picks = draw_samples(sampler, matches)
    torch.manual_seed(1)
    for match, (positives, negatives) in zip(matches, picks, strict=True):
        expected = sampler.sample(
            AssignResult(300, match, match.float(), match),
            InstanceData(priors=torch.zeros(len(match), 4)),
            InstanceData(bboxes=torch.zeros(300, 4), labels=torch.zeros(300)),
        )
        assert positives.tolist() == expected.pos_inds.tolist()
        assert negatives.tolist() == expected.neg_inds.tolist()


def losses_and_gradients(model):
    data = batch(model, ((70, 100), BOXES), ((40, 50), []), ((64, 64), BOXES[1:]))
    model.zero_grad()
    torch.manual_seed(0)
    total, losses = model.parse_losses(model(**data, mode="loss"))
    total.backward()
    return dict(losses), {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"train_cfg.rpn.assigner.type": "MaxIoUAssigner", "train_cfg.rpn.allowed_border": 0},
        {"train_cfg.rpn.pos_weight": 2, "train_cfg.rcnn.pos_weight": 3},
        {"train_cfg.rpn.allowed_border": 4, "train_cfg.rcnn.sampler.add_gt_as_proposals": False},
        {"roi_head.bbox_head.reg_class_agnostic": False},
        {"roi_head.bbox_head.reg_decoded_bbox": True},
        {"rpn_head.loss_cls.type": "mmdet.FocalLoss", "train_cfg.rcnn.sampler.type": "OHEMSampler"},
    ],
)
def test_oriented_rcnn_trains_as_on_mmdetections_heads(options, monkeypatch):
    model = small_model(**options)
    ours = losses_and_gradients(model)
    monkeypatch.setattr(OrientedRPNHead, "loss_by_feat", RPNHead.loss_by_feat)
    monkeypatch.setattr(StandardRoIHead, "loss", roi_heads.StandardRoIHead.loss)
    monkeypatch.setattr(RotatedBBoxHead, "loss", BBoxHead.loss)
    torch.testing.assert_close(ours, losses_and_gradients(model), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("nms", "most"),
    [({}, 20), ({"type": "nms_rotated"}, 25), ({"max_num": 9}, 9), ({"class_agnostic": True}, 12)],
)
def test_an_images_proposals_do_not_depend_on_its_batch(nms, most):
    head = small_model().rpn_head
    torch.manual_seed(0)
    scores = [torch.randn(3, 3, n, n) for n in (8, 4)]
    deltas = [torch.randn(3, 18, n, n) / 2 for n in (8, 4)]
    for level in deltas:
        level[1] = -9  # All of this image's boxes are too small.
    metas = [dict(img_shape=(64, side)) for side in (64, 64, 30)]
    cfg = dict(min_bbox_size=12, nms=dict(iou_threshold=0.3, **nms))
    cfg["max_per_img"] = 25 if "max_num" in nms else most
    together = head.predict_by_feat(scores, deltas, batch_img_metas=metas, cfg=cfg)
    assert [len(found) for found in together] == [most, 0, most]
    for image, found in enumerate(together):
        maps = ([level[image : image + 1] for level in part] for part in (scores, deltas))
        (alone,) = head.predict_by_feat(*maps, batch_img_metas=[metas[image]], cfg=cfg)
        torch.testing.assert_close(dict(found.items()), dict(alone.items()))
        assert (found.bboxes[:, 2:4] > 12).all()
        assert (found.scores.diff() <= 0).all()


def test_an_image_that_holds_no_anchor_is_named():
    model = small_model(**{"train_cfg.rpn.allowed_border": 0})
    with pytest.raises(UserError, match=r"no anchor that lies wholly on it.*allowed_border=-1"):
        model(**batch(model, ((64, 64), BOXES), ((9, 9), [])), mode="loss")


@pytest.mark.parametrize("how", ["subclass", "wrapper"])
def test_a_replaced_assign_is_called(how):
    model, seen = small_model(), []
    assigner = model.rpn_head.assigner
    own = type(assigner).assign

    def assign(*args):
        seen.append(len(args[-2]))
        return own(assigner, *args[-3:])

    if how == "subclass":
        assigner.__class__ = type("OwnAssigner", (type(assigner),), {"assign": assign})
    else:
        assigner.assign = assign
    losses_and_gradients(model)
    assert seen == [2, 0, 1]


@pytest.mark.parametrize(
    ("step", "times"), [("get_anchors", 1), ("get_targets", 1), ("_get_targets_single", 3)]
)
def test_a_subclass_step_of_the_rpn_loss_is_called(step, times):
    model, calls = small_model(), []

    def overridden(*args, **kwargs):
        calls.append(step)
        return getattr(RPNHead, step)(*args, **kwargs)

    model.rpn_head.__class__ = type("OwnHead", (OrientedRPNHead,), {step: overridden})
    losses_and_gradients(model)
    assert len(calls) == times


def test_a_subclass_loss_of_one_level_counts():
    class OwnHead(OrientedRPNHead):
        def loss_by_feat_single(self, *args, **kwargs):
            loss_cls, loss_bbox = super().loss_by_feat_single(*args, **kwargs)
            return 3 * loss_cls, loss_bbox

    model = small_model()
    before = losses_and_gradients(model)[0]["loss_rpn_cls"]
    model.rpn_head.__class__ = OwnHead
    torch.testing.assert_close(losses_and_gradients(model)[0]["loss_rpn_cls"], 3 * before)


def test_anchors_from_inference_serve_in_training():
    cache, generator = AnchorCache(), AnchorGenerator([8], [1.0], [2])
    maps = [torch.zeros(1, 1, 2, 2)]
    with torch.inference_mode():
        cache.get(generator, maps)
    weights = torch.ones(4, 4, requires_grad=True)
    (weights * cache.get(generator, maps)).sum().backward()
    assert weights.grad[0].tolist() == [-8, -8, 8, 8]


def test_a_constant_from_inference_serves_in_training():
    with torch.inference_mode():
        constant((7.0, 11.0), torch.ones(1))
    weights = torch.ones(2, requires_grad=True)
    (weights * constant((7.0, 11.0), weights)).sum().backward()
    assert weights.grad.tolist() == [7, 11]
