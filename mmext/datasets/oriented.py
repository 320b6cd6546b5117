"""A data set of images with oriented labels, in any of the formats that mmext reads."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.dataset import BaseDataset
from mmengine.logging import print_log

from mmext.registry import DATASETS
from mmext.structures import RotatedBoxes
from mmext.utils import UserError
from mmext.utils.text import format_names

from .discovery.splits import Split
from .io.folders import WHERE_DATA_IS
from .io.image_files import distinct_names
from .labels import Labels
from .messages import warn
from .problems import SLIVERS
from .reading import LabelledImage, SplitLabels, read_split
from .transforms.loading import instance_boxes


@DATASETS.register_module()
class OrientedDataset(BaseDataset):
    """Images with labels in any registered format, in sorted order.

    Every label file is read and checked at once, so a broken one stops a run before it trains.
    An item has ``img_id`` (the file's stem, with its folder where stems repeat), ``img_path``,
    ``file_name`` and, in a labelled split, ``instances``: dicts of ``bbox`` (eight corner
    coordinates), ``bbox_label`` and ``ignore_flag``.
    It has ``stated_size`` if its label file gives the image's width and height.

    Args:
        format: As in :func:`read_split`; None finds it from the files.
        image_list: A text file under ``data_root`` that names the images to use.
        subset: ``'val'`` for a stable fifth of the images, ``'train'`` for the rest.
        recursive: Read the image folder's subfolders too, with their labels in the label folder's.
        more: Further folders of the split. Each is a dict with its own ``ann_file`` and
            ``data_prefix``, and perhaps ``image_list`` and ``recursive``.
        class_list: A ``data.yaml`` or ``classes.txt`` under ``data_root``, if it is not near the
            labels.
        diff_thr: Objects of a higher difficulty are ignored. By default training uses all objects,
            as the published recipes do, and ``test_mode`` ignores all difficult ones, as the DOTA
            devkit does.
        **kwargs: Those of MMEngine's ``BaseDataset``. ``ann_file`` is the label folder or a COCO
            file, or ``''`` for a test split without labels, and ``data_prefix=dict(img_path=...)``
            the image folder, both under ``data_root``. Without ``metainfo=dict(classes=...)`` the
            classes are found as :func:`read_split` says, when the labels are loaded.
            ``filter_cfg=dict(filter_empty_gt=True)`` trains only on images with objects.

    Example:
        >>> from mmext.datasets import generate_scenes
        >>> generate_scenes("scenes/train", 2, seed=0)
        >>> dataset = OrientedDataset(
        ...     data_root="scenes/train",
        ...     ann_file="labelTxt",
        ...     data_prefix=dict(img_path="images"),
        ...     metainfo=dict(classes=("ship", "truck", "container")),
        ... )
        >>> len(dataset), len(dataset[0]["instances"][0]["bbox"])
        (2, 8)
    """

    def __init__(
        self,
        *,
        format: str | None = None,
        image_list: str | None = None,
        subset: str | None = None,
        recursive: bool = False,
        more: Sequence[Mapping[str, Any]] = (),
        class_list: str | None = None,
        diff_thr: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.format = format
        self.image_list = image_list
        self.subset = subset
        self.recursive = recursive
        self.more = more
        self.class_list = class_list
        self.diff_thr = diff_thr
        self._found_classes = False
        super().__init__(**kwargs)

    @property
    def split(self) -> Split:
        """Where the files are."""
        if "img_path" not in self.data_prefix:
            raise UserError(
                f"{type(self).__name__}: data_prefix has the keys {list(self.data_prefix)}, but "
                "needs 'img_path'. Write it as data_prefix=dict(img_path='train/images')."
            )
        return Split(
            Path(self.data_prefix["img_path"]),
            Path(self.ann_file) if self.ann_file else None,
            Path(self.data_root or "", self.image_list) if self.image_list else None,
            self.subset,
            self.recursive,
            tuple(map(self._part, self.more)),
            Path(self.data_root or "", self.class_list) if self.class_list else None,
        )

    def _part(self, part: Mapping[str, Any]) -> Split:
        keys = {"ann_file", "data_prefix", "image_list", "recursive"}
        prefix = part.get("data_prefix") if isinstance(part, Mapping) else None
        if not (isinstance(prefix, Mapping) and "img_path" in prefix and keys.issuperset(part)):
            raise UserError(
                f"{type(self).__name__}: more has the entry {part!r}. Write it as more=[dict("
                "ann_file='labels/june', data_prefix=dict(img_path='images/june'))]; an entry may "
                "also have image_list and recursive."
            )
        root = Path(self.data_root or "")
        return Split(
            root / prefix["img_path"],
            root / part["ann_file"] if part.get("ann_file") else None,
            root / part["image_list"] if part.get("image_list") else None,
            recursive=part.get("recursive", False),
        )

    def read(self) -> SplitLabels:
        """Read the labels without raising their errors, which is useful with ``lazy_init=True``.

        Returns:
            The labels and all their problems.
        """
        classes = None if self._found_classes else self._metainfo.get("classes")
        found = read_split(self.split, format=self.format, classes=classes)
        # A threshold shows that the user has chosen what to do with them.
        if self.test_mode or self.diff_thr is not None:
            found.problems[:] = [one for one in found.problems if one.kind != SLIVERS]
        return found

    def load_data_list(self) -> list[dict[str, Any]]:
        """Pair the files and read all labels.

        Returns:
            An item per image, with the keys that the class describes.

        Raises:
            UserError: The labels have errors, or a training split has no labels.
        """
        if not self.ann_file and not self.test_mode:
            raise UserError(
                f"{type(self).__name__}: training needs labels, but ann_file is empty. Set it to "
                "the label folder, or set test_mode=True for a split without labels."
            )
        found = self.read()
        found.raise_errors()
        if self._metainfo.get("classes") is None:
            self._adopt_classes(found)
        names = [image.path.stem for image in found.images]
        # Results are kept by these names.
        if len(set(names)) < len(names):
            names = distinct_names([image.path for image in found.images])
        items = list(map(_describe, found.images, names))
        if self.ann_file:
            for item, image in zip(items, found.images, strict=True):
                item["instances"] = self._instances(image.labels)
        return items

    def _adopt_classes(self, found: SplitLabels) -> None:
        remedy = "Name them in metainfo=dict(classes=...)"
        if not found.classes:
            raise UserError(
                f"{self.ann_file or self.split.images}: there are no objects to find the classes "
                f"from. {remedy}."
            )
        self._metainfo["classes"], self._found_classes = found.classes, True
        names = format_names(found.classes, 100)
        print_log(f"{self.ann_file}: {found.format} labels, classes: {names}.", logger="current")
        if found.unshared_classes:
            warn(
                f"{self.ann_file}: the classes come from this folder alone, so another split may "
                f"number them differently. {remedy}, or in a classes.txt."
            )

    def _instances(self, labels: Labels) -> list[dict[str, Any]]:
        ignored = ~labels.has_area() | labels.crowd
        if self.diff_thr is not None or self.test_mode:
            ignored |= labels.difficulty > (self.diff_thr or 0)
        corners = labels.corners.reshape(-1, 8).tolist()
        return [
            {"bbox": bbox, "bbox_label": int(label), "ignore_flag": int(flag)}
            for bbox, label, flag in zip(corners, labels.class_ids, ignored, strict=True)
        ]

    def filter_data(self) -> list[dict[str, Any]]:
        """Apply ``filter_cfg`` to a training split.

        Returns:
            The items to keep; in ``test_mode``, all.

        Raises:
            UserError: ``filter_cfg`` has an unknown key, or there is no object to train on.
        """
        options = dict(self.filter_cfg or {})
        filter_empty = options.pop("filter_empty_gt", False)
        if options:
            raise UserError(
                f"{type(self).__name__}: filter_cfg takes only filter_empty_gt. "
                f"Remove {', '.join(options)}."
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
        """List an image's classes, for ``ClassBalancedDataset``.

        Args:
            idx: The image's index.

        Returns:
            The class id of each of its objects.
        """
        return [item["bbox_label"] for item in self.get_data_info(idx).get("instances", [])]

    def prepare_data(self, idx: int) -> Any:
        """Run the pipeline on an image.

        Args:
            idx: The image's index.

        Returns:
            What the pipeline's last step gives.

        Raises:
            UserError: In ``test_mode``, the pipeline moved the ground truth.
        """
        data = super().prepare_data(idx)
        if self.test_mode and isinstance(data, dict):
            boxes = getattr(data.get("data_samples"), "gt_instances", {}).get("bboxes")
            if isinstance(boxes, RotatedBoxes | HorizontalBoxes):
                _check_unmoved(boxes, self.get_data_info(idx))
        return data


def _describe(image: LabelledImage, name: str) -> dict[str, Any]:
    path = image.path
    size = {"stated_size": image.stated_size} if image.stated_size else {}
    return {"img_id": name, "img_path": str(path), "file_name": path.name, **size}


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
