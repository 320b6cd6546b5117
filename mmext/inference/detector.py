"""A trained model that takes an image of any size."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate

from mmext.compat.mmengine_patches.devices import indexing_on
from mmext.datasets.io.tile_reader import TileReader
from mmext.datasets.messages import warn
from mmext.datasets.tiling import MIN_TILE_SIZE, OVERLAP, TILE_SIZE, tile_grid
from mmext.engine.any_boxes import box_tensor, rotated
from mmext.engine.checkpoint.trained_model import load_model
from mmext.engine.config import dicts_in, load_config, scope_of, tested_dataset
from mmext.engine.config_checks import require_settings
from mmext.evaluation import Detections
from mmext.structures.heading import regularize_headless
from mmext.utils import UserError
from mmext.utils.arguments import Arguments, check_keys
from mmext.utils.devices import usable_device
from mmext.utils.files import PathLike

from .pipeline import ImagePipeline
from .seams import join_tiles

# How far a cut object's box may end from its tile's edge: one feature cell, in input pixels.
_SEAM_MARGIN = 8
# `nms_pre` and `max_per_img` are raised to this in a tile. One object gives many candidates.
_MIN_DETECTION_LIMIT = 20000
_MAX_INPUT_SIDE = 16384
_NOTHING = Detections(np.zeros((0, 5), np.float32), np.zeros(0, np.int64), np.zeros(0, np.float32))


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


class Detector:
    """Finds objects in images of any size. It needs no data set and no backbone's weights.

    ``scale``, ``tile_size``, ``overlap`` and ``whole`` default to the config's ``detect_cfg``, and
    then to what its test pipeline implies.

    Args:
        config: The config file.
        checkpoint: A file, a work folder, or any address that MMEngine has a loader for.
        score_thr: Detections with a lower score are left out. With 0, the config's ``nms_pre``
            and ``max_per_img`` bound a tile's detections instead.
        scale: The factor by which an image is resized for the network.
        tile_size: The side of a tile, in the image's pixels.
        overlap: The image's pixels that neighbouring tiles share.
        whole: Cut no image, and resize each as ``mmext test`` does.
        device: Any of torch's devices, such as ``'cuda'``, ``'cuda:1'`` or ``'mps'``.
        cfg_options: Values by dotted key, which override the config's.

    Attributes:
        classes: The class names, by label.
        tiling: How images are cut, or None if they are not.
        best_score: The highest score so far, whether or not it reached ``score_thr``.

    Example:
        >>> detector = Detector("my_config.py", "model.pth", score_thr=0.5)  # doctest: +SKIP
        >>> found = detector("harbour.png")  # doctest: +SKIP
        >>> names = [detector.classes[label] for label in found.labels]  # doctest: +SKIP
    """

    def __init__(
        self,
        config: PathLike,
        checkpoint: PathLike,
        *,
        score_thr: float = 0.3,
        scale: float | None = None,
        tile_size: int | None = None,
        overlap: int | None = None,
        whole: bool = False,
        device: str | torch.device = "cpu",
        cfg_options: Mapping[str, Any] | None = None,
    ) -> None:
        Arguments().number("--score-thr", score_thr, 0, 1)
        self._device = usable_device(device)
        self._cfg = cfg = load_config(config, cfg_options=cfg_options)
        require_settings(cfg, "detection", "model", "test_dataloader")
        given = {"scale": scale, "tile_size": tile_size, "overlap": overlap}
        settings = _tiling_settings(cfg, {k: v for k, v in given.items() if v is not None}, whole)
        if settings is not None and score_thr > 0:
            _raise_detection_limits(cfg)
        self.model, self.classes = load_model(cfg, checkpoint, self._device)
        self.pipeline = ImagePipeline(cfg)
        self.tiling = None if settings is None else _make_tiling(self.pipeline, **settings)
        # A fixed input size does not show whether the model was trained on tiles or whole images.
        chosen = settings is not None and ("scale" in settings or "tile_size" in settings)
        self._guessing = self.pipeline.size is not None and not chosen
        self._warned_of_guess = False
        self.score_thr = score_thr
        self.best_score = 0.0
        self._horizontal = False

    def tiles(self, size: tuple[int, int]) -> np.ndarray | None:
        """Find the tiles that an image would be cut into.

        Args:
            size: The image's ``(width, height)``.

        Returns:
            int64 ``[T, 4]`` as ``(left, top, right, bottom)``, or None if the image is not cut.
        """
        if self.tiling is None or (self._guessing and self._fits(size)):
            return None
        return tile_grid(size, self.tiling.tile, self.tiling.overlap)

    windows = tiles
    """Another name for :meth:`tiles`."""

    def __call__(
        self,
        image: np.ndarray | PathLike | TileReader,
        on_tile: Callable[[int, int], None] | None = None,
    ) -> Detections:
        """Find the objects in one image.

        Args:
            image: A file, or a uint8 BGR array of ``[H, W, 3]``, with a further channel for each of
                the config's ``bands`` after the third. A TIFF is read a tile at a time.
            on_tile: Called after each tile with the number that are done, and the number of all.

        Returns:
            The detections by falling score. The ``[N, 5]`` boxes are ``(cx, cy, w, h, angle)`` in
            the image's pixels, in the ``le90`` convention unless they have one of the ``headings``.
        """
        if not isinstance(image, TileReader):
            with self.pipeline.open(image) as reader:
                return self(reader, on_tile)
        size = image.size
        tiles = self.tiles(size)
        if tiles is None or self.tiling is None:
            tiles, margin = np.array([[0, 0, *size]]), 0.0
            per_tile = [self._predict(self.pipeline.pack(image.whole()))]
        else:
            self._warn_of_guess()
            margin = min(_SEAM_MARGIN / self.tiling.scale, self.tiling.overlap / 4)
            per_tile = []
            for tile in tiles:
                per_tile.append(self._predict_tile(image, tile, self.tiling))
                if on_tile is not None:
                    on_tile(len(per_tile), len(tiles))
        found = join_tiles(tiles, per_tile, margin=margin, horizontal=self._horizontal)
        boxes, headed = torch.from_numpy(found.boxes), torch.from_numpy(found.headed)
        return replace(found, boxes=regularize_headless(boxes, "le90", headed).numpy())

    def _predict_tile(self, image: TileReader, tile: np.ndarray, tiling: Tiling) -> Detections:
        part = image.tile(tile)
        if part is None:
            return _NOTHING
        found = self._predict(self.pipeline.pack_tile(part, tiling.scale, tiling.tile))
        part_size = np.array(part.shape[1::-1])
        padded = (part_size < tiling.tile) & (self.pipeline.size is not None)
        on_image: Any = ~(padded & (found.boxes[:, :2] > part_size)).any(axis=1)
        found.boxes[:, :2] += tile[:2]
        return found.select(on_image)

    def _predict(self, packed: dict[str, Any]) -> Detections:
        with torch.no_grad(), scope_of(self._cfg), indexing_on(self._device.type):
            found = self.model.test_step(pseudo_collate([packed]))[0].get("pred_instances", {})
        raw = box_tensor(found.get("bboxes"))
        if raw is None:
            raise UserError(f"The model of {self._cfg.filename} gives no boxes. Use a detector.")
        self._horizontal = raw.size(1) == 4
        boxes, scores = rotated(raw).numpy(), found.scores.float().cpu().numpy()
        finite = np.isfinite(boxes).all(axis=1) & np.isfinite(scores)
        if not finite.all():
            warn(
                f"{(~finite).sum()} detection(s) with a NaN or an infinity are left out. The model "
                "has probably diverged; check its training loss."
            )
        self.best_score = float(scores[finite].max(initial=self.best_score))
        kept = finite & (scores >= self.score_thr)
        heading_labels = tuple(found.get("heading_labels", ()))
        return Detections(boxes, found.labels.cpu().numpy(), scores, heading_labels).select(kept)

    def _fits(self, size: tuple[int, int]) -> bool:
        """Whether the test pipeline shrinks neither side of a ``(width, height)``."""
        # Save resizing a huge blank image: no usual input is four times as long as it is wide.
        if self.pipeline.size is None or max(size) > 4 * max(self.pipeline.size):
            return False
        return min(size) > 1 and bool((np.array(self.pipeline.resized(size)) >= size).all())

    def _warn_of_guess(self) -> None:
        if self._guessing and not self._warned_of_guess:
            self._warned_of_guess = True
            warn(
                "Images that the test pipeline would shrink are cut into tiles at their own "
                "resolution. If the model was trained on shrunken images, pass --whole or --scale."
            )


def _tiling_settings(cfg: Config, given: dict[str, Any], whole: bool) -> dict[str, Any] | None:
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


def _raise_detection_limits(cfg: Config) -> None:
    """Raise ``nms_pre`` and ``max_per_img``: a tile may hold more objects than they allow."""
    for stage in dicts_in(cfg.model.get("test_cfg")):
        # An RPN has no threshold, and each further proposal would cost a pass of the second stage.
        if "score_thr" in stage:
            for key in ("nms_pre", "max_per_img"):
                if 0 < (stage.get(key) or 0) < _MIN_DETECTION_LIMIT:
                    stage[key] = _MIN_DETECTION_LIMIT


def _make_tiling(
    pipeline: ImagePipeline,
    scale: float | None = None,
    tile_size: int | None = None,
    overlap: int | None = None,
) -> Tiling:
    scale = pipeline.scale if scale is None else scale
    Arguments().number("--scale", scale, 0.001, 16)
    if tile_size is None:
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
