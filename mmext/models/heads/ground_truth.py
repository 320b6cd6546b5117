"""Checks on the labels that reach a rotated head."""

from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from mmext.utils import UserError

from ..task_modules.precision import precise


def checked_objects(instances: InstanceData, num_classes: int, img_meta: dict) -> InstanceData:
    """Give an image's objects as ``bboxes``, a ``[K, 5]`` tensor, and ``labels``.

    Raises:
        UserError: If the boxes are missing, not rotated or not finite, or a label is out of range.
    """
    if "bboxes" not in instances or "labels" not in instances:
        raise UserError(
            f"{_name(img_meta)} has no boxes and labels to train on, not even empty ones. "
            "Load the annotations in the training pipeline."
        )
    labels = instances.labels
    unknown = labels[(labels < 0) | (labels >= num_classes)]
    if len(unknown):
        raise UserError(
            f"{_name(img_meta)} has the label {int(unknown[0])}, but the head has "
            f"num_classes={num_classes}, for labels 0 to {num_classes - 1}. Set num_classes in "
            "every head to the number of classes in the data set."
        )
    return InstanceData(bboxes=_checked_boxes(instances, img_meta), labels=labels.long())


def checked_ignored(instances: InstanceData | None, img_meta: dict) -> InstanceData | None:
    """Give an image's ignored regions as ``bboxes``, or ``None`` if it has no such field."""
    if instances is None or "bboxes" not in instances:
        return None
    return InstanceData(bboxes=_checked_boxes(instances, img_meta))


def _checked_boxes(instances: InstanceData, img_meta: dict) -> Tensor:
    boxes = get_box_tensor(instances.bboxes)
    if boxes.numel() and boxes.shape[1:] != (5,):
        raise UserError(
            f"{_name(img_meta)} has boxes of shape {list(boxes.shape)}, but the head needs [N, 5] "
            "as (cx, cy, w, h, angle). Load them as mmext's RotatedBoxes."
        )
    if not boxes.isfinite().all():
        raise UserError(
            f"{_name(img_meta)} has a box with NaN or infinity in it. Check its labels and the "
            "training pipeline."
        )
    return precise(boxes.reshape(-1, 5))


def _name(img_meta: dict) -> str:
    name = img_meta.get("img_path") or img_meta.get("img_id")
    return "A training image" if name is None else f"The image {name}"
