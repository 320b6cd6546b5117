"""The labelling tools' and data sets' files, in the forms that they take."""

import base64
import io
import json

import cv2
import numpy as np
import pytest
from PIL import Image

from mmext.datasets import FORMATS, OrientedDataset, Split, find_splits, read_split
from tests.datasets.formats import tool_files as files
from tests.datasets.formats.tool_files import CORNERS, cvat, cvat_image, joined, labelme
from tests.datasets.label_files import SIZE, coco, write

UPRIGHT = [[10, 20], [50, 20], [50, 30], [10, 30]]
BOX = joined(UPRIGHT)


@pytest.fixture
def read(tmp_path):
    def read(labels, images=("a.png",), **options):
        write(tmp_path, dict.fromkeys(images) | labels)
        return read_split(find_splits(tmp_path)["train"], **options)

    return read


def assert_corners(found, *expected, warnings=0):
    assert (found.errors, len(found.warnings)) == ([], warnings), found.problems
    corners = np.concatenate([image.labels.corners for image in found.images])
    np.testing.assert_allclose(corners, np.reshape(expected, (-1, 4, 2)), atol=1e-3)


def only(problems):
    (problem,) = problems
    return problem.message


BACKWARDS = CORNERS[[2, 1, 0, 3]]
ORDERS = [
    *(
        (name, one, CORNERS)
        for name, one in (files.with_corners(CORNERS) | files.WITH_ANGLE).items()
    ),
    *((f"{name} backwards", one, BACKWARDS) for name, one in files.with_corners(BACKWARDS).items()),
]


@pytest.mark.parametrize(("name", "labels", "corners"), ORDERS, ids=[one[0] for one in ORDERS])
def test_corners_reach_the_data_set_in_their_order(tmp_path, name, labels, corners):
    write(tmp_path, {"a.png": None, **labels})
    dataset = OrientedDataset(**find_splits(tmp_path)["train"].dataset_args(tmp_path))
    found = dataset.read()
    assert (found.format, found.problems) == (name.split()[0], [])
    (instance,) = dataset.get_data_info(0)["instances"]
    np.testing.assert_allclose(instance["bbox"], corners.ravel(), atol=1e-6)


def test_that_is_tried_for_every_format():
    # GeoJSON needs a georeferenced image, and has tests of its own.
    assert {one[0].split()[0] for one in ORDERS} == set(FORMATS) - {"geojson"}


@pytest.mark.parametrize("corners", [CORNERS, BACKWARDS])
def test_the_box_round_an_outline_keeps_its_start_and_its_winding(read, corners):
    middles = 0.98 * (corners + np.roll(corners, -1, axis=0)) / 2 + 0.02 * corners.mean(axis=0)
    outline = np.stack([corners, middles], axis=1).reshape(-1, 2) / SIZE
    assert_corners(read({"a.txt": f"0 {joined(outline)}", "classes.txt": "ship"}), corners)


def test_labelme_shapes(read):
    mask = np.zeros((14, 44), np.uint8)
    mask[2:12, 2:42] = 1
    png = base64.b64encode(cv2.imencode(".png", mask)[1]).decode()
    square = [[20, 20], [40, 20], [40, 40], [20, 40]]
    shapes = [
        {"shape_type": "rectangle", "points": [[50, 30], [10, 20]]},
        {"shape_type": "rectangle", "points": UPRIGHT, "difficult": True},
        {"shape_type": "circle", "points": [[30, 30], [36, 38]], "flags": {"difficult": True}},
        *(
            {"shape_type": kind, "points": CORNERS.tolist()}
            for kind in ("oriented_rectangle", "quadrilateral", "ellipse", None)
        ),
        {"shape_type": "polygon", "points": [[10, 20], [20, 20], [10, 30]], "group_id": 0},
        {"shape_type": "polygon", "points": [[50, 20], [50, 30], [40, 30]], "group_id": 0},
        {"shape_type": "mask", "points": [[8, 18], [51, 31]], "mask": png},
    ]
    found = read({"a.json": labelme(*shapes)})
    last = found.images[0].labels.corners[-1]
    assert sorted(last.round(3).tolist()) == sorted(UPRIGHT)
    assert_corners(found, UPRIGHT, UPRIGHT, square, *[CORNERS] * 4, UPRIGHT, last)
    assert found.images[0].labels.difficulty.tolist() == [0, 1, 1] + [0] * 6
    assert found.images[0].stated_size == SIZE


