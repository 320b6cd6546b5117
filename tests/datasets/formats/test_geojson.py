import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from rasterio import warp
from rasterio.control import GroundControlPoint
from rasterio.transform import rowcol, xy

from mmext.datasets import find_splits, read_split
from mmext.datasets.formats.label_format import ImageObjects
from mmext.datasets.formats.writing import LabelWriter
from tests.datasets.places import PLACES, SIZE, on_the_ground, placement, write_raster

BLANK = np.zeros((*SIZE[::-1], 3), np.uint8)
BOX = np.array([[150.0, 120], [260, 140], [255, 170], [145, 150]])
UTM = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32756"}}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(name, corners, **more):
    write_raster("set/a.tif", BLANK, name)
    ids = np.arange(len(corners)) % 2
    writer = LabelWriter("geojson", Path("set"), ("ship", "船"))
    writer.add(ImageObjects(Path("set/a.tif"), "a", SIZE, np.array(corners), ids, ids, **more))
    return json.loads(Path("set/a.geojson").read_bytes())


def read():
    return read_split(find_splits("set")["train"])


def ring(pixels=BOX, crs="EPSG:32756"):
    """Pixels of the rotated image as a closed ring, by GDAL."""
    transform, own = placement("rotated")
    x, y = xy(transform, pixels[:, 1], pixels[:, 0], offset="ul")
    points = np.transpose(warp.transform(own, crs, x, y)).tolist()
    return [*points, points[0]]


def feature(coordinates=None, kind="Polygon", **properties):
    shape = {"type": kind, "coordinates": [ring()] if coordinates is None else coordinates}
    return {"type": "Feature", "properties": properties or {"class": "ship"}, "geometry": shape}


def layer(*features, crs=UTM, file="a.geojson"):
    write_raster("set/a.tif", BLANK)
    content = {"type": "FeatureCollection", "name": "a", "crs": crs, "features": features}
    Path("set", file).write_text(json.dumps(content), encoding="utf-8-sig")
    return read()


@pytest.mark.parametrize("name", PLACES)
def test_what_is_written_is_rfc_7946_and_reads_back_in_order(name):
    corners = [np.roll(BOX, turn, axis=0)[::way] for turn in range(4) for way in (1, -1)]
    content = written(name, corners, crowd=np.arange(8) == 2)
    assert list(content) == ["type", "mmext_format", "features"]
    for one in content["features"]:
        shape = shapely.geometry.shape(one["geometry"])
        assert shape.is_valid
        assert shape.geom_type == ("MultiPolygon" if "antimeridian" in name else "Polygon")
        for part in shapely.get_parts(shape):
            west, _, east, _ = part.bounds
            assert part.exterior.is_ccw
            assert -180 <= west < east <= min(west + 0.1, 180)
    found = read()
    assert (found.format, found.classes, found.problems) == ("geojson", ("ship", "船"), [])
    labels = found.images[0].labels
    np.testing.assert_allclose(labels.corners, corners, atol=0.02, rtol=0)
    assert labels.class_ids.tolist() == labels.difficulty.tolist() == [0, 1] * 4
    assert np.flatnonzero(labels.crowd).tolist() == [2]


def test_a_detection_has_its_score_and_its_size_on_the_ground():
    transform, crs = placement("sheared")
    truth = on_the_ground("sheared", 60, 14, 125)
    rows, columns = rowcol(transform, *warp.transform("EPSG:4326", crs, *truth.T), op=float)
    (one,) = written("sheared", [np.c_[columns, rows]], scores=np.float32([0.9]))["features"]
    assert one["properties"] == {
        "class": "ship",
        "score": 0.9,
        "length": 60,
        "width": 14,
        "bearing": 125,
        "clockwise": True,
    }
    np.testing.assert_allclose(one["geometry"]["coordinates"][0][:0:-1], truth, atol=1e-9, rtol=0)


def test_no_objects():
    assert written("rotated", np.zeros((0, 4, 2)))["features"] == []
    Path("set/classes.txt").write_text("ship")
    found = read()
    assert (found.format, found.problems, len(found.images[0].labels)) == ("geojson", [], 0)


