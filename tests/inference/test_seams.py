import math

import numpy as np
import pytest
import shapely
import torch

from mmext.datasets.tiling import tile_grid
from mmext.evaluation import Detections
from mmext.inference.seams import join_tiles
from mmext.ops import box_iou_rotated
from mmext.structures import boxes_to_corners

# Tiles begin at 0, 200 and 400, so the seams' strips are 200 to 300 and 400 to 500.
TILES = tile_grid((700, 700), (300, 300), 100)


def detections(boxes, labels=None, scores=None):
    boxes = np.array(boxes, np.float32).reshape(-1, 5)
    labels = np.zeros(len(boxes), np.int64) if labels is None else np.array(labels)
    return Detections(boxes, labels, np.array(scores or [0.9] * len(boxes), np.float32))


def box_round(shape, upright):
    ring = shape.envelope if upright else shape.minimum_rotated_rectangle
    a, b, c = np.array(ring.exterior.coords[:3])
    return [*(a + c) / 2, math.dist(a, b), math.dist(b, c), math.atan2(*(b - a)[::-1])]


def shapes(boxes):
    return shapely.polygons(boxes_to_corners(torch.tensor(np.array(boxes, float))).numpy())


def seen_by_tiles(boxes, *, jitter=0.0, upright=False, seed=0):
    """Each tile boxes what it shows of each object, and is surest of the smallest fragments."""
    rng = np.random.default_rng(seed)
    tiles, objects = [], shapes(boxes)
    for tile in TILES:
        parts = [
            part for part in shapely.intersection(objects, shapely.box(*tile)) if part.area > 9
        ]
        found = np.array([box_round(part, upright) for part in parts]).reshape(-1, 5)
        found[:, :4] += rng.uniform(-jitter, jitter, (len(found), 4))
        tiles.append(detections(found, scores=[0.5 + 1 / part.area for part in parts]))
    return tiles


def assert_each_once(found, boxes, least_iou):
    assert len(found.boxes) == len(boxes)
    iou = box_iou_rotated(
        torch.tensor(np.array(boxes), dtype=torch.float32), torch.tensor(found.boxes)
    )
    assert len(set(iou.argmax(dim=1).tolist())) == len(boxes)
    assert iou.amax(dim=1).min() > least_iou


@pytest.mark.parametrize(
    "box",
    [
        pytest.param([250, 100, 40, 20, 0.5], id="whole in two tiles"),
        pytest.param([335, 100, 80, 20, 0], id="fragment of IoU 0.06"),
        pytest.param([250, 250, 40, 20, 0.5], id="whole in four tiles"),
        pytest.param([305, 305, 80, 30, 0.8], id="cut in three tiles of four"),
        pytest.param([250, 100, 220, 30, 0.2], id="longer than the overlap"),
        pytest.param([350, 350, 800, 30, math.pi / 4], id="longer than two tiles"),
        pytest.param([250, 250, 260, 220, 0], id="larger than the overlap both ways"),
    ],
)
def test_an_object_on_a_seam_is_found_once(box):
    tiles = seen_by_tiles([box])
    assert sum(len(tile.boxes) for tile in tiles) > 1
    assert_each_once(join_tiles(TILES, tiles, margin=8), [box], 0.8)


@pytest.mark.parametrize("upright", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_full_car_park_keeps_every_car(seed, upright):
    rng = np.random.default_rng(seed)
    angle = rng.uniform(0, math.pi)
    turn = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    # Side by side the boxes overlap by a quarter of their width, so NMS at 0.1 would halve them.
    grid = np.mgrid[-5:6, -12:13].reshape(2, -1).T * (42, 15)
    boxes = [[*centre, 40, 20, angle] for centre in grid @ turn + rng.uniform(340, 360, 2)]
    tiles = seen_by_tiles(boxes, jitter=1, upright=upright, seed=seed)
    wanted = [box_round(shape, upright) for shape in shapes(boxes)]
    assert_each_once(join_tiles(TILES, tiles, margin=8, horizontal=upright), wanted, 0.7)


def joined(*first_tiles, **options):
    tiles = [*first_tiles, *[detections([])] * (len(TILES) - len(first_tiles))]
    return join_tiles(TILES, tiles, margin=8, **options)


def test_tiles_that_disagree_on_the_class_give_the_better_view():
    found = joined(detections([[280, 50, 20, 10, 0]], [1]), detections([[281, 50, 20, 10, 0]], [2]))
    assert found.labels.tolist() == [2]


def test_a_box_of_one_tile_stays_unless_it_is_a_fragment_that_another_tile_denies():
    clear, at_seam, at_border = [250, 50, 20, 10, 0], [295, 90, 10, 10, 0], [5, 5, 10, 10, 0]
    found = joined(detections([clear, at_seam, at_border], scores=[0.5, 0.6, 0.7]))
    assert found.boxes.tolist() == [at_border, clear]


def test_the_parts_of_an_upright_box_join_upright():
    parts = detections([[200, 50, 200, 40, 0]]), detections([[300, 60, 200, 40, 0]])
    assert joined(*parts, horizontal=True).boxes.tolist() == [[250, 55, 300, 50, 0]]


def test_no_detections():
    assert joined().boxes.shape == (0, 5)
