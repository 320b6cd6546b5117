"""A config's test pipeline, rearranged to run on arrays and on an image's tiles."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from mmcv.transforms import LoadImageFromFile
from mmengine.config import Config
from mmengine.dataset import Compose

from mmext.datasets import LoadImage
from mmext.datasets.tiling import PADDING, pad_tile
from mmext.engine.config import scope_of, tested_dataset
from mmext.utils import UserError

from .inputs import ImageOpener

Step = Callable[[dict[str, Any]], Any]

_LABEL_TRANSFORMS = re.compile(r"Annotations|Convert\w*BoxType")
_PROBE_SIDE = 1000


class ImagePipeline:
    """The steps that read an image and make it a model's input, without those for labels.

    Attributes:
        opener: Gives an image as the first step loads it.
        size: The ``(width, height)`` to which the steps bring every square image, or None if they
            resize by a factor or not at all.
        scale: That factor, or 1.
    """

    def __init__(self, cfg: Config) -> None:
        settings = tested_dataset(cfg).get("pipeline") or ()
        with scope_of(cfg):
            wanted = [
                step for step in settings if not _LABEL_TRANSFORMS.search(str(step.get("type")))
            ]
            steps = Compose(wanted).transforms
        if len(steps) < 2 or "Load" not in type(steps[0]).__name__:
            raise UserError(
                f"The pipeline of test_dataloader in {cfg.filename} must begin with a step that "
                "loads the image, such as mmext.LoadImage, and end with PackDetInputs."
            )
        load, *self._steps = steps
        if type(load) is LoadImageFromFile and load.color_type == "color":
            if load.to_float32:
                self._steps.insert(0, _to_float32)
            # LoadImage gives the same pixels in less memory, and says why a file is unreadable.
            load = LoadImage()
        self.opener = ImageOpener(load)
        self._resizes = [step for step in self._steps if "Resize" in type(step).__name__]
        small, large = (
            self.resized((_PROBE_SIDE, _PROBE_SIDE)),
            self.resized((2 * _PROBE_SIDE, 2 * _PROBE_SIDE)),
        )
        self.size = small if small == large else None
        self.scale = 1.0 if self.size else _exact(large[0] / (2 * _PROBE_SIDE), self._resizes)

    def resized(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the ``(width, height)`` to which the steps resize an image of ``size``."""
        height, width = _apply(self._resizes, np.zeros((*size[::-1], 3), np.uint8))["img"].shape[:2]
        return width, height

    def pack(self, image: np.ndarray) -> dict[str, Any]:
        """Return the model's input, as ``mmext test`` makes it."""
        height, width = image.shape[:2]
        scale = min(self.size) / max(height, width) if self.size else self.scale
        # OpenCV fails where a side would shrink to no pixel. Pad such a thin image first.
        least = math.ceil(1 / scale)
        if min(height, width) < least:
            margins = [(0, max(least - side, 0)) for side in (height, width)]
            image = np.pad(image, margins + [(0, 0)] * (image.ndim - 2))
        return _apply(self._steps, image)

    def pack_tile(
        self, image: np.ndarray, scale: float, tile_size: tuple[int, int]
    ) -> dict[str, Any]:
        """Return the model's input for the part of an image that lies in a tile, at ``scale``.

        A model with a fixed input size gets a full tile, padded as ``mmext split`` pads it.
        """
        from mmdet.datasets.transforms import Resize  # This needs mmcv._ext.

        if self.size is None and scale == self.scale and min(image.shape[:2]) * scale >= 1:
            return self.pack(image)
        steps: list[Step] = [Resize(scale=_scaled(image.shape[1::-1], scale))]
        if self.size is not None:
            steps.append(partial(_pad, size=_scaled(tile_size, scale)))
        return _apply([*steps, *(step for step in self._steps if step not in self._resizes)], image)


def _exact(measured: float, resizes: Sequence[Step]) -> float:
    """Return the factor that the steps state, if a probe's whole pixels have only rounded it."""
    stated = math.prod(float(np.min(getattr(step, "scale_factor", None) or 1)) for step in resizes)
    return stated if abs(stated - measured) < 1 / _PROBE_SIDE else measured


def _to_float32(results: dict[str, Any]) -> dict[str, Any]:
    return {**results, "img": results["img"].astype(np.float32)}


def _pad(results: dict[str, Any], size: Sequence[int]) -> dict[str, Any]:
    """As MMCV's ``Pad``, which takes four channels at most."""
    is_colour = np.atleast_3d(results["img"]).shape[2] >= 3
    image = pad_tile(results["img"], size, PADDING if is_colour else ())
    return {**results, "img": image, "img_shape": image.shape[:2], "pad_shape": image.shape}


def _scaled(size: Sequence[int], scale: float) -> tuple[int, ...]:
    return tuple(max(round(side * scale), 1) for side in size)


def _apply(steps: Sequence[Step], image: np.ndarray) -> dict[str, Any]:
    shape = image.shape[:2]
    # MMDetection's heads need a scale factor, which a pipeline that does not resize leaves out.
    results = {"img": image, "img_shape": shape, "ori_shape": shape, "scale_factor": (1.0, 1.0)}
    return Compose(steps)({**results, "img_id": 0, "img_path": None})
