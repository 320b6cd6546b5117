"""MMDetection's own inference functions, on a pipeline that begins with ``mmext.LoadImage``."""

import json

import cv2
import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.registry import init_default_scope

from mmext.apis import load_config
from mmext.compat.load_image import is_load_image
from mmext.datasets import SCENE_CLASSES, LoadImage
from mmext.utils import UserError

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)


@pytest.fixture(scope="module")
def files(tiny_config, tmp_path_factory):
    """A config for 12-bit images, its checkpoint, and such an image of ``PIXELS``."""
    folder = tmp_path_factory.mktemp("inferencers")
    config, checkpoint, image = (str(folder / name) for name in ("a.py", "a.pth", "a.png"))
    cfg = load_config(tiny_config)
    cfg.test_dataloader.dataset.pipeline[0].value_range = (0, 255 * 16)
    cfg.dump(config)
    init_default_scope("mmdet")
    torch.manual_seed(0)
    meta = {"dataset_meta": {"classes": SCENE_CLASSES}}
    torch.save({"state_dict": MODELS.build(cfg.model).state_dict(), "meta": meta}, checkpoint)
    cv2.imwrite(image, PIXELS.astype(np.uint16) * 16)
    return config, checkpoint, image


def test_inference_detector_takes_arrays_and_paths_in_any_order(files):
    model = init_detector(*files[:2], device="cpu")
    first, *others = (inference_detector(model, image) for image in (PIXELS, files[2], PIXELS))
    assert first.pred_instances.bboxes.shape == (10, 5)
    for other in others:
        assert torch.equal(other.pred_instances.bboxes, first.pred_instances.bboxes)
    with pytest.raises(UserError, match="must be uint8 BGR"):
        inference_detector(model, PIXELS.astype(np.uint16))


def test_detinferencer_reads_as_training_does_and_writes_its_files(files, tmp_path):
    inferencer = DetInferencer(*files[:2], device="cpu", show_progress=False)
    results = inferencer([files[2], PIXELS], out_dir=str(tmp_path), no_save_pred=False)
    by_path, by_array = results["predictions"]
    assert np.shape(by_path["bboxes"]) == (10, 5)
    assert by_path == by_array == json.loads((tmp_path / "preds/a.json").read_text())
    assert len(list(tmp_path.glob("vis/*"))) == 2


def test_another_loading_step_is_still_replaced(files):
    configs = [load_config(files[0]), load_config(files[0])]
    for cfg in configs:
        cfg.test_dataloader.dataset.pipeline[0] = ConfigDict(type="LoadImageFromFile")
    inferencer = DetInferencer(configs[0], files[1], device="cpu")
    assert type(inferencer.pipeline.transforms[0]).__name__ == "InferencerLoader"
    model = init_detector(configs[1], files[1], device="cpu")
    assert len(inference_detector(model, PIXELS).pred_instances) == 10


def test_the_step_is_known_in_either_style_of_config():
    assert all(map(is_load_image, ["mmext.LoadImage", "LoadImage", LoadImage]))
    assert not any(map(is_load_image, ["mmpose.LoadImage", "LoadImageFromFile", dict]))
