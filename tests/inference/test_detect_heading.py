import json
import math

import cv2
import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from rasterio import Affine

from mmext.apis import Detector, detect
from mmext.datasets import read_dota_labels
from mmext.structures import RotatedBoxes
from mmext.structures.heading import face_towards, heading_of
from tests.datasets.tiffs import write_tiff
from tests.inference.bright_shapes import CLASSES, BrightShapes, scene

# Short ships on and off the seams, one that no tile shows whole, and a tank, which has no front.
SHIPS = [(x, y, 20, 50, (x + 3 * y) % math.tau) for x in range(45, 480, 70) for y in (45, 120, 190)]
SHIPS.append((250, 270, 24, 440, 4.75))
TANK = (60, 340, 20, 50, 3.3)


class PointingShapes(BrightShapes):
    """A patch's red is its heading. One without red is a tank."""

    def find(self, image, scale):
        found = super().find(image, scale)
        x, y = found.bboxes[:, :2].long().T
        red = image[2, y.clamp(0, image.size(1) - 1), x.clamp(0, image.size(2) - 1)]
        found.labels = (red > 0).long()
        found.bboxes = face_towards(found.bboxes, (red - 1) / 40)
        found.set_metainfo({"heading_labels": (1,)})
        return found


@pytest.fixture
def harbour(setup, monkeypatch):
    monkeypatch.setitem(MODELS.module_dict, "BrightShapes", PointingShapes)
    image = scene((512, 384), [TANK]) * np.array([1, 1, 0], np.uint8)
    for ship in SHIPS:
        image[scene((512, 384), [ship])[..., 0] > 0] = (255, 255, 1 + 40 * ship[4])
    return setup(), image


def assert_true(centres, degrees):
    rows = RotatedBoxes(SHIPS).find_inside_points(torch.tensor(centres)).int().argmax(dim=1)
    assert sorted(rows.tolist()) == list(range(len(SHIPS)))
    turn = np.array(degrees) - np.degrees(np.array(SHIPS)[rows, 4])
    assert np.abs((turn + 180) % 360 - 180).max() < 5


def test_headings_survive_the_seams(harbour):
    found = Detector(*harbour[0], tile_size=160, overlap=64)(harbour[1])
    ships, tank = found.select(found.headed), found.select(~found.headed)
    assert_true(ships.boxes[:, :2], ships.headings)
    assert ships.boxes[:, 3].max() == pytest.approx(440, abs=3)
    assert np.isnan(tank.headings).tolist() == [True]
    assert tank.boxes[0, 2:] == pytest.approx([50, 20, 3.3 - 1.5 * math.pi], rel=0.1)


@pytest.mark.parametrize("north_up", [True, False])
def test_every_result_file_has_the_heading(harbour, tmp_path, north_up):
    place = Affine(1, 0, 500_000, 0, -1 if north_up else 1, 5_000_000)
    write_tiff("a.tif", harbour[1][..., ::-1], crs="EPSG:32633", transform=place, photometric="RGB")
    detect(*harbour[0], "a.tif", out="out", format="x-anylabeling", progress=False)

    def read(name):
        return json.loads((tmp_path / "out" / name).read_text())

    objects = read("detections.json")["images"][0]["objects"]
    ships = np.array([one["class"] == "ship" for one in objects])
    assert ["heading" in one for one in objects] == ships.tolist()
    centres = [one["box"][:2] for one in objects if "heading" in one]
    assert_true(centres, [one["heading"] for one in objects if "heading" in one])
    for corners in (
        np.array([one["corners"] for one in objects])[ships],
        read_dota_labels("out/dota/a.txt", CLASSES).corners[ships],
        np.array([one["points"] for one in read("x-anylabeling/a.json")["shapes"]])[ships],
        np.loadtxt("out/Task1/Task1_ship.txt", usecols=range(2, 10)).reshape(-1, 4, 2),
    ):
        assert_true(centres, np.degrees(heading_of(torch.from_numpy(corners)).numpy()))
    records = [one["properties"] for one in read("geojson/a.geojson")["features"]]
    assert [one.get("headed", False) for one in records] == ships.tolist()
    bearings = np.array([one["bearing"] for one in records])
    assert_true(centres, bearings[ships] if north_up else 180 - bearings[ships])
    assert bearings[~ships].item() < 180

    # The long ship points left, so its arrow crosses only that half.
    picture = cv2.imread("out/pictures/a.jpg").astype(int)
    ahead, behind = picture[262:271, 150, 2], picture[270:279, 350, 2]
    assert np.ptp(ahead) > 60 > np.ptp(behind)
