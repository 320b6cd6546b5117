"""Images of many bands, through every command."""

import logging
import re
import shlex
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.registry import MODELS

from mmext import apis
from mmext.cli.main import main
from mmext.datasets import LoadImage, Split, read_image
from mmext.engine.bands import as_trained, follow_tiles, require_fitting_bands
from mmext.engine.config import scope_of
from mmext.engine.config_options import parse_cfg_options
from mmext.export.check import check_export
from mmext.export.network import ExportableDetector
from mmext.export.preprocessing import export_input
from mmext.utils import UserError
from tests.data_tools.own_data import TINY_MODEL, write_folder, write_image
from tests.datasets.tiffs import write_tiff
from tests.support.forked import forked

SMALL = {**TINY_MODEL, "model.test_cfg.score_thr": 0.0, "model.test_cfg.max_per_img": 5}
UNSCORED = ("val_cfg", "val_dataloader", "val_evaluator")
HOOKS = [
    dict(type="mmext.OpProfilerHook", interval=1, warmup=0, torch_interval=0, report=False),
    dict(type="mmext.ModelAccuracyHook", interval=1, report=False),
]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_bands(folder, bands, glint=None):
    """Band n is n times the picture of write_folder, whose values are 40 and 220."""
    for path in write_folder(Path(folder), 2).glob("*.png"):
        pixels = cv2.imread(str(path), 0)[..., None] * np.arange(1, bands + 1, dtype=np.uint16)
        pixels[0], pixels[1, 0] = 65535, glint or pixels[1, 0]
        write_tiff(path.with_suffix(".tif"), pixels, nodata=65535, interleave="band")
        path.unlink()


def test_six_bands_from_the_check_to_the_exported_file():
    write_bands("data", 6)
    assert main(shlex.split("check-data data --write-config mine.py --bands 6 5 4 3 2 1")) == 0
    short = {"train_cfg.max_iters": 1, "train_dataloader.batch_size": 2, "custom_hooks": HOOKS}
    apis.train("mine.py", cfg_options=SMALL | short)
    checkpoint = "work_dirs/mine/iter_1.pth"
    weights = torch.load(checkpoint, weights_only=False)["state_dict"]
    assert weights["backbone.conv1.weight"].shape[1] == 6

    # The stretch travels: a config that states none reads as the checkpoint was trained.
    stretch = r'value_range="image",|percentiles=\(0.0, 100.0\),'
    Path("bare.py").write_text(re.sub(stretch, "", Path("mine.py").read_text()))
    assert "percentiles" not in Path("bare.py").read_text()
    options = dict(cfg_options=SMALL)
    apis.test(
        "bare.py", checkpoint, show_dir=Path("shown").absolute(), errors_dir="errors", **options
    )
    assert np.median(read_image("shown/00.tif")) == 0
    assert (read_image("shown/00.tif") == 255).all(axis=2).mean() > 0.03
    assert list(Path("errors").rglob("*.jpg"))
    detector = apis.Detector("bare.py", checkpoint, score_thr=0, **options)
    pixels = read_image("data/00.tif", None, (6, 5, 4, 3, 2, 1), (0, 100))
    assert np.array_equal(detector("data/00.tif").scores, detector(pixels).scores)

    network = ExportableDetector(detector.model)
    check_export(detector.model, (6, 32, 32), network, lambda: network)
    assert network.pad_colour(6) == pytest.approx([103.53, 116.28, 123.675, *[114.5] * 3])
    described = export_input(apis.load_config("mine.py"), (32, 32))
    assert described.load_image["percentiles"] == (0, 100)
    assert "the bands 4, 5, 6, 3, 2, 1" in described.notes[0]


def test_fine_tuning_from_three_bands_widens_the_first_layer():
    write_bands("data", 4)
    apis.check_data("data", write_config="mine.py", bands=(1, 2, 3, 4))
    options = {"train_cfg.max_iters": 1, "train_dataloader.batch_size": 2, "custom_hooks": []}
    cfg = apis.load_config("mine.py", cfg_options=SMALL | {"model.backbone.in_channels": 3})
    with scope_of(cfg):
        weights = MODELS.build(cfg.model).state_dict()
    torch.save({"state_dict": weights}, "rgb.pth")
    options |= {"load_from": "rgb.pth", "optim_wrapper.optimizer.lr": 0.0}
    apis.train("mine.py", cfg_options=SMALL | options | dict.fromkeys(UNSCORED))
    trained = torch.load("work_dirs/mine/iter_1.pth", weights_only=False)["state_dict"]
    key = "backbone.conv1.weight"
    torch.testing.assert_close(trained[key][:, :3], weights[key] * 0.75)


