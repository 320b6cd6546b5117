"""What ``--write-config`` chooses from the data, the device and its flags."""

import importlib.util
import itertools
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS

from mmext.apis import check_data, load_config
from mmext.data_tools.check import config_request, run_length
from mmext.data_tools.check.annotations import SplitAnnotations
from mmext.data_tools.check.recipe import Recipe
from mmext.data_tools.check.train_settings import GPU, choose_train_settings
from mmext.datasets import LabelledImage, Labels
from mmext.engine.config import scope_of
from mmext.structures import boxes_to_corners
from mmext.utils import UserError
from tests.data_tools.own_data import write_folder, write_image
from tests.data_tools.test_check_data import annotations_of, built
from tests.support.forked import forked
from tests.support.real_data import DATA

STEP = """
import sys
from mmext.apis import check_data
from tests.data_tools.test_written_config import take_a_step
folder = sys.argv[1]
config = dict(write_config=folder + "/mine.py", sheet=folder + "/sheet.jpg", base=sys.argv[2])
print(take_a_step(check_data(folder + "/d", **config).config))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        yield write_folder(Path("d"), 2)


def chosen_for(*images):
    """The settings for images of 640x512, each a list of ``(label, cx, cy, w, h, angle)``."""
    labelled = []
    for rows in map(np.array, images):
        corners, zeros = (
            boxes_to_corners(torch.tensor(rows[:, 1:])).numpy(),
            np.zeros(len(rows), int),
        )
        labels = Labels(corners, rows[:, 0].astype(int), zeros, zeros, zeros.astype(bool))
        labelled.append(LabelledImage(Path("a.png"), None, labels, None))
    anns = SplitAnnotations("train", ["car", "person"], labelled, [(640, 512)] * len(images))
    return choose_train_settings(anns, [])


def take_a_step(config):
    """Give the type of the boxes that a config's model has learnt from, after one test step too."""
    cfg = load_config(config)
    batch = pseudo_collate([built(cfg, "train")[0]] * 2)
    boxes = batch["data_samples"][0].gt_instances.bboxes
    with scope_of(cfg):
        model = revert_sync_batchnorm(MODELS.build(cfg.model))
        total, _ = model.parse_losses(model(**model.data_preprocessor(batch, True), mode="loss"))
        assert total.isfinite()
        with torch.no_grad():
            (sample,) = model.eval().test_step(pseudo_collate([built(cfg, "val")[0]]))
    assert set(sample.pred_instances.labels.tolist()) <= {0, 1}
    return f"{type(boxes).__module__.partition('.')[0]} {type(boxes).__name__}"


@pytest.mark.parametrize(
    ("sides", "image", "scale", "crop_size", "strides", "tiles"),
    [
        ((80, 40), (640, 512), 0.57, 128, (8, 16), None),
        ((8, 4), (640, 512), 2, 128, (4, 16), None),
        ((600, 400), (800, 600), 0.28, 256, (8, 32), None),
        ((400, 20), (1024, 1024), 0.36, 224, (4, 32), None),
        ((40, 20), (20000, 20000), 1.1, 128, (8, 16), (1024, 200)),
    ],
)
def test_the_sizes_follow_the_data(sides, image, scale, crop_size, strides, tiles):
    anns = annotations_of([(64, 64, *sides, 0.5)], image)
    chosen, on_gpu = choose_train_settings(anns, []), choose_train_settings(anns, [], GPU)
    assert (chosen.scale, chosen.crop_size) == (scale, crop_size)
    assert (chosen.strides, chosen.tiles) == (strides, tiles)
    assert on_gpu.scale >= scale
    assert on_gpu.crop_size > crop_size
    assert on_gpu.iterations > chosen.iterations


@pytest.mark.parametrize(
    ("size", "image", "scale", "test_scale"),
    [
        (36, (640, 512), 0.89, 0.875),  # 560 px, not 570
        (56, (1920, 1080), 0.57, 0.5666),  # 1088 px, not 1094
        (56, (640, 512), 0.57, 0.57),  # 352 px would be 3.5% less
        (64, (640, 512), 0.5, 0.5),
        (32, (1000, 800), 1, 1),  # It would have to be resampled.
        (56, (20000, 20000), 0.57, 0.57),  # It is cut into tiles.
    ],
)
def test_an_image_is_shrunk_a_little_to_spare_it_padding(size, image, scale, test_scale):
    chosen = choose_train_settings(annotations_of([(64, 64, size, size, 0.5)], image), [])
    assert (chosen.scale, chosen.test_scale(16)) == (scale, test_scale)


