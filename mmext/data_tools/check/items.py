"""Reading the items of any MMDetection-style data set as labelled images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmext.datasets import LabelledImage, Labels

from .pipelines import has_class_name


class UnsupportedDataset(Exception):
    """The data set's items are of a kind that the checks do not know."""


def labelled_images(
    dataset: Any, indices: Sequence[int], steps: Sequence[Any]
) -> list[LabelledImage]:
    """Return some items of a built data set, without running its pipeline.

    Raises:
        UnsupportedDataset: They are not single images with upright boxes or quadrilaterals.
    """
    if not hasattr(dataset, "get_data_info"):
        raise UnsupportedDataset("it has no get_data_info")
    from_masks = any(has_class_name(step, "ConvertMask2BoxType") for step in steps)
    # MMRotate's other data sets state a size that they have not read: 1024 px, or a square.
    states_size = has_class_name(dataset, "CocoDataset")
    images, labelled = [], False
    for index in indices:
        item = dataset.get_data_info(index)
        if not isinstance(item.get("img_path"), str | Path):
            raise UnsupportedDataset("its items have no img_path")
        size = (item["width"], item["height"]) if states_size else item.get("stated_size")
        labels = _labels(item.get("instances") or [], from_masks)
        labelled |= "instances" in item
        images.append(LabelledImage(Path(item["img_path"]), None, labels, size))
    if images and not labelled:
        raise UnsupportedDataset("its items have no instances")
    return images


def classes_of(dataset: Any) -> tuple[str, ...]:
    """Return the names of the classes that have boxes, or none if the data set does not say."""
    metainfo = getattr(dataset, "metainfo", None)
    if not isinstance(metainfo, Mapping):
        return ()
    names = metainfo.get("thing_classes") or metainfo.get("classes") or ()
    return (names,) if isinstance(names, str) else tuple(map(str, names))


def same_categories(first: Any, second: Any) -> bool:
    """Whether two COCO data sets have the same names, and number the same ids alike."""
    ids = getattr(first, "cat_ids", None)
    same_names = set(classes_of(first)) == set(classes_of(second))
    return bool(ids) and ids == getattr(second, "cat_ids", None) and same_names


def _labels(instances: Sequence[Mapping[str, Any]], from_masks: bool) -> Labels:
    # MMRotate gives an unlabelled image one instance with an empty box.
    objects = [one for one in instances if len(one.get("bbox", ()))]
    if not all(isinstance(one.get("bbox_label"), int | np.integer) for one in objects):
        raise UnsupportedDataset("its objects have no bbox_label")
    count = len(objects)
    return Labels(
        corners=np.array([_corners(one, from_masks) for one in objects], float).reshape(-1, 4, 2),
        class_ids=np.array([one["bbox_label"] for one in objects], np.int64),
        difficulty=np.zeros(count, np.int64),
        lines=np.zeros(count, np.int64),
        crowd=np.array([bool(one.get("ignore_flag")) for one in objects], bool),
    )


def _corners(instance: Mapping[str, Any], from_masks: bool) -> Sequence[float]:
    box, mask = instance["bbox"], instance.get("mask")
    if from_masks and isinstance(mask, list) and len(mask) == 1 and len(mask[0]) == 8:
        return mask[0]
    if len(box) == 4:
        left, top, right, bottom = box
        return [left, top, right, top, right, bottom, left, bottom]
    if len(box) != 8:
        raise UnsupportedDataset(f"its boxes have {len(box)} numbers, not 4 or 8")
    return box
