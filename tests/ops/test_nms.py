import math

import pytest
import torch

from mmext.ops import (
    batched_nms,
    box_iou_quadri,
    box_iou_rotated,
    nms,
    nms_quadri,
    nms_rotated,
    registered_ops,
)
from mmext.ops.runtime.accuracy import check

pytestmark = pytest.mark.usefixtures("device")

# The same boxes in both forms. The second is half of the first: their IoU is exactly 0.5.
HORIZONTAL = [[0.0, 0, 4, 2], [0, 0, 2, 2], [10, 10, 12, 12]]
ROTATED = [[2.0, 1, 4, 2, 0], [1, 1, 2, 2, 0], [11, 11, 2, 2, 0]]
both_forms = pytest.mark.parametrize("suppress", [nms, nms_rotated])


@pytest.fixture
def boxes(suppress, device):
    return torch.tensor(HORIZONTAL if suppress is nms else ROTATED)


def scores_of(count=3):
    return torch.tensor([0.9, 0.8, 0.7][:count])


def test_golden(golden):
    for case in golden["nms_rotated"].values():
        dets, keep = nms_rotated(case["dets"], case["scores"], case["iou_threshold"])
        assert torch.equal(keep, case["keep"])
        assert torch.equal(dets, torch.cat([case["dets"], case["scores"][:, None]], 1)[keep])
    for case in golden["nms"].values():
        _, keep = nms(case["boxes"], case["scores"], case["iou_threshold"], case["offset"])
        assert torch.equal(keep, case["keep"])


@both_forms
def test_only_an_iou_above_the_threshold_suppresses(suppress, boxes):
    assert suppress(boxes, scores_of(), 0.5)[1].tolist() == [0, 1, 2]
    assert suppress(boxes, scores_of(), 0.499)[1].tolist() == [0, 2]
    assert suppress(boxes, scores_of(), 0)[1].tolist() == [0, 2]


@both_forms
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_order_is_by_score_then_index_with_nan_last(suppress, boxes, dtype):
    scores = [math.nan, -0.0, -math.inf, 0.0, 2, math.inf, -1, 2, -math.nan, -3]
    _, keep = suppress(boxes[:1].expand(10, -1), torch.tensor(scores, dtype=dtype), 1.0)
    assert keep.tolist() == [5, 4, 7, 1, 3, 6, 9, 2, 0, 8]


@both_forms
@pytest.mark.parametrize("value", [math.nan, math.inf, -5.0, 0.0])
def test_a_box_that_overlaps_nothing_is_kept(suppress, boxes, value):
    boxes = boxes[:1].repeat(4, 1)
    boxes[[0, 2], 2] = value
    assert suppress(boxes, torch.ones(4), 0)[1].tolist() == [0, 1, 2]


@both_forms
@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_size_does_not_matter(suppress, boxes, scale):
    assert suppress(boxes * scale, scores_of(), 0.49)[1].tolist() == [0, 2]
    assert suppress(boxes * scale, scores_of(), 0.51)[1].tolist() == [0, 1, 2]


@both_forms
def test_no_boxes(suppress, boxes):
    dets, keep = suppress(boxes[:0], scores_of(0), 0.5)
    assert (dets.shape, keep.shape, keep.dtype) == ((0, boxes.shape[1] + 1), (0,), torch.int64)


@both_forms
@pytest.mark.parametrize("threshold", [-0.1, math.nan])
def test_a_bad_threshold_is_refused(suppress, boxes, threshold):
    with pytest.raises(ValueError, match=f"{suppress.__name__}: iou_threshold must be 0 or more"):
        suppress(boxes, scores_of(), threshold)


def test_only_boxes_of_one_label_compete():
    assert nms_rotated(torch.tensor(ROTATED), scores_of(), 0.1, torch.tensor([7, -2, 7]))[
        1
    ].tolist() == [0, 1, 2]
    assert nms_rotated(torch.tensor(ROTATED), scores_of(), 0.1, torch.tensor([7, 7, -2]))[
        1
    ].tolist() == [0, 2]


def test_angle_direction():
    boxes = torch.tensor([[0, 0, 20, 1, math.pi / 4], [5, 5, 4, 4, 0]])
    assert nms_rotated(boxes, scores_of(2), 0.05)[1].tolist() == [0]
    assert nms_rotated(boxes, scores_of(2), 0.05, clockwise=False)[1].tolist() == [0, 1]
    config = {"iou_threshold": 0.05, "clockwise": False}
    assert batched_nms(boxes, scores_of(2), torch.zeros(2).long(), config)[1].tolist() == [0, 1]


def plain_loop(beats, scores):
    kept = []
    for index in scores.argsort(descending=True, stable=True).tolist():
        if not beats[index, kept].any():
            kept.append(index)
    return kept


def test_many_boxes_equal_the_plain_loop_on_any_thread_count(with_threads):
    boxes = torch.rand(1500, 5) * torch.tensor([600, 600, 60, 30, 3])
    scores = torch.rand(1500)
    expected = plain_loop(box_iou_rotated(boxes, boxes) > 0.2, scores)
    for threads in (1, 3):
        _, keep = with_threads(threads, lambda: nms_rotated(boxes, scores, 0.2))
        assert keep.tolist() == expected


