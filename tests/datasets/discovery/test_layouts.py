import dataclasses

import pytest

from mmext.datasets import OrientedDataset, Split, find_splits, oriented, read_split
from mmext.datasets.discovery.unread_labels import unread_labels
from mmext.utils import UserError
from tests.datasets.label_files import CLASSES, OBJECTS, coco, label_text, write

BOX = "10 20 50 20 50 30 10 30"
NAMES = "names: [submarine, warcraft]\n"
# Only the validation split has the first class, and it lacks the second.
PARTS = {"a": OBJECTS[:1], "b": OBJECTS[1:]}


def layout(format, images, labels, val="val", **more):
    """``images`` and ``labels`` are patterns with {split} and {name}."""
    files = {}
    for split, name in ("train", "a"), (val, "b"):
        image = images.format(split=split, name=name)
        text = label_text(format, PARTS[name], image.rpartition("/")[2])
        files |= {image: None, labels.format(split=split, name=name): text}
    return files | more


LAYOUTS = {
    "dota": layout("dota", "{split}/images/{name}.png", "{split}/labelTxt/{name}.txt"),
    "mmrotate": layout("dota", "{split}/images/{name}.png", "{split}/annfiles/{name}.txt"),
    "side by side": layout("rolabelimg", "{split}/{name}.JPG", "{split}/{name}.xml", "Validation"),
    "own names": layout("dior", "pics_{split}/{name}.tif", "boxes_{split}/{name}.xml"),
    "ultralytics": layout("yolo", "images/{split}/{name}.jpg", "labels/{split}/{name}.txt")
    | {"my.yaml": NAMES, "labels/train.cache": "", "labels/train_original/a.txt": ""},
    "roboflow": layout("yolo", "{split}/images/{name}.jpg", "{split}/labels/{name}.txt", "valid")
    | {"data.yaml": "train: ../train/images\nval: ../valid/images\n" + NAMES}
    | {"README.dataset.txt": "Made with Roboflow"},
    "named in data.yaml": layout("yolo", "images/{name}/{name}.jpg", "labels/{name}/{name}.txt")
    | {"data.yaml": "path: /elsewhere\ntrain: images/a\nval: [images/b]\n" + NAMES},
    "sets in data.yaml": layout("yolo", "{name}/images/{name}.jpg", "{name}/labels/{name}.txt")
    | {"data.yaml": "train: a/images\nval: b/images\n" + NAMES},
    "darknet": layout("yolo", "obj_{split}_data/{name}.jpg", "obj_{split}_data/{name}.txt")
    | {"obj.names": "submarine\nwarcraft"},
    "list beside own names": layout("yolo", "pics_{split}/{name}.jpg", "obb_{split}/{name}.txt")
    | {"data.yaml": NAMES},
    "list in one split": layout("yolo", "{split}/{name}.jpg", "{split}/{name}.txt")
    | {"train/classes.txt": "submarine\nwarcraft"},
    "listed paths": layout("yolo-pixels", "images/{name}.jpg", "labels/{name}.txt")
    | {"train.txt": "./images/a.jpg", "val.txt": r"C:\data\images\b.jpg"}
    | {"labels/classes.txt": "submarine\r\nwarcraft\r\n"},
    "hrsc": layout("hrsc", "FullDataSet/AllImages/{name}.bmp", "FullDataSet/Annotations/{name}.xml")
    | {"ImageSets/train.txt": "a\n", "ImageSets/val.txt": "b\n", "ImageSets/trainval.txt": "a\nb"}
    | {"Train/AllImages/a.bmp": None, "Train/Annotations/a.xml": label_text("hrsc", PARTS["a"])}
    | {"Train/AllImages/b.bmp": None, "Train/Annotations/b.xml": label_text("hrsc", PARTS["b"])}
    | {"FullDataSet/Segmentations/a.png": None, "FullDataSet/sysdata.xml": "<sysdata/>"}
    | {"classes.txt": "0 submarine\n1 warcraft"},
    "dior": layout(
        "dior", "JPEGImages-trainval/{name}.jpg", "Annotations/Oriented Bounding Boxes/{name}.xml"
    )
    | {"ImageSets/Main/train.txt": "a\n", "ImageSets/Main/val.txt": "b\n"}
    | {"Annotations/Horizontal Bounding Boxes/a.xml": "<annotation/>"},
    "coco": layout("coco", "{split}2017/{name}.jpg", "annotations/instances_{split}2017.json")
    | {"annotations/captions_train2017.json": coco([])},
    "coco, one image folder": layout("coco", "images/{name}.jpg", "annotations/{split}.json"),
    "coco of roboflow": layout(
        "coco", "{split}/{name}.jpg", "{split}/_annotations.coco.json", "valid"
    ),
    "coco of mmrotate": layout("coco", "{split}/images/{name}.jpg", "{split}/{split}.json"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_its_splits_and_one_numbering(tmp_path, name):
    write(tmp_path, LAYOUTS[name])
    splits = find_splits(tmp_path)
    assert list(splits) == ["train", "val"]
    for split, (stem, objects) in zip(splits.values(), PARTS.items(), strict=True):
        dataset = OrientedDataset(**split.dataset_args(tmp_path))
        assert (dataset.split, dataset.read().problems) == (split, [])
        assert dataset.metainfo["classes"] == CLASSES
        assert [dataset[n]["img_id"] for n in range(len(dataset))] == [stem]
        assert dataset.get_cat_ids(0) == [objects[0][0]]


def test_test_splits(tmp_path):
    write(tmp_path / "dota", LAYOUTS["dota"] | {"test/images/c.png": None})
    test = find_splits(tmp_path / "dota")["test"]
    assert test == Split(tmp_path / "dota/test/images")
    assert find_splits(tmp_path / "dota/test") == {"train": test}
    with pytest.raises(UserError, match="no objects to find the classes"):
        OrientedDataset(**test.dataset_args(tmp_path), test_mode=True)
    more = {"ImageSets/Main/test.txt": "c", "JPEGImages-test/c.jpg": None}
    write(tmp_path / "dior", LAYOUTS["dior"] | more)
    test = find_splits(tmp_path / "dior")["test"]
    assert (test.images.name, test.labels.name) == ("JPEGImages-test", "Oriented Bounding Boxes")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"notes.doc": ""}, r"Found no images.*notes\.doc"),
        ({"x/a.png": None, "y/a.png": None, "labels/a.txt": ""}, "Cannot tell whether"),
        ({"train/a.png": None, "valid/labels/a.txt": ""}, "no images for them"),
        ({"train/a.png": None, "labels/a.txt": ""}, r"ImageSets/train\.txt"),
        ({"a.png": None, "data.yaml": "train: [x, y]"}, "line 1: the train split 'x' is neither"),
    ],
)
def test_unclear_folders_are_refused(tmp_path, files, cause):
    write(tmp_path, files)
    with pytest.raises(UserError, match=cause):
        find_splits(tmp_path)


