"""``detect`` on TIFFs: by window, with bands, and on the map."""

import json
import os
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
from rasterio import features, warp
from rasterio.control import GroundControlPoint

from mmext.apis import Detector, check_data, detect, split
from mmext.cli.main import main
from mmext.datasets import Split, read_image, read_split
from mmext.datasets.formats.registry import all_formats
from mmext.datasets.io import tile_reader
from mmext.datasets.io.tiff import TiffSource
from mmext.utils import UserError
from tests.datasets.places import SIZE, on_the_ground, placement, write_raster
from tests.inference.bright_shapes import CLASSES, FIXED, scene

TILED = {"tiled": True, "blockxsize": 64, "blockysize": 64}
SMALL = {"tile_size": 256, "overlap": 64}


def loading(steps=(), **settings):
    pipeline = [{"type": "mmext.LoadImage", **settings}, *steps, {"type": "PackDetInputs"}]
    return {"test_dataloader.dataset.pipeline": pipeline}


@pytest.mark.parametrize(
    "name", ["rotated", "sheared", "south up", "us survey feet", "antimeridian, utm"]
)
def test_gdal_puts_a_planted_objects_polygon_on_it(setup, name):
    transform, crs = placement(name)
    ring = on_the_ground(name, 120, 30, 70)
    truth = np.transpose(warp.transform("EPSG:4326", crs, *ring.T))
    shape = {"type": "Polygon", "coordinates": [[*truth.tolist(), truth[0].tolist()]]}
    planted = features.rasterize([(shape, 255)], SIZE[::-1], transform=transform, dtype="uint8")
    write_raster("a.tif", planted[..., None], name, **TILED)
    detect(*setup(), "a.tif", out="out", **SMALL)

    (found,) = json.loads(Path("out/geojson/a.geojson").read_text())["features"]
    shape = warp.transform_geom("EPSG:4326", crs, found["geometry"])
    drawn = features.rasterize([(shape, 255)], SIZE[::-1], transform=transform, dtype="uint8")
    record = found["properties"]
    assert (record["class"], record["score"]) == ("oil tank", 0.75)
    assert not (cv2.erode(planted, None) & ~drawn).any()
    assert record["width"] == pytest.approx(30, abs=1)
    assert record["bearing"] == pytest.approx(70, abs=0.5)
    # No rectangle of pixels fits an object that the image shears.
    if name != "sheared":
        assert not (drawn & ~cv2.dilate(planted, None)).any()
        assert record["length"] == pytest.approx(120, abs=1)


def test_only_images_on_the_map_get_geojson(setup, capsys):
    pixels = scene((80, 60), path="in/plain.png")
    write_raster("in/map.png", pixels)
    write_raster("in/plain2.tif", pixels, None)
    points = [GroundControlPoint(0, 0, 1, 1)] * 3
    write_raster("in/radar.tif", pixels, None, gcps=points, crs="EPSG:4326")
    assert main(["detect", *setup(), "in", "--out", "out"]) == 0
    assert os.listdir("out/geojson") == ["map.geojson"]
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "GeoJSON" in line]
    assert "radar.tif is placed only by control points" in line
    assert len(detect(*setup(), "in", out="asked", format="geojson").skipped) == 3


@pytest.mark.parametrize("format", [one.name for one in all_formats() if one.can_write])
def test_each_format_reads_back_as_labels_and_is_kept_once_edited(setup, format):
    write_raster("in/a.tif", scene((200, 100), [(60, 40, 50, 12, 0.5), (150, 60, 40, 10, -1)]))
    assert main(["detect", *setup(), "in", "--out", "out", "--format", format]) == 0
    result = detect(*setup(), "in", out="out", format=format)
    (file,) = Path("out", format).glob("a*")
    labels = file.parent if file.stem == "a" else file
    found = read_split(Split(Path("in"), labels), classes=CLASSES)
    assert (found.format, found.problems) == (format, [])
    np.testing.assert_allclose(found.images[0].labels.corners, result.images[0].corners, atol=0.011)
    file.write_text(file.read_text() + " ")
    with pytest.raises(UserError, match="edited or added"):
        detect(*setup(), "in", out="out", format=format)


