"""Generated scenes in the folders that the stock configs name, and those configs fitted to them."""

import json
import pickle
import re
import shutil

import cv2
import numpy as np

from mmext.datasets import SCENE_CLASSES, generate_scenes

SIDE = 128
_SIZES = ("scale", "img_scale", "img_shape", "size", "crop_size", "border", "random_size_range")
_COCO = {"type": "mmdet.CocoDataset", "data_root": "data/coco/"}
_TRAINING_LABELS = "annotations/instances_train2017.json"
# The data sets whose files are written here. A config that names another gets COCO's.
_WRITTEN = ("CocoDataset", "CocoPanopticDataset", "DOTADataset")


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
        _write_extras(coco, split)


def _write_extras(coco, split):
    """HTC's maps of stuff, and Fast R-CNN's proposals."""
    for folder in (f"stuffthingmaps/{split}", "proposals"):
        (coco / folder).mkdir(parents=True, exist_ok=True)
    corners = np.random.default_rng(0).uniform(0, SIDE / 2, (16, 2)).astype(np.float32)
    boxes = {"bboxes": np.hstack([corners, corners + SIDE / 4]), "scores": corners[:, 0] / SIDE}
    proposals = {}
    for image in (coco / split).iterdir():
        stuff = cv2.imread(str(image), cv2.IMREAD_GRAYSCALE) % len(SCENE_CLASSES)
        cv2.imwrite(str(coco / "stuffthingmaps" / split / image.name), stuff)
        proposals[f"{split}/{image.name}"] = boxes
    (coco / f"proposals/rpn_r50_fpn_1x_{split}.pkl").write_bytes(pickle.dumps(proposals))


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
    cfg.randomness, cfg.load_from = {"seed": 0}, None
    loaders = [cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader]
    for loader in loaders:
        loader.update(batch_size=family.batch_size, num_workers=0)
    if not any(str(node.get("type")).endswith(_WRITTEN) for node in dicts_in(loaders)):
        _use_coco(cfg)
    for node in dicts_in([cfg.model, *loaders]):
        if "ann_file" in node:
            node["metainfo"] = {"classes": SCENE_CLASSES}
            node["ann_file"] = re.sub(r"semi_anns/.*", _TRAINING_LABELS, node["ann_file"])
        if "source_ratio" in node:
            node.update(batch_size=family.batch_size, source_ratio=[1, 1])
        if "num_classes" in node:
            node["num_classes"] = len(SCENE_CLASSES)
        if isinstance(node.get("init_cfg"), dict) and "checkpoint" in node["init_cfg"]:
            node["init_cfg"] = None
        node.update({key: None for key in ("pretrained", "teacher_ckpt") if key in node})
        for key in _SIZES:
            if isinstance(node.get(key), tuple | list):
                node[key] = _scaled(node[key], family.scale)
        if node.get("type") == "RandomChoiceResize":
            node["scales"] = _scaled(node["scales"], family.scale)


def _scaled(size, scale):
    if isinstance(size, tuple | list):
        return type(size)(_scaled(part, scale) for part in size)
    return round(size * scale)


def _use_coco(cfg):
    """Keep the pipelines, and read and score the files in COCO's format."""
    for phase, split in [("train", "train2017"), ("val", "val2017"), ("test", "val2017")]:
        loader, labels = cfg[f"{phase}_dataloader"], f"annotations/instances_{split}.json"
        pipeline = next(node.pipeline for node in dicts_in(loader) if "pipeline" in node)
        files = {"ann_file": labels, "data_prefix": {"img": f"{split}/"}}
        loader.dataset = {**_COCO, **files, "pipeline": pipeline, "test_mode": phase != "train"}
        loader.sampler = {"type": "DefaultSampler", "shuffle": False}
        if phase != "train":
            cfg[f"{phase}_evaluator"] = {"type": "CocoMetric", "ann_file": f"data/coco/{labels}"}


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
