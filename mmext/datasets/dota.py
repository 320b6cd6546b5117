"""A data set in DOTA's layout: a folder of images and a folder of text files."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.dataset import BaseDataset
from mmengine.logging import print_log

from mmext.registry import DATASETS
from mmext.structures import RotatedBoxes
from mmext.utils import UserError

from .dota_labels import read_dota_labels
from .folders import IMAGE_SUFFIXES, WHERE_DATA_IS, find_files, pair_files, some, warn
from .labels import ClassIndex, Labels
from .transforms.loading import instance_boxes


@DATASETS.register_module()
class DOTADataset(BaseDataset):
    """Images of any type with DOTA text labels, paired by file name, in sorted order.

    Every label file is read and checked at once, so a broken one stops a run before it trains.
    An item has ``img_id`` (the file's stem), ``img_path``, ``file_name`` and, in a labelled split,
    ``instances``: dicts of ``bbox`` (eight corner coordinates), ``bbox_label`` and ``ignore_flag``.

    Args:
        diff_thr: Objects of a higher difficulty are ignored. By default training uses all objects,
            as the published recipes do, and ``test_mode`` ignores all difficult ones, as the DOTA
            devkit does.
        **kwargs: Those of MMEngine's ``BaseDataset``. ``ann_file`` is the label folder, or ``''``
            for a test split without labels, and ``data_prefix=dict(img_path=...)`` the image
            folder, both under ``data_root``. ``metainfo=dict(classes=...)`` replaces DOTA 1.0's
            classes. ``filter_cfg=dict(filter_empty_gt=True)`` trains only on images with objects.
    """

    METAINFO: ClassVar[dict[str, Any]] = {
        "classes": (
            "plane",
            "baseball-diamond",
            "bridge",
            "ground-track-field",
            "small-vehicle",
            "large-vehicle",
            "ship",
            "tennis-court",
            "basketball-court",
            "storage-tank",
            "soccer-ball-field",
            "roundabout",
            "harbor",
            "swimming-pool",
            "helicopter",
        )
    }

    def __init__(self, *, diff_thr: int | None = None, **kwargs: Any) -> None:
        self.diff_thr = diff_thr
        super().__init__(**kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        """Pair the files and read all labels."""
        classes = ClassIndex(self.metainfo["classes"])
        if "img_path" not in self.data_prefix:
            raise UserError(
                f"DOTADataset: data_prefix has the keys {list(self.data_prefix)}, but needs "
                "'img_path'. Write it as data_prefix=dict(img_path='train/images')."
            )
        image_folder = Path(self.data_prefix["img_path"])
        if not self.ann_file:
            if not self.test_mode:
                raise UserError(
                    "DOTADataset: training needs labels, but ann_file is empty. Set it to the "
                    "label folder, or set test_mode=True for a split without labels."
                )
            images = find_files(image_folder, IMAGE_SUFFIXES, "image")
            return [_describe(image) for image in images.values()]

        items = []
        flat: list[str] = []
        for image, label_file in pair_files(image_folder, Path(self.ann_file)):
            instances = []
            if label_file is not None:
                labels = read_dota_labels(label_file, classes)
                instances = self._instances(labels)
                flat += [f"{label_file.name} line {n}" for n in labels.lines[~labels.has_area()]]
            items.append({**_describe(image), "instances": instances})
        if flat:
            warn(
                f"{self.ann_file}: {len(flat)} object(s) have no area and are ignored: "
                f"{some(flat)}. Correct their corners, or delete the lines."
            )
        return items

    def _instances(self, labels: Labels) -> list[dict[str, Any]]:
        ignored = ~labels.has_area()
        if self.diff_thr is not None or self.test_mode:
            ignored |= labels.difficulty > (self.diff_thr or 0)
        corners = labels.corners.reshape(-1, 8).tolist()
        return [
            {"bbox": bbox, "bbox_label": int(label), "ignore_flag": int(flag)}
            for bbox, label, flag in zip(corners, labels.class_ids, ignored, strict=True)
        ]

    def filter_data(self) -> list[dict[str, Any]]:
        """Apply ``filter_cfg`` to a training split, and refuse one with nothing to learn."""
        options = dict(self.filter_cfg or {})
        filter_empty = options.pop("filter_empty_gt", False)
        if options:
            raise UserError(
                f"DOTADataset: filter_cfg takes only filter_empty_gt. Remove {', '.join(options)}."
            )
        if self.test_mode:
            return self.data_list
        filled = [
            item
            for item in self.data_list
            if not all(instance["ignore_flag"] for instance in item["instances"])
        ]
        if not filled:
            raise UserError(
                f"The data set is empty: the label files in {self.ann_file} have no object to "
                f"train on. {WHERE_DATA_IS}."
            )
        if not filter_empty:
            return self.data_list
        if len(filled) < len(self.data_list):
            print_log(
                f"{self.ann_file}: filter_empty_gt leaves out {len(self.data_list) - len(filled)} "
                f"of {len(self.data_list)} images, which have no objects.",
                logger="current",
            )
        return filled

    def get_cat_ids(self, idx: int) -> list[int]:
        """Return the class of each object of an image, for ``ClassBalancedDataset``."""
        return [item["bbox_label"] for item in self.get_data_info(idx).get("instances", [])]

    def prepare_data(self, idx: int) -> Any:
        """Run the pipeline; in ``test_mode``, make sure that it left the ground truth in place."""
        data = super().prepare_data(idx)
        if self.test_mode and isinstance(data, dict):
            boxes = getattr(data.get("data_samples"), "gt_instances", {}).get("bboxes")
            if isinstance(boxes, RotatedBoxes | HorizontalBoxes):
                _check_unmoved(boxes, self.get_data_info(idx))
        return data


def _describe(image: Path) -> dict[str, Any]:
    return {"img_id": image.stem, "img_path": str(image), "file_name": image.name}


def _check_unmoved(boxes: RotatedBoxes | HorizontalBoxes, item: dict[str, Any]) -> None:
    """Refuse resized ground truth, which would score an mAP near 0 with no other sign."""
    counted = [one for one in item.get("instances", []) if not one["ignore_flag"]]
    original = instance_boxes(counted, isinstance(boxes, HorizontalBoxes)).centers
    # A pipeline may filter objects out; then the rest cannot be paired by position.
    if len(original) == len(boxes) and not torch.allclose(boxes.centers, original, atol=0.01):
        raise UserError(
            f"The test pipeline moved the ground truth of {item['img_path']}, but detections are "
            "scored in the original image's coordinates. Put mmext.LoadRotatedAnnotations after "
            "Resize, just before PackDetInputs."
        )
