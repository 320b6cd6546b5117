import json
import math
from pathlib import Path

import pytest
import torch

from mmext.ops import box_iou_rotated
from mmext.ops.box_iou_rotated import reference

pytestmark = pytest.mark.usefixtures("device")

REPORTED = json.loads((Path(__file__).parents[1] / "data/rotated_iou.json").read_text())


def by_shapely(first, second, mode):
    """Aligned overlaps, with each pair moved to the first box's centre to spare float64's bits."""
    shapely, np = pytest.importorskip("shapely"), pytest.importorskip("numpy")
    a, b = first.double().cpu().numpy(), second.double().cpu().numpy()

    def polygons(boxes):
        x = np.array([-0.5, 0.5, 0.5, -0.5]) * boxes[:, 2:3]
        y = np.array([-0.5, -0.5, 0.5, 0.5]) * boxes[:, 3:4]
        cos, sin = np.cos(boxes[:, 4:]), np.sin(boxes[:, 4:])
        corners = np.stack([x * cos - y * sin, x * sin + y * cos], -1)
        return shapely.polygons(corners + (boxes[:, :2] - a[:, :2])[:, None])

    shared = shapely.area(shapely.intersection(polygons(a), polygons(b)))
    area_a, area_b = a[:, 2] * a[:, 3], b[:, 2] * b[:, 3]
    return torch.tensor(shared / (area_a if mode == "iof" else area_a + area_b - shared))


def log_uniform(low, high, *shape):
    return torch.empty(shape, dtype=torch.float64).uniform_(math.log(low), math.log(high)).exp()