def test_the_stretch_of_tiles_reaches_the_checkpoint_and_a_change_is_named(monkeypatch):
    write_bands("data", 4)
    apis.split("data", "tiles", tile_size=128, overlap=0, percentiles=(2, 98), bands=(4, 1, 2))
    assert not apis.check_data("tiles", write_config="mine.py").problems
    text, stretch = Path("mine.py").read_text(), ", percentiles=(2.0, 98.0)"
    assert f'value_range="image", bands=(4, 1, 2){stretch}' in text
    Path("other.py").write_text(text.replace(stretch, ""))
    (problem,) = apis.check_data("other.py", cfg_options=TINY_MODEL).problems
    assert f"were cut with value_range='image'{stretch}, and the config has" in problem.message

    Path("bare.py").write_text(text.replace(stretch, "").replace('value_range="image", ', ""))
    options = SMALL | dict.fromkeys(UNSCORED) | {"train_dataloader.batch_size": 2}
    options |= {"custom_hooks": [], "work_dir": "run"}
    apis.train("bare.py", cfg_options=options | {"train_cfg.max_iters": 1})
    detector = apis.Detector("bare.py", "run", cfg_options=SMALL)
    pixels = read_image("data/00.tif", None, (4, 1, 2), (2, 98))
    assert np.array_equal(detector.pipeline.opener.read("data/00.tif"), pixels)

    said = []
    monkeypatch.setattr("mmext.engine.bands.print_log", lambda text, *_: said.append(text))
    apis.train("bare.py", cfg_options=options | {"train_cfg.max_iters": 2}, resume=True)
    assert not said
    apis.train("other.py", cfg_options=options | {"train_cfg.max_iters": 3}, resume=True)
    assert "goes on with value_range='image', bands=(4, 1, 2). " in said[0]

    Path("tiles/images/.stretch.json").write_text('{"version": 2}')
    with pytest.raises(UserError, match="its version is 2"):
        follow_tiles(apis.load_config("mine.py"))


@pytest.mark.parametrize(
    ("cut", "step", "levels"),
    [
        ({}, {}, []),
        ({}, {"bands": (3, 2, 1)}, [logging.WARNING]),
        ({}, {"value_range": "image"}, [logging.WARNING]),
        ({"value_range": (0, 999), "bands": (1, 2, 3, 4)}, {"value_range": [0, 999]}, []),
        ({"value_range": "image", "bands": (1, 2, 3, 4)}, {}, [logging.WARNING]),
        ({"value_range": [(0, 99)] * 3}, {}, [logging.INFO]),
        ({"value_range": (0, 999)}, {"type": "LoadImageFromFile"}, [logging.WARNING]),
    ],
)
def test_a_config_is_held_to_its_tiles(cut, step, levels):
    write_tiff(Path("a.tif"), np.arange(4 * 40 * 40, dtype=np.uint16).reshape(40, 40, 4) * 9)
    apis.split(Split(Path(), None), "tiles", tile_size=64, overlap=0, **cut)
    dataset = dict(data_root="tiles", data_prefix=dict(img_path="images"))
    dataset["pipeline"] = [{"type": "mmext.LoadImage", **step}]
    cfg = Config(dict(train_dataloader=dict(dataset=dict(datasets=[dataset]))))
    assert [level for level, _ in follow_tiles(cfg)] == levels


def test_png_and_jpeg_need_neither_rasterio_nor_simplejpeg():
    """A GPU box without a network lacks them, and rasterio is too large for tests/gpu/kit.py."""
    write_image(write_folder(Path("data"), 1) / "01.jpg", [("car", 60, 40, 40, 20, 30)])
    apis.check_data("data", write_config="mine.py")
    options = SMALL | {"train_cfg.max_iters": 1, "train_dataloader.batch_size": 2}
    program = f"""
import sys
sys.modules.update(rasterio=None, affine=None, simplejpeg=None)
from mmext import apis
options = dict(cfg_options={options | {"custom_hooks": []}})
apis.train("mine.py", **options)
apis.test("mine.py", "work_dirs/mine", **options)
assert len(apis.detect("mine.py", "work_dirs/mine", "data", out="found", **options).images) == 2
assert apis.split("data", "tiles", tile_size=128, overlap=0).tiles == 2
"""
    Path("program.py").write_text(program)
    forked("program.py", cwd=Path.cwd())


