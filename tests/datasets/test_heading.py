"""An object's front, from its label file through every step that moves it."""

import json
import math

import cv2
import numpy as np
import pytest
import torch
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope

from mmext import apis
from mmext.datasets import LoadRotatedAnnotations, find_splits, generate_scenes, read_split
from mmext.datasets.transforms.warp import warp_sample
from mmext.structures import HeadedBoxes, RotatedBoxes, boxes_to_corners, corners_to_boxes
from mmext.structures.heading import corners_to_headed
from mmext.utils import UserError
from tests.datasets.formats import tool_files
from tests.datasets.label_files import SIZE, tags


def degrees_apart(first, second):
    return np.abs((np.degrees(np.subtract(first, second)) + 180) % 360 - 180)


def load(corners, **options):
    instances = [
        {"bbox": one.ravel().tolist(), "bbox_label": 0, "ignore_flag": 0} for one in corners
    ]
    return LoadRotatedAnnotations(**options)({"instances": instances})


@pytest.mark.parametrize(
    ("order", "side"),
    [
        ([0, 1, 2, 3], 1),  # DOTA's.
        ([1, 0, 3, 2], 1),  # Its mirror image, which is anticlockwise.
        ([3, 0, 1, 2], 2),
        ([3, 2, 1, 0], 3),
        ([0, 3, 2, 1], 4),
    ],
)
@pytest.mark.parametrize("sides", [(10, 40), (40, 10), (20, 20)])
def test_the_front_is_the_named_side_in_either_winding(order, side, sides):
    boxes = torch.tensor([[50, 60, *sides, math.radians(turn)] for turn in range(0, 360, 15)])
    corners = boxes_to_corners(boxes.double()).numpy()
    assert corners[0, 0].tolist() == [50 - sides[0] / 2, 60 - sides[1] / 2]
    loaded = load(corners[:, order], front_side=side)["gt_bboxes"]
    assert type(loaded) is HeadedBoxes
    assert np.allclose(boxes_to_corners(loaded.tensor), corners, atol=1e-4)
    assert type(load(corners)["gt_bboxes"]) is RotatedBoxes


@pytest.mark.parametrize("options", [{"front_side": 0}, {"front_side": 1, "box_type": "hbox"}])
def test_a_wrong_side_is_refused(options):
    with pytest.raises(UserError, match="front_side must be"):
        LoadRotatedAnnotations(**options)


def test_headed_boxes_convert_and_overlap():
    boxes = HeadedBoxes([[50, 30, 10, 40, math.pi]])
    assert np.allclose(boxes.convert_to("hbox").tensor, [[45, 10, 55, 50]], atol=1e-4)
    assert HeadedBoxes.overlaps(boxes, RotatedBoxes([[50, 30, 10, 20, 0]])) == pytest.approx(0.5)
    assert len(load([], front_side=1)["gt_bboxes"]) == 0


def painted_sample(angle):
    """A blue object whose front half is red too."""
    corners = boxes_to_corners(torch.tensor([[60.0, 66, 16, 44, angle]])).numpy()
    a, b, c, d = (corners[0] - 0.5) * 16
    image = np.zeros((128, 128, 3), np.uint8)
    for points, red in ([a, b, c, d], 0), ([a, b, (b + c) / 2, (a + d) / 2], 255):
        cv2.fillPoly(image, [np.array(points).round().astype(np.int32)], (255, 0, red), shift=4)
    return {"img": image, "img_shape": (128, 128), **load(corners, front_side=1)}


FLIPS = ("horizontal", "vertical", "diagonal")


