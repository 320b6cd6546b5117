"""Splits that a data.yaml or a list names, and splits of several folders."""

import dataclasses
import shutil

import pytest

from mmext.apis import check_data, load_config, split
from mmext.datasets import OrientedDataset, find_splits, read_split
from mmext.datasets.discovery.unread_labels import unread_labels
from mmext.utils import UserError
from tests.datasets.label_files import CLASSES, coco, write

NAMES = "\nnames: [submarine, warcraft]\n"


def data(train, val, test="", labels=None, format="yolo"):
    """Return files and the splits' images. Each image's box is at an x of its own."""
    files, expected = {}, {}
    for role, paths in ("train", train), ("val", val), ("test", test):
        for path in paths.split():
            x = 10 * len(files) // 2 + 5
            box = f"{x} 10 {x + 40} 10 {x + 40} 30 {x} 30"
            label = labels(path) if labels else "labels".join(path.rsplit("images", 1))
            text = f"1 {box}" if format == "yolo" else f"{box} warcraft 0"
            files |= {f"{path}.png": None, f"{label}.txt": text}
            expected.setdefault(role, {})[f"{path}.png"] = x
    return files, expected


def case(yaml, *paths, more=None, **options):
    files, expected = data(*paths, **options)
    classes = {"classes.txt": "\n".join(CLASSES)} if yaml is None else {"data.yaml": yaml + NAMES}
    return files | classes | (more or {}), expected


def coco_case(files):
    """``files`` gives, for each COCO file, its split and each image's path with its file_name."""
    written, expected = {}, {}
    for path, (role, images) in files.items():
        boxes = []
        for number, image in enumerate(images):
            x = 10 * len(written) + 5
            outline = [x, 10, x + 40, 10, x + 40, 30, x, 30]
            boxes.append({"image_id": 10 + number, "category_id": 90, "segmentation": [outline]})
            written[image], expected.setdefault(role, {})[image] = None, x
        written[path] = coco(boxes, images.values())
    return written, expected


def wrapped(folder, files, expected, **more):
    inner = {role: {f"{folder}/{k}": x for k, x in own.items()} for role, own in expected.items()}
    return {f"{folder}/{path}": text for path, text in files.items()} | more, inner


def dota_labels(path):
    return f"{path.partition('/')[0]}/labelTxt-v1.0/labelTxt/{path.rpartition('/')[2]}"


