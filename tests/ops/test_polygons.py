import math
import random

import pytest
import torch

from mmext import ops
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import as_tuple, observing
from mmext.ops.specs.samples import Draw

pytestmark = pytest.mark.usefixtures("device")

SQUARE = [0.0, 0, 4, 0, 4, 4, 0, 4]
DART = [0.0, 0, 4, 0, 1, 1, 0, 4]  # Concave, with an area of 4.
BOW_TIE = [0.0, 0, 4, 4, 4, 0, 0, 4]
SPECS = {spec.name: spec for spec in ops.registered_ops() if spec.direction == "forward"}


def rows(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


def as_set(quads):
    """Nine points with the same hull: the corners, and then their mean."""
    mean = quads.view(-1, 4, 2).mean(1)
    return torch.cat([quads, mean.repeat(1, 5)], 1)


def corners_of(boxes):
    spokes = torch.tensor([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j], dtype=torch.complex128) / 2
    x, y, w, h, angle = boxes.double().T[..., None]
    turned = torch.complex(spokes.real * w, spokes.imag * h) * torch.polar(w / w, angle)
    return torch.view_as_real(turned + torch.complex(x, y)).flatten(1)


def scattered(kind, count, points):
    """Float32 rows of points, in the ways that break polygon code."""
    xy = torch.rand(count, points, 2, dtype=torch.float64)
    slant = xy.new_tensor([[0.8, 0.6], [-0.6, 0.8]])
    needles = xy * xy.new_tensor([1000, 1e-3])
    made = {
        "ordinary": xy * 100,
        "grid": (xy * 3).round(),
        "huge": xy * 1e30,
        "tiny": xy * 1e-30,
        "far": xy * 8 + 1e6,
        "thin": needles,
        "slanted": needles @ slant,
        "any size": (xy - 0.5) * 10 ** (24 * torch.rand(count, 1, 1) - 12),
    }
    return made[kind].flatten(1).float()


KINDS = ["ordinary", "grid", "huge", "tiny", "far", "thin", "slanted", "any size"]


def outline(row):
    return pytest.importorskip("shapely").Polygon(row.view(-1, 2).tolist())


def hull(*parts):
    return (
        pytest.importorskip("shapely").MultiPoint(torch.cat(parts).view(-1, 2).tolist()).convex_hull
    )


def simple(quads):
    """Those that shapely takes: with an area, and not touching or crossing themselves."""
    return quads[[outline(quad).is_valid for quad in quads]]


def shared_and_either(a, b):
    shared = a.intersection(b).area if a.area else 0
    return shared, a.area + b.area - shared


@pytest.mark.parametrize("kind", KINDS)
def test_overlaps_agree_with_shapely(kind):
    quads, sets = simple(scattered(kind, 100, 4))[:16], scattered(kind, 16, 9)
    shapes = [outline(quad) for quad in quads]
    for result, others, over_first in [
        (ops.box_iou_quadri(quads, quads), shapes, False),
        (ops.box_iou_quadri(quads, quads, "iof"), shapes, True),
        (ops.convex_iou(sets, quads), [hull(points) for points in sets], False),
    ]:
        areas = [[(a.area, *shared_and_either(a, b)) for b in shapes] for a in others]
        own, shared, either = rows(*areas, dtype=torch.float64).unbind(2)
        expected = shared / (own if over_first else either)
        assert expected.max() > 0.1
        assert (result - expected).abs().max() < 1e-6

    expected = []
    for points, quad in zip(sets, quads, strict=True):
        shared, either = shared_and_either(hull(points), outline(quad))
        expected.append(shared / either - 1 + either / hull(points, quad).area)
    assert ops.convex_giou(sets, quads)[0].tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_points_agree_with_shapely(kind):
    shapely = pytest.importorskip("shapely")
    quads, points = simple(scattered(kind, 40, 4)), scattered(kind, 60, 1)
    x, y = points.T.tolist()
    expected = [shapely.contains_xy(outline(quad), x, y).tolist() for quad in quads]
    assert any(map(any, expected))
    assert ops.points_in_polygons(points, quads).T.tolist() == expected


def test_rectangles_agree_with_opencv():
    cv2 = pytest.importorskip("cv2")
    sets = torch.cat([scattered("ordinary", 100, 9), scattered("grid", 100, 9)])
    for points, corners in zip(sets.cpu(), ops.min_area_polygons(sets).cpu(), strict=True):
        _, (width, height), _ = cv2.minAreaRect(points.view(9, 2).numpy())
        assert outline(corners).area == pytest.approx(width * height, rel=1e-5)
        assert outline(corners).buffer(1e-4).contains(hull(points))


@pytest.mark.parametrize("kind", KINDS[1:])
def test_the_references_hold_on_hard_input(kind):
    """Else the accuracy hook would raise false alarms."""
    quads, sets = scattered(kind, 20, 4), scattered(kind, 20, 9)
    for name, *args in [
        ("box_iou_quadri", quads, quads, "iof", False),
        ("points_in_polygons", sets[:, :2], quads),
        ("min_area_polygons", sets),
        ("convex_iou", sets, quads),
        ("convex_giou", sets, quads),
    ]:
        assert check(SPECS[name], args, SPECS[name].kernel(*args)).passed, name


def test_rectangles_overlap_as_rotated_boxes_do(device):
    boxes = Draw(torch.float64, device).rotated_boxes(50)
    quads = corners_of(boxes)
    torch.testing.assert_close(ops.box_iou_quadri(quads, quads), ops.box_iou_rotated(boxes, boxes))
    scores = torch.rand(50)
    assert torch.equal(
        ops.nms_quadri(quads, scores, 0.1)[1], ops.nms_rotated(boxes, scores, 0.1)[1]
    )


def test_a_trapezium_does_not_equal_a_rectangle_of_its_area():
    """MMCV gives 1 here."""
    iou = ops.box_iou_quadri(rows([1, 1, 3, 4, 4, 4, 4, 1]), rows([2, 1, 2, 4, 4, 4, 4, 1]))
    assert iou.item() == pytest.approx(7 / 9)


@pytest.mark.parametrize(("quad", "area"), [(SQUARE, 16), (DART, 4), (BOW_TIE, 16)])
def test_neither_the_first_corner_nor_the_direction_matters(quad, area):
    corners = rows(*quad).view(4, 2)
    orders = [each.roll(i, 0).flatten() for each in (corners, corners.flip(0)) for i in range(4)]
    quads, square = torch.stack(orders), rows(SQUARE)
    assert ops.box_iou_quadri(quads, quads).unique().tolist() == [1]
    assert ops.box_iou_quadri(quads, square).unique().tolist() == [area / 16]
    assert ops.convex_iou(as_set(square), quads).unique().tolist() == [area / 16]
    values, gradients = ops.convex_giou(as_set(square + 0.25).expand(8, -1), quads)
    torch.testing.assert_close(values, values[:1].expand(8))
    torch.testing.assert_close(gradients, gradients[:1].expand(8, -1))


def test_shapes_that_touch_or_are_apart_give_exactly_zero():
    slant = rows([0.8, 0.6], [-0.6, 0.8])
    grid = torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0))
    tiles = ((grid[:, None] + rows(*SQUARE).view(4, 2) / 4) @ slant).flatten(1)
    assert torch.equal(ops.box_iou_quadri(tiles, tiles), torch.eye(16))
    assert len(ops.nms_quadri(tiles, torch.rand(16), 0.0)[1]) == 16


