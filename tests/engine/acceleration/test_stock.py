"""The measures on the models of MMDetection and MMRotate."""

import copy
import pickle

import pytest
import torch
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from torch import nn

from mmext.compat import accelerate, mend
from mmext.engine import accelerate_model
from mmext.engine.acceleration import stock
from mmext.engine.acceleration.assignment import ASSIGNMENT, differ_by_ties
from mmext.engine.acceleration.measure import Edits
from mmext.engine.acceleration.operators import OPERATOR_MEASURES
from mmext.engine.amp import BFloat16OptimWrapper
from mmext.ops.runtime import observers
from tests.engine.acceleration.stock import batch_for, needs_mmrotate, stock_model

pytestmark = needs_mmrotate


@pytest.fixture(autouse=True, scope="module")
def _mended():
    mend()


@pytest.fixture
def _own_operators():
    """A compiled MMCV has no bfloat16 and no rotated IoU loss on a CPU."""
    with accelerate():
        yield


on_own_operators = pytest.mark.usefixtures("_own_operators")


def losses_of(model, name):
    torch.manual_seed(1)
    data = model.data_preprocessor(batch_for(name), True)
    total, losses = model.parse_losses(model.train()(**data, mode="loss"))
    total.backward()
    return losses


def holding(**parts):
    """A model that has these parts, with the measures on them, unchecked."""
    model = nn.Module()
    for name, part in parts.items():
        setattr(model, name, copy.deepcopy(part))
    assert sum(measure.apply(model, Edits()) for measure in (*OPERATOR_MEASURES, ASSIGNMENT)) == 1
    return model


TWO_STAGES = {"roi_extraction", "assignment", "sparse_backward"}


@pytest.mark.parametrize(
    ("name", "measures", "operator"),
    [
        (
            "s2anet",
            {"deformable_convolution", "oriented_convolution", "unread_scores", "sparse_backward"},
            "deform_conv2d",
        ),
        ("oriented_rcnn", TWO_STAGES, "multilevel_roi_extract"),
        ("cascade_rcnn", TWO_STAGES, "multilevel_roi_extract"),
    ],
)
def test_a_stock_model_keeps_its_measures_and_its_results(name, measures, operator):
    plain = stock_model(name)
    model = copy.deepcopy(plain)
    accelerate_model(model)
    model = pickle.loads(pickle.dumps(model))
    result, seen = accelerate_model(model), set()
    with observers.observing(lambda call: seen.add(call.spec.name)):
        losses = losses_of(model, name)
    with accelerate(["box_iou_rotated"]):  # A compiled MMCV's rounding would break ties otherwise.
        torch.testing.assert_close(losses, losses_of(plain, name), rtol=1e-3, atol=1e-5)
    with torch.no_grad():
        found = [one.eval().test_step(batch_for(name))[0].pred_instances for one in (model, plain)]
    assert len(found[0])
    torch.testing.assert_close(found[0].scores, found[1].scores, rtol=1e-3, atol=1e-5)
    assert result.left_out == {}
    assert measures <= result.applied.keys()
    assert {operator, "max_iou_assign"} <= seen


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("name", ["s2anet", "oriented_rcnn", "cascade_rcnn"])
@on_own_operators
def test_bfloat16_trains_with_boxes_in_float32(name, accelerated):
    model, types = stock_model(name).train(), set()
    result = accelerate_model(model) if accelerated else None
    wrapper = BFloat16OptimWrapper(torch.optim.SGD(model.parameters(), 0.01))

    def see(call):
        if "roi" in call.spec.name or "nms" in call.spec.name or "iou" in call.spec.name:
            types.update(a.dtype for a in call.args if torch.is_tensor(a) and a.dim() in (2, 3))

    with observers.observing(see):
        losses = model.train_step(batch_for(name), wrapper)
    assert losses["loss"].isfinite()
    assert types == {torch.float32}
    assert not (result and result.left_out)


