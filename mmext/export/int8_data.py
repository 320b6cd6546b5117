"""The images that an INT8 file is calibrated on, and its scores before and after."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate

from mmext.engine.any_boxes import box_tensor
from mmext.engine.config import dicts_in, scope_of
from mmext.engine.config_checks import require_settings
from mmext.evaluation import DOTAMetric, analyse_errors
from mmext.evaluation.average_precision import mean_ap
from mmext.inference.onnx_detector import OnnxDetector
from mmext.inference.pipeline import ImagePipeline
from mmext.registry import DATASETS
from mmext.utils import UserError

CALIBRATION_IMAGES, SCORED_IMAGES = 64, 500


class Accuracy(NamedTuple):
    """A file's mAP at IoU 0.5, and its mean angle error in degrees if it finds rotated objects."""

    ap50: float
    angle_error: float | None


class Int8Data:
    """A config's training and validation images. Making it fails early if they are not there.

    Attributes:
        paths: The training images to calibrate on.
        indices: The validation images to score.
    """

    def __init__(self, cfg: Config) -> None:
        if cfg.get("train_dataloader") is None:
            raise UserError(
                f"--int8 calibrates on training images, and {cfg.filename} names none. Name the "
                "config that the model was trained with."
            )
        loader = "val_dataloader" if cfg.get("val_dataloader") else "test_dataloader"
        require_settings(cfg, "--int8", loader)
        self._cfg, self._pipeline = cfg, ImagePipeline(cfg)
        parts = [
            {**one, "pipeline": []}
            for one in dicts_in(cfg.train_dataloader)
            if "pipeline" in one and not {"dataset", "datasets"} & one.keys()
        ]
        with scope_of(cfg):
            sets = [DATASETS.build(part) for part in parts]
            self._scored = DATASETS.build(cfg[loader].dataset)
            first = self._scored[0]["data_samples"] if len(self._scored) else {}
        items = [(one, index) for one in sets for index in range(len(one))]
        chosen = (items[place] for place in _spread(len(items), CALIBRATION_IMAGES))
        self.paths = [one.get_data_info(index)["img_path"] for one, index in chosen]
        self.indices = _spread(len(self._scored), SCORED_IMAGES)
        if not self.paths:
            raise UserError("--int8 calibrates on training images, and train_dataloader has none.")
        if "bboxes" not in first.get("gt_instances", {}):
            raise UserError(
                f"--int8 scores the file, and {loader} gives no labels. Give its data set an "
                "ann_file, and its pipeline mmext.LoadRotatedAnnotations."
            )

    def batches(self, metadata: Mapping[str, Any]) -> Iterator[np.ndarray]:
        """Yield each training image as in a test, cut to its middle or padded to fit the file."""
        size = np.array([metadata["height"], metadata["width"]])
        for path in self.paths:
            with self._pipeline.opener.open(path) as reader:
                image = self._pipeline.pack(reader.whole())["inputs"].numpy()
            top, left = np.maximum(image.shape[1:] - size, 0) // 2
            part = image[:, top : top + size[0], left : left + size[1]]
            batch = np.empty((1, len(part), *size), np.float32)
            batch[0] = np.reshape(metadata["pad_colour"], (-1, 1, 1))
            batch[0, :, : part.shape[1], : part.shape[2]] = part
            yield batch

    @torch.no_grad()
    def accuracy(self, file: Path) -> Accuracy:
        """Score an ONNX file as ``DOTAMetric`` and the error report do."""
        model, metric = OnnxDetector(str(file)), DOTAMetric()
        model.follow(self._scored)
        classes = self._scored.metainfo.get("classes") or model.classes
        metric.dataset_meta = {"classes": classes}
        with scope_of(self._cfg):
            for index in self.indices:
                sample = model.test_step(pseudo_collate([self._scored[index]]))[0].to_dict()
                for key in ("gt_instances", "ignored_instances"):
                    if "bboxes" in sample.get(key, {}):  # They may be MMRotate's.
                        sample[key]["bboxes"] = box_tensor(sample[key]["bboxes"])
                metric.process(None, [sample])
        images = [(one.found, one.truth) for one in metric.results if one.truth is not None]
        analysis = analyse_errors(images, len(classes))
        degrees = analysis.angles.degrees
        rotated = len(degrees) and not metric.results[0].horizontal
        return Accuracy(mean_ap(analysis.scores), float(degrees.mean()) if rotated else None)


def _spread(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
