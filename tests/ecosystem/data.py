"""Generated scenes in the folders that the stock configs name, and those configs fitted to them."""

import json
import shutil

import numpy as np

from mmext.datasets import SCENE_CLASSES, generate_scenes

SIDE = 128
_SIZES = ("scale", "img_scale", "img_shape", "size", "crop_size", "border", "random_size_range")


def write_data(folder):
    """Make ``data/split_ss_dota`` and ``data/coco`` in ``folder``."""
    shutil.rmtree(folder / "data", ignore_errors=True)
    dota, coco = folder / "data/split_ss_dota/trainval", folder / "data/coco"
    generate_scenes(dota, 4, seed=0, size=SIDE)
    labels = (dota / "labelTxt").rename(dota / "annfiles")
    (coco / "annotations").mkdir(parents=True)
    for split in ("train2017", "val2017"):
        shutil.copytree(dota / "images", coco / split)
        (coco / f"annotations/instances_{split}.json").write_text(json.dumps(_as_coco(labels)))


def _as_coco(labels):
    images, objects = [], []
    for index, file in enumerate(sorted(labels.iterdir())):
        images.append({"id": index, "file_name": f"{file.stem}.png", "width": SIDE, "height": SIDE})
        for line in file.read_text().splitlines():
            *numbers, name, _ = line.split()
            corners = np.array(numbers, float).reshape(4, 2)
            size = np.ptp(corners, axis=0)
            objects.append(
                {
                    "id": len(objects) + 1,
                    "image_id": index,
                    "category_id": SCENE_CLASSES.index(name),
                    "bbox": [*corners.min(axis=0), *size],
                    "area": size.prod(),
                    "segmentation": [corners.ravel().tolist()],
                    "iscrowd": 0,
                }
            )
    categories = [{"id": index, "name": name} for index, name in enumerate(SCENE_CLASSES)]
    return {"info": {}, "images": images, "annotations": objects, "categories": categories}


def fit_to_data(cfg, family):
    """Change a stock config in its data, its image size and its pretrained weights, and seed it."""
    cfg.randomness = {"seed": 0}
    loaders = [cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader]
    for loader in loaders:
        loader.update(batch_size=family.batch_size, num_workers=0)
    for node in dicts_in([cfg.model, *loaders]):
        if "ann_file" in node:
            node["metainfo"] = {"classes": SCENE_CLASSES}
        if "num_classes" in node:
            node["num_classes"] = len(SCENE_CLASSES)
        if isinstance(node.get("init_cfg"), dict) and node["init_cfg"]["type"] == "Pretrained":
            node["init_cfg"] = None
        for key in _SIZES:
            if isinstance(node.get(key), tuple):
                node[key] = tuple(round(side * family.scale) for side in node[key])


def dicts_in(tree):
    """Each dict in nested lists and dicts, once, though a config may use it in several places."""
    found, waiting = {}, [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict):
            found[id(node)] = node
            waiting.extend(node.values())
        elif isinstance(node, list | tuple):
            waiting.extend(node)
    return list(found.values())