def test_a_format_is_checked_before_the_model_is_loaded(setup):
    with pytest.raises(UserError, match="Cannot write labels as 'hrsc'"):
        detect("no.py", "no.pth", "a.png", out="out", format="hrsc")
    with pytest.raises(UserError, match="Name their folder"):
        detect("no.py", "no.pth", "a.png", format="coco")


@pytest.mark.parametrize("layout", [TILED, {"blockysize": 7}, {"interleave": "band"}])
def test_windows_give_what_the_whole_image_gives(setup, layout, monkeypatch):
    monkeypatch.setattr(tile_reader, "CHUNK_PIXELS", 30_000)
    monkeypatch.setattr(tile_reader, "_PICTURE_ROWS_BYTES", 2**19)
    boxes = [(x, y, 60, 24, x + y) for x in range(45, 680, 90) for y in range(45, 300, 90)]
    # Dim noise fills the lowest tiles, and a stretch of their own would make objects of it.
    noise = np.random.default_rng(0).integers(1000, 1200, (600, 720, 3), np.uint16)
    write_raster("a.tif", noise + scene((720, 600), boxes) * np.uint16(8), compress="lzw", **layout)
    options = {"cfg_options": loading(value_range="image"), **SMALL}
    (image,) = detect(*setup(), "a.tif", out="out", picture_size=360, **options).images
    whole = read_image("a.tif", "image")
    assert len(image.corners) == len(boxes)
    assert (image.detections.boxes == Detector(*setup(), **options)(whole).boxes).all()
    cv2.imwrite("a.png", whole)
    detect(*setup(), "a.png", out="png", picture_size=360, **options)
    assert Path("out/pictures/a.jpg").read_bytes() == Path("png/pictures/a.jpg").read_bytes()


def test_each_strip_is_read_once(setup, monkeypatch):
    monkeypatch.setattr(tile_reader, "CHUNK_PIXELS", 30_000)
    write_raster("a.tif", scene((900, 700)), compress="deflate")
    times, read = np.zeros(700, int), TiffSource.read

    def counted(self, bands, window):
        times[window[1] : window[3]] += 1
        return read(self, bands, window)

    monkeypatch.setattr(TiffSource, "read", counted)
    assert detect(*setup(), "a.tif", **SMALL).images[0].tiles == 20
    assert (times == 1).all()


@pytest.mark.parametrize("layout", [TILED, {}])
def test_tiles_without_data_are_skipped(setup, layout, inputs, capsys):
    pixels = np.full((640, 640, 3), 255, np.uint8)
    pixels[:60, :80] = np.minimum(scene((80, 60)), 200)
    write_raster("in/a.tif", pixels, nodata=255, **layout)
    write_raster("in/b.tif", pixels[100:], nodata=255, **layout)
    result = detect(*setup(), "in", out="out", **SMALL)
    assert (len(inputs), len(result.images[1].corners)) == (1, 0)
    assert "640 x 640, 9 tile(s) (8 without data)" in capsys.readouterr().err
    assert split("in", "tiles", **SMALL).tiles == 1
    assert os.listdir("tiles/images") == ["a__256__0___0.png"]


@pytest.mark.parametrize("layout", [{"tiled": True}, {}])
def test_a_raster_past_the_limit_is_never_held(setup, layout, monkeypatch):
    for module in "source", "tile_reader":
        monkeypatch.setattr(f"mmext.datasets.io.{module}.MAX_IMAGE_PIXELS", 10**6)
    monkeypatch.setattr(tile_reader, "CHUNK_PIXELS", 2**16)
    monkeypatch.setattr(tile_reader, "_PICTURE_ROWS_BYTES", 2**18)
    pixels = scene((1000, 6000), [(700, 5500, 80, 30, 0.5)])
    write_raster("in/a.tif", pixels, compress="deflate", **layout)
    monkeypatch.setattr("mmext.inference.pipeline._PROBE_SIDE", 100)
    Detector(*setup())  # Its imports are not to count.
    tracemalloc.start()
    try:
        (image,) = detect(*setup(), "in", out="out", picture_size=600, **SMALL).images
        assert split("in", "tiles", image_format="jpg", **SMALL).tiles == image.tiles == 155
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < pixels.nbytes / 3
    assert image.detections.boxes[0, :2] == pytest.approx([700, 5500], abs=1)
    assert "Give --scale, not --whole" in detect(*setup(), "in", whole=True).skipped[image.path]
    with pytest.raises(UserError, match="Cut it into tiles with mmext split"):
        read_image("in/a.tif")