@on_own_operators
def test_oriented_rcnn_predicts_under_plain_autocast():
    from mmext.compat.patching import undo_patch

    undo_patch("float32_boxes")
    with torch.no_grad(), torch.autocast("cpu"):
        samples = stock_model("oriented_rcnn").eval().test_step(batch_for("oriented_rcnn"))
    assert samples[0].pred_instances.bboxes.dtype == torch.float32


def test_only_predicting_skips_the_first_heads_scores():
    model = stock_model("s2anet").eval()
    accelerate_model(model)
    head, calls = model.bbox_head_init, []
    model.test_step(batch_for("s2anet"))
    head.retina_cls.forward = lambda x: calls.append(x) or x
    model.test_step(batch_for("s2anet"))
    assert not calls
    head([torch.zeros(1, 32, 4, 4)])
    assert len(calls) == 1


def boxes(count, seed):
    draws = torch.rand(count, 5, generator=torch.Generator().manual_seed(seed))
    return draws * torch.tensor([100, 100, 40, 40, 3]) + torch.tensor([0, 0, 4, 4, -1.5])


def assigner_of(calculator, **settings):
    import mmrotate.models  # noqa: F401
    from mmdet.registry import TASK_UTILS

    rule = {"pos_iou_thr": 0.5, "neg_iou_thr": 0.3, "iou_calculator": {"type": calculator}}
    return TASK_UTILS.build({"type": "mmdet.MaxIoUAssigner", **rule, **settings})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"neg_iou_thr": (0.1, 0.4), "min_pos_iou": 0.2, "gt_max_assign_all": False},
        {"match_low_quality": False},
        {"neg_iou_thr": 1},
        {"ignore_iof_thr": 0.5, "ignore_wrt_candidates": False},
    ],
)
@pytest.mark.parametrize(
    "calculator",
    ["mmdet.BboxOverlaps2D", "mmrotate.RBboxOverlaps2D", "mmrotate.RBbox2HBboxOverlaps2D"],
)
def test_assignment_is_the_stock_assigners(calculator, settings):
    from mmrotate.structures import RotatedBoxes

    objects, anchors = RotatedBoxes(boxes(9, 0)), RotatedBoxes(boxes(500, 1))
    objects.tensor[0, 2] = 0
    objects = objects.convert_to("hbox") if calculator.startswith("mmdet") else objects
    anchors = anchors if "RBboxOverlaps" in calculator else anchors.convert_to("hbox")
    arguments = (
        InstanceData(priors=anchors),
        InstanceData(bboxes=objects, labels=torch.arange(9) + 3),
        InstanceData(bboxes=objects[4:6]),
    )
    plain = assigner_of(calculator, **settings)
    theirs, ours = plain.assign(*arguments), holding(assigner=plain).assigner.assign(*arguments)
    assert (theirs.gt_inds > 0).any()
    for field in ("num_gts", "gt_inds", "labels", "max_overlaps"):
        torch.testing.assert_close(getattr(ours, field), getattr(theirs, field))


def test_an_assignment_of_predicted_boxes_is_checked():
    """RepPoints assigns boxes that have a gradient."""

    class Refining(nn.Module):
        def __init__(self):
            super().__init__()
            self.corners = nn.Parameter(torch.tensor([[0.0, 0, 8, 8], [20, 20, 30, 30]]))
            self.assigner = assigner_of("mmdet.BboxOverlaps2D")

        def forward(self, objects):
            truth = InstanceData(bboxes=objects, labels=torch.tensor([0]))
            result = self.assigner.assign(InstanceData(priors=self.corners), truth)
            return self.corners[result.gt_inds > 0] - objects

    model = Refining()
    result = accelerate_model(model)
    assert model(torch.tensor([[0.0, 0, 8, 9]])).tolist() == [[0, 0, 0, -1]]
    assert (list(result.applied), result.left_out) == (["assignment"], {})