AB = "images/a/1 images/a/2", "images/b/1"
NESTED = "images/train/n/1 images/train/s/1 images/train/s/deep/2", "images/val/n/1 images/val/s/3"
ROBOFLOW = "train: ../train/images\nval: ../valid/images\ntest: ../test/images"
CVAT = "images/Train/1 images/Train/2", "images/Validation/1"
CVAT_LISTS = {
    "Train.txt": "data/images/Train/1.png\ndata/images/Train/2.png\n",
    "Validation.txt": "data/images/Validation/1.png\n",
}
CASES = {
    "path to a subfolder": case("path: set\ntrain: images/a\nval: images/b", *(
        paths.replace("images", "set/images") for paths in AB
    )),
    "stale path": case("path: /home/ann/ships\ntrain: images/a\nval: images/b\ntest:", *AB),
    "stale path of a subfolder": case(
        "path: D:\\work\\set\ntrain: images\\a\nval: images\\b",
        "set/images/a/1", "set/images/b/1",
    ),
    "stale entries": case("train: /content/x/images/a/\nval: C:/x/images/b\ntest: null", *AB),
    "another letter case": case("train: Images/A\nval: Images/B", *AB),
    "yaml in a subfolder": (
        data(*AB)[0] | {"configs/ships.yaml": "train: images/a\nval: images/b" + NAMES},
        data(*AB)[1],
    ),
    "a subfolder named test": case(
        "train: images/a\nval: images/b", "images/a/test_site/1 images/a/x/1", "images/b/1"
    ),
    "entries from above": case("train: sets/x/images/a\nval: ./sets/x/images/b", *AB),
    "val is train": case("train: images\nval: ./images/", "images/1", ""),
    "val is the test folder": case(
        "train: images/train\nval: images/test\ntest: images/val",
        "images/train/1", "images/test/1", "images/val/1",
    ),
    "roboflow without test": case(ROBOFLOW, "train/images/1", "valid/images/1"),
    "roboflow of train alone": case(ROBOFLOW, "train/images/1", ""),
    "several folders": case(
        "train: [a/images, images/b]\nval:\n- c/images\n- d/images",
        "a/images/1 images/b/1", "c/images/1 d/images/2",
    ),
    "folders that hold images/": case("train: a\nval: b", "a/images/1 a/x/images/1", "b/images/1"),
    "labels beside": case("train: [a, b]\nval: c", "a/1 b/1 b/x/1", "c/1", labels=str),
    "subfolders": case("train: images/train\nval: images/val", *NESTED),
    "files and folders": case("train: images/a\nval: images/b", "images/a/1 images/a/x/1", AB[1]),
    "val inside train": case("train: images\nval: images/b", "images/a/1 images/c/1", "images/b/1"),
    "dota labels": case(
        "train: a/images\nval: b/images", "a/images/1", "b/images/1",
        labels=lambda path: path.replace("images", "annfiles"), format="dota",
    ),
    "lists over folders": case(
        "train: lists/fit.txt\nval: lists/check.txt",
        "images/a/1 images/b/2 c/images/1", "images/b/1 images/a/2",
        more={
            "lists/fit.txt": "./images/a/1.png\n../images/b/2.png\n/old/c/images/1.png",
            "lists/check.txt": "\ufeffD:\\x\\images\\b\\1.png\r\n\r\nimages/a/2.png\r\n",
        },
    ),
    "lists and folders": case(
        "train: [one.txt, two.txt, images/a]\nval: three.txt",
        "images/a/1 images/b/1 images/b/2", "images/b/3",
        more={"one.txt": "images/b/1.png", "two.txt": "images/b/2.png", "three.txt": "3"},
    ),
    "lists among the files": case(
        "train: fit.txt\nval: check.txt", "1 2", "3", labels=str,
        more={"fit.txt": "./1.png\n./2.png", "check.txt": "./3.png"},
    ),
    "cvat": case("Train: Train.txt\nValidation: Validation.txt\npath: .", *CVAT, more=CVAT_LISTS),
    "cvat's lists alone": case(
        None, "images/1", "images/2", more={"Train.txt": "1.png", "Validation.txt": "2.png"}
    ),
    "lists of other names": case(
        None, "images/1", "images/2",
        more={"train_files.txt": "images/1.png", "valList.txt": "images/2.png"},
    ),
    "lists that divide the train folder": case(
        None, "images/train/1", "images/train/2",
        more={"train.txt": "images/train/1.png", "val.txt": "images/train/2.png"},
    ),
    "subfolders without yaml": case(None, *NESTED),
    "subfolders of one split": case(None, "images/may/1 images/june/1", ""),
    "TrainSet and TestSet": case(None, "TrainSet/images/1", "ValSet/images/1", "TestSet/images/1"),
    "dota's parts": case(
        None, "train/images/part1/images/P1 train/images/part2/images/P2",
        "val/images/part1/images/P3", labels=dota_labels, format="dota",
    ),
    "dota's parts, unpacked higher": case(
        None, "train/part1/images/P1 train/part2/images/P2", "val/images/P3",
        labels=dota_labels, format="dota",
    ),
    "labels by split": case(
        None, "Images/1", "Images/2",
        labels=lambda path: f"Annotations/{'train' if '1' in path else 'val'}/{path[-1]}",
    ),
    "wrapped twice": wrapped(
        "x/x", *case("train: images/a\nval: images/b", *AB), **{"__MACOSX/x/1.png": "", "x.zip": ""}
    ),
    "wrapped in a split's name": wrapped("test-1", *case("train: images/a\nval: images/b", *AB)),
    "wrapped beside others": wrapped("set", *case(None, *NESTED), **{"docs/figure.png": None}),
    "coco in subfolders": coco_case({
        "annotations.json": ("train", {"b1/1.png": "b1/1.png", "b2/1.png": "b2/1.png"}),
    }),
    "coco in unlike subfolders": coco_case({
        "a.json": ("train", {"images/x/1.png": "x/1.png", "images/img_2/1.png": "img_2/1.png"}),
    }),
    "coco in deep subfolders": coco_case({
        "annotations.json": ("train", {"site/a/1.png": "site/a/1.png", "site/b/2.png": "2.png"}),
    }),
    "coco's splits in subfolders": coco_case({
        "annotations/train.json": ("train", {f"images/{n}/1.png": f"{n}/1.png" for n in "ab"}),
        "annotations/val.json": ("val", {"images/b/2.png": "/old/b/2.png"}),
    }),
    "a coco file in each subfolder": coco_case({
        "train/a/labels.json": ("train", {"train/a/1.png": "1.png"}),
        "train/b/labels.json": ("train", {"train/b/1.png": "1.png"}),
    }),
}  # fmt: skip


def boxes_of(root, dataset):
    assert dataset.metainfo["classes"] == CLASSES
    items = [dataset.get_data_info(index) for index in range(len(dataset))]
    assert len({item["img_id"] for item in items}) == len(items)
    assert all(item["instances"][0]["bbox_label"] == 1 for item in items)
    start = len(f"{root}/")
    return {item["img_path"][start:]: min(item["instances"][0]["bbox"][::2]) for item in items}


