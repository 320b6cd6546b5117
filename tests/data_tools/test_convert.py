import json

import numpy as np
import pytest
import rasterio
import yaml

from mmext.apis import convert
from mmext.cli.main import main
from mmext.datasets import find_splits, read_split
from mmext.datasets.discovery.unread_labels import unread_labels
from mmext.utils import UserError
from tests.datasets.label_files import coco, write

FORMATS = ["dota", "yolo", "coco", "x-anylabeling", "geojson"]
# Not sorted, one unused, and names that DOTA's lines or YAML could mistake.
CLASSES = ("货船", "no", "unused: 1", "type 2")
BOX = "10 20 50 20 50 30 10 30"


def write_raster(path, world_file=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    place = rasterio.Affine(0.5, 0.1, 500_000, 0.1, -0.5, 4_000_000)
    options = {"tfw": "yes", "profile": "baseline"} if world_file else {}
    profile = {"width": 200, "height": 100, "count": 1, "dtype": "uint8", "crs": "EPSG:32633"}
    with rasterio.open(path, "w", "GTiff", transform=place, **profile, **options) as raster:
        raster.write(np.zeros((1, 100, 200), np.uint8))


@pytest.fixture
def source(tmp_path):
    """Boxes that start at any corner and run either way, in subfolders with equal names."""
    root, random = tmp_path / "source", np.random.default_rng(0)
    names = {"train/a/1": 6, "train/b/1": 6, "train/b/empty": 0, "val/1": 3, "test/1": None}
    for name, count in names.items():
        write_raster(root / f"images/{name}.tif", world_file=name == "train/a/1")
        lines = []
        for index in range(count or 0):
            centre, turn = complex(*random.uniform(30, 70, 2)), np.exp(1j * random.uniform(0, 7))
            points = centre + turn * np.array([-20 - 5j, 20 - 5j, 20 + 5j, -20 + 5j])
            points = np.roll(points[:: (-1) ** index], index)
            lines.append(f"{(0, 1, 3)[index % 3]} {' '.join(f'{p.real} {p.imag}' for p in points)}")
        if count is not None:
            write(root, {f"labels/{name}.txt": "\n".join(lines)})
    write(root, {"classes.txt": "\n".join(CLASSES)})
    return root


def read(root):
    splits = find_splits(root)
    found = {role: read_split(split) for role, split in splits.items()}
    problems = [problem for one in found.values() for problem in one.problems]
    assert problems + unread_labels(root, splits.values()) == []
    return found


def files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("to", FORMATS)
def test_splits_classes_and_corners_read_back_in_their_order(source, tmp_path, to):
    before = files(source)
    result = convert(source, to, tmp_path / "out")
    assert (result.images, result.objects) == ({"train": 3, "val": 1, "test": 1}, 15)
    assert (sorted(result.renamed.values()), result.warnings) == (["a_1.tif", "b_1.tif"], [])
    assert files(source) == before
    old, new = read(source), read(tmp_path / "out")
    assert [one.format for one in new.values()] == [to, to, None]
    assert new["train"].classes == new["val"].classes == CLASSES
    for role in old:
        for first, second in zip(old[role].images, new[role].images, strict=True):
            assert first.path.read_bytes() == second.path.read_bytes()
            assert first.labels.class_ids.tolist() == second.labels.class_ids.tolist()
            np.testing.assert_allclose(second.labels.corners, first.labels.corners, atol=0.01)


def test_the_command_writes_what_ultralytics_trains_from(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"in/a.png": None, "in/a.txt": f"{BOX} no 0"})
    flags = ["--to", "yolo", "--out", "out", "--link", "--classes", "yes", "no"]
    assert main(["convert", "in", *flags]) == 0
    assert "1 object(s) of 1 image(s) (1 in train), as yolo" in capsys.readouterr().out
    declared = yaml.safe_load((tmp_path / "out/data.yaml").read_text())
    assert declared == {"train": "images", "val": "images", "names": {0: "yes", 1: "no"}}
    row = np.loadtxt("out/labels/a.txt").tolist()
    assert row == [1, 0.05, 0.2, 0.25, 0.2, 0.25, 0.3, 0.05, 0.3]
    assert (tmp_path / "out/images/a.png").readlink() == tmp_path / "in/a.png"
    assert list(read(tmp_path / "out")) == ["train"]


@pytest.mark.parametrize(
    ("to", "told"),
    [
        ("coco", []),
        (
            "dota",
            ["1 crowd region(s) are left out, as dota cannot mark them: a.tif (annotation 1)"],
        ),
        ("yolo", ["1 crowd", "1 object(s) reach beyond", "2 object(s) lose their difficulty"]),
        ("x-anylabeling", ["1 crowd", "1 object(s) lose their difficulty"]),
        ("geojson", ["1 image(s) have objects that do not read back the same from geojson: a.tif"]),
    ],
)
def test_what_a_format_cannot_hold_is_told(tmp_path, to, told):
    box = {"segmentation": [list(map(int, BOX.split()))]}
    outside = {"segmentation": [[210, 20, 250, 20, 250, 30, 210, 30]]}
    objects = [box | {"iscrowd": 1}, box | {"difficult": 1}, box | {"difficult": 2}, outside]
    write(tmp_path, {"in/labels.json": coco(objects, ["a.tif"])})
    write_raster(tmp_path / "in/a.tif")
    warnings = convert(tmp_path / "in", to, tmp_path / "out").warnings
    assert [text[: len(start)] for text, start in zip(warnings, told, strict=True)] == told
    if to == "coco":
        (path,) = (tmp_path / "out").rglob("*.json")
        assert [one["iscrowd"] for one in json.loads(path.read_text())["annotations"]] == [
            1,
            0,
            0,
            0,
        ]


@pytest.mark.parametrize(
    ("to", "out", "more", "cause"),
    [
        ("dota", "in", {}, "is within"),
        ("dota", "in/new", {}, "is within"),
        ("dota", ".", {}, "already holds"),
        ("hrsc", "out", {}, "Cannot write labels as 'hrsc'"),
        ("geojson", "out", {}, r"in/a\.png"),
        ("coco", "out", {"in/b.png": "no image"}, r"in/b\.png"),
        ("coco", "out", {"in/a.txt": "1 2 3"}, r"a\.txt, line 1"),
        ("coco", "out", {"in/a.txt": ""}, "no labelled objects"),
    ],
)
def test_a_refusal_changes_nothing(tmp_path, to, out, more, cause):
    write(tmp_path, {"in/a.png": None, "in/a.txt": f"{BOX} car 0"} | more)
    before = files(tmp_path)
    with pytest.raises(UserError, match=cause):
        convert(tmp_path / "in", to, tmp_path / out)
    assert files(tmp_path) == before