def test_a_point_on_an_outline_is_outside():
    points = rows([0, 0], [2, 0], [4, 2], [2, 4], [0, 2], [2, 2], [1, 1], [0.5, 1], [3, 2], [-1, 0])
    assert ops.points_in_polygons(points, rows(SQUARE, DART, BOW_TIE)).T.tolist() == [
        [0, 0, 0, 0, 0, 1, 1, 1, 1, 0],
        [0, 0, 0, 0, 0, 0, 0, 1, 0, 0],
        [0, 0, 0, 0, 0, 0, 0, 1, 1, 0],
    ]


def test_a_rectangle_has_its_corners_in_mmcvs_order():
    quads = rows([1, 2, 5, 2, 5, 3, 1, 3], [0, 0, 8, 6, 5, 10, -3, 4], [1, 1, 2, 3, 3, 5, 2, 3])
    expected = rows([5, 2, 1, 2, 1, 3, 5, 3], [8, 6, 0, 0, -3, 4, 5, 10], [3, 5, 1, 1, 1, 1, 3, 5])
    torch.testing.assert_close(ops.min_area_polygons(as_set(quads)), expected)
    assert ops.min_area_polygons(torch.full((1, 18), 7.0)).tolist() == [[7] * 8]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e200])
def test_broken_shapes_overlap_nothing_and_show_in_a_loss(value):
    square = rows(SQUARE, dtype=torch.float64)
    broken = square.repeat(8, 1).fill_diagonal_(value)
    sets = as_set(square).repeat(18, 1).fill_diagonal_(value)
    assert not ops.box_iou_quadri(broken, square).any()
    assert not ops.box_iou_quadri(square.expand(8, -1), broken, "iof", aligned=True).any()
    assert not ops.convex_iou(sets, square).any()
    assert not ops.convex_iou(as_set(square), broken).any()
    assert not ops.points_in_polygons(square[:, :2] + 2, broken).any()
    assert len(ops.nms_quadri(broken, torch.rand(8), 0.0)[1]) == 8
    assert ops.min_area_polygons(sets).isnan().all()
    for pair in ((sets, square.expand(18, -1)), (as_set(square).expand(8, -1), broken)):
        assert all(result.isnan().all() for result in ops.convex_giou(*pair))