def test_labelme_shapes_that_make_no_box_get_one_warning(read):
    shapes = [
        {"shape_type": "point", "points": [[1, 2]], "label": "bow"},
        {"shape_type": "polygon", "points": UPRIGHT, "label": "__ignore__"},
        {"shape_type": "polygon", "points": UPRIGHT},
    ]
    labels = {name: labelme(*shapes) for name in ("a.json", "b.json")}
    found = read(labels | {"labels.txt": "__ignore__\n_background_\nship"}, ["a.png", "b.png"])
    assert found.classes == ("ship",)
    assert_corners(found, UPRIGHT, UPRIGHT, warnings=1)
    assert "4 shape(s) make no object's box" in only(found.warnings)
    assert "a.json shape 1 (point)" in only(found.warnings)


def test_an_embedded_image_may_come_first_and_other_json_is_passed_over(read):
    content = {"imageData": "A" * 2**17, "shapes": [{"label": "ship", "points": UPRIGHT}]}
    found = read({"a.json": json.dumps(content), "settings.json": '{"zoom": 2}'})
    assert found.format == "labelme"
    assert_corners(found, UPRIGHT)


def test_exported_text_is_read_before_the_tools_own_files(read):
    found = read({"a.json": labelme(), "a.txt": f"{BOX} ship 0"})
    assert_corners(found, UPRIGHT, warnings=1)
    assert "a.json" in only(found.warnings)


def test_so_is_an_exported_coco_file(read):
    outline = {"segmentation": [np.ravel(UPRIGHT).tolist()]}
    found = read({"images/a.json": labelme(), "coco.json": coco([outline])}, ["images/a.png"])
    assert_corners(found, UPRIGHT)


def test_cvat_shapes(read):
    shapes = f"""
        <ellipse label="ship" cx="90" cy="50" rx="30" ry="10" rotation="{files.DEGREES}"/>
        <box label="tug" xtl="10" ytl="20" xbr="50" ybr="30">
            <attribute name="difficult">true</attribute></box>
        <tag label="night"/><polyline label="wake" points="1,2;3,4"/>
        <mask label="ship" rle="1, 3, 1, 3" left="9" top="20" width="4" height="2"/>"""
    kinds = {"tug": "any", "night": "tag", "ship": "rectangle", "wake": "polyline", "raft": "mask"}
    meta = "".join(f"<label><name>{n}</name><type>{k}</type></label>" for n, k in kinds.items())
    body = cvat_image(shapes, "day 1/a.png") + cvat_image("", "b")
    labels = {"annotations.xml": cvat(body, f"<labels>{meta}</labels>")}
    found = read(labels, ["images/a.png", "images/b.PNG"])
    objects = found.images[0].labels
    assert (found.classes, len(found.images)) == (("tug", "ship", "raft"), 2)
    assert (objects.class_ids.tolist(), objects.difficulty.tolist()) == ([1, 0, 1], [0, 1, 0])
    assert sorted(objects.corners[2].round(3).tolist()) == [[10, 20], [10, 22], [13, 20], [13, 22]]
    assert_corners(found, CORNERS, UPRIGHT, objects.corners[2], warnings=1)
    assert "(polyline)" in only(found.warnings)


def test_cvat_tracks(read):
    boxes = "".join(
        f'<box frame="{frame}" outside="{int(frame == 3)}" keyframe="0" {files.CVAT_BOX}/>'
        for frame in (1, 2, 3)
    )
    frames = [f"images/frame_00000{n}.PNG" for n in range(4)]
    found = read({"annotations.xml": cvat(f'<track id="0" label="ship">{boxes}</track>')}, frames)
    assert [len(image.labels) for image in found.images] == [0, 1, 1, 0]
    assert_corners(found, CORNERS, CORNERS)