@pytest.mark.parametrize(("size", "padding", "scale"), [("small", 16, 0.875), ("medium", 32, 0.89)])
def test_only_the_models_own_padding_is_spared(size, padding, scale):
    chosen = choose_train_settings(annotations_of([(64, 64, 36, 36, 0.5)], (640, 512)), [])
    assert f"pad_size_divisor={padding}" in Recipe(size).text(chosen, 3)
    assert chosen.test_scale(Recipe(size).pad_size_divisor(chosen)) == scale


def test_the_crops_follow_the_labellers_habits():
    cars = [[(0, 300, 200, 70, 30, angle)] for angle in np.linspace(0.1, 3, 60)]
    plain = chosen_for(*cars)
    assert plain.rotate
    assert (plain.has_top, plain.upright_at_edges, plain.oversample) == (False, False, None)
    assert not chosen_for([(0, 300, 200, 70, 30, 0.0)]).rotate

    people = chosen_for(*cars, *[[(1, 99, 99, 20, 10, math.pi / 2)]] * 20)
    assert (people.rotate, people.has_top, people.oversample) == (True, True, 0.75)
    assert people.class_weights == (1, 1.7)
    cut = chosen_for(*cars, *[[(0, 300, 15, 70, 30, 0.0)]] * 200)
    assert (cut.upright_at_edges, cut.has_top) == (True, False)


def test_nms_spares_neighbours_of_one_class_that_overlap():
    def threshold(label, shift):
        return chosen_for([(0, 99.0, 99, 30, 30, 0), (label, 99 + shift, 99, 30, 30, 0)]).nms

    assert [threshold(0, 10), threshold(1, 10), threshold(0, 40), threshold(0, 0)] == [
        0.6,
        *[0.4] * 3,
    ]