def test_the_gradient_of_giou_is_that_of_its_value(device):
    draw = Draw(torch.float64, device)
    sets, quads = draw.point_sets(60), draw.point_sets(60, 4)
    steps = 1e-6 * torch.eye(18, dtype=torch.float64)[:, None]
    ahead, behind = (
        ops.convex_giou((sets + step).flatten(0, 1), quads.repeat(18, 1))[0].view(18, 60).T
        for step in (steps, -steps)
    )
    gradients = ops.convex_giou(sets, quads)[1]
    torch.testing.assert_close(gradients, (ahead - behind) / 2e-6, rtol=0, atol=1e-8)


def test_giou_is_at_rest_on_its_target_and_finite_without_an_area():
    square, point = rows(SQUARE), torch.full((1, 18), 8.0)
    values, gradients = ops.convex_giou(as_set(square), square)
    assert (values.item(), gradients.abs().max().item()) == (1, 0)
    values, gradients = ops.convex_giou(point, square)
    assert values.item() == -0.5
    assert gradients[0].tolist() == [-1 / 32] * 2 + [0] * 16
    values, gradients = ops.convex_giou(point, point[:, :8])
    assert (values.item(), gradients.abs().max().item()) == (0, 0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_observer_can_check_the_gradient_of_giou_inside_the_call(device, mode):
    draw, results = Draw(torch.float32, device), []
    with mode(), observing(lambda call: results.append(check(call.spec, call.args, call.outputs))):
        ops.convex_giou(draw.point_sets(5), draw.quadrilaterals(5))
    assert [result.passed for result in results] == [True]


def test_a_wrong_gradient_of_giou_is_not_excused(device):
    draw = Draw(torch.float32, device)
    args = draw.point_sets(5), draw.quadrilaterals(5)
    values, gradients = ops.convex_giou(*args)
    for row in range(5):
        wrong = gradients * (1 + 0.01 * (torch.arange(5) == row))[:, None]
        assert not check(SPECS["convex_giou"], args, (values, wrong)).passed


def test_nms_honours_labels_and_keeps_an_iou_at_the_threshold():
    quads, scores = rows(DART, SQUARE, SQUARE), rows(0.9, 0.8, 0.7)
    assert ops.nms_quadri(quads, scores, 0.25)[1].tolist() == [0, 1]
    assert ops.nms_quadri(quads, scores, 0.24)[0].tolist() == [[*DART, scores[0].item()]]
    labels = torch.tensor([0, 0, 10**9])
    assert ops.nms_quadri(quads, scores, 0.24, labels)[1].tolist() == [0, 2]
    assert ops.batched_nms(quads, scores, labels, {"iou_threshold": 0.24})[1].tolist() == [0, 2]
    with pytest.raises(ValueError, match=r"'nms_quadri' for \[N, 8\], got 'nms' for \[3, 8\]"):
        ops.batched_nms(quads, scores, labels, {"type": "nms", "iou_threshold": 0.5})


def test_a_large_call_is_the_same_on_any_threads_and_under_autocast(device, with_threads):
    draw = Draw(torch.float32, device)
    sets, quads, scores = draw.point_sets(600), draw.quadrilaterals(600), draw.normal(600)
    for name, *args in [
        ("box_iou_quadri", quads[:20], quads, "iou", False),
        ("nms_quadri", quads, scores, 0.1, None),
        ("points_in_polygons", sets[:, :2], quads[:20]),
        ("min_area_polygons", sets),
        ("convex_iou", sets, quads[:20]),
        ("convex_giou", sets, sets[:, 4:12] + 3),
    ]:
        spec = SPECS[name]
        alone = with_threads(1, lambda spec=spec, args=args: spec.kernel(*args))
        with torch.autocast(device.type, dtype=torch.bfloat16):
            together = with_threads(3, lambda spec=spec, args=args: spec.kernel(*args))
        torch.testing.assert_close(together, alone, rtol=0, atol=0)
        _, sample = spec.shrink(args, as_tuple(alone), random.Random(0))
        assert 0 < sample[0].numel() < as_tuple(alone)[0].numel()
        assert check(spec, args, alone).passed


def test_mistakes_are_named():
    square = rows(SQUARE)
    with pytest.raises(
        ValueError, match=r"box_iou_quadri: mode must be 'iou' or 'iof', got 'giou'"
    ):
        ops.box_iou_quadri(square, square, "giou")
    with pytest.raises(ValueError, match=r"bboxes2 must be as long as bboxes1 \(1\) when aligned"):
        ops.box_iou_quadri(square, square.expand(2, -1), aligned=True)
    with pytest.raises(ValueError, match=r"pointsets must be of shape \[N, 18\].*got \[1, 8\]"):
        ops.convex_iou(square, square)
