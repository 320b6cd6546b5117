import itertools
import math

import pytest
import torch
from shapely import MultiPoint, Polygon

from mmext.structures import boxes_to_corners, corners_to_boxes


def test_a_positive_angle_turns_clockwise_on_screen():
    corners = boxes_to_corners(torch.tensor([[10, 20, 8, 2, 0], [10, 20, 8, 2, math.pi / 2]]))
    expected = [[[6, 19], [14, 19], [14, 21], [6, 21]], [[11, 16], [11, 24], [9, 24], [9, 16]]]
    torch.testing.assert_close(corners, torch.tensor(expected, dtype=torch.float32))


def test_any_order_of_corners_gives_the_box_back_far_from_the_origin():
    box = torch.tensor([2e4, 3e4, 9.0, 0.5, -1.1], dtype=torch.float64)
    orders = torch.tensor(list(itertools.permutations(range(4))))
    torch.testing.assert_close(corners_to_boxes(boxes_to_corners(box)[orders]), box.expand(24, 5))


def test_any_four_points_get_the_least_rectangle():
    generator = torch.Generator().manual_seed(0)
    quads = torch.rand(200, 4, 2, dtype=torch.float64, generator=generator) * 100
    for quad, corners in zip(quads, boxes_to_corners(corners_to_boxes(quads)), strict=True):
        points, fitted = MultiPoint(quad.tolist()), Polygon(corners.tolist())
        assert fitted.buffer(1e-9).contains(points)
        assert fitted.area == pytest.approx(points.minimum_rotated_rectangle.area)


def test_degenerate_and_integer_points():
    boxes = corners_to_boxes(torch.tensor([[[0, 0], [3, 4], [3, 4], [6, 8]], [[5, 5]] * 4]))
    assert boxes.dtype == torch.float32
    assert boxes[0].tolist() == pytest.approx([3, 4, 10, 0, math.atan2(4, 3)], abs=1e-6)
    assert boxes[1, :4].tolist() == [5, 5, 0, 0]


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
def test_leading_dimensions_stay(shape):
    assert corners_to_boxes(boxes_to_corners(torch.ones(*shape, 5))).shape == (*shape, 5)


def test_bad_shapes():
    with pytest.raises(ValueError, match=r"\[3, 8\]"):
        corners_to_boxes(torch.zeros(3, 8))
    with pytest.raises(ValueError, match=r"\[3, 4\]"):
        boxes_to_corners(torch.zeros(3, 4))
