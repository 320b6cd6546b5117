import math

import pytest
import torch

from mmext.structures import CONVENTIONS, boxes_to_corners, normalize_angle, regularize_boxes

PI = math.pi


@pytest.mark.parametrize(
    ("convention", "box", "expected"),
    [
        ("oc", (4, 2, 0.0), (2, 4, -PI / 2)),
        ("oc", (4, 2, -0.3), (4, 2, -0.3)),
        ("oc", (4, 2, 0.3), (2, 4, 0.3 - PI / 2)),
        ("le90", (2, 4, 0.3), (4, 2, 0.3 - PI / 2)),
        ("le90", (4, 2, 2.0), (4, 2, 2.0 - PI)),
        ("le90", (3, 3, 0.0), (3, 3, -PI / 2)),
        ("le135", (4, 2, -1.0), (4, 2, PI - 1.0)),
        ("le135", (2, 4, 0.3), (4, 2, 0.3 + PI / 2)),
        ("le135", (3, 3, 0.0), (3, 3, PI / 2)),
    ],
)
def test_known_boxes(convention, box, expected):
    result = regularize_boxes(torch.tensor([7.0, 9.0, *box]), convention)
    assert result.tolist() == pytest.approx([7, 9, *expected], abs=1e-6)


@pytest.mark.parametrize(
    ("convention", "low", "high"),
    [("oc", -PI / 2, 0), ("le90", -PI / 2, PI / 2), ("le135", -PI / 4, 3 * PI / 4)],
)
def test_regular_boxes_are_in_range_and_have_the_same_corners(convention, low, high):
    boxes = torch.rand(3, 100, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    boxes[..., 4] = boxes[..., 4] * 40 - 20
    regular = regularize_boxes(boxes, convention)
    assert ((regular[..., 4] >= low) & (regular[..., 4] < high)).all()
    assert convention == "oc" or (regular[..., 2] >= regular[..., 3]).all()
    distances = torch.cdist(boxes_to_corners(boxes), boxes_to_corners(regular))
    assert distances.amin(dim=-1).max() < 1e-12


def test_normalize_angle():
    angles = torch.tensor([-1.0, 0.5, 2.0, 7.0])
    assert torch.equal(normalize_angle(angles, "oc"), angles)
    le90, le135 = [-1, 0.5, 2 - PI, 7 - 2 * PI], [PI - 1, 0.5, 2, 7 - 2 * PI]
    assert normalize_angle(angles, "le90").tolist() == pytest.approx(le90, abs=1e-6)
    assert normalize_angle(angles, "le135").tolist() == pytest.approx(le135, abs=1e-6)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_no_boxes(convention):
    assert regularize_boxes(torch.zeros(0, 5), convention).shape == (0, 5)


def test_bad_input():
    with pytest.raises(ValueError, match=r"le135.*'le45'"):
        regularize_boxes(torch.zeros(1, 5), "le45")
    with pytest.raises(ValueError, match=r"\[1, 4\]"):
        regularize_boxes(torch.zeros(1, 4), "oc")