def read_folder(root, inside=None):
    splits = find_splits(root)
    assert unread_labels(root, splits.values()) == []
    datasets = {role: OrientedDataset(**one.dataset_args(root)) for role, one in splits.items()}
    for role, dataset in datasets.items():
        assert (dataset.split, dataset.read().problems) == (splits[role], [])
    return {role: boxes_of(inside or root, dataset) for role, dataset in datasets.items()}


@pytest.mark.parametrize("name", CASES)
def test_each_image_is_in_its_split_with_its_own_labels(tmp_path, name):
    files, expected = CASES[name]
    write(tmp_path, files)
    assert read_folder(tmp_path) == expected


@pytest.mark.parametrize("path", ["../data", "{root}/data"])
def test_the_data_may_be_far_from_its_yaml(tmp_path, path):
    files, expected = data(*AB)
    write(tmp_path / "data", files)
    text = f"path: {path.format(root=tmp_path)}\ntrain: images/a\nval: images/b{NAMES}"
    write(tmp_path, {"project/ships.yaml": text})
    assert read_folder(tmp_path / "project", tmp_path / "data") == expected


def test_a_copy_is_read_and_not_the_original_that_it_names(tmp_path):
    first = tmp_path / "first"
    lists = {"v.txt": f"{first}/images/b/1.png"}
    files, expected = case(f"path: {first}\ntrain: images/a\nval: v.txt", *AB, more=lists)
    write(first, files)
    assert read_folder(shutil.copytree(first, tmp_path / "copy")) == expected


def test_a_relative_root(tmp_path, monkeypatch):
    files, expected = CASES["lists over folders"]
    write(tmp_path, files)
    monkeypatch.chdir(tmp_path)
    found = read_split(find_splits(".")["val"])
    assert ({str(one.path) for one in found.images}, found.problems) == (set(expected["val"]), [])


@pytest.mark.parametrize(
    ("yaml", "more", "cause"),
    [
        ("val: images/c", {}, "line 2: the val split 'images/c' is neither"),
        ("val: valid/images", {}, "line 2: the val split"),
        ("val: [images/b, gone.txt]", {}, "'gone.txt' is neither"),
        ("val: /other/images/a", {}, "here both lead to"),
        ("val: images/c", {"images/c/1.png": None}, "no labels for the val split"),
        ("val: images/c", {"images/c/x.heic": ""}, "has no images"),
        ("val: v.txt", {"v.txt": "images/b/1.png\nimages/c/2.png"}, r"v\.txt, line 2: there is no"),
        ("val: v.txt", {"v.txt": "images/a/1.png\nimages/b/2.png"}, r"no image .*: 2 \(line 2\)"),
        ("val: v.txt", {"v.txt": "images/c/9.png"}, "none of the images that it lists"),
        ("val: v.txt", {"v.txt": "1.png"}, "fit several images"),
        ("val: [images/b/1.png]", {}, "names an image"),
        ("val: v.txt", {"v.txt": ""}, "names no image"),
    ],
)
def test_a_split_that_cannot_be_followed_is_an_error(tmp_path, yaml, more, cause):
    write(tmp_path, case(f"train: images/a\n{yaml}", *AB, more=more)[0])
    with pytest.raises(UserError, match=cause):
        read_split(find_splits(tmp_path)["val"]).raise_errors()


def test_a_subfolder_without_labels_is_read_or_warned_of(tmp_path):
    write(tmp_path, data("images/train/a/1", "images/val/2")[0] | {"images/train/sea/3.png": None})
    (problem,) = unread_labels(tmp_path, find_splits(tmp_path).values())
    assert f"no split reads: {tmp_path}/images/train/sea." in problem.message

    write(tmp_path, {"labels/train/sea/3.txt": ""})
    splits = find_splits(tmp_path)
    assert unread_labels(tmp_path, splits.values()) == []
    assert [one.path.name for one in read_split(splits["train"]).images] == ["1.png", "3.png"]


@pytest.mark.parametrize(
    ("labelled", "aside"),
    [
        ("images/train/a", "images/train/sea/day1"),
        ("images/train/a/day1", "images/train/sea"),
        ("images/train/a", "images/train"),
        ("train/images/a", "train/images/sea"),
    ],
)
def test_left_out_images_are_warned_of_at_any_level(tmp_path, labelled, aside):
    write(tmp_path, data(f"{labelled}/1", "images/val/2")[0] | {f"{aside}/3.png": None})
    (problem,) = unread_labels(tmp_path, find_splits(tmp_path).values())
    assert f"no split reads: {tmp_path}/{aside}." in problem.message


