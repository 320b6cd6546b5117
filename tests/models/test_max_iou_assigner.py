import itertools

import pytest
import torch

from mmext.models import MaxIoUAssigner, RBboxOverlaps2D
from mmext.models.task_modules import max_iou_assigner
from mmext.ops import instruction_sets, use_instruction_set
from mmext.structures import RotatedBoxes

# isort: split
from mmdet.models.task_modules import MaxIoUAssigner as Original
from mmengine.structures import InstanceData

ROTATED = dict(type="mmext.RBboxOverlaps2D")


def scene(objects=14, regions=5):
    """Boxes on a coarse grid, so that ties abound. Two objects are equal and one is far away."""
    generator = torch.Generator().manual_seed(0)

    def boxes(count):
        steps = torch.randint(1, 7, (count, 5), generator=generator)
        return steps * torch.tensor([8, 8, 4, 4, torch.pi / 4])

    grid = torch.arange(0.0, 64, 8)
    anchors = torch.cartesian_prod(grid, grid, *torch.tensor([[16.0], [16], [0]]))
    truth = boxes(14)
    truth[1, 0], truth[5], truth[12] = 900, anchors[27], anchors[27]
    return (
        InstanceData(priors=torch.cat([anchors, boxes(40), anchors[20:30]])),
        InstanceData(bboxes=truth[:objects], labels=torch.arange(objects) % 5),
        InstanceData(bboxes=boxes(regions)),
    )


def assert_same(arguments, **settings):
    settings = dict(pos_iou_thr=0.5, neg_iou_thr=0.4, iou_calculator=ROTATED) | settings
    ours, theirs = (kind(**settings).assign(*arguments) for kind in (MaxIoUAssigner, Original))
    assert ours.num_gts == theirs.num_gts
    for name in ("gt_inds", "max_overlaps", "labels"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), atol=0, rtol=0)
    return ours


class OwnCalculator(RBboxOverlaps2D):
    """One that the assigner cannot replace by its operator."""


@pytest.mark.parametrize(
    ("calculator", "pairs"),
    [(RBboxOverlaps2D, 400), *((OwnCalculator, pairs) for pairs in (1, 400, 10**6))],
)
def test_results_are_mmdetections(calculator, pairs, monkeypatch):
    monkeypatch.setattr(max_iou_assigner, "_MAX_PAIRS", pairs)
    quality = [
        dict(match_low_quality=False),
        dict(match_low_quality=False, pos_iou_thr=0.0),
        dict(min_pos_iou=0),
        dict(min_pos_iou=0.3, neg_iou_thr=(0.1, 0.3)),
        dict(min_pos_iou=0, gt_max_assign_all=False),
        dict(min_pos_iou=0.3, gt_max_assign_all=False, gpu_assign_thr=3),
    ]
    ignoring = [{}, dict(ignore_iof_thr=0.4), dict(ignore_iof_thr=0.4, ignore_wrt_candidates=False)]
    arguments = scene()
    overlap = dict(iou_calculator=dict(type=calculator))
    results = [
        assert_same(arguments, **a, **b, **overlap) for a, b in itertools.product(quality, ignoring)
    ]
    assert len({tuple(result.gt_inds.tolist()) for result in results}) == len(results)


def test_nothing_to_match_or_to_ignore():
    assert_same(scene(objects=0), ignore_iof_thr=0.4)
    assert_same(scene(regions=0), ignore_iof_thr=0.4)
    anchors, objects, _ = scene()
    assert_same((anchors[:0], objects))


def test_box_types_and_horizontal_boxes(monkeypatch):
    monkeypatch.setattr(max_iou_assigner, "_MAX_PAIRS", 400)
    for convert, overlap in [
        (RotatedBoxes, ROTATED),
        (lambda b: torch.cat([b[:, :2], b[:, :2] + b[:, 2:4]], 1), dict(type="BboxOverlaps2D")),
    ]:
        arguments = scene()
        for instances, field in zip(arguments, ("priors", "bboxes", "bboxes"), strict=True):
            instances[field] = convert(instances[field])
        assert_same(arguments, iou_calculator=overlap, ignore_iof_thr=0.4, min_pos_iou=0.1)


@pytest.mark.parametrize("by_anchor", [True, False])
def test_no_matrix_is_larger_than_the_limit(by_anchor, monkeypatch):
    monkeypatch.setattr(max_iou_assigner, "_MAX_PAIRS", 300)
    assigner = MaxIoUAssigner(
        0.5, 0.4, ignore_iof_thr=0.4, ignore_wrt_candidates=by_anchor, iou_calculator=ROTATED
    )
    overlap, sizes = assigner.iou_calculator, []

    def noting(first, second, **options):
        sizes.append(len(first) * len(second))
        return overlap(first, second, **options)

    assigner.iou_calculator = noting
    assigner.assign(*scene())
    assert max(sizes) <= 300
    assert sum(sizes) == 114 * (14 + 5)