def test_only_a_tie_excuses_another_assignment():
    assigner = assigner_of("mmdet.BboxOverlaps2D")
    objects = torch.tensor([[10.0, 10, 14, 14]])
    anchors = torch.tensor([[0.0, 0, 20, 20], [2, 2, 22, 22], [0, 0, 40, 40], [50, 50, 60, 60]])
    truth = InstanceData(bboxes=objects, labels=torch.tensor([0]))
    first = assigner.assign(InstanceData(priors=anchors), truth)

    def excused(matches):
        second = copy.deepcopy(first)
        second.gt_inds = torch.tensor(matches)
        return differ_by_ties(assigner, objects, anchors, first, second)

    assert first.gt_inds.tolist() == [1, 1, 0, 0]
    assert excused([0, 1, 0, 0])
    assert not excused([1, 1, 1, 0])
    assert not excused([1, 1, 0, 1])


@pytest.mark.parametrize(
    "settings",
    [
        {"type": "RotatedIoULoss", "mode": "linear", "loss_weight": 2.0},
        {"type": "GDLoss", "loss_type": "gwd", "loss_weight": 5.0},
        {"type": "GDLoss", "loss_type": "kld", "tau": 1, "sqrt": False},
    ],
)
@on_own_operators
def test_rotated_losses_are_mmrotates(settings):
    from mmrotate.registry import MODELS

    plain, outcomes = MODELS.build(settings), []
    target, weight = boxes(20, 0), (torch.arange(20) % 3)[:, None].float().expand(20, 5)
    for loss in (plain, holding(loss=plain).loss):
        pred = (target + boxes(20, 1) / 30).requires_grad_()
        value = loss(pred, target, weight, avg_factor=7)
        outcomes.append((value, torch.autograd.grad(value, pred)))
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "weight"),
    [
        ({}, torch.ones(4, requires_grad=True)),
        ({}, torch.tensor(2.0)),
        ({}, torch.zeros(4, 1)),
        ({"tau": -1}, torch.ones(4)),
    ],
)
def test_a_loss_that_mmexts_cannot_give_stays_mmrotates(settings, weight):
    from mmrotate.models import GDLoss

    plain, pred, outcomes = GDLoss("gwd", **settings), boxes(4, 1).requires_grad_(), []
    for loss in (plain, holding(loss=plain).loss):
        value = loss(pred, boxes(4, 0), weight=weight)
        leaves = [leaf for leaf in (pred, weight) if leaf.requires_grad]
        outcomes.append((value, torch.autograd.grad(value, leaves)))
    torch.testing.assert_close(*outcomes)


def test_a_roi_of_negative_area_is_pooled_as_by_the_stock_extractor():
    from mmrotate.models import RotatedSingleRoIExtractor

    layer = {"type": "RoIAlignRotated", "output_size": 3, "sampling_ratio": 2}
    plain = RotatedSingleRoIExtractor(layer, 4, [4, 8])
    given = (
        [torch.randn(1, 4, side, side) for side in (16, 8)],
        torch.tensor([[0, 9, 9, -8, 8, 0.0]]),
    )
    torch.testing.assert_close(holding(extractor=plain).extractor(*given), plain(*given))


def test_a_mask_of_a_larger_map_is_read_as_by_mmcv():
    from mmcv.ops import ModulatedDeformConv2d

    plain = ModulatedDeformConv2d(4, 4, 3, padding=1)
    inputs = torch.randn(2, 4, 4, 4), torch.randn(2, 18, 4, 4), torch.rand(2, 9, 8, 8)
    torch.testing.assert_close(holding(conv=plain).conv(*inputs), plain(*inputs))


@pytest.mark.parametrize(("count", "factor"), [(0, None), (30, None), (30, 1.3)])
def test_roi_extraction_is_the_stock_extractors(count, factor):
    from mmrotate.models import RotatedSingleRoIExtractor

    layer = {"type": "RoIAlignRotated", "output_size": 3, "sampling_ratio": 2, "clockwise": True}
    plain = RotatedSingleRoIExtractor(layer, 4, [4, 8, 16], finest_scale=8)
    feats = [torch.randn(2, 4, side, side) for side in (32, 16, 8)]
    rois = torch.cat([torch.arange(count)[:, None] % 2, boxes(count, 0)], dim=1)
    ours = holding(extractor=plain).extractor(feats, rois, roi_scale_factor=factor)
    torch.testing.assert_close(ours, plain(feats, rois, factor))


