"""A model's detections on the sample, and their score."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from mmengine.model import BaseModel

from mmext.engine.any_boxes import BOX_COLUMNS, box_tensor, rotated
from mmext.engine.eval_context import inference
from mmext.evaluation import Detections, GroundTruth, score_detections
from mmext.utils import UserError

from .sample_images import SampleImage


class Outcome(NamedTuple):
    """One image's detections and objects, and the factor by which its pipeline resized it."""

    found: Detections
    truth: GroundTruth
    scale: float


class Score(NamedTuple):
    """Accuracy at an IoU of 0.5, by the area under the curve.

    Attributes:
        mean_ap: The mean over the classes that have objects.
        weighted_ap: The mean with each class weighted by its objects, which one rare object
            cannot swing.
        recall: The share of all objects that were found.
    """

    mean_ap: float
    weighted_ap: float
    recall: float
    objects: int
    detections: int


def predict(model: BaseModel, images: Sequence[SampleImage]) -> list[Outcome]:
    """Run a model, without its wrapper, on one image at a time, which needs the least memory."""
    outcomes = []
    with inference(model):
        for image in images:
            # The class's method: the instance may hold a compiled or a watched one.
            [sample] = type(model).val_step(model, pseudo_collate([copy.deepcopy(image.item)]))
            outcomes.append(_outcome(image, sample))
    return outcomes


def score(outcomes: Sequence[Outcome]) -> Score:
    """Score the detections. With no objects, all is zero."""
    pairs = [(outcome.found, outcome.truth) for outcome in outcomes]
    classes = 1 + max((part.labels.max(initial=0) for pair in pairs for part in pair), default=0)
    rows = score_detections(pairs, int(classes), eval_mode="area")[0] if pairs else []
    detections = sum(row.detections for row in rows)
    rows = [row for row in rows if row.objects]
    if not rows:
        return Score(0.0, 0.0, 0.0, 0, detections)
    aps, objects = [row.ap for row in rows], [row.objects for row in rows]
    return Score(
        float(np.mean(aps)),
        float(np.average(aps, weights=objects)),
        float(np.average([row.recall.max(initial=0) for row in rows], weights=objects)),
        sum(objects),
        detections,
    )


@contextmanager
def no_score_threshold(model: torch.nn.Module) -> Iterator[None]:
    """Set ``score_thr`` to 0 in each module's ``test_cfg``, inside a ``with`` block."""
    before = [
        (settings, settings["score_thr"])
        for module in model.modules()
        if isinstance(settings := vars(module).get("test_cfg"), MutableMapping)
        and "score_thr" in settings
    ]
    try:
        for settings, _ in before:
            settings["score_thr"] = 0.0
        yield
    finally:
        for settings, threshold in before:
            settings["score_thr"] = threshold


def _outcome(image: SampleImage, sample: Any) -> Outcome:
    predicted: Mapping[str, Any] = getattr(sample, "pred_instances", {})
    boxes = box_tensor(predicted.get("bboxes"))
    if boxes is None or (len(boxes) and boxes.size(1) not in BOX_COLUMNS):
        raise UserError("the model gives no horizontal, rotated or quadrilateral boxes")
    found = _rotated_array(boxes)
    scores = predicted["scores"].float().cpu().numpy()
    usable = np.isfinite(found).all(axis=1) & np.isfinite(scores)
    labels = predicted["labels"].long().cpu().numpy()
    # A horizontal detector cannot be scored against rotated boxes.
    objects = _rotated_array(image.boxes, upright=boxes.size(1) == 4)
    return Outcome(
        Detections(found[usable], labels[usable], scores[usable]),
        GroundTruth(objects, image.labels.long().numpy(), image.ignored.numpy()),
        float(np.mean(sample.get("scale_factor", 1.0))),
    )


def _rotated_array(boxes: torch.Tensor, upright: bool = False) -> np.ndarray:
    return rotated(boxes, upright=upright).numpy() if len(boxes) else np.zeros((0, 5), np.float32)