def test_check_data_points_to_split(setup):
    write_raster("in/a.tif", np.zeros((2000, 6000, 1), np.uint8), compress="deflate")
    Path("in/a.txt").write_text("10 10 90 10 90 50 10 50 ship 0")
    assert "Cut them with mmext split" in str(check_data("in", decode=False))


def test_a_raster_that_is_damaged_half_way_is_skipped_and_leaves_nothing(setup):
    noise = np.random.default_rng(0).integers(100, size=(600, 300, 3), dtype=np.uint8)
    for name in "ab":
        write_raster(f"in/{name}.tif", noise, compress="deflate", **TILED)
    os.truncate("in/a.tif", os.path.getsize("in/a.tif") * 3 // 4)
    with rasterio.open(
        "in/c.tif", "w", "GTiff", 2**20 + 1, 1, 1, *placement("polar")[::-1], "uint8"
    ):
        pass
    for result in detect(*setup(), "in", out="out", **SMALL), split("in", "tiles", **SMALL):
        damaged, long = result.skipped.values()
        assert ("a.tif: damaged" in damaged, "past the limit of 1,048,576" in long) == (True, True)
    assert {name[0] for name in os.listdir("tiles/images") + os.listdir("out/dota")} == {"b"}


@pytest.mark.parametrize(
    ("count", "settings", "told"),
    [
        (3, {"value_range": "image"}, {}),
        (3, {"value_range": "image", "bands": (3, 1, 1)}, {}),
        (2, {"percentiles": (2, 98), "bands": (1, 2, 1)}, {}),
        (5, {"value_range": "image"}, {}),
        (5, {"value_range": "image", "bands": (4, 1, 2)}, {}),
        (5, {"value_range": [(0, 900), (9, 2000), (500, 5000)], "bands": (5, 3, 2)}, {}),
        (6, {"percentiles": (2, 98), "bands": (6, 5, 4, 3, 2, 1)}, {}),
        (5, {"percentiles": (2, 98), "bands": (1, 2, 3, 5)}, {"bands": (1, 2, 3, 4, 5)}),
    ],
)
def test_a_model_is_served_the_tiles_that_it_was_trained_on(setup, inputs, count, settings, told):
    rng = np.random.default_rng(0)
    values = rng.integers(1, 1000, (200, 400, count)) * np.arange(1, count + 1)
    values[:, 200:] //= 2
    values[:20] = 0
    write_raster("in/a.tif", values.astype(np.uint16), nodata=0)
    split("in", "tiles", **SMALL, **settings | told)
    options = {"cfg_options": loading(FIXED, **settings), "scale": 1, **SMALL}
    detect(*setup(), "in", out="out", **options)
    files = sorted(Path("tiles/images").glob("a_*"))
    assert len(files) == len(inputs) == 2
    # A band that serves twice can have only one padding.
    rows = 256 if len(set(bands := settings.get("bands", ()))) == len(bands) else 200
    for file, served in zip(files, inputs, strict=True):
        np.testing.assert_array_equal(read_image(file, **settings)[:rows], served[:rows])


def test_an_array_has_a_channel_for_each_band(setup):
    detector = Detector(*setup(), cfg_options=loading(bands=(1, 2, 3, 4)))
    pixels = scene((80, 60))
    assert len(detector(pixels[..., [0, 1, 2, 2]]).boxes) == 1
    with pytest.raises(UserError, match=r"\[height, width, 4\]"):
        detector(pixels)