def thin_boxes(count, length, width, angle, turn):
    """Rivals along one line, turned by up to ``turn``. A third have their sides swapped."""
    u, v, w, h, a = torch.rand(5, count, dtype=torch.float64)
    u, v, cos, sin = u * length / 4, v * 4 * width, math.cos(angle), math.sin(angle)
    sides = (1 - w / 5) * length, (1 - h / 5) * width
    boxes = torch.stack([u * cos - v * sin, u * sin + v * cos, *sides, angle + a * turn], 1)
    boxes[::3] = boxes[::3, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, math.pi / 2])
    return boxes


def corners_of(boxes):
    x, y = boxes[:, 2:4].T[..., None] * torch.tensor([[[-1, 1, 1, -1]], [[-1, -1, 1, 1]]]) / 2
    cos, sin = boxes[:, 4:].cos(), boxes[:, 4:].sin()
    return (boxes[:, None, :2] + torch.stack([x * cos - y * sin, x * sin + y * cos], 2)).flatten(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "scene",
    [
        (1000, 1, 0.3, 3),
        (1000, 1, 0, 0),
        (1000, 1, math.pi / 4, 0),
        (1000, 1, 2, 2e-3),
        (1000, 1e-3, 1, 2e-6),
        (1e-13, 1e-16, 1, 2e-3),
        (1e25, 1e22, 1, 2e-3),
    ],
    ids=["crossing", "level", "diagonal", "near-copies", "hairs", "tiny", "huge"],
)
def test_the_bounds_that_skip_thin_pairs_change_no_decision(scene, dtype):
    boxes, scores = thin_boxes(40, *scene), torch.rand(40)
    quads = corners_of(boxes)
    quads[::4] = quads[::4, [0, 1, 4, 5, 2, 3, 6, 7]]  # Their sides cross.
    for suppress, shapes, measure in (
        (nms_rotated, boxes.to(dtype), box_iou_rotated),
        (nms_quadri, quads.to(dtype), box_iou_quadri),
    ):
        iou = measure(shapes, shapes)
        for threshold in (0, 6e-4, 0.1, 0.5, 1):
            kept = suppress(shapes, scores, threshold)[1]
            assert kept.tolist() == plain_loop(iou > threshold, scores)
        # A bound is most nearly wrong just below a pair's own IoU.
        for first, second in iou.triu(1).nonzero()[::30].tolist():
            threshold = iou[second, first].item() * (1 - 1e-6)
            assert suppress(shapes[[first, second]], scores_of(2), threshold)[1].tolist() == [0]


def test_thin_boxes_that_barely_overlap_are_not_taken_to_be_apart():
    """Float32 cannot place the boxes' sides to within the 1e-5 px that they share."""
    angle = torch.linspace(0.1, 3, 30)
    first = torch.stack([0 * angle, 0 * angle, 1000 + 0 * angle, 1 + 0 * angle, angle], 1)
    second = first.clone()
    second[:, :2] = torch.stack([-angle.sin(), angle.cos()], 1) * (1 - 1e-5)
    assert box_iou_rotated(first, second, aligned=True).min() > 0
    kept = nms_rotated(torch.cat([first, second]), torch.ones(60), 0, torch.arange(60) % 30)[1]
    assert kept.tolist() == list(range(30))


def test_the_check_excuses_only_decisions_at_the_threshold():
    (spec,) = (spec for spec in registered_ops() if spec.name == "nms")
    for keep in ([0, 1, 2], [0, 2]):
        assert check(
            spec, (torch.tensor(HORIZONTAL), scores_of(), 0.5, 0), torch.tensor(keep)
        ).passed
    assert not check(
        spec, (torch.tensor(HORIZONTAL), scores_of(), 0.5, 0), torch.tensor([0, 1])
    ).passed
    assert not check(
        spec, (torch.tensor(HORIZONTAL), scores_of(), 0.51, 0), torch.tensor([0, 2])
    ).passed


def test_nms_limits_and_numpy():
    assert nms(torch.tensor(HORIZONTAL), scores_of(), 0.6, score_threshold=0.75)[1].tolist() == [
        0,
        1,
    ]
    np = pytest.importorskip("numpy")
    dets, keep = nms(np.array(HORIZONTAL)[::-1], np.array([0.9, 0.8, 0.7]), 0.6, max_num=1)
    assert isinstance(keep, np.ndarray)
    np.testing.assert_allclose(dets, [[10, 10, 12, 12, 0.9]])


@both_forms
def test_batched(suppress, boxes):
    config = {"type": suppress.__name__, "iou_threshold": 0.1, "split_thr": 2}
    # MMCV shifts boxes by their label, which for this one leaves them no bits.
    labels = torch.tensor([10**9, 0, 0])

    def kept(config, **options):
        return batched_nms(boxes, scores_of(), labels, config, **options)[1].tolist()

    assert kept(config) == [0, 1, 2]
    assert kept(config, class_agnostic=True) == kept({**config, "class_agnostic": True}) == [0, 2]
    assert kept({**config, "max_num": 2}) == [0, 1]
    assert batched_nms(boxes, -scores_of(), labels * 0, None)[1].tolist() == [2, 1, 0]
    with pytest.raises(ValueError, match=r"batched_nms: nms_cfg\['type'\] must be .*got 'matrix'"):
        kept({**config, "type": "matrix"})
    with pytest.raises(ValueError, match=r"must have 'iou_threshold'.*got \['iou_thr'\]"):
        kept({"iou_thr": 0.5})
    with pytest.raises(TypeError, match=r"nms_cfg must be a dict or None, got 0\.5"):
        kept(0.5)
    with pytest.raises(TypeError, match=r"batched_nms: max_num must be a number .*got None"):
        kept({**config, "max_num": None})