def test_a_cvat_project_keeps_its_subsets(tmp_path):
    box = f'<box label="ship" {files.CVAT_BOX}/>'
    body = cvat_image(box, more='subset="Train"') + cvat_image(box * 2, more='subset="Validation"')
    images = dict.fromkeys(["images/Train/a.png", "images/Validation/a.png"])
    write(tmp_path, {"annotations.xml": cvat(body), **images})
    splits = find_splits(tmp_path)
    assert_corners(read_split(splits["train"]), CORNERS)
    assert_corners(read_split(splits["val"]), CORNERS, CORNERS)


def in_subsets(*subsets, name="a.png"):
    box = f'<box label="ship" {files.CVAT_BOX}/>'
    images = (cvat_image(box * n, name, f'subset="{one}"') for n, one in enumerate(subsets, 1))
    return {"annotations.xml": cvat("".join(images))}


def test_cvat_subsets_with_subfolders_or_without_a_split(tmp_path):
    subsets = "Train", "Validation", "default"
    write(tmp_path, {f"images/{one}/x/a.png": None for one in subsets})
    write(tmp_path, in_subsets(*subsets, name="x/a.png"))
    found = read_split(find_splits(tmp_path)["val"])
    assert_corners(found, CORNERS, CORNERS, warnings=1)
    assert "default are in no split" in only(found.warnings)


def test_cvats_validation_subset_is_not_trained_on(read):
    assert "subsets Train, Validation" in only(read(in_subsets("Train", "Validation")).errors)


SHIP = files.STUDIO_BOX | {"rectanglelabels": ["ship"]}


def test_label_studio_regions(read):
    ellipse = {"x": 45, "y": 50, "radiusX": 15, "radiusY": 10, "rotation": files.DEGREES}
    upright = {"x": 5, "y": 20, "width": 20, "height": 10}
    values = [
        ellipse | {"ellipselabels": ["ship"]},
        # The template for text has a rectangle, its labels and its words apart.
        *(files.STUDIO_BOX | more for more in ({}, {"labels": ["sign"]}, {"text": ["Exit"]})),
        *(upright | more for more in ({}, {"choices": ["tug"]})),
        {"choices": ["night"]},
        {"start": 0, "end": 4, "labels": ["word"]},
        {"x": 1, "y": 2, "width": 0.3, "keypointlabels": ["bow"]},
    ]
    found = read({"export.json": json.dumps([files.studio_task(*values)])})
    assert found.classes == ("ship", "sign", "tug")
    assert_corners(found, CORNERS, CORNERS, UPRIGHT, warnings=1)
    assert "task 1, region 7 (key point)" in only(found.warnings)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("/data/upload/3/0a1b2c3d-yard_1.png", "yard_1.png"),
        ("/data/upload/3/0a1b2c3d-yard_1.png", "yard 1.png"),
        ("/data/upload/3/0a1b2c3d-yard_1.png", "0a1b2c3d-yard_1.png"),
        ("/data/upload/3/0a1b2c3d-my_yard_1.png", "my_yard (1).png"),
        ("/data/local-files/?d=sets%5Cday%201%5C%E8%88%B9.png", "船.png"),
        ("s3://bucket/day/a.png?signature=x.jpg", "a.png"),
    ],
)
def test_label_studio_names_images_by_url(read, url, name):
    task = files.studio_task(SHIP)
    task["data"] = {"note": "calm", "photo": url}
    assert_corners(read({"export.json": json.dumps([task])}, [name]), CORNERS)


def test_label_studios_image_rotation_turns_only_the_view(read):
    task = files.studio_task(SHIP)
    task["annotations"][0]["result"][0]["image_rotation"] = 90
    assert_corners(read({"export.json": json.dumps([task])}), CORNERS)


def test_label_studio_annotations_that_are_not_the_truth(read):
    def task(name, *annotations):
        listed = [
            files.studio_task(*[SHIP] * n, **more)["annotations"][0] for n, more in annotations
        ]
        return {"annotations": listed, "data": {"image": name}}

    tasks = [
        task("a.png", (1, {"ground_truth": True}), (0, {"updated_at": "2024"})),
        task("b.png", (2, {"updated_at": "2025"}), (0, {"updated_at": "2024"})),
        task("c.png", (1, {"was_cancelled": True})),
        task("d.png", (0, {})),
    ]
    found = read({"export.json": json.dumps(tasks)}, [f"{name}.png" for name in "abcd"])
    assert {one.path.stem: len(one.labels) for one in found.images} == {"a": 1, "b": 2, "d": 0}
    several, unlabelled = map(str, found.problems)
    assert "task 2: 1 image(s) have several annotations" in several
    assert "left out: c.png" in unlabelled


