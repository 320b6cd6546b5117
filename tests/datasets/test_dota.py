from pathlib import Path

import cv2
import numpy as np
import pytest
from mmengine import Config

from mmext.datasets import DOTADataset, LoadImage, LoadRotatedAnnotations, messages, oriented
from mmext.utils import UserError
from tests.support.forked import forked

# isort: split
# MMDetection imports only after mmext has supplied mmcv._ext.
from mmdet.datasets.transforms import PackDetInputs, Resize

from tests.support.real_data import DATA

REPO = Path(__file__).resolve().parents[2]
CONFIG = REPO / "configs/_base_/datasets/dota.py"
BOX = "10 20 50 20 50 30 10 30"
GREY = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (48, 1))


def add(root, name, label=f"{BOX} ship 0\n", image=GREY):
    for folder in ("images", "labelTxt"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    path = root / "images" / name
    cv2.imwrite(str(path), image)
    if label is not None:
        (root / "labelTxt" / f"{path.stem}.txt").write_text(label)
    return path


def load(root, **kwargs):
    defaults = {
        "ann_file": "labelTxt",
        "data_prefix": {"img_path": "images"},
        "pipeline": [LoadImage(), LoadRotatedAnnotations()],
        "serialize_data": False,
    }
    return DOTADataset(data_root=str(root), **defaults | kwargs)


@pytest.fixture
def logged(monkeypatch):
    lines = []
    for module in (messages, oriented):
        monkeypatch.setattr(module, "print_log", lambda text, **_: lines.append(text))
    return lines


def test_any_image_type_and_either_winding(tmp_path):
    add(tmp_path, "a.PNG")
    add(tmp_path, "b.v2.tif", "10 30 50 30 50 20 10 20 Ship", GREY.astype(np.uint16) * 257)
    add(tmp_path, "c.JPG", image=np.dstack([GREY] * 3))
    add(tmp_path, "d.png", image=np.dstack([GREY] * 4))
    (tmp_path / "labelTxt/._a.txt").write_bytes(b"\0\5\26\7")
    dataset = load(tmp_path)
    items = [dataset[index] for index in range(len(dataset))]
    assert [item["img_id"] for item in items] == ["a", "b.v2", "c", "d"]
    for item in items:
        assert item["img"].dtype == np.uint8
        np.testing.assert_allclose(item["img"], np.dstack([GREY] * 3), atol=2)
        np.testing.assert_allclose(item["gt_bboxes"].tensor, [[30, 25, 40, 10, 0]], atol=1e-5)
        assert item["gt_bboxes_labels"].tolist() == [6]
    assert dataset.get_cat_ids(0) == [6]


def test_deep_images_are_spread_over_eight_bits(tmp_path):
    thermal = {"img_path": add(tmp_path, "a.png", image=GREY.astype(np.uint16) + 8000)}
    assert np.array_equal(LoadImage((8000, 8255))(thermal)["img"][..., 0], GREY)
    assert LoadImage("image")(thermal)["img"][0, [0, -1], 0].tolist() == [0, 255]
    with pytest.warns(UserWarning, match="value_range"):
        LoadImage()(thermal)
    floats = {"img_path": add(tmp_path, "b.tif", image=GREY.astype(np.float32) / 255)}
    assert np.array_equal(LoadImage((0, 1))(floats)["img"][..., 0], GREY)
    with pytest.raises(UserError, match=r"b\.tif: float32.*value_range"):
        LoadImage()(floats)


@pytest.mark.parametrize("content", [b"", b"not an image"])
def test_a_damaged_image_is_named(tmp_path, content):
    add(tmp_path, "a.png").write_bytes(content)
    with pytest.raises(UserError, match=r"a\.png: damaged"):
        load(tmp_path)[0]


@pytest.mark.parametrize(
    ("options", "ignored"),
    [
        ({}, [False, False, False]),
        ({"diff_thr": 1}, [False, False, True]),
        ({"test_mode": True}, [False, True, True]),
        ({"test_mode": True, "diff_thr": 100}, [False, False, False]),
    ],
)
def test_difficult_objects_train_but_are_not_scored(tmp_path, options, ignored):
    add(tmp_path, "a.png", "".join(f"{BOX} ship {level}\n" for level in range(3)))
    assert load(tmp_path, **options)[0]["gt_ignore_flags"].tolist() == ignored


def test_nothing_is_left_out_in_silence(tmp_path, logged):
    add(tmp_path, "a.png", f"{BOX} ship\n5 5 9 9 9 9 5 5 ship\n")
    add(tmp_path, "b.png", None)
    add(tmp_path, "c.png", "")
    (tmp_path / "images/d.heic").touch()
    dataset = load(tmp_path)
    assert dataset[0]["gt_ignore_flags"].tolist() == [False, True]
    assert dataset[1]["gt_bboxes"].shape == dataset[2]["gt_bboxes"].shape == (0, 5)
    assert len(load(tmp_path, filter_cfg={"filter_empty_gt": True})) == 1
    for part in ("a.txt line 2", "no objects: b.png.", "d.heic", "leaves out 2 of 3"):
        assert part in "\n".join(logged)


def test_a_split_without_labels(tmp_path):
    add(tmp_path, "a.png", None)
    assert "gt_bboxes" not in load(tmp_path, ann_file="", test_mode=True)[0]
    with pytest.raises(UserError, match="training needs labels"):
        load(tmp_path, ann_file="")


def test_missing_and_empty_data_name_the_remedy(tmp_path):
    with pytest.raises(UserError, match=r"Cannot open the image folder.*MMEXT_DATA"):
        load(tmp_path)
    (tmp_path / "images").mkdir()
    with pytest.raises(UserError, match=r"no image files.*MMEXT_DATA"):
        load(tmp_path)
    add(tmp_path, "a.png", None)
    (tmp_path / "labelTxt/a.xml").touch()
    with pytest.raises(UserError, match=r"no label files.*only a\.xml"):
        load(tmp_path)
    add(tmp_path, "a.png", "")
    with pytest.raises(UserError, match="no object to train on"):
        load(tmp_path)


def test_files_that_do_not_pair_are_refused(tmp_path):
    add(tmp_path, "a.png")
    add(tmp_path, "b.png").unlink()
    with pytest.raises(UserError, match=r"no image of the same name.*b\.txt"):
        load(tmp_path)
    add(tmp_path, "a.jpg")
    with pytest.raises(UserError, match=r"a\.jpg and a\.png"):
        load(tmp_path)


def test_horizontal_boxes_enclose_the_corners(tmp_path):
    add(tmp_path, "a.png", "10 20 30 5 50 30 25 40 ship 0\n")
    add(tmp_path, "b.png", "")
    steps = [LoadImage(), LoadRotatedAnnotations(box_type="hbox"), PackDetInputs()]
    data = load(tmp_path, test_mode=True, pipeline=steps)
    filled, empty = (data[i]["data_samples"].gt_instances.bboxes.tensor for i in range(2))
    assert filled.tolist() == [[10, 5, 50, 40]]
    assert empty.shape == (0, 4)
    with pytest.raises(UserError, match="box_type must be"):
        LoadRotatedAnnotations(box_type="qbox")


@pytest.mark.parametrize("box_type", ["mmext_rbox", "hbox"])
def test_resized_ground_truth_is_refused_in_evaluation(tmp_path, box_type):
    add(tmp_path, "a.png")
    boxes = LoadRotatedAnnotations(box_type)
    steps = [LoadImage(), boxes, Resize(scale_factor=2.0), PackDetInputs()]
    with pytest.raises(UserError, match="after Resize"):
        load(tmp_path, test_mode=True, pipeline=steps)[0]


@pytest.mark.parametrize("value", ["", '/a b/it\'s "é"', r"C:\new\1"])
def test_the_config_takes_any_data_folder(monkeypatch, value):
    monkeypatch.setenv("MMEXT_DATA", value)
    assert Config.fromfile(CONFIG).train_dataloader.dataset.data_root == f"{value or 'data'}/dota"


def test_the_config_builds_in_a_fresh_process(tmp_path, monkeypatch):
    add(tmp_path / "dota/trainval", "a.png")
    script = """
import sys
import mmext.registry
from mmengine import DATASETS, METRICS, Config, init_default_scope
from mmext.compat import install_mmcv_ext
install_mmcv_ext()
config = Config.fromfile(sys.argv[1])
init_default_scope("mmdet")
METRICS.build(config.val_evaluator)
for loader in config.train_dataloader, config.val_dataloader:
    item = DATASETS.build(loader.dataset)[0]
    print(*item["inputs"].shape, round(item["data_samples"].gt_instances.bboxes.areas.item()))
"""
    monkeypatch.setenv("MMEXT_DATA", str(tmp_path))
    lines = forked("-c", script, CONFIG).splitlines()
    assert lines[-2:] == [f"3 768 1024 {400 * 16**2}", "3 768 1024 400"]


def test_hit_uav_has_its_published_counts():
    root = DATA / "hit-uav/val"
    if not root.is_dir():
        pytest.skip("set MMEXT_DATA to a folder that holds hit-uav")
    dataset = load(root, metainfo={"classes": ("car", "bicycle", "person", "other-vehicle")})
    labels = [label for index in range(len(dataset)) for label in dataset.get_cat_ids(index)]
    assert (len(dataset), np.bincount(labels).tolist()) == (100, [443, 136, 30, 5])
    assert dataset[0]["img"].shape == (512, 640, 3)


def test_it_takes_the_arguments_of_mmrotate(tmp_path):
    add(tmp_path, "a.PNG")
    add(tmp_path, "b.jpg", "")
    dataset = load(tmp_path, img_shape=(1024, 512), img_suffix="png", diff_thr=100)
    (item,) = dataset
    assert (item["height"], item["width"], item["img"].shape) == (1024, 512, (48, 64, 3))
    with pytest.raises(UserError, match=r"img_suffix='jpg' would leave out .*a\.PNG"):
        load(tmp_path, img_suffix="jpg")
    with pytest.raises(UserError, match="img_shape"):
        load(tmp_path, img_shape=1024)