def hard_pairs(kind, count=3000):
    """Second boxes are the first ones, disturbed in proportion to their width."""
    length, aspect, centre, noise = {
        "ordinary": ((4, 400), (1, 6), 1e3, (0.1, 2)),
        "near-identical": ((4, 3000), (1, 20), 1e3, (1e-8, 1e-2)),
        "slender": ((50, 1000), (8, 100), 1e2, (1e-4, 2)),
        "thin": ((500, 2000), (1e2, 1e6), 1, (1e-3, 2)),
        "tiny": ((1e-20, 1e-3), (1, 10), 0, (1e-3, 2)),
        "huge": ((1e10, 1e30), (1, 10), 0, (1e-3, 2)),
        "far-away": ((4, 400), (1, 6), 1e7, (1e-3, 2)),
        "unequal": ((1, 1000), (1, 30), 10, (0.1, 2)),
    }[kind]
    w = log_uniform(*length, count)
    h = w / log_uniform(*aspect, count)
    x, y, angle = torch.randn(3, count, dtype=torch.float64)
    first = torch.stack([x * centre, y * centre, w, h, angle * 2], 1)
    nudge = torch.randn(5, count, dtype=torch.float64) * log_uniform(*noise, count)
    second = first + torch.stack([h, h, 0 * w, 0 * h, h / w], 1) * nudge.T
    second[:, 2:4] *= (nudge[2:4].T / 2).exp()
    if kind == "unequal":
        second[:, 2:4] *= log_uniform(1e-3, 1e3, count, 1)
        second[:, 0] += second[:, 3] * torch.randn(count) / 2
        second[::2, 4] = torch.randn(count // 2)
    second[::7, 4] += math.pi
    return first, second


KINDS = ["ordinary", "near-identical", "slender", "thin", "tiny", "huge", "far-away", "unequal"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["iou", "iof"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_hard_pairs_match_shapely(kind, mode, dtype):
    first, second = (boxes.to(dtype) for boxes in hard_pairs(kind))
    exact = by_shapely(first, second, mode)
    assert (exact > 0.01).float().mean() > 0.2
    assert (box_iou_rotated(first, second, mode, aligned=True) - exact).abs().max() <= 1e-5
    matrix = box_iou_rotated(first[:200], second[:200], mode)
    assert (matrix.diagonal() - exact[:200]).abs().max() <= 1e-5
    assert (reference(first, second, mode, aligned=True) - exact).abs().max() <= 1e-8


@pytest.mark.parametrize("kind", KINDS)
def test_hard_pairs_match_the_reference(kind):
    first, second = (boxes.float() for boxes in hard_pairs(kind, 100))
    assert (box_iou_rotated(first, second) - reference(first, second)).abs().max() <= 1e-5


@pytest.mark.parametrize("case", REPORTED, ids=lambda case: case["kind"])
def test_reported_pairs(case):
    first, second, exact = (torch.tensor(case[key]) for key in ("bboxes1", "bboxes2", "iou"))
    torch.testing.assert_close(box_iou_rotated(first, second), exact, rtol=0, atol=1e-5)
    torch.testing.assert_close(box_iou_rotated(second, first), exact.T, rtol=0, atol=1e-5)


def test_golden(golden):
    for case in golden["box_iou_rotated"].values():
        iou = box_iou_rotated(
            case["bboxes1"], case["bboxes2"], case["mode"], clockwise=case["clockwise"]
        )
        torch.testing.assert_close(iou, case["output"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "w", "h"),
    [
        (torch.float32, 1e20, 1e20),
        (torch.float32, 1e3, 1e-3),
        (torch.float32, 1e30, 1e-30),
        (torch.float32, 3e38, 3e38),
        (torch.float32, 1e-42, 1e-42),
        (torch.float64, 1e300, 1e300),
        (torch.float64, 1e-300, 1e-300),
    ],
)
def test_extreme_sizes(dtype, w, h):
    boxes = torch.tensor([[0, 0, w, h, 0.7], [0, 0, w / 2, h, 0.7]], dtype=dtype)
    half = float(boxes[1, 2].double() / boxes[0, 2].double())
    expected = torch.tensor([[1, half], [half, 1]], dtype=dtype)
    torch.testing.assert_close(box_iou_rotated(boxes, boxes), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("field", "value"),
    [(2, 0.0), (3, -2.0), *((i, v) for i in range(5) for v in (math.nan, math.inf, -math.inf))],
)
@pytest.mark.parametrize("mode", ["iou", "iof"])
def test_a_broken_box_overlaps_nothing(field, value, mode):
    boxes = torch.tensor([[0, 0, 4, 2, 0.3]] * 2 + [[0, 0, 1e20, 1e20, 0]])
    boxes[0, field] = value
    iou = box_iou_rotated(boxes, boxes, mode)
    assert iou[0].tolist() == iou[:, 0].tolist() == [0, 0, 0]
    assert iou[1, 1].item() == pytest.approx(1, abs=1e-6)


def test_boxes_that_are_apart_give_exactly_zero():
    first, second = (boxes.float() for boxes in hard_pairs("ordinary"))
    apart = by_shapely(first, second, "iou") == 0
    assert apart.sum() > 50
    assert not box_iou_rotated(first, second, aligned=True)[apart].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_boxes_get_float32_geometry(dtype, device):
    boxes = hard_pairs("ordinary", 50)[0].to(dtype)
    with torch.autocast(device.type, dtype):
        iou = box_iou_rotated(boxes, boxes)
    assert torch.equal(iou, box_iou_rotated(boxes.float(), boxes.float()))


@pytest.mark.parametrize(("rows", "columns"), [(300, 1301), (9001, 3), (1, 20001)])
def test_large_calls_are_right_on_any_thread_count(rows, columns, with_threads):
    scale = torch.tensor([300, 300, 50, 50, 3])
    first, second = torch.rand(rows, 5) * scale, torch.rand(columns, 5) * scale
    one, many = (with_threads(n, lambda: box_iou_rotated(first, second)) for n in (1, 3))
    assert torch.equal(one, many)
    assert (one - reference(first, second)).abs().max() <= 1e-5


def test_bad_settings_are_named():
    boxes = torch.ones(3, 5)
    with pytest.raises(ValueError, match="box_iou_rotated: mode must be 'iou' or 'iof', got 'x'"):
        box_iou_rotated(boxes, boxes, "x")
    with pytest.raises(ValueError, match=r"bboxes2 must be as long as bboxes1 \(3\).*got 2"):
        box_iou_rotated(boxes, boxes[:2], aligned=True)
    with pytest.raises(ValueError, match=r"bboxes1 must be of shape \[N, 5\].*got \[3, 6\]"):
        box_iou_rotated(torch.ones(3, 6), boxes)