def pyramid(horizontal):
    """Anchors of a 300 px image on three levels, with which small objects have many ties."""
    levels = []
    for stride in (4, 8, 32):
        centres = torch.cartesian_prod(*[torch.arange(0.0, 300, stride)] * 2)
        sides = torch.full_like(centres, 3.3 * stride)
        parts = (
            [centres - sides / 2, centres + sides / 2]
            if horizontal
            else [centres, sides, 0 * sides[:, :1]]
        )
        levels.append(torch.cat(parts, 1))
    return torch.cat(levels)


def crowd(count, seed):
    draws = torch.rand(count, 5, generator=torch.Generator().manual_seed(seed))
    return draws * torch.tensor([400, 400, 60, 12, 3]) + torch.tensor([-50, -50, 1, 1, 0])


@pytest.mark.parametrize("variant", instruction_sets())
@pytest.mark.parametrize("overlap", ["mmext.RBboxOverlaps2D", "mmext.RBbox2HBboxOverlaps2D"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ties_fall_as_in_mmdetection_to_the_last_bit(variant, overlap, dtype):
    anchors = pyramid(horizontal="2H" in overlap).to(dtype)
    objects = InstanceData(bboxes=crowd(300, 0).to(dtype), labels=torch.arange(300))
    settings = [dict(min_pos_iou=0.01), dict(min_pos_iou=0, gt_max_assign_all=False)]
    with use_instruction_set(variant):
        for priors, own in itertools.product([anchors, anchors[-103:-100]], settings):
            arguments = InstanceData(priors=priors), objects
            assert (
                assert_same(arguments, iou_calculator=dict(type=overlap), **own).gt_inds.max() > 0
            )


@pytest.mark.parametrize("by_anchor", [True, False])
@pytest.mark.parametrize("overlap", ["mmdet.BboxOverlaps2D", "mmext.RBbox2HBboxOverlaps2D"])
def test_horizontal_anchors_are_ignored_as_in_mmdetection(overlap, by_anchor):
    anchors = pyramid(horizontal=True)
    anchors[0, 2] = anchors[0, 0]
    boxes = crowd(60, 0)
    if overlap.startswith("mmdet"):
        boxes = RotatedBoxes(boxes).convert_to("hbox").tensor
    objects = InstanceData(bboxes=boxes[:30], labels=torch.arange(30))
    arguments = InstanceData(priors=anchors), objects, InstanceData(bboxes=boxes[30:])
    settings = dict(iou_calculator=dict(type=overlap), ignore_wrt_candidates=by_anchor)
    result = assert_same(arguments, ignore_iof_thr=0.4, min_pos_iou=0.01, **settings)
    assert 0 < (result.max_overlaps == -1).sum() < len(anchors) / 2


@pytest.mark.parametrize("calculator", [RBboxOverlaps2D, OwnCalculator])
def test_a_batch_is_its_images_without_the_anchors_that_are_not_usable(calculator):
    settings = dict(min_pos_iou=0, ignore_iof_thr=0.1, iou_calculator=dict(type=calculator))
    anchors = pyramid(horizontal=False)[::3]
    batch = torch.stack([anchors, anchors + 0.25, anchors])
    usable = batch[..., 0] < torch.tensor([[200], [999], [100]])
    objects, ignored = [crowd(30, 1), crowd(9, 2), crowd(0, 3)], [None, crowd(9, 4), crowd(9, 5)]
    before = usable.clone()
    match, _ = MaxIoUAssigner(0.5, 0.4, **settings).assign_batch(batch, objects, ignored, usable)
    assert torch.equal(usable, before)
    assert (match[~usable] == -1).all()
    for own, priors, boxes, regions, kept in zip(
        match, batch, objects, ignored, usable, strict=True
    ):
        expected = Original(0.5, 0.4, **settings).assign(
            InstanceData(priors=priors[kept]),
            InstanceData(bboxes=boxes, labels=torch.arange(len(boxes))),
            None if regions is None else InstanceData(bboxes=regions),
        )
        assert torch.equal(own[kept], expected.gt_inds)


def test_horizontal_objects_may_be_integers():
    anchors = torch.tensor([[0.0, 0, 10, 10], [4, 0, 14, 10], [30, 30, 40, 40]])
    objects = InstanceData(bboxes=torch.tensor([[0, 0, 10, 9]]), labels=torch.tensor([2]))
    arguments = InstanceData(priors=anchors), objects
    result = assert_same(arguments, iou_calculator=dict(type="mmdet.BboxOverlaps2D"))
    assert result.gt_inds.tolist() == [1, 0, 0]
