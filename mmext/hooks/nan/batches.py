"""Reading a training batch as MMDetection's loaders make it: its image files and bad labels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmext.engine.any_boxes import BOX_COLUMNS, box_tensor


class BadLabel(NamedTuple):
    sample: int
    box: int
    words: str


def image_files(batch: Any) -> list[str]:
    paths = (getattr(sample, "img_path", None) for sample in _samples(batch))
    return [str(path) for path in paths if path is not None]


def object_count(batch: Any) -> int | None:
    """The labelled objects in all of its images, or ``None`` for a batch without labels."""
    counts = [len(s.gt_instances) for s in _samples(batch) if hasattr(s, "gt_instances")]
    return sum(counts) if counts else None


def bad_labels(batch: Any) -> list[BadLabel]:
    """The boxes that have no area, or a field that is not finite."""
    found = []
    for index, sample in enumerate(_samples(batch)):
        boxes = box_tensor(getattr(getattr(sample, "gt_instances", None), "bboxes", None))
        if boxes is None or boxes.shape[1] not in BOX_COLUMNS:
            continue
        image = getattr(sample, "img_path", None) or f"image {index} of the batch"
        boxes = boxes.cpu()
        finite = boxes.isfinite().all(1)
        for box in (~finite | ~_has_area(boxes.double())).nonzero().flatten().tolist():
            fault = "has no area" if finite[box] else "is not finite"
            numbers = ", ".join(f"{value:g}" for value in boxes[box].tolist())
            found.append(BadLabel(index, box, f"the box ({numbers}) in {image} {fault}"))
    return found


def without(batch: Mapping[str, Any], labels: Sequence[BadLabel]) -> dict[str, Any]:
    """A batch with the same images, less the objects of ``labels``."""
    samples = [sample.new() for sample in _samples(batch)]
    for index in {label.sample for label in labels}:
        objects = samples[index].gt_instances
        kept = torch.ones(len(objects), dtype=torch.bool)
        kept[[label.box for label in labels if label.sample == index]] = False
        samples[index].gt_instances = objects[kept]
    return {**batch, "data_samples": samples}


def _samples(batch: Any) -> Sequence[Any]:
    samples = batch.get("data_samples") if isinstance(batch, Mapping) else None
    return samples if isinstance(samples, Sequence) else ()


def _has_area(boxes: Tensor) -> Tensor:
    if boxes.shape[1] == 4:
        return (boxes[:, 2:] > boxes[:, :2]).all(1)
    if boxes.shape[1] == 5:
        return (boxes[:, 2:4] > 0).all(1)
    (x1, y1), (x2, y2) = (boxes[:, 4:] - boxes[:, :4]).view(-1, 2, 2).permute(1, 2, 0)
    return x1 * y2 != x2 * y1  # The diagonals of a quadrilateral.