def flat(root, files, **options):
    write(root, files)
    return read_split(find_splits(root)["train"], **options)


def test_a_flat_folder_holds_out_a_stable_part(tmp_path):
    def parts(names):
        write(tmp_path, {f"{name}.png": None for name in names})
        write(tmp_path, {f"{name}.txt": f"{BOX} c{name[-1]}x" for name in names})
        whole = find_splits(tmp_path)["train"]
        train, val = (read_split(dataclasses.replace(whole, subset=s)) for s in ("train", "val"))
        assert train.classes == val.classes
        assert len(train.images) + len(val.images) == len(list(tmp_path.glob("*.png")))
        return [{image.path.stem for image in part.images} for part in (train, val)]

    assert [len(part) for part in parts(["0", "1"])] == [1, 1]
    train, val = parts([str(n) for n in range(60)])
    assert not train & val
    assert 6 <= len(val) <= 18
    tiles = [f"P{n}__1024__0___{top}" for n in range(20) for top in (0, 824)]
    more_train, more_val = parts(tiles)
    assert (train < more_train, val < more_val) == (True, True)
    assert all(
        (a in more_val) == (b in more_val) for a, b in zip(tiles[::2], tiles[1::2], strict=True)
    )
    with pytest.raises(UserError, match="subset must be"):
        Split(tmp_path, subset="test")