def test_label_studio_percentages_follow_a_resized_image(read):
    half = cv2.imencode(".png", np.zeros((50, 100), np.uint8))[1].tobytes()
    found = read({"export.json": json.dumps([files.studio_task(SHIP)]), "a.png": half})
    assert_corners(found, CORNERS / 2)
    assert found.images[0].stated_size is None


def test_detectron2_boxes(read):
    turned = {"bbox": [90, 50, 60, 20, -files.DEGREES]}
    assert "format='detectron2'" in only(read({"coco.json": coco([turned])}).errors)
    assert_corners(read({}, format="detectron2"), CORNERS)
    modes = [
        turned | {"bbox_mode": "BoxMode.XYWHA_ABS"},
        {"bbox": [10, 20, 50, 30], "bbox_mode": 0},
    ]
    assert_corners(read({"coco.json": coco(modes)}), CORNERS, UPRIGHT, warnings=1)


def test_yolo_polygons_may_have_upright_boxes_among_them(read):
    ring = joined(np.divide([*CORNERS, CORNERS[0]], SIZE))
    found = read({"a.txt": f"0 .15 .25 .2 .1\n0 {ring}", "classes.txt": "ship"})
    assert_corners(found, UPRIGHT, CORNERS)


def test_soda_regions_to_ignore_are_no_class(read):
    annotations = [{"poly": CORNERS.ravel().tolist(), "category_id": n} for n in (9, 0)]
    found = read({"a.json": files.soda(*annotations), "b.json": files.soda()}, ["a.png", "b.png"])
    assert found.classes == ("ship",)
    assert_corners(found, CORNERS, warnings=1)


def test_ucas_aod_takes_its_class_from_the_folder_or_the_line(tmp_path):
    line = f"{BOX} 0 10 20 40 10\n"
    write(tmp_path, {"CAR/a.png": None, "CAR/a.txt": f"{line}airplane {line}"})
    found = read_split(Split(tmp_path / "CAR", tmp_path / "CAR"))
    assert (found.classes, found.images[0].labels.class_ids.tolist()) == (
        ("airplane", "CAR"),
        [1, 0],
    )


def test_icdar_words(read):
    start = joined(UPRIGHT, ",")
    words = "".join(
        f"{start},{word}\n" for word in ("a;b", '"', "7", "", "Pier", "Zoo", "x y", "St")
    )
    assert "format='icdar'" in str(read({"a.txt": words}).warnings)
    assert read({"a.txt": f"{BOX} Pier\r{BOX} ###"}).classes == ("text",)
    found = read(
        {"a.txt": words, "b.txt": f"\ufeff{start},Latin,###\n{start},###"}, ["a.png", "b.png"]
    )
    assert (found.format, found.classes) == ("icdar", ("text",))
    assert_corners(found, *[UPRIGHT] * 10)
    assert [one.labels.crowd.tolist() for one in found.images] == [[False] * 8, [True] * 2]


@pytest.mark.parametrize(
    "labels",
    [
        {"gt_a.txt": '10 20 50 30 "Pier 7"'},
        {"gt_a.txt": '10, 20, 50, 30, "1,000"'},
        {"a.png.txt": f"{joined(UPRIGHT, ',')},###"},
    ],
)
def test_icdars_other_files(read, labels):
    assert_corners(read(labels), UPRIGHT)


@pytest.mark.parametrize("stem", ["test", "train", "labels", "classes", "notes"])
def test_an_image_may_be_named_like_a_list(read, stem):
    shape = {"points": UPRIGHT}
    suffix, text = (".json", labelme(shape)) if stem == "notes" else (".txt", f"{BOX} ship 0")
    found = read({stem + suffix: text}, [f"{stem}.png"])
    assert found.classes == ("ship",)
    assert_corners(found, UPRIGHT)