def test_the_check_reports_bands_and_ranges():
    write_bands("data", 4)
    report = apis.check_data("data", write_config="mine.py")
    train = report.splits["train"]
    assert not report.problems
    assert train.bands == {(4, "uint16"): 2}
    assert train.ranges == {n: (40 * n, 40 * n, 220 * n, 220 * n) for n in (1, 2, 3, 4)}
    assert "2 with 4 band(s) of uint16" in str(report)
    assert "or all with --bands 1 2 3 4." in str(report)
    assert 'dict(type="mmext.LoadImage", value_range="image"),' in Path("mine.py").read_text()

    def problems(**step):
        Path("other.py").write_text(
            Path("mine.py")
            .read_text()
            .replace('type="mmext.LoadImage", value_range="image"', f"**{step}")
        )
        return " ".join(
            one.message for one in apis.check_data("other.py", cfg_options=TINY_MODEL).problems
        )

    assert "band 1 has values from 40 to 220" in problems(
        type="mmext.LoadImage", value_range=(0, 9999)
    )
    assert "LoadImageFromFile misreads" in problems(type="LoadImageFromFile")
    Path("other.py").write_text(
        Path("mine.py").read_text().replace('"image"', '"image", bands=4', 1)
    )
    (problem,) = apis.check_data("other.py", cfg_options=TINY_MODEL).problems
    assert "val is read with bands=None, and train with bands=(4,)" in problem.message
    assert "00.tif: has no band 5" in apis.check_data("data", bands=(5, 1, 2)).errors[0].message


def test_glints_get_percentiles_and_a_damaged_jpeg_is_named():
    write_bands("data", 3, glint=60_000)
    apis.check_data("data", write_config="mine.py")
    assert "percentiles=(0.1, 99.9)" in Path("mine.py").read_text()
    noise = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
    data = cv2.imencode(".jpg", noise)[1].tobytes()
    Path("data/cut.jpg").write_bytes(data[:4000] + data[6000:])
    (problem,) = apis.check_data("data").errors
    assert "cut.jpg: damaged" in problem.message


def test_the_remedy_for_a_model_of_three_channels_works():
    def check(bands=(1, 2, 3, 4), loaders=("train", "val", "test"), **options):
        cfg = apis.load_config("mmext::s2anet/s2anet_tiny_scenes.py", cfg_options=options)
        for name in loaders:
            cfg[f"{name}_dataloader"].dataset.pipeline[0].bands = bands
        require_fitting_bands(cfg)

    check((4, 1, 2))
    with pytest.raises(UserError, match="data_preprocessor and backbone") as failure:
        check()
    remedy = parse_cfg_options(shlex.split(str(failure.value).partition("--cfg-options")[2]))
    check(**remedy)
    with pytest.raises(UserError, match="val_dataloader reads 3 bands, and another pipeline 4"):
        check(loaders=["train"], **remedy)
    with pytest.raises(UserError, match="PhotoMetricDistortion takes 3 bands at most"):
        check(**remedy, **{"train_dataloader.dataset.pipeline.2.type": "PhotoMetricDistortion"})


def test_a_config_that_differs_from_the_checkpoint_stands_with_a_warning(monkeypatch):
    said = []
    monkeypatch.setattr("mmext.engine.bands.print_log", lambda *words: said.append(words))
    step = "dict(type='mmext.LoadImage', bands=(4, 1, 2), value_range=(0, 4095))"
    checkpoint = {"meta": {"cfg": f"train_dataloader = dict(dataset=dict(pipeline=[{step}]))"}}
    trained = LoadImage((0, 4095), (4, 1, 2)).options
    assert as_trained(trained, checkpoint) == as_trained(trained, {}) == trained
    assert not said
    other = as_trained(LoadImage(percentiles=(2, 98)).options, checkpoint)
    assert other == LoadImage(None, (4, 1, 2), (2, 98)).options
    assert [len(words) for words in said] == [2, 3]
    assert "trained on images read with value_range=(0.0, 4095.0)" in said[1][0]
