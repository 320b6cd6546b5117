"""Stock data sets, which assume a suffix and open no image as they are built."""

import importlib.util
import json

import pytest

from mmext import apis
from mmext.cli.main import main
from tests.engine import toy

DATASET = """
default_scope, env_cfg = "mmdet", dict()
for _loader in (train_dataloader, val_dataloader):
    _loader["dataset"] = dict(
        type="CocoDataset",
        ann_file="labels.json",
        data_prefix=dict(img="images"),
        metainfo=dict(classes=("ship",)),
        pipeline=[dict(type="LoadImageFromFile")],
    )
del _loader
"""


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    labels = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "ship"}]}
    for number in range(3):
        (tmp_path / f"images/[{number}].jpg").touch()
        image = {"id": number, "file_name": f"[{number}].png", "width": 64, "height": 64}
        box = {"bbox": [1, 1, 20, 20], "area": 400, "category_id": 1}
        labels["images"].append(image)
        labels["annotations"].append({"id": number, "image_id": number, **box})
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    config = toy.write_config(tmp_path)
    config.write_text(config.read_text() + DATASET)


def error_of(words, capsys):
    with toy.quick_runners():
        assert main(words.split()) == 1
    return capsys.readouterr().err.partition(": error: ")[2]


@pytest.mark.parametrize(
    "words",
    ["train toy.py", "test toy.py toy.py", "train toy.py --cfg-options runner_type=FlexibleRunner"],
)
def test_a_run_ends_in_one_error_that_names_the_suffix(words, capsys):
    (message,) = error_of(words, capsys).splitlines()
    assert "asks for .png files, and that folder has [0].jpg" in message


def test_check_data_gives_one_error():
    (problem,) = apis.check_data("toy.py", cfg_options={"model": None}).errors
    assert "asks for .png files, and that folder has [0].jpg" in problem.message


def test_images_that_are_elsewhere(capsys):
    words = "train toy.py --cfg-options train_dataloader.dataset.data_prefix.img=absent"
    assert "such as absent/[0].png. Check the data set's data_root" in error_of(words, capsys)


@pytest.mark.skipif(importlib.util.find_spec("mmrotate") is None, reason="needs MMRotate")
def test_unlabelled_images_that_mmrotate_does_not_list(tmp_path, capsys):
    dataset = 'dict(type="mmrotate.DOTADataset", data_prefix=dict(img_path="images"))'
    with (tmp_path / "toy.py").open("a") as config:
        config.write(f"test_dataloader['dataset'] = {dataset}")
    assert "lists only .png files" in error_of("test toy.py toy.py", capsys)