TWO_VIEWS = [SHIP | {"to_name": side} for side in ("left", "right")]
BROKEN = [
    ("a.json", labelme({"points": [[1, 2], [3, 4]]}), "shape 1: a polygon needs"),
    ("a.json", labelme({"points": [1, 2, 3, 4, 5, 6]}), "shape 1: points is not a list of [x, y]"),
    ("a.json", labelme({"points": UPRIGHT, "label": None}), "shape 1: label is missing"),
    ("a.json", labelme({"points": UPRIGHT, "shape_type": "star"}), "shape 1: a shape of the type"),
    (
        "a.json",
        labelme({"points": UPRIGHT[:2], "shape_type": "mask"}),
        "shape 1: the mask is empty",
    ),
    ("a.json", labelme()[:-9], "broken JSON"),
    ("a.xml", files.fair1m(CORNERS, "geodegree"), "line 1: <coordinate> is 'geodegree'"),
    ("a.xml", files.fair1m([[1, 2, 3]] * 4), "line 1: a point in <points> is not 'x,y'"),
    ("all.xml", cvat(cvat_image('<box label="ship" xtl="1"/>')), "line 6: ytl is ''"),
    ("all.xml", cvat(cvat_image(f"<box {files.CVAT_BOX}/>")), "line 6: <box> has no label"),
    ("all.json", json.dumps([files.studio_task(files.STUDIO_BOX)]), "task 1, region 1: the region"),
    ("all.json", coco([{"bbox": [0.1] * 4, "bbox_mode": 2}]), "annotation 1 (id 0): bbox has 4"),
    ("all.json", json.dumps([files.studio_task(*TWO_VIEWS)]), "task 1: the regions are on several"),
    ("a.txt", "0 .5 .5 .2 .1 .3 .9", "line 1: expected 'class_index"),
    ("a.txt", "0 .5 .5 .2 .1 .4 .5 2 .6 .5 2", "line 1: that is a box with key points"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BROKEN, ids=[one[2] for one in BROKEN])
def test_what_is_broken_is_named_with_its_place(read, name, content, cause):
    message = only(read({name: content}, classes=["ship"]).errors)
    assert f"{name}, {cause}" in message or f"{name}: {cause}" in message


@pytest.mark.parametrize(
    ("format", "orientation", "stored", "warns"),
    [
        ("rolabelimg", 3, SIZE, True),
        ("rolabelimg", 6, SIZE, True),
        ("rolabelimg", 6, SIZE[::-1], False),
        ("rolabelimg", 1, SIZE, False),
        ("labelme", 3, SIZE, False),
    ],
)
def test_rolabelimg_ignores_exif(read, format, orientation, stored, warns):
    exif, jpeg = Image.Exif(), io.BytesIO()
    exif[274] = orientation
    Image.new("L", stored).save(jpeg, "JPEG", exif=exif)
    labels = (files.with_corners(CORNERS) | files.WITH_ANGLE)[format]
    found = read(labels | {"a.jpg": jpeg.getvalue()}, images=())
    assert_corners(found, CORNERS, warnings=warns)
    assert all("EXIF" in str(one) and "a.jpg" in str(one) for one in found.warnings)


def test_cvat_marks_every_mask_as_a_crowd(read):
    crowd = {"segmentation": {"size": [4, 4], "counts": [5, 6, 5]}, "iscrowd": 1}
    others = [{"segmentation": [np.ravel(UPRIGHT).tolist()]}] * 2
    assert read({"coco.json": coco([crowd, *others])}).problems == []
    for annotations in [crowd], [crowd | {"attributes": {"occluded": False}}, *others]:
        assert "CVAT marks every mask" in only(read({"coco.json": coco(annotations)}).problems)


@pytest.mark.parametrize(
    ("name", "options", "warns"),
    [
        ("P1__1__0___824", {}, True),
        ("P1__1__0___824", {"diff_thr": 1}, False),
        ("P1__0.5__0___824", {"test_mode": True}, False),
        ("P1__1024__0___824", {}, False),
    ],
)
def test_the_devkits_difficulty_2_is_a_sliver(tmp_path, name, options, warns):
    write(tmp_path, {f"{name}.png": None, f"{name}.txt": f"{BOX} ship 0\n{BOX} ship 2\n"})
    dataset = OrientedDataset(**Split(tmp_path, tmp_path).dataset_args(tmp_path), **options)
    told = ["line 2: 1 object(s) have the difficulty 2" in str(p) for p in dataset.read().problems]
    assert told == [True] * warns