def test_classes_are_found_in_their_commonest_spelling(tmp_path):
    names = ["Small Vehicle 0", "small-vehicle", "small-vehicle 1", "boeing 737", "Грузовик 0"]
    names += ["ship"] * 10 + ["shpi", "ships", "type 1", "type 2 tug 0", "Грузовик."]
    found = flat(tmp_path, {"a.png": None, "a.txt": "".join(f"{BOX} {name}\n" for name in names)})
    expected = ("boeing 737", "ship", "ships", "shpi", "small-vehicle", "type", "type 2 tug")
    expected += ("Грузовик", "Грузовик.")
    assert (found.classes, found.errors) == (expected, [])
    warned = "\n".join(map(str, found.warnings))
    assert "'ships'. If that is a slip for 'ship'" in warned
    assert "'Грузовик.'. If that is a slip for 'Грузовик'" in warned
    assert "every 'type' is followed by 1 or 2" in warned


def test_classes_from_one_folder_alone_come_with_a_warning(tmp_path, monkeypatch):
    warned = []
    monkeypatch.setattr(oriented, "warn", warned.append)
    write(tmp_path, {"day/a.png": None, "day/a.txt": label_text("dota")})
    OrientedDataset(data_root=str(tmp_path), ann_file="day", data_prefix={"img_path": "day"})
    assert "another split may number them differently" in warned[0]


@pytest.mark.parametrize(
    ("name", "text", "classes"),
    [
        ("data.yaml", "nc: 2\nnames: [no, 007]", ("no", "007")),
        ("data.yaml", "names:\n\t1: b\n\t0: a a", ("a a", "b")),
        ("classes.yaml", "0: a # first\n1: b", ("a", "b")),
        ("data.yaml", "nc:\xa02\nnames:\n\xa0\xa00: a\n\xa0\xa01: b", ("a", "b")),
        ("data.yaml", "names:\n 0: a\n 00: b", "line 3: the index 0 is there twice"),
        ("classes.txt", "a\n\nb\0", r"line 3: the class 'b\x00' is not plain text"),
        ("obj.names", "a\n\nb\n", ("a", "b")),
        ("classes.txt", "747 jet\n737 jet", ("747 jet", "737 jet")),
        ("data.yaml", "nc: 3\nnames: [a, b]", "line 1: nc is not 2"),
        ("data.yaml", "names:\n 0: a\n 0: b", "line 3: the key '0' is there twice"),
        ("data.yaml", "names: a b", "line 1: expected class names"),
        ("data.yaml", "x: 1\nnames: [a, b", "line 2: broken YAML"),
    ],
)
def test_class_lists(tmp_path, name, text, classes):
    write(tmp_path, {"images/a.png": None, "labels/a.txt": label_text("yolo"), name: text})
    found = read_split(Split(tmp_path / "images", tmp_path / "labels"))
    if isinstance(classes, str):
        assert f"{name}, {classes}" in found.errors[0].message
    else:
        assert (found.classes, found.problems) == (classes, [])


def test_a_config_may_reorder_or_rename_yolo_classes(tmp_path):
    files = {"a.png": None, "a.txt": label_text("yolo"), "data.yaml": NAMES}
    reordered = flat(tmp_path, files, classes=CLASSES[::-1])
    assert (reordered.images[0].labels.class_ids.tolist(), reordered.problems) == ([0, 1], [])
    renamed = flat(tmp_path, files, classes=("x", "y"))
    assert renamed.images[0].labels.class_ids.tolist() == [1, 0]
    assert "none of the config's classes" in renamed.warnings[0].message
    assert "different classes" in flat(tmp_path, {"classes.txt": "x\ny"}).errors[0].message


def test_coco_images_and_categories(tmp_path):
    categories = [
        {"id": 0, "name": "boats", "supercategory": "none"},
        {"id": 10, "name": "a", "supercategory": "boats"},
        {"id": 7, "name": "b", "supercategory": "boats"},
    ]
    names = [r"D:\shots\a.png", "more/b.png", "gone.png"]
    text = coco([{"segmentation": [[0, 0, 9, 0, 9, 9]], "iscrowd": 1}], names, categories)
    images = {"images/a.PNG": None, "images/more/b.png": None, "images/c.png": None}
    found = flat(tmp_path, {"result.json": text, **images})
    assert found.classes == ("b", "a")
    assert [image.path.name for image in found.images] == ["a.PNG", "b.png"]
    assert [(one.severity, one.kind) for one in found.problems] == [
        ("error", "no-image"),
        ("warning", "no-label"),
    ]
    write(tmp_path, {"images/gone.png": None})
    arguments = find_splits(tmp_path)["train"].dataset_args(tmp_path)
    item = OrientedDataset(**arguments, test_mode=True)[0]
    assert (item["instances"][0]["ignore_flag"], item["stated_size"]) == (1, (200, 100))


