"""How a detector cuts images into tiles, from its arguments, its config and its pipeline."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config

from mmext.datasets.tiling import MIN_TILE_SIZE, OVERLAP, TILE_SIZE
from mmext.engine.config import dicts_in, tested_dataset
from mmext.utils import UserError
from mmext.utils.arguments import Arguments, check_keys

from .pipeline import ImagePipeline

# `nms_pre` and `max_per_img` are raised to this in a tile. One object gives many candidates.
_MIN_DETECTION_LIMIT = 20000
_MAX_INPUT_SIDE = 16384
_COARSEST_STRIDE = 64


@dataclass(frozen=True)
class Tiling:
    """How images are cut into tiles.

    Attributes:
        scale: The factor by which a tile is resized for the network.
        tile: A tile's ``(width, height)``, in the image's pixels.
        overlap: The image's pixels that neighbouring tiles share.
    """

    scale: float
    tile: tuple[int, int]
    overlap: int


def tiling_settings(cfg: Config, given: dict[str, Any], whole: bool) -> dict[str, Any] | None:
    """Override the config's ``detect_cfg`` by the arguments. None means that no image is cut."""
    settings = cfg.get("detect_cfg") or {}
    if not isinstance(settings, Mapping):
        raise UserError(f"detect_cfg must be a dict, as in dict(scale=0.5), got {settings!r}.")
    settings = dict(settings)
    check_keys(settings, ("scale", "tile_size", "overlap", "whole"), "detect_cfg")
    if whole and given:
        raise UserError("--whole cuts no tiles. Leave out --scale, --tile-size and --overlap.")
    if whole or (settings.pop("whole", False) and not given):
        return None
    # MMRotate's DOTA data sets are tiles that were cut and padded, and never resized.
    if str(tested_dataset(cfg).get("type")).removeprefix("mmrotate.").startswith("DOTA"):
        settings.setdefault("scale", None)
    return settings | given


def raise_detection_limits(cfg: Config) -> None:
    """Raise ``nms_pre`` and ``max_per_img``: a tile may hold more objects than they allow."""
    for stage in dicts_in(cfg.model.get("test_cfg")):
        # An RPN has no threshold, and each further proposal would cost a pass of the second stage.
        if "score_thr" in stage:
            for key in ("nms_pre", "max_per_img"):
                if 0 < (stage.get(key) or 0) < _MIN_DETECTION_LIMIT:
                    stage[key] = _MIN_DETECTION_LIMIT


def pad_any_tile(model: Any, size: tuple[int, int]) -> None:
    """Have a model pad if it leaves that to its pipeline: RTMDet's neck fails on other sizes."""
    preprocessor = model.data_preprocessor
    if getattr(preprocessor, "pad_size_divisor", None) == 1:
        # Its coarsest stride divides the pipeline's size.
        preprocessor.pad_size_divisor = math.gcd(_COARSEST_STRIDE, *size)


def make_tiling(
    pipeline: ImagePipeline,
    input_size: tuple[int, int] | None,
    scale: float | None = None,
    tile_size: int | None = None,
    overlap: int | None = None,
) -> Tiling:
    scale = pipeline.scale if scale is None else scale
    Arguments().number("--scale", scale, 0.001, 16)
    if tile_size is None and input_size is not None:
        # The largest tile that an ONNX file takes, once its sides are scaled and rounded.
        width, height = (math.ceil((side + 0.5) / scale - 1e-6) - 1 for side in input_size)
    elif tile_size is None:
        width, height = (round(side / scale) for side in pipeline.size or (TILE_SIZE, TILE_SIZE))
    else:
        # A model with a fixed input size gets every tile padded to full size.
        most = _MAX_INPUT_SIDE // scale if pipeline.size else math.inf
        least = math.ceil(MIN_TILE_SIZE / scale)
        Arguments().integer("--tile-size", tile_size, least, most)
        width = height = tile_size
    if overlap is None:
        overlap = min(round(OVERLAP / scale), min(width, height) // 3)
    Arguments().integer("--overlap", overlap, 0, min(width, height) - 1)
    return Tiling(float(scale), (int(width), int(height)), int(overlap))