@pytest.mark.parametrize(
    ("name", "crs"),
    [
        (None, "EPSG:4326"),
        ("urn:ogc:def:crs:OGC:1.3:CRS84", "EPSG:4326"),
        ("urn:ogc:def:crs:EPSG::4326", "EPSG:4326"),
        ("urn:ogc:def:crs:EPSG::3857", "EPSG:3857"),
        ("urn:ogc:def:crs,crs:EPSG::32756,crs:EPSG::5711", "EPSG:32756"),
        ("EPSG:32755", "EPSG:32755"),
        ("http://www.opengis.net/def/crs/EPSG/0/32756", "EPSG:32756"),
    ],
)
def test_a_layer_may_be_in_any_system(name, crs):
    member = name and {"type": "name", "properties": {"name": name}}
    found = layer(feature([ring(crs=crs)]), feature([ring(BOX[::-1], crs)]), crs=member)
    assert found.problems == []
    np.testing.assert_allclose(found.images[0].labels.corners, [BOX, BOX[::-1]], atol=1e-4)


@pytest.mark.parametrize(
    ("properties", "name"),
    [
        ({"fid": 1, "Class": " oil  tank"}, "oil tank"),
        ({"name": "Aurora", "type": "ferry"}, "ferry"),
        ({"class": None, "LABEL": "ship"}, "ship"),
        ({"class": 3, "class_name": "ship"}, "ship"),
        ({"category": 7.0}, "7"),
    ],
)
def test_the_field_of_the_class(properties, name):
    assert layer(feature(**properties), file="a.json").classes == (name,)


def test_shapes_as_qgis_saves_them():
    upright = np.array([[10.0, 10], [50, 10], [50, 30], [10, 30]])
    with_height = [[*point, 0] for point in ring()]
    found = layer(
        {"type": "Feature", "properties": {"class": None}, "geometry": None},
        feature([], "MultiPolygon"),
        feature([[with_height], [ring(upright)]], "MultiPolygon"),
        feature([ring(BOX[[0, 1, 2, 3, 3]]), ring(BOX / 10 + 135)]),
        feature([ring(np.insert(upright, 2, [45, 20], axis=0))]),
        feature([ring(upright - 20)]),
    )
    labels = found.images[0].labels
    assert (found.problems, labels.lines.tolist()) == ([], [3, 3, 4, 5, 6])
    expected = [BOX, upright, BOX, upright, upright - 20]
    np.testing.assert_allclose(labels.corners, expected, atol=1e-3)


def test_a_point_is_left_out_with_a_warning():
    found = layer(feature(), feature(ring()[0], "Point", note="look here"))
    assert (len(found.images[0].labels), found.errors) == (1, [])
    assert "Point" in str(*found.warnings)


def test_features_off_the_image_are_counted_and_left_out():
    far = [[[60, 0], [61, 0], [61, 1], [60, 0]]]
    near = [[ring(BOX + shift, "EPSG:4326")] for shift in (0, 500)]
    found = layer(*map(feature, [*near, far]), crs=None)
    assert (len(found.images[0].labels), found.errors) == (1, [])
    assert "feature 2: 2 of 3 polygon(s) lie off a.tif" in str(*found.warnings)


@pytest.mark.parametrize(
    ("features", "crs", "words"),
    [
        ([feature(id=1)], UTM, "no field gives the features' classes; its fields are 'id'"),
        ([feature(), feature(id=1)], UTM, "feature 2: its class is empty"),
        ([feature([1], "GeometryCollection")], UTM, "feature 1: its geometry is"),
        ([feature([[1, 2]])], UTM, "are not rings"),
        ([feature([[[1, 2], [3, None], [5, 6]]])], UTM, "are not rings"),
        ([feature()], None, "are not longitudes and latitudes"),
        ([feature()], {"properties": {"name": "EPSG:1"}}, "is not known"),
        ([feature()], {"type": "link", "properties": {"href": "a.prj"}}, "is not known"),
        ([3], UTM, "no list of features"),
    ],
)
def test_faults_are_named(features, crs, words, capfd):
    assert words in str(layer(*features, crs=crs).errors[0])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ({}, "is not georeferenced"),
        ({"transform": placement("rotated")[0]}, "has no coordinate system"),
        ({"gcps": [GroundControlPoint(0, 0, 1, 1)] * 3, "crs": "EPSG:4326"}, "gdalwarp"),
    ],
)
def test_the_image_must_be_on_the_map(profile, words):
    layer(feature())
    write_raster("set/a.tif", BLANK, None, **profile)
    assert words in str(read().errors[0])


def test_a_png_with_a_world_file_and_what_qgis_leaves_beside_it():
    layer(feature())
    Path("set/a.tif").unlink()
    write_raster("set/a.png", BLANK, worldfile="yes")
    for name in "a.qmd", "a.qml", "project.qgz", "a.png.ovr":
        Path("set", name).touch()
    found = read()
    assert found.problems == []
    np.testing.assert_allclose(found.images[0].labels.corners, [BOX], atol=1e-4)
