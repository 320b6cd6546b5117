"""Rotated mAP and submission files behind MMEngine's metric interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.structures.bbox import HorizontalBoxes, convert_box_type
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from mmext.datasets.messages import warn
from mmext.registry import METRICS
from mmext.structures import RotatedBoxes
from mmext.utils import UserError, format_table
from mmext.utils.arguments import Arguments

from .average_precision import ClassScore, check_settings, iou_thresholds, mean_ap, score_detections
from .heading_error import TOLERANCE, heading_errors, heading_metrics
from .instances import Detections, GroundTruth
from .submission import submission_names, write_submission
from .tiles import locate_tile, merge_patches


@dataclass(frozen=True)
class EvalImage:
    """What the metric keeps of an image. The path is empty if the sample gave none."""

    name: str
    path: str
    horizontal: bool
    found: Detections
    truth: GroundTruth | None


@METRICS.register_module()
class DOTAMetric(BaseMetric):
    """Rotated mAP by the rules of :func:`score_detections`, and DOTA's ``Task1`` files.

    The metrics are ``dota/mAP`` (the mean over thresholds), ``dota/AP50`` (the mean over classes)
    and ``dota/<class>_AP50``, the last two for each threshold. A class without objects has no
    metric and is left out of the means. Detections and ground truth must both be in the original
    image's pixels. They may also both be horizontal, as ``(x1, y1, x2, y2)``.

    A model with a heading also gets ``dota/heading_acc20``, the share of its hits at the first
    threshold that point within 20 degrees of their object, and ``dota/heading_error``, their mean
    error in degrees. Both are also given for each class that has a heading and a hit.

    Args:
        iou_thrs: One IoU threshold, several, or a range in steps of 0.05 such as ``'0.5:0.95'``.
        eval_mode: ``'11points'`` (VOC 2007, as DOTA is scored) or ``'area'``.
        out_dir: A folder for ``Task1_<class>.txt``. With it, the data may be unlabelled.
        format_only: Write the files and score nothing.
        merge_patches: The images are tiles named as ``P0001__1024__0___824``. The files then hold
            whole images' detections, and are also packed as ``Task1.zip``. Scores stay those of
            the tiles, since the labels are the tiles'.
        merge_iou_thr: The NMS threshold that joins tiles.
        collect_device: Where several processes gather their results: ``'cpu'`` or ``'gpu'``.
        prefix: Replaces ``dota`` in the metrics' names.
        like_mmrotate: Forget the ignored objects of an image that has no others, so that finding
            one is a false alarm. MMRotate does that, and the DOTA devkit does not.

    Attributes:
        keep_scored: Set this to keep each evaluation's images in ``scored``.
        scored: The labelled images of the last evaluation, in the main process only.

    Example:
        >>> val_evaluator = dict(type="mmext.DOTAMetric", iou_thrs="0.5:0.95")  # In a config.
        >>> DOTAMetric(iou_thrs="0.5:0.6").iou_thrs
        [0.5, 0.55, 0.6]
    """

    default_prefix = "dota"

    def __init__(
        self,
        iou_thrs: float | str | Sequence[float] = 0.5,
        *,
        eval_mode: str = "11points",
        out_dir: str | None = None,
        format_only: bool = False,
        merge_patches: bool = False,
        merge_iou_thr: float = 0.1,
        collect_device: str = "cpu",
        prefix: str | None = None,
        like_mmrotate: bool = False,
    ) -> None:
        super().__init__(collect_device=collect_device, prefix=prefix)
        self.iou_thrs = iou_thresholds(iou_thrs)
        check_settings(self.iou_thrs, eval_mode)
        if out_dir is None and (format_only or merge_patches):
            raise UserError(
                "DOTAMetric: format_only and merge_patches write files, but there is no out_dir. "
                "Set it in the config, or pass --out DIR to the test command."
            )
        self.eval_mode = eval_mode
        self.out_dir = out_dir
        self.format_only = format_only
        self.merge_patches = merge_patches
        self.merge_iou_thr = Arguments(self).fraction("merge_iou_thr", merge_iou_thr)
        self.like_mmrotate = like_mmrotate
        self.keep_scored = False
        self.scored: list[EvalImage] = []

    @property
    def _classes(self) -> Sequence[str]:
        if not self.dataset_meta or not self.dataset_meta.get("classes"):
            raise UserError(
                "DOTAMetric does not know the classes. Give the data set metainfo=dict(classes=...)"
                ", or outside a runner set metric.dataset_meta = dict(classes=...)."
            )
        return self.dataset_meta["classes"]

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        """Keep a batch's boxes. Bad input raises here, and not at the end of a long test.

        Args:
            data_batch: The loader's batch, which is not used.
            data_samples: For each image, ``pred_instances`` with ``[N, 5]`` ``bboxes``, ``[N]``
                ``labels`` and ``[N]`` ``scores``. Labelled images have ``gt_instances`` too, and
                may have ``ignored_instances``.
        """
        if self.out_dir is not None and not self.results:
            submission_names(self._classes)
        for sample in data_samples:
            predicted = sample["pred_instances"]
            scores = _to_numpy(predicted["scores"].float())
            headed = tuple(predicted.get("heading_labels", ()))
            found = Detections(*self._unpack(predicted), scores, headed)
            path = str(sample.get("img_path") or "")
            horizontal = _box_tensor(predicted).size(1) == 4
            image = EvalImage(self._name(sample), path, horizontal, found, self._truth(sample))
            if image.truth is None and self.out_dir is None:
                raise UserError(
                    "DOTAMetric has no ground truth to score and no folder to write to. Give the "
                    "data set an ann_file and its pipeline mmext.LoadRotatedAnnotations; or, for "
                    "a split without labels, pass --out DIR (the metric's out_dir)."
                )
            self.results.append(image)

    def _name(self, sample: Mapping[str, Any]) -> str:
        if self.out_dir is None:
            return str(sample.get("img_id", ""))
        if "img_id" not in sample:
            raise UserError("DOTAMetric needs 'img_id'. Add it to PackDetInputs' meta_keys.")
        name = str(sample["img_id"])
        if self.merge_patches:
            locate_tile(name)
        return name

    def _truth(self, sample: Mapping[str, Any]) -> GroundTruth | None:
        if "bboxes" not in sample.get("gt_instances", {}):
            return None
        truth, found = _box_tensor(sample["gt_instances"]), _box_tensor(sample["pred_instances"])
        if truth.size(1) != found.size(1):
            raise UserError(
                "DOTAMetric: one of the detections and the ground truth is rotated, [N, 5], and "
                "the other horizontal, [N, 4]. In the test pipeline, give "
                "mmext.LoadRotatedAnnotations box_type='hbox' for a horizontal detector only."
            )
        boxes, labels = self._unpack(sample["gt_instances"])
        counted = len(labels)
        if "bboxes" in sample.get("ignored_instances", {}) and (counted or not self.like_mmrotate):
            more_boxes, more_labels = self._unpack(sample["ignored_instances"])
            boxes, labels = np.vstack([boxes, more_boxes]), np.hstack([labels, more_labels])
        return GroundTruth(boxes, labels, np.arange(len(labels)) >= counted)

    def _unpack(self, instances: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        boxes = _box_tensor(instances).float()
        if boxes.size(1) == 4:
            boxes = convert_box_type(boxes, src_type="hbox", dst_type=RotatedBoxes)
        labels = _to_numpy(instances["labels"].long())
        strays = labels[(labels < 0) | (labels >= len(self._classes))]
        if len(strays):
            raise UserError(
                f"DOTAMetric got the label {strays[0]}, but the data set has {len(self._classes)} "
                "classes. Make the model's num_classes agree with the data set's metainfo."
            )
        return _to_numpy(boxes), labels

    def compute_metrics(self, results: list[EvalImage]) -> dict[str, float]:
        """Write the files, log a table of the classes, and compute the metrics.

        Args:
            results: What :meth:`process` kept of each image, from all ranks.

        Returns:
            The metrics by name, without the prefix. There are none with ``format_only`` or without
            labels.
        """
        if self.out_dir is not None:
            self._write(self.out_dir, [(image.name, image.found) for image in results])
        if self.format_only:
            return {}
        labelled = [(image.found, image.truth) for image in results if image.truth is not None]
        if results and not labelled:
            print_log("The data has no labels, so there is nothing to score.", logger="current")
            return {}
        if len(labelled) < len(results):
            warn(f"Only {len(labelled)} of {len(results)} images have labels and are scored.")

        if self.keep_scored:
            self.scored = [image for image in results if image.truth is not None]
        scores = score_detections(labelled, len(self._classes), self.iou_thrs, self.eval_mode)
        if not any(score.objects for score in scores[0]):
            warn("The labels have no object that counts, so the mAP is 0. Check ann_file.")
        columns = {f"AP{100 * thr:g}": row for thr, row in zip(self.iou_thrs, scores, strict=True)}
        errors = heading_errors(labelled, len(self._classes), self.iou_thrs[0])
        print_log("\n" + _table(self._classes, columns, errors), logger="current")
        means = {key: mean_ap(row) for key, row in columns.items()}
        by_class = {
            f"{name}_{key}": score.ap
            for key, row in columns.items()
            for name, score in zip(self._classes, row, strict=True)
            if score.objects
        }
        headings = heading_metrics(np.concatenate([[], *errors.values()]))
        for label, part in errors.items():
            by_class |= heading_metrics(part, f"{self._classes[label]}_")
        return {"mAP": float(np.mean(list(means.values()))), **means, **headings, **by_class}

    def _write(self, out_dir: str, images: list[tuple[str, Detections]]) -> None:
        if self.merge_patches:
            images = merge_patches(images, self.merge_iou_thr)
        write_submission(out_dir, images, self._classes, archive=self.merge_patches)
        print_log(
            f"Wrote the detections of {len(images)} image(s) to {Path(out_dir).absolute()}",
            logger="current",
        )


def _box_tensor(instances: Mapping[str, Any]) -> torch.Tensor:
    boxes = instances["bboxes"]
    boxes = boxes.tensor if isinstance(boxes, RotatedBoxes | HorizontalBoxes) else boxes
    if not isinstance(boxes, torch.Tensor) or boxes.shape[1:] not in ((4,), (5,)):
        raise UserError(
            f"DOTAMetric needs rotated boxes of shape [N, 5] or horizontal ones of [N, 4], got "
            f"{type(boxes).__name__} of shape {list(boxes.shape)}. Use a detector that gives "
            "those, and load the labels with mmext.LoadRotatedAnnotations."
        )
    return boxes


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    # A view would keep a loader worker's shared memory, and its file descriptor, until the end.
    return tensor.detach().cpu().numpy().copy()


def _table(
    classes: Sequence[str],
    columns: Mapping[str, Sequence[ClassScore]],
    errors: Mapping[int, np.ndarray],
) -> str:
    """Lay out a row per class. The recall and the heading are those at the first threshold."""
    rows = []
    for name, *scores in zip(classes, *columns.values(), strict=True):
        first = scores[0]
        values = [first.recall.max(initial=0), *(score.ap for score in scores)]
        cells = [f"{value:.3f}" if first.objects else "-" for value in values]
        rows.append([name, str(first.objects), str(first.detections), *cells])
    rows.append(["mean", "", "", "", *(f"{mean_ap(row):.3f}" for row in columns.values())])
    header = ["class", "objects", "detections", "recall", *columns]
    if errors:
        header += [f"within {TOLERANCE} deg", "heading error"]
        parts = [errors.get(label, np.zeros(0)) for label in range(len(classes))]
        for row, part in zip(rows, [*parts, np.concatenate(parts)], strict=True):
            row += [f"{value:.3f}" for value in heading_metrics(part).values()] or ["-", "-"]
    return format_table(header, rows, labels=1, rule=False)
