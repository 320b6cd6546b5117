import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO

from mmext.datasets import Split, read_split
from mmext.datasets.formats.label_format import ImageObjects
from mmext.datasets.formats.writing import LabelWriter, class_list_text
from mmext.datasets.labels import class_key
from mmext.utils import UserError
from tests.datasets.formats.tool_files import ANGLE, CORNERS
from tests.datasets.label_files import SIZE, write

ODD = [
    "货 船",
    "car",
    "car 2",
    "7",
    "0",
    "1 a",
    "# x",
    "###",
    '"big"',
    "a,b;c",
    "é",
    "no",
    "R&D <1>",
]
NAMES = st.sampled_from(ODD) | st.text("ab 01.,;:#\"'-_\\船", min_size=1, max_size=6)
CLASSES = st.lists(
    NAMES.map(lambda name: " ".join(name.split())).filter(bool),
    min_size=1,
    max_size=5,
    unique_by=class_key,
)


def objects(path, corners, class_ids, **more):
    more = {"difficulty": np.zeros(len(class_ids), int)} | more
    return ImageObjects(path, path.stem, SIZE, np.array(corners), np.array(class_ids), **more)


def written(format, folder, classes, images):
    writer = LabelWriter(format, folder, classes)
    for image in images:
        writer.add(image)
    writer.finish()
    paths = writer.paths(image.name for image in images)
    assert sorted(folder.iterdir()) == sorted(paths)
    return writer.format, paths


@pytest.mark.parametrize("name", ["dota", "yolo", "coco", "x-anylabeling"])
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(CLASSES, st.integers(0, 2**32))
@example(ODD, 0)
@example(["0 a", "1 b"], 1)
@example(["###"], 1)
def test_what_is_written_reads_back(name, classes, seed):
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as root:
        folder, images = Path(root, "labels"), []
        for stem, count in ("a 1.b", 3 * len(classes)), ("船", 0):
            path = Path(root, f"images/{stem}.png")
            write(path.parent, {path.name: None})
            corners = rng.uniform(-20, SIZE, (count, 1, 2)) + rng.uniform(-30, 30, (count, 4, 2))
            ids, levels = np.arange(count) % len(classes), rng.integers(3, size=count)
            images.append(objects(path, corners, ids, difficulty=levels, scores=rng.random(count)))
        format, paths = written(name, folder, classes, images)
        if not (format.lists_classes or format.numbered_classes):
            write(Path(root), {"classes.txt": class_list_text(classes)})
        found = read_split(Split(path.parent, folder if format.per_image else paths[0]))
    assert (found.format, found.classes, found.problems) == (name, tuple(classes), [])
    for image, back in zip(images, found.images, strict=True):
        np.testing.assert_allclose(back.labels.corners, image.corners, atol=0.0051)
        assert back.labels.class_ids.tolist() == image.class_ids.tolist()
        highest = {"yolo": 0, "x-anylabeling": 1}.get(name, 2)
        assert back.labels.difficulty.tolist() == image.difficulty.clip(0, highest).tolist()


def test_pycocotools_reads_our_coco(tmp_path):
    more = {"scores": np.float32([0.5]), "crowd": np.array([True])}
    images = [objects(tmp_path / day / "a.png", [CORNERS], [1], **more) for day in ("mon", "tue")]
    _, (path,) = written("coco", tmp_path / "out", ["a", "船"], images)
    coco = COCO(path)
    assert [one["file_name"] for one in coco.imgs.values()] == ["mon/a.png", "tue/a.png"]
    one = coco.anns[1]
    assert (coco.cats[one["category_id"]]["name"], one["score"], one["iscrowd"]) == ("船", 0.5, 1)
    assert one["area"] == pytest.approx(1200, abs=1)
    np.testing.assert_allclose(one["bbox"], [*CORNERS.min(0), *np.ptp(CORNERS, axis=0)], atol=0.02)


def test_x_anylabeling_finds_the_image_and_the_direction(tmp_path):
    image = objects(tmp_path / "in/a.png", [CORNERS], [0], scores=np.float32([0.25]))
    _, (path,) = written("X_AnyLabeling", tmp_path / "out", ["ship"], [image])
    content = json.loads(path.read_text())
    assert (content["imagePath"], content["imageData"]) == ("../in/a.png", None)
    (shape,) = content["shapes"]
    assert (shape["shape_type"], shape["score"]) == ("rotation", 0.25)
    assert shape["direction"] == pytest.approx(ANGLE, abs=1e-4)


def test_what_cannot_be_written(tmp_path):
    for name in "hrsc", "yolo-pixels", "kitti":
        with pytest.raises(UserError, match=r"Cannot write labels as .*coco.*dota"):
            LabelWriter(name, tmp_path, ["a"])
    with pytest.raises(UserError, match="lists the classes"):
        LabelWriter("yolo-obb", tmp_path, ["a"]).paths(["Classes"])
