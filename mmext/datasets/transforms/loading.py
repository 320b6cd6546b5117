"""The first steps of a pipeline: the image and its rotated boxes."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.structures.bbox import HorizontalBoxes

from mmext.registry import TRANSFORMS
from mmext.structures import HeadedBoxes, RotatedBoxes, corners_to_boxes
from mmext.structures.heading import corners_to_headed
from mmext.utils import UserError
from mmext.utils.arguments import Arguments
from mmext.utils.files import PathLike

from ..io.images import read_image
from ..io.stretch import ReadOptions, ValueRange


@TRANSFORMS.register_module()
class LoadImage(BaseTransform):
    """Read ``img_path`` into ``img`` (uint8 BGR ``[H, W, 3]``), ``img_shape`` and ``ori_shape``.

    For 8-bit PNG and JPEG this equals ``LoadImageFromFile``. That step misreads many TIFFs, and
    keeps the top 8 of 16 bits, which leaves a 12-bit or raw thermal image almost flat. This one can
    spread the values in use. No-data is left out of an image's own range, and becomes 0.

    Args:
        value_range: The values of a 16-bit or floating-point image that become 0 and 255:
            ``(low, high)``, such a pair for each band, or ``'image'`` for each image's own least
            and greatest value. None means all that an unsigned type of up to 16 bits can hold, and
            refuses other types. 8-bit images never change.
        bands: The bands, counted from 1, that serve as red, green and blue, as in ``(4, 1, 2)``.
            One band gives grey. Bands after the third become further channels of ``img``. None
            means the file's own colours, or else its first three bands.
        percentiles: As in ``(2, 98)``: stretch each band of each image between these percentiles
            of its values, so that a few glints do not darken the rest.

    Attributes:
        options: The three arguments, checked, and ``options.channels``.
    """

    def __init__(
        self,
        value_range: ValueRange = None,
        bands: Sequence[int] | None = None,
        percentiles: Sequence[float] | None = None,
    ) -> None:
        self.options = ReadOptions.of(value_range, bands, percentiles, owner=self)

    @property
    def per_image(self) -> bool:
        """Whether each image's own values decide its stretch."""
        return self.options.value_range == "image"

    @property
    def value_range(self) -> Any:
        """The fixed range or ranges, if there are any."""
        return None if self.per_image else self.options.value_range

    def transform(self, results: dict[str, Any] | PathLike | np.ndarray) -> dict[str, Any]:
        """Load the image.

        Args:
            results: The pipeline's dict, with ``img_path``, or else with an ``img`` that is as this
                step would give it. MMDetection's ``DetInferencer`` passes either by itself.

        Returns:
            The same dict, with ``img`` (uint8 ``[H, W, C]``), and ``img_shape`` and ``ori_shape``
            as ``(H, W)``.
        """
        if isinstance(results, str | os.PathLike | np.ndarray):
            results = {"img" if isinstance(results, np.ndarray) else "img_path": results}
        if "img" in results and results.get("img_path") is None:
            image = results["img"]
            self.options.check_loaded(image)
        else:
            image = read_image(results["img_path"], **vars(self.options))
        results.update(img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2])
        return results


@TRANSFORMS.register_module()
class LoadRotatedAnnotations(BaseTransform):
    """Turn a data set's ``instances`` into the ground truth that MMDetection's steps work on.

    Adds ``gt_bboxes`` (:class:`RotatedBoxes`, the least rectangle round each object's corners),
    ``gt_bboxes_labels`` (int64 ``[N]``) and ``gt_ignore_flags`` (bool ``[N]``). An unlabelled
    image gets none of them, which is how the metric tells it from an image without objects.

    The boxes are in the original image's pixels. So this step comes before ``Resize`` for
    training, and after it for evaluation.

    Args:
        box_type: ``'hbox'`` gives ``HorizontalBoxes`` instead, the upright rectangle round each
            object's corners, for MMDetection's own detectors.
        front_side: For a model with a heading, the side of each object that is its front. Side 1
            runs from the first corner to the second, as in DOTA, and side 4 from the last to the
            first. The boxes are then :class:`~mmext.structures.HeadedBoxes`.

    Example:
        >>> car = dict(bbox=[10, 20, 50, 20, 50, 30, 10, 30], bbox_label=0, ignore_flag=0)
        >>> LoadRotatedAnnotations()(dict(instances=[car]))["gt_bboxes"].tensor[:, :4].tolist()
        [[30.0, 25.0, 40.0, 10.0]]
    """

    def __init__(self, box_type: str = "mmext_rbox", front_side: int | None = None) -> None:
        if box_type not in ("mmext_rbox", "hbox"):
            raise Arguments(self).error("box_type", "'mmext_rbox' or 'hbox'", box_type)
        if front_side is not None:
            Arguments(self).integer("front_side", front_side, 1, 4)
            if box_type == "hbox":
                raise Arguments(self).error("front_side", "None for upright boxes", front_side)
        self.box_type, self.front_side = box_type, front_side

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        """Load the boxes.

        Args:
            results: The pipeline's dict, with N ``instances`` if the image is labelled.

        Returns:
            The same dict, with ``gt_bboxes`` (``[N, 5]``, or ``[N, 4]`` for ``'hbox'``),
            ``gt_bboxes_labels`` (``[N]``) and ``gt_ignore_flags`` (``[N]``).
        """
        if "instances" in results:
            instances = results["instances"]
            results.update(
                gt_bboxes=instance_boxes(instances, self.box_type == "hbox", self.front_side),
                gt_bboxes_labels=np.array([one["bbox_label"] for one in instances], np.int64),
                gt_ignore_flags=np.array([one["ignore_flag"] for one in instances], bool),
            )
        return results


def image_loaders(dataset: Any) -> list[LoadImage]:
    """Return the ``LoadImage`` steps of a built data set, and of those that it wraps."""
    if dataset is None:
        return []
    steps = getattr(getattr(dataset, "pipeline", None), "transforms", ())
    inner = getattr(dataset, "datasets", [getattr(dataset, "dataset", None)])
    own = [step for step in steps if isinstance(step, LoadImage)]
    return own + [step for one in inner for step in image_loaders(one)]


def instance_boxes(
    instances: Sequence[Mapping[str, Any]], horizontal: bool = False, front_side: int | None = None
) -> RotatedBoxes | HorizontalBoxes:
    """Return float32 boxes for instances whose ``bbox`` is eight corner coordinates."""
    if any(len(one["bbox"]) != 8 for one in instances):
        raise UserError(
            "LoadRotatedAnnotations: each instance's bbox must be the 8 coordinates of its "
            "corners. Use a data set of rotated boxes, such as mmext.DOTADataset."
        )
    corners = torch.tensor([one["bbox"] for one in instances], dtype=torch.float64)
    corners = corners.reshape(-1, 4, 2)
    if horizontal:
        return HorizontalBoxes(torch.cat(corners.aminmax(dim=1), dim=1).float())
    if front_side is not None:
        return HeadedBoxes(corners_to_headed(corners, front_side).float())
    return RotatedBoxes(corners_to_boxes(corners).float())
