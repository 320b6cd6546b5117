import math

import numpy as np
import pytest
import torch
from shapely import Point, Polygon, affinity, box

from mmext.structures import RotatedBoxes

# isort: split
from mmdet.structures.bbox import HorizontalBoxes, get_box_type
from mmdet.structures.mask import BitmapMasks, PolygonMasks


@pytest.fixture
def boxes():
    unit = torch.rand(30, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return RotatedBoxes(
        unit * torch.tensor([120, 100, 50, 50, 12]) - torch.tensor([9, 9, -2, -2, 6])
    )


def shapes(boxes):
    return [
        affinity.rotate(box(x - w / 2, y - h / 2, x + w / 2, y + h / 2), angle, use_radians=True)
        for x, y, w, h, angle in boxes.tensor.tolist()
    ]


@pytest.mark.parametrize(
    ("method", "arguments", "move"),
    [
        ("flip_", [(80, 100), "horizontal"], lambda s: affinity.scale(s, -1, 1, origin=(50, 40))),
        ("flip_", [(80, 100), "vertical"], lambda s: affinity.scale(s, 1, -1, origin=(50, 40))),
        ("flip_", [(80, 100), "diagonal"], lambda s: affinity.scale(s, -1, -1, origin=(50, 40))),
        ("translate_", [(3, -4)], lambda s: affinity.translate(s, 3, -4)),
        ("rotate_", [(20, 30), 25], lambda s: affinity.rotate(s, 25, origin=(20, 30))),
        ("rescale_", [(0.6, 0.6)], lambda s: affinity.scale(s, 0.6, 0.6, origin=(0, 0))),
        ("resize_", [(2, 2)], lambda s: affinity.scale(s, 2, 2)),
        ("clip_", [(80, 100)], lambda s: s),
        (
            "project_",
            [np.array([[6, -8, 10], [8, 6, 4], [0, 0, 2]])],
            lambda s: affinity.affine_transform(s, [3, -4, 4, 3, 5, 2]),
        ),
    ],
)
def test_transforms_move_the_region(boxes, method, arguments, move):
    expected = [move(shape) for shape in shapes(boxes)]
    getattr(boxes, method)(*arguments)
    for shape, wanted in zip(shapes(boxes), expected, strict=True):
        assert shape.hausdorff_distance(wanted) < 1e-9
    empty = RotatedBoxes([])
    getattr(empty, method)(*arguments)
    assert empty.shape == (0, 5)


@pytest.mark.parametrize("data", [[50, 40, 60, 4, 0.7], [50, 40, 4, 60, 0.7]])
def test_unequal_scales_keep_a_long_box_on_its_object(data):
    boxes = RotatedBoxes([data], dtype=torch.float64)
    stretched = affinity.scale(shapes(boxes)[0], 2, 1, origin=(0, 0))
    boxes.rescale_((2, 1))
    (shape,) = shapes(boxes)
    assert shape.area == pytest.approx(stretched.area)
    assert shape.intersection(stretched).area > 0.98 * shape.area
    boxes.rescale_((0.5, 1))
    assert boxes.tensor[0].tolist() == pytest.approx(data)


def test_unequal_scales_are_exact_for_upright_boxes():
    boxes = RotatedBoxes([[10, 10, 4, 2, 0], [10, 10, 2, 4, 0], [10, 10, 4, 2, math.pi / 2]])
    boxes.rescale_((2, 3))
    expected = [[20, 30, 8, 6, 0], [20, 30, 4, 12, 0], [20, 30, 12, 4, math.pi / 2]]
    torch.testing.assert_close(boxes.tensor, torch.tensor(expected))


@pytest.mark.parametrize("border", [0, 5])
def test_is_inside(boxes, border):
    image = box(-border, -border, 100 + border, 80 + border)
    centres = [image.contains(shape.centroid) for shape in shapes(boxes)]
    whole = [image.contains(shape) for shape in shapes(boxes)]
    assert 0 < sum(whole) < sum(centres) < len(boxes)
    assert boxes.is_inside((80, 100), allowed_border=border).tolist() == centres
    assert boxes.is_inside((80, 100), True, border).tolist() == whole


def test_find_inside_points(boxes):
    points = boxes.centers + 7
    expected = [[s.contains(Point(p)) for s in shapes(boxes)] for p in points.tolist()]
    inside = boxes.find_inside_points(points)
    assert inside.tolist() == expected
    assert torch.equal(boxes.find_inside_points(points, is_aligned=True), inside.diagonal())


def test_overlaps_with_horizontal_boxes(boxes):
    window = box(10, 20, 60, 70)
    horizontal = HorizontalBoxes([window.bounds], dtype=torch.float64)
    expected = [s.intersection(window).area / s.union(window).area for s in shapes(boxes)]
    assert RotatedBoxes.overlaps(boxes, horizontal)[:, 0].tolist() == pytest.approx(
        expected, abs=1e-6
    )


def test_conversion_to_horizontal_boxes(boxes):
    assert get_box_type("mmext_rbox")[1] is RotatedBoxes
    np.testing.assert_allclose(boxes.convert_to("hbox").numpy(), [s.bounds for s in shapes(boxes)])


def test_from_masks():
    bitmaps = np.zeros((2, 20, 30), np.uint8)
    bitmaps[0, 4:8, 10:22] = 1
    boxes = RotatedBoxes.from_instance_masks(BitmapMasks(bitmaps, 20, 30))
    assert boxes.tensor[0].tolist() == pytest.approx([16, 6, 12, 4, 0], abs=1e-5)
    assert boxes.areas[1] == 0

    outline = np.array([[4, 0], [12, 6], [9, 10], [1, 4]], np.float32)
    boxes = RotatedBoxes.from_instance_masks(PolygonMasks([[outline.ravel()]], 20, 30))
    assert shapes(boxes)[0].hausdorff_distance(Polygon(outline)) < 1e-4


def test_bad_input(boxes):
    with pytest.raises(ValueError, match=r"\[2, 8\].*corners_to_boxes"):
        RotatedBoxes(torch.zeros(2, 8))
    with pytest.raises(ValueError, match="'sideways'"):
        boxes.flip_((10, 10), "sideways")
    with pytest.raises(ValueError, match="scale_factor must be two numbers"):
        boxes.rescale_((1, 1, 1, 1))
