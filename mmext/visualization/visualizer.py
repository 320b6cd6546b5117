"""The visualizer that MMDetection's hook and ``--show-dir`` draw with."""

# ruff: noqa: E402
from mmext.compat.mending import import_mmdet

import_mmdet()

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.visualization import DetLocalVisualizer, get_palette
from mmengine.dist import master_only
from mmengine.structures import InstanceData

from mmext.registry import VISUALIZERS
from mmext.structures import boxes_to_corners
from mmext.utils import UserError

from .drawing import Colour, Outline, class_colour, draw_caption, draw_outlines
from .fonts import class_caption

_WHITE = (235, 235, 235)
_GREY = (160, 160, 160)
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")


@VISUALIZERS.register_module()
class RotatedVisualizer(DetLocalVisualizer):
    """Draws the ground truth (left) and the detections (right) as rotated boxes. Needs no display.

    A legend gives the classes' colours, and ignored objects are grey. Detections carry their class
    and score where there is room. For a model with a heading, arrows point to the objects' fronts.
    Masks are not drawn.

    Args:
        name: The instance's name.
        line_width: The outlines' width in pixels of the picture.
        min_size: An image whose longer side is below this is enlarged by a whole factor first.
        **kwargs: Those of ``DetLocalVisualizer``. Colours come from ``bbox_color``, else from the
            data set's ``palette``, else from a built-in one.

    Example:
        >>> boxes, labels = torch.tensor([[50, 30, 40, 10, 0.5]]), torch.tensor([0])
        >>> sample = DetDataSample(gt_instances=InstanceData(bboxes=boxes, labels=labels))
        >>> image = np.zeros((64, 96, 3), np.uint8)
        >>> RotatedVisualizer().add_datasample("ship", image, sample, out_file="ship.png")
        >>> Path("ship.png").exists()
        True
    """

    def __init__(
        self, name: str = "visualizer", *, line_width: int = 2, min_size: int = 512, **kwargs: Any
    ) -> None:
        for unused in ("text_color", "mask_color", "alpha"):
            if unused in kwargs:
                raise UserError(f"RotatedVisualizer does not use {unused}. Remove the argument.")
        super().__init__(name=name, line_width=line_width, **kwargs)
        self.min_size = min_size

    @master_only
    def add_datasample(
        self,
        name: str,
        image: np.ndarray,
        data_sample: DetDataSample | None = None,
        draw_gt: bool = True,
        draw_pred: bool = True,
        show: bool = False,
        wait_time: float = 0,
        out_file: str | None = None,
        pred_score_thr: float = 0.3,
        step: int = 0,
    ) -> None:
        """Draw a sample on its image, then show or save the picture.

        Args:
            name: The picture's name in a window or a visualization back end.
            image: RGB ``[H, W, 3]``, or grey.
            data_sample: Its instances have rotated or upright boxes in the pixels of ``image``.
            draw_gt: Whether to draw the ground truth.
            draw_pred: Whether to draw the detections.
            show: Whether to show the picture in a window.
            wait_time: The seconds for which it is shown. With 0, until a key is pressed.
            out_file: The file to write, in place of the back ends. An unusual type, such as the
                grey-only ``.pgm``, gets ``.png`` added.
            pred_score_thr: Only detections with a higher score are drawn.
            step: The training step, for the back ends.
        """
        picture: np.ndarray = image.clip(0, 255).astype(np.uint8)
        if picture.ndim == 2 or picture.shape[2] == 1:
            picture = cv2.cvtColor(picture, cv2.COLOR_GRAY2RGB)
        panels: dict[str, list[tuple[InstanceData, bool]]] = {}
        if data_sample is not None:
            if draw_gt and "bboxes" in data_sample.get("gt_instances", {}):
                panels["Ground truth"] = [(data_sample.gt_instances, False)]
                if "bboxes" in data_sample.get("ignored_instances", {}):
                    panels["Ground truth"].append((data_sample.ignored_instances, True))
            if draw_pred and "pred_instances" in data_sample:
                found = data_sample.pred_instances
                order = found.scores.argsort(descending=True)
                found = found[order[found.scores[order] > pred_score_thr]]
                panels[f"Detections above {pred_score_thr:g}"] = [(found, False)]
        if panels:
            predicted = data_sample.get("pred_instances", {}) if data_sample else {}
            picture = self._compose(picture, panels, predicted.get("heading_labels", ()))
        if out_file is not None and Path(out_file).suffix.lower() not in _PICTURE_SUFFIXES:
            out_file = f"{out_file}.png"
        super().add_datasample(
            name, picture, show=show, wait_time=wait_time, out_file=out_file, step=step
        )

    def _compose(
        self,
        image: np.ndarray,
        panels: dict[str, list[tuple[InstanceData, bool]]],
        heading_labels: Sequence[int],
    ) -> np.ndarray:
        """Draw titled panels side by side, each from groups of instances that may be ignored."""
        zoom = max(math.ceil(self.min_size / max(image.shape[:2])), 1)
        image = cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
        font_size = min(max(max(image.shape[:2]) // 80, 11), 24)
        legend: dict[str, Colour] = {}
        titles, drawn = [], []
        for title, groups in panels.items():
            outlines = []
            for instances, ignored in groups:
                outlines += self._outlines(instances, ignored, zoom, legend, heading_labels)
            titles.append(draw_caption([(title, _WHITE)], image.shape[1], font_size + 2))
            drawn.append(image.copy())
            draw_outlines(drawn[-1], outlines, max(round(self.line_width), 1), font_size)
        body = np.vstack([np.hstack(titles), np.hstack(drawn)])
        return np.vstack([body, draw_caption(sorted(legend.items()), body.shape[1], font_size + 2)])

    def _outlines(
        self,
        instances: InstanceData,
        ignored: bool,
        zoom: int,
        legend: dict[str, Colour],
        heading_labels: Sequence[int],
    ) -> list[Outline]:
        """Return what to draw for the instances, and add their classes to ``legend``."""
        if not len(instances):
            return []
        corners = _corners(instances.bboxes) * zoom
        labels = instances.labels.tolist()
        meta = self.dataset_meta or {}
        classes = meta.get("classes") or ()
        colours = _colours(self.bbox_color or meta.get("palette"), max(labels) + 1)
        outlines = []
        for index, label in enumerate(labels):
            name = (
                class_caption(classes[label], label) if label < len(classes) else f"class {label}"
            )
            name, colour = ("(ignored)", _GREY) if ignored else (name, colours[label])
            legend[name] = colour
            tag = f"{name} {instances.scores[index]:.2f}" if "scores" in instances else ""
            outlines.append(Outline(corners[index], colour, tag, label in heading_labels))
        return outlines


def _corners(given: Any) -> np.ndarray:
    """Return ``[N, 4, 2]`` for any package's upright or rotated boxes, or quadrilaterals."""
    boxes = getattr(given, "tensor", given)
    if not isinstance(boxes, torch.Tensor) or boxes.shape[-1] not in (4, 5, 8):
        raise UserError(
            "RotatedVisualizer needs a tensor of boxes with 4, 5 or 8 columns, got "
            f"{type(given).__name__} of shape {list(given.shape)}."
        )
    boxes = boxes.detach().cpu().double()
    if boxes.size(-1) == 5:
        return boxes_to_corners(boxes).numpy()
    points = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]] if boxes.size(-1) == 4 else boxes
    return points.reshape(-1, 4, 2).numpy()


def _colours(palette: Any, count: int) -> list[Colour]:
    """Return ``count`` colours: those of an MMDetection palette, and built-in ones after them."""
    if not palette:
        palette = []
    elif isinstance(palette, str):
        palette = get_palette(palette, count)
    elif isinstance(palette[0], int):
        palette = [palette] * count
    given = [tuple(int(value) for value in colour) for colour in palette]
    return given + [class_colour(label) for label in range(len(given), count)]