def test_a_head_that_views_its_input_takes_rois_pooled_from_channels_last_maps():
    from mmdet.models import SingleRoIExtractor
    from mmrotate.models.roi_heads.bbox_heads.gv_bbox_head import GVBBoxHead

    extractor = SingleRoIExtractor({"type": "RoIAlign", "output_size": 3}, 4, [4, 8])
    with MODELS.switch_scope_and_registry("mmrotate"):
        head = GVBBoxHead(roi_feat_size=3, in_channels=4, fc_out_channels=8)
    model, rois = holding(extractor=extractor, head=head), torch.tensor([[0.0, 2, 3, 30, 20]] * 2)
    feats = [torch.randn(1, 4, side, side) for side in (16, 8)]
    pooled = model.extractor([one.to(memory_format=torch.channels_last) for one in feats], rois)
    torch.testing.assert_close(model.head(pooled), head(extractor(feats, rois)))


@pytest.mark.parametrize(("side", "stride"), [(2, 1), (9, 1), (9, 2)])
@pytest.mark.parametrize("kind", ["DeformConv2d", "ModulatedDeformConv2d"])
def test_deformable_convolutions_are_mmcvs(kind, stride, side):
    from mmcv import ops

    torch.manual_seed(0)
    x, out = torch.randn(2, 4, side, side), (side - 1) // stride + 1
    given = [torch.randn(2, 18, out, out), torch.rand(2, 9, out, out)][: 1 + ("Mod" in kind)]
    pack = getattr(ops, f"{kind}Pack")(4, 6, 3, stride, 1)
    nn.init.normal_(pack.conv_offset.weight, std=0.2)
    cases = [(pack, [x])] * (side > 2) + [(getattr(ops, kind)(4, 6, 3, stride, 1), [x, *given])]
    for plain, inputs in cases:
        torch.testing.assert_close(holding(conv=plain).conv(*inputs), plain(*inputs))


def test_a_compiled_mmcvs_modules_never_get_channels_last(monkeypatch):
    from mmcv.ops import RoIAlign

    monkeypatch.setattr(stock, "mmcv_is_lite", lambda: False)
    monkeypatch.setattr(RoIAlign, "forward", lambda self, x: x.is_contiguous())
    model = nn.Sequential(nn.Conv2d(3, 4, 1), RoIAlign(2))
    accelerate_model(model)
    assert model(torch.ones(1, 3, 4, 4))


@pytest.mark.parametrize("min_bbox_size", [0, 20, 1000])
def test_post_processing_keeps_the_same_boxes_and_indexes_none_by_itself(
    min_bbox_size, monkeypatch
):
    from mmengine import ConfigDict
    from mmrotate.structures import RotatedBoxes

    def kept():
        results = InstanceData(
            bboxes=RotatedBoxes(boxes(200, 0)),
            scores=boxes(200, 1)[:, 0],
            labels=torch.arange(200) % 3,
        )
        nms = {"type": "nms_rotated", "iou_threshold": 0.1}
        cfg = ConfigDict(min_bbox_size=min_bbox_size, nms=nms, max_per_img=30)
        results = head._bbox_post_process(results=results, cfg=cfg)
        assert (type(results), type(results.bboxes)) == (InstanceData, RotatedBoxes)
        return results.bboxes.tensor, results.scores, results.labels

    head = stock_model("s2anet").bbox_head_init
    expected = kept()
    assert "box_indexing" in accelerate_model(head).applied
    monkeypatch.setattr(RotatedBoxes, "cat", None)
    torch.testing.assert_close(kept(), expected, rtol=0, atol=0)