def test_an_empty_coco_export_is_not_taken_for_a_split_without_labels(tmp_path):
    write(tmp_path, LAYOUTS["coco"] | {"annotations/instances_val2017.json": ""})
    found = read_split(find_splits(tmp_path)["val"])
    assert "instances_val2017.json: broken JSON" in found.errors[0].message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_coco_file_is_found_in_any_unicode_encoding(tmp_path, encoding):
    write(tmp_path, {"images/a.png": None, "export.json": label_text("coco").encode(encoding)})
    assert find_splits(tmp_path)["train"].labels == tmp_path / "export.json"


def test_two_kinds_of_label_file_need_a_choice(tmp_path):
    files = {"a.png": None, "a.txt": label_text("dota"), "a.xml": label_text("dior")}
    assert "both .txt and .xml" in flat(tmp_path, files).errors[0].message
    assert flat(tmp_path, files, format="dior").problems == []


def test_a_listed_image_must_exist(tmp_path):
    found = flat(tmp_path, LAYOUTS["dior"] | {"ImageSets/Main/train.txt": "a\nz\n"})
    assert "z (line 2)" in found.errors[0].message


def test_a_coco_file_without_a_split_in_its_name_is_train(tmp_path):
    files = {"images/a.png": None, "images/b.png": None, "result.json": label_text("coco")}
    write(tmp_path, files | {"test.json": label_text("coco", name="b.png")})
    found = {key: split.labels.name for key, split in find_splits(tmp_path).items()}
    assert found == {"train": "result.json", "test": "test.json"}


@pytest.mark.parametrize(("images", "labels"), [(".", "."), ("images", "labels")])
def test_an_image_may_be_named_like_a_split(tmp_path, images, labels):
    for name in "a", "test", "train":
        write(tmp_path, {f"{images}/{name}.jpg": None, f"{labels}/{name}.txt": f"{BOX} car"})
    (split,) = find_splits(tmp_path).values()
    found = read_split(split)
    assert ([len(image.labels) for image in found.images], found.problems) == ([1, 1, 1], [])


def test_a_list_above_the_data_set_is_not_its_own(tmp_path):
    write(tmp_path, {"data.yaml": "train: other/images\n" + NAMES})
    files = {"images/a.png": None, "labels/a.txt": label_text("yolo")}
    assert flat(tmp_path / "mine", files).classes == ("0", "1")


def test_yolo_with_a_tenth_number_is_not_read_as_dota(tmp_path):
    found = flat(tmp_path / "yolo", {"a.png": None, "a.txt": f"0 {BOX} 0"})
    assert "a.txt, line 1: expected 'class_index" in found.errors[0].message
    found = flat(tmp_path / "dota", {"a.png": None, "a.txt": f"{BOX} 3 0"})
    assert (found.format, found.classes, found.problems) == ("dota", ("3",), [])


@pytest.mark.parametrize(
    ("name", "more", "told"),
    [
        ("dota", {"batch2/images/c.png": None, "batch2/labels/c.txt": ""}, "batch2/labels (1 file"),
        ("dota", {"new/C.JPG": None, "new/c.xml": ""}, "new (1 file"),
        ("dota", {"notes/todo.txt": "", "notes/run.json": "{}"}, None),
        ("coco of mmrotate", {"eval.json": coco([])}, "eval.json"),
        ("dior", {}, "Horizontal Bounding Boxes (1 file"),
        ("hrsc", {}, None),
        ("listed paths", {"images/c.png": None, "labels/c.txt": ""}, "are not read: c.txt"),
    ],
)
def test_labels_that_no_split_reads_are_told(tmp_path, name, more, told):
    write(tmp_path, LAYOUTS[name] | more)
    problems = unread_labels(tmp_path, find_splits(tmp_path).values())
    assert [told in problem.message for problem in problems] == [True] * bool(told)
