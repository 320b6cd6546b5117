"""The folder in which the manual's reader is taken to stand, with the files that its pages name."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import torch
from mmengine.registry import DefaultScope

from mmext import apis
from mmext.datasets import SCENE_CLASSES, generate_scenes
from mmext.datasets.formats.label_format import ImageObjects
from mmext.datasets.formats.writing import LabelWriter
from mmext.inference.video import VideoWriter
from mmext.registry import MODELS
from mmext.structures import corners_to_boxes
from tests.datasets.places import write_raster
from tests.docs.pages import ROOT
from tests.ecosystem.data import SIDE
from tests.hooks.faults import planted, slightly_off
from tests.support.tiny import tiny_config_text

_DOTA_CLASSES = ("ship", "large-vehicle", "storage-tank")
_TILE = "P{:04d}__1024__0___0"
_SPLITS = {
    **{f"data/{name}/{split}": {} for name in ("my-data", "scenes") for split in ("train", "val")},
    "data/hit-uav/train": {"classes": ("car", "bicycle", "person")},
    "data/hit-uav/val": {"classes": ("car", "bicycle", "person")},
    "data/dota/trainval": {"classes": _DOTA_CLASSES, "stem": _TILE},
    "data/dota/test": {"labels": None, "stem": _TILE},
    "data/split_ss_dota/trainval": {"classes": _DOTA_CLASSES, "stem": _TILE, "labels": "annfiles"},
    "DOTA/train": {"classes": _DOTA_CLASSES, "stem": "P{:04d}"},
    "DOTA/val": {"classes": _DOTA_CLASSES, "stem": "P1{:03d}"},
    "DOTA/test": {"labels": None, "stem": "P2{:03d}"},
}


def furnish():
    """Fill the current folder. Configs must be shrunk meanwhile."""
    for name in ("configs", "tools"):
        shutil.copytree(ROOT / name, name)
    scenes = _scenes(4)
    for split, options in _SPLITS.items():
        _write_split(Path(split), scenes, **options)
    _write_rolabelimg(Path("my-data"), scenes)
    _write_split(Path(), scenes[:2], labels=None)
    cv2.imwrite("large.png", np.tile(scenes[0][0], (2, 3, 1)))
    video = VideoWriter(Path("flight.mp4"), 25)
    video.write(scenes[0][0])
    video.finish()
    _write_labelled_raster(Path("rasters/harbour.tif"), *scenes[0])

    Path("my_config.py").write_text(tiny_config_text("data/my-data"))
    options = {"train_cfg.max_epochs": 1, "custom_hooks.1.on_failure": "warn"}
    # The fault leaves a call for `mmext replay`, and a failure for `mmext report`.
    with planted("deform_conv2d", "forward", slightly_off):
        apis.train("my_config.py", cfg_options=options)
    shutil.copy("work_dirs/my_config/epoch_1.pth", "model.pth")
    Path("work_dirs/my_config/last_checkpoint").write_text("work_dirs/my_config/epoch_1.pth")
    shutil.copytree("work_dirs/my_config", "work_dirs/other")

    torch.save({"state_dict": _model("s2anet_r50_dota").state_dict()}, "dota.pth")
    shutil.copy("dota.pth", "from_1.x.pth")
    old = _model("s2anet_r50_dota_mmrotate0").state_dict_for_mmrotate0()
    torch.save({"state_dict": old}, "from_0.x.pth")


def _model(name):
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(apis.load_config(f"configs/s2anet/{name}.py").model)
        model.init_weights()
    return model


def _scenes(count):
    """Each scene's pixels, and its objects as eight numbers and the index of a class."""
    generate_scenes("generated", count, seed=0, size=SIDE)
    scenes = []
    for file in sorted(Path("generated/labelTxt").iterdir()):
        rows = [line.split() for line in file.read_text().splitlines()]
        objects = [(row[:8], SCENE_CLASSES.index(row[8])) for row in rows]
        scenes.append((cv2.imread(f"generated/images/{file.stem}.png"), objects))
    shutil.rmtree("generated")
    return scenes


def _write_split(folder, scenes, classes=SCENE_CLASSES, stem="{:04d}", labels="labelTxt"):
    for name in filter(None, ("images", labels)):
        (folder / name).mkdir(parents=True)
    for number, (image, objects) in enumerate(scenes, 1):
        cv2.imwrite(str(folder / "images" / f"{stem.format(number)}.png"), image)
        if labels:
            lines = [f"{' '.join(numbers)} {classes[index]} 0\n" for numbers, index in objects]
            (folder / labels / f"{stem.format(number)}.txt").write_text("".join(lines))


def _write_labelled_raster(path, image, objects):
    write_raster(path, image.astype(np.uint16) * 257)
    corners = np.array([numbers for numbers, _ in objects], float).reshape(-1, 4, 2)
    ids = np.array([index for _, index in objects])
    labels = ImageObjects(path, path.stem, (SIDE, SIDE), corners, ids, np.zeros_like(ids))
    LabelWriter("geojson", path.parent, SCENE_CLASSES).add(labels)


def _write_rolabelimg(folder, scenes):
    def tag(name, *contents):
        return f"<{name}>{''.join(map(str, contents))}</{name}>\n"

    folder.mkdir()
    for number, (image, objects) in enumerate(scenes, 1):
        cv2.imwrite(str(folder / f"{number:04d}.png"), image)
        parts = [tag("size", tag("width", SIDE), tag("height", SIDE), tag("depth", 3))]
        for numbers, index in objects:
            box = corners_to_boxes(torch.tensor([*map(float, numbers)]).view(4, 2)).tolist()
            fields = map(tag, ("cx", "cy", "w", "h", "angle"), box)
            name = tag("name", SCENE_CLASSES[index])
            parts.append(tag("object", tag("type", "robndbox"), name, tag("robndbox", *fields)))
        (folder / f"{number:04d}.xml").write_text(tag("annotation", *parts))