@pytest.mark.parametrize(
    "step",
    [
        *({"type": "RandomFlip", "prob": 1.0, "direction": one} for one in FLIPS),
        {"type": "Resize", "scale": (200, 100), "keep_ratio": False},
        {"type": "RandomCrop", "crop_size": (112, 112)},
        {"type": "Rotate", "prob": 1.0, "max_mag": 170.0, "img_border_value": 0},
        {"type": "RandomAffine", "scaling_ratio_range": (0.8, 1.1), "border_val": (0, 0, 0)},
        {"type": "CachedMosaic", "img_scale": (128, 128), "pad_val": 0, "max_cached_images": 5},
        {"type": "mmext.RandomRotate", "prob": 1},
        {"type": "mmext.RandomRotatedCrop", "crop_size": 96, "scale_range": (0.7, 1.3)},
    ],
    ids=lambda step: step.get("direction", step["type"]),
)
def test_the_front_moves_with_the_pixels(step):
    np.random.seed(0)
    with DefaultScope.overwrite_default_scope("mmdet"):
        pipeline = Compose([step])
    checked = 0
    for angle in np.arange(0.1, math.tau, 0.4):
        sample = pipeline(painted_sample(angle))
        boxes, image = sample["gt_bboxes"], sample["img"]
        assert type(boxes) is HeadedBoxes
        for x, y, _, h, turn in boxes[
            boxes.is_inside(image.shape, all_inside=True)
        ].tensor.tolist():
            dx, dy = 0.3 * h * math.sin(turn), -0.3 * h * math.cos(turn)
            front, back = image[int(y + dy), int(x + dx)], image[int(y - dy), int(x - dx)]
            assert ((front > 127).tolist(), (back > 127).tolist()) == ([1, 0, 1], [1, 0, 0])
            checked += 1
    assert checked >= 10


def test_a_cut_object_that_becomes_upright_keeps_the_nearest_front():
    sample = painted_sample(math.radians(170))
    warp_sample(sample, np.eye(2), np.array([60, 34]), (64, 64), 0, 0.1, upright_below=0.9)
    assert sample["gt_bboxes"].tensor[0, 4] == pytest.approx(math.pi)


def headings_in(folder):
    images = read_split(find_splits(folder)["train"]).images
    corners = np.concatenate([image.labels.corners for image in images])
    return corners_to_headed(torch.from_numpy(corners)).numpy()


def write_folder(folder, files):
    folder.mkdir()
    cv2.imwrite(str(folder / "a.png"), np.zeros((*SIZE[::-1], 3), np.uint8))
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("tool", ["cvat box", "label-studio box", "rolabelimg"])
def test_a_tools_rotation_is_the_heading(tmp_path, tool):
    folder = write_folder(tmp_path / "data", tool_files.WITH_ANGLE[tool])
    assert headings_in(folder)[0, 4] == pytest.approx(tool_files.ANGLE)


@pytest.mark.parametrize(("bow", "degrees"), [((118, 47), 90), ((63, 58), 270), (("", ""), 0)])
def test_hrscs_bow_is_the_front_also_after_convert_and_split(tmp_path, bow, degrees):
    ship = tags(mbox_cx=90, mbox_cy=50, mbox_w=60, mbox_h=20, mbox_ang=-0.1)
    ship += tags(header_x=bow[0], header_y=bow[1])
    folder = write_folder(tmp_path / "data", {"a.xml": tags(HRSC_Image=tags(HRSC_Object=ship))})
    apis.split(folder, tmp_path / "tiles", tile_size=128, overlap=64, progress=False)
    formats = ("dota", "yolo", "coco", "x-anylabeling")
    for to in formats:
        apis.convert(folder, to, tmp_path / to, progress=False)
    for name in ("data", "tiles", *formats):
        angles = headings_in(tmp_path / name)[:, 4]
        assert degrees_apart(angles, math.radians(degrees) - 0.1).max() < 0.2
    (shape,) = json.loads((tmp_path / "x-anylabeling/images/a.json").read_text())["shapes"]
    assert degrees_apart(shape["direction"], math.radians(degrees) - 0.1) < 0.2


def test_scenes_with_a_heading_differ_only_in_the_order_of_corners(tmp_path):
    found = []
    for heading in (False, True):
        generate_scenes(tmp_path / str(heading), 4, seed=0, heading=heading)
        found.append(read_split(find_splits(tmp_path / str(heading))["train"]))
    bows = []
    for plain, headed in zip(found[0].images, found[1].images, strict=True):
        assert plain.path.read_bytes() == headed.path.read_bytes()
        both = [torch.from_numpy(one.labels.corners) for one in (plain, headed)]
        assert torch.allclose(*map(corners_to_boxes, both))
        ships = headed.labels.corners[headed.labels.class_ids == found[1].classes.index("ship")]
        # A hull is pointed, so it leaves the two front corners of its box empty.
        x, y = (0.85 * ships + 0.15 * ships.mean(axis=1, keepdims=True)).astype(int).T
        bows += [*cv2.imread(str(headed.path)).max(axis=2)[y, x].T]
    assert np.mean(bows, axis=0)[:2].max() < np.mean(bows, axis=0)[2:].min() - 30
