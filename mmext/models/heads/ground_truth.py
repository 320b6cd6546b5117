"""Checks on the labels that reach a rotated head. They read the host's copies."""

from collections.abc import Sequence

from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from mmext.utils import UserError
from mmext.utils.devices import to_device

from ..host_copies import on_host
from ..task_modules.precision import to_float32


def checked_ground_truth(
    objects: Sequence[InstanceData],
    ignored: Sequence[InstanceData | None] | None,
    metas: Sequence[dict],
    num_classes: int,
    *,
    need_area: bool = False,
) -> tuple[list[InstanceData], list[InstanceData | None]]:
    """Check a batch's labels, and give their boxes as ``[K, 5]`` tensors.

    Args:
        objects: Each image's ``bboxes`` and ``labels``.
        ignored: Each image's ignored regions, if any.
        metas: Each image's metainfo, which names it in an error.
        num_classes: Labels must be below this.
        need_area: Whether to leave out the objects that have no area.

    Returns:
        Each image's objects, and its ignored regions or ``None`` if it has no such field.

    Raises:
        UserError: If the boxes are missing, not rotated or not finite, or a label is out of range.
    """
    images = [
        _tensors(*image)
        for image in zip(objects, ignored or [None] * len(objects), metas, strict=True)
    ]
    copies = iter(on_host([tensor for image in images for tensor in image]))
    all_objects, all_ignored = [], []
    for (labels, boxes, *regions), meta in zip(images, metas, strict=True):
        _check_labels(next(copies), num_classes, meta)
        host_boxes = [next(copies) for _ in (boxes, *regions)]
        for copy in host_boxes:
            _check_boxes(copy, meta)
        checked = InstanceData(bboxes=_rows(boxes), labels=labels.long())
        if need_area and not (solid := (_rows(host_boxes[0])[:, 2:4] > 0).all(dim=1)).all():
            rows = to_device(solid.nonzero().squeeze(1), boxes.device)
            checked = InstanceData(bboxes=checked.bboxes[rows], labels=checked.labels[rows])
        all_objects.append(checked)
        all_ignored.append(InstanceData(bboxes=_rows(regions[0])) if regions else None)
    return all_objects, all_ignored


def image_name(img_meta: dict) -> str:
    """Name an image, to begin a sentence."""
    name = img_meta.get("img_path") or img_meta.get("img_id")
    return "A training image" if name is None else f"The image {name}"


def _tensors(objects: InstanceData, ignored: InstanceData | None, meta: dict) -> list[Tensor]:
    """Give an image's labels, its boxes, and its ignored regions if it has that field."""
    if "bboxes" not in objects or "labels" not in objects:
        raise UserError(
            f"{image_name(meta)} has no boxes and labels to train on, not even empty ones. "
            "Load the annotations in the training pipeline."
        )
    regions = [] if ignored is None or "bboxes" not in ignored else [ignored.bboxes]
    return [objects.labels, *map(get_box_tensor, [objects.bboxes, *regions])]


def _check_labels(labels: Tensor, num_classes: int, meta: dict) -> None:
    unknown = labels[(labels < 0) | (labels >= num_classes)]
    if len(unknown):
        raise UserError(
            f"{image_name(meta)} has the label {int(unknown[0])}, but the head has "
            f"num_classes={num_classes}, for labels 0 to {num_classes - 1}. Set num_classes in "
            "every head to the number of classes in the data set."
        )


def _check_boxes(boxes: Tensor, meta: dict) -> None:
    if boxes.numel() and boxes.shape[1:] != (5,):
        raise UserError(
            f"{image_name(meta)} has boxes of shape {list(boxes.shape)}, but the head needs "
            "[N, 5] as (cx, cy, w, h, angle). Load them as mmext's RotatedBoxes."
        )
    if not boxes.isfinite().all():
        raise UserError(
            f"{image_name(meta)} has a box with NaN or infinity in it. Check its labels and the "
            "training pipeline."
        )


def _rows(boxes: Tensor) -> Tensor:
    return to_float32(boxes.reshape(-1, 5))