@pytest.mark.parametrize(("objects", "limit"), [(1, 300), (700, 1400), (3000, 3800)])
def test_a_crowded_image_may_get_all_its_detections(objects, limit):
    cars = [(0, 9.0 + 10 * (n % 60), 9 + 10 * (n // 60), 8, 4, 0) for n in range(objects)]
    assert chosen_for(cars).detections == limit


@pytest.mark.parametrize(("bare", "trained"), [(1, 3), (3, 2)])
def test_yolos_images_without_a_file_are_background_unless_most_are(folder, bare, trained):
    for path in folder.glob("*.xml"):
        path.with_suffix(".txt").write_text("0 0.2 0.2 0.6 0.2 0.6 0.4 0.2 0.4\n")
        path.unlink()
    (folder / "classes.txt").write_text("car\n")
    for index in range(bare):
        shutil.copy(folder / "00.png", folder / f"bare{index}.png")
    cfg = load_config(check_data(folder, write_config="mine.py").config)
    assert len(built(cfg, "train")) == trained


def test_rare_classes_are_repeated(folder):
    write_folder(Path("d/more"), 6, ["car"])
    for path in Path("d/more").iterdir():
        path.rename(Path("d", "more" + path.name))
    dataset = built(load_config(check_data("d", write_config="mine.py").config), "train")
    with_ships = [1 in dataset.get_cat_ids(index) for index in range(len(dataset))]
    assert (len(with_ships), sum(with_ships)) == (10, 4)


@pytest.mark.parametrize(("size", "depth"), [("medium", 34), ("large", 50)])
def test_each_size_trains(folder, size, depth):
    config = check_data(folder, write_config="mine.py", size=size).config
    assert f"resnet{depth}." in load_config(config).model.backbone.init_cfg.checkpoint
    assert take_a_step(config) == "mmext RotatedBoxes"


@pytest.mark.parametrize(
    ("size", "box"),
    [
        ((12, 10), (6, 5, 3, 2, 20)),
        ((900, 40), (450, 20, 880, 1, 1)),
        ((700, 500), (350, 250, 700, 500, 0)),
    ],
    ids=["tiny", "thin", "whole"],
)
def test_one_odd_object_trains(tmp_path, size, box):
    write_image(tmp_path / "d" / "a.png", [("car", *box)], size)
    files = dict(write_config=tmp_path / "mine.py", sheet=tmp_path / "sheet.jpg")
    assert take_a_step(check_data(tmp_path / "d", **files).config) == "mmext RotatedBoxes"


def test_a_gpu_gets_its_own_recipe(folder, monkeypatch):
    monkeypatch.setattr(config_request, "get_device", lambda: "cuda")
    gpu = load_config(check_data(folder, write_config="gpu.py").config)
    cpu = load_config(check_data(folder, write_config="cpu.py", device="cpu").config)
    assert (gpu.model.backbone.depth, gpu.channels_last) == (34, False)
    assert (cpu.model.backbone.depth, cpu.channels_last) == (18, True)
    assert gpu.train_dataloader.num_workers > cpu.train_dataloader.num_workers
    assert gpu.train_dataloader.batch_size > cpu.train_dataloader.batch_size


def test_the_shipped_config_for_hit_uav_is_the_written_one(tmp_path):
    if not (DATA / "hit-uav").is_dir():
        pytest.skip("set MMEXT_DATA to a folder that holds hit-uav")
    files = {"write_config": tmp_path / "c.py", "sheet": tmp_path / "sheet.jpg"}
    check_data(DATA / "hit-uav", decode=False, device="cpu", **files)

    def recipe(cfg):
        training, testing = cfg.train_dataloader, cfg.val_dataloader.dataset
        data = training.dataset.dataset
        loading = training.batch_size, training.dataset.oversample_thr, data.metainfo
        return cfg.model, cfg.optim_wrapper, loading, data.pipeline[1:], testing.pipeline[1:]

    shipped = load_config("mmext::obbnet/obbnet_r18_hituav.py")
    assert recipe(shipped) == recipe(load_config(tmp_path / "c.py"))


def test_minutes_count_the_steps_the_scoring_and_the_start(folder, monkeypatch):
    class Clock:
        """Each reading is 4 s after the one before."""

        perf_counter = itertools.count(0, 4).__next__

    monkeypatch.setattr(run_length, "time", Clock)
    monkeypatch.setattr(run_length, "_WARM_UP", 1)
    monkeypatch.setattr(run_length, "_LEAST_CALLS", 1)
    monkeypatch.setattr(run_length, "_STEP_SECONDS", 1)
    report = check_data(folder, write_config="mine.py", minutes=15)
    assert "a step takes 8.4 s, and starting and scoring take 40 s" in report.notes[-1]
    schedule = load_config("mine.py").train_cfg
    assert schedule.max_iters == schedule.val_interval == 100
    with pytest.raises(UserError, match=r"--minutes 1 is too short.* Give over 2\.1"):
        run_length.RunTime(8.4, 40, "cpu").iterations(1)
    with pytest.raises(UserError, match=r"Give over 0\.6"):  # It takes 0.52.
        run_length.RunTime(1, 21, "cpu").iterations(0.5)


def test_minutes_count_the_hooks_sample_of_slow_images():
    assert run_length._with_hooks(0.2, 0.05, 100) == pytest.approx(0.21)
    assert run_length._with_hooks(0.2, 2.5, 100) == pytest.approx(0.28)
    assert run_length._with_hooks(0.2, 2.5, 2) == pytest.approx(0.22)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("bbox_head=dict(heading=[2])", "Give --heading in place of --base"),
        ("backbone=dict(in_channels=5)", "takes 5 bands, and the folder is read with three"),
    ],
)
def test_a_base_that_could_not_train_on_the_folder_is_refused(folder, part, message):
    Path("b.py").write_text(f"_base_ = 'mmext::obbnet/obbnet_tiny_scenes.py'\nmodel = dict({part})")
    with pytest.raises(UserError, match=message):
        check_data(folder, write_config="mine.py", base="b.py")
    assert not Path("mine.py").exists()


@pytest.mark.parametrize(
    ("base", "boxes"),
    [
        ("mmext::oriented_rcnn/oriented_rcnn_tiny_scenes.py", "mmext RotatedBoxes"),
        ("mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py", "mmdet HorizontalBoxes"),
        ("mmrotate::rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py", "mmrotate RotatedBoxes"),
    ],
    ids=["mmext", "mmdet", "mmrotate"],
)
def test_a_stock_config_is_adapted(tmp_path, base, boxes):
    if importlib.util.find_spec(base.partition("::")[0]) is None:
        pytest.skip("MMRotate is not installed")
    write_folder(tmp_path / "d", 2)
    assert forked("-c", STEP, tmp_path, base).splitlines()[-1] == boxes
    cfg = load_config(tmp_path / "mine.py")
    assert (cfg.train_cfg.type, cfg.val_evaluator.type) == (
        "IterBasedTrainLoop",
        "mmext.DOTAMetric",
    )
    assert "max_epochs" not in cfg.train_cfg
    assert "_delete_" not in cfg.pretty_text