def test_a_test_split_that_is_not_here_is_a_warning(tmp_path):
    write(tmp_path, case("train: images/a\nval: images/b\ntest: images/c", *AB)[0])
    (problem,) = unread_labels(tmp_path, find_splits(tmp_path).values())
    assert (problem.severity, "line 3: the test split" in problem.message) == ("warning", True)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (data("fit/1", "check/2", labels=str)[0], "Cannot tell whether"),
        (data("images/may/1", "images/holdout/2")[0], "Cannot tell whether"),
        (data("train/images/1 train/backup/images/1", "")[0], "Cannot tell whether"),
        (data("may/images/1", "june/images/2")[0], "several data sets: june, may"),
        (
            data(*AB)[0]
            | {"a.yaml": "train: images/a" + NAMES, "b.yml": "train: images/b" + NAMES},
            "name different splits",
        ),
    ],
)
def test_folders_that_may_be_splits_or_copies_are_not_joined(tmp_path, files, cause):
    write(tmp_path, files)
    with pytest.raises(UserError, match=cause):
        find_splits(tmp_path)


def test_faults_in_subfolders_are_named_with_them(tmp_path):
    more = {f"images/train/empty/{n}.png": None for n in "1234"} | {"labels/train/gone/1.txt": ""}
    write(tmp_path, CASES["subfolders"][0] | more)
    (tmp_path / "images/train/n/loop").symlink_to(tmp_path / "images/train")
    found = read_split(find_splits(tmp_path)["train"])
    assert len(found.images) == 7
    assert ("gone/1.txt" in str(*found.errors), "empty/1.png" in str(*found.warnings)) == (
        True,
        True,
    )


def test_a_subset_divides_all_the_parts(tmp_path):
    names = " ".join(f"{folder}/images/{folder}{n}" for folder in "ab" for n in range(8))
    write(tmp_path, case("train: [a/images, b/images]", names, "")[0])
    whole = find_splits(tmp_path)["train"]
    parts = [read_split(dataclasses.replace(whole, subset=one)).images for one in ("train", "val")]
    assert all(parts)
    assert (
        sorted(one.path.stem for part in parts for one in part)
        == names.replace("/images/", " ").split()[1::2]
    )


def test_the_written_config_and_the_tiles_keep_the_splits(tmp_path):
    files, expected = CASES["lists over folders"]
    root = tmp_path / "data"
    write(root, files)
    report = check_data(root, sheet=tmp_path / "sheet.png", write_config=tmp_path / "config.py")
    cfg = load_config(report.config)
    split(root, tmp_path / "tiles", tile_size=256, overlap=0, progress=False)
    for role, images in expected.items():
        arguments = dict(cfg[f"{role}_dataloader"].dataset, pipeline=[])
        del arguments["type"]
        assert boxes_of(root, OrientedDataset(**arguments)) == images
        tiles = read_split(find_splits(tmp_path / "tiles")[role]).images
        assert sorted(one.labels.corners[0, 0, 0] for one in tiles) == sorted(images.values())


@pytest.mark.parametrize(
    "images",
    [
        {"images/train/1.png": "1.png", "images/val/2.png": "2.png"},
        {"images/train/1.png": "train/1.png", "images/val/1.png": "val/1.png"},
        {"train/images/1.png": "C:\\train\\images\\1.png", "val/images/1.png": "val/images/1.png"},
    ],
)
def test_one_coco_file_serves_several_splits(tmp_path, images):
    files, expected = coco_case({"annotations.json": ("all", images)})
    write(tmp_path, files)
    train, val = ({path: x} for path, x in expected["all"].items())
    assert read_folder(tmp_path) == {"train": train, "val": val}
    write(tmp_path, {"test/9.png": None})
    assert find_splits(tmp_path)["test"].labels is None


def test_one_coco_file_cannot_serve_two_images_of_one_name(tmp_path):
    write(tmp_path, {"a.json": coco([], ["1.png"]), "train/1.png": None, "val/1.png": None})
    with pytest.raises(UserError, match="among those of other splits"):
        find_splits(tmp_path)


@pytest.mark.parametrize(("bare", "warnings"), [("2", []), ("23", ["no-label"])])
def test_yolo_needs_no_file_for_background_unless_most_images_lack_one(tmp_path, bare, warnings):
    more = {f"images/{n}.png": None for n in bare}
    write(tmp_path, case("train: images", "images/1", "", more=more)[0])
    found = read_split(find_splits(tmp_path)["train"])
    assert [len(one.labels.class_ids) for one in found.images] == [1] + [0] * len(bare)
    assert [problem.kind for problem in found.problems] == warnings


@pytest.mark.parametrize(("shape", "errors"), [("[2, 2]", 1), ("[17, 3]", 0), ("", 0)])
def test_key_points_are_told_from_corners_by_the_yaml(tmp_path, shape, errors):
    write(tmp_path, case(f"train: images\nkpt_shape: {shape}", "images/1", "")[0])
    found = read_split(find_splits(tmp_path)["train"])
    assert ["key points" in problem.message for problem in found.problems] == [True] * errors
