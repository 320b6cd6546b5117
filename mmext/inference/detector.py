"""A trained model that takes an image of any size."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from mmengine.dataset import pseudo_collate

from mmext.compat.mmengine_patches.devices import indexing_on
from mmext.datasets.io.tile_reader import TileReader
from mmext.datasets.messages import warn
from mmext.datasets.tiling import tile_grid
from mmext.engine.acceleration.model import accelerate_model
from mmext.engine.any_boxes import box_tensor, rotated
from mmext.engine.config import scope_of
from mmext.engine.config_checks import require_settings
from mmext.evaluation import Detections
from mmext.structures.heading import regularize_headless
from mmext.utils import UserError
from mmext.utils.devices import usable_device
from mmext.utils.files import PathLike
from mmext.utils.model_files import DEFAULT_SCORE_THR, is_onnx

from .batches import Batching
from .inputs import ImageLike, ImageSource, as_batch, is_stack
from .model_source import open_model
from .pipeline import ImagePipeline
from .results import ImageDetections
from .seams import join_tiles
from .thresholds import ModelThreshold, ScoreThr, by_label, over_stored, read_thresholds
from .tiling import Tiling, make_tiling, pad_any_tile, raise_detection_limits, tiling_settings

# How far a cut object's box may end from its tile's edge: one feature cell, in input pixels.
_SEAM_MARGIN = 8
_NOTHING = Detections(np.zeros((0, 5), np.float32), np.zeros(0, np.int64), np.zeros(0, np.float32))


OnTile = Callable[[int, int], None]


@dataclass
class _Job:
    """One image on its way through the model. One that is not ``cut`` is its own only tile."""

    size: tuple[int, int]
    tiles: np.ndarray
    cut: bool
    on_tile: OnTile | None
    found: dict[int, Detections] = field(default_factory=dict)

    def add(self, tile: int, found: Detections) -> None:
        self.found[tile] = found
        if self.cut and self.on_tile is not None:
            self.on_tile(len(self.found), len(self.tiles))


class _Input(NamedTuple):
    """A tile, ready for the model."""

    packed: dict[str, Any]
    job: _Job
    tile: int


class Detector:
    """Finds objects in images of any size. It needs no data set and no backbone's weights.

    ``scale``, ``tile_size``, ``overlap`` and ``whole`` default to the config's ``detect_cfg``, and
    then to what its test pipeline implies.

    Args:
        config: A model: a work folder, a checkpoint, an ``.onnx`` or ``.safetensors`` file of
            ``mmext export``, or ``hf://OWNER/NAME[@REVISION][/FILE]``. No code in it is run. Or a
            config file, which is run.
        checkpoint: After a config file: such a model, or any address that MMEngine has a loader
            for.
        score_thr: Detections with a lower score are left out. A number, a mapping from class names
            to numbers, or the path of an error report's ``errors.json``, for each class's best
            threshold. With 0, the config's ``score_thr``, ``nms_pre`` and ``max_per_img`` bound a
            tile's detections instead. An exported file's own thresholds replace the default, also
            for the classes that a mapping does not name.
        scale: The factor by which an image is resized for the network.
        tile_size: The side of a tile, in the image's pixels.
        overlap: The image's pixels that neighbouring tiles share.
        whole: Cut no image, and resize each as ``mmext test`` does.
        batch_size: The most images or tiles that go through the model together. By default their
            size and the device decide.
        device: Any of torch's devices, such as ``'cuda'``, ``'cuda:1'`` or ``'mps'``.
        cfg_options: Values by dotted key, which override the config's.
        runtime: For an ONNX file: ``'onnxruntime'``, which is the default, or ``'openvino'``.
        accelerate: Call :func:`mmext.engine.accelerate_model` on the model.

    Attributes:
        classes: The class names, by label.
        file: The checkpoint or exported file that was loaded.
        tiling: How images are cut, or None if they are not.
        best_score: The highest score so far, whether or not it reached ``score_thr``.

    Example:
        >>> detector = Detector("my_config.py", "model.pth", score_thr=0.5)  # doctest: +SKIP
        >>> found = detector("harbour.png")  # doctest: +SKIP
        >>> found.names, found.corners  # doctest: +SKIP
    """

    def __init__(
        self,
        config: PathLike,
        checkpoint: PathLike | None = None,
        *,
        score_thr: ScoreThr = DEFAULT_SCORE_THR,
        scale: float | None = None,
        tile_size: int | None = None,
        overlap: int | None = None,
        whole: bool = False,
        batch_size: int | None = None,
        device: str | torch.device = "cpu",
        cfg_options: Mapping[str, Any] | None = None,
        runtime: str | None = None,
        accelerate: bool = False,
    ) -> None:
        self._device = usable_device(device)
        self.batching = Batching(batch_size, self._device)
        source = open_model(config, checkpoint, runtime=runtime, cfg_options=cfg_options)
        source.require_torch_for(self._device, accelerate)
        self._cfg = cfg = source.cfg
        self.file, score_thr = source.file, read_thresholds(source.score_thr(score_thr))
        require_settings(cfg, "detection", "model", "test_dataloader")
        given = {"scale": scale, "tile_size": tile_size, "overlap": overlap}
        settings = tiling_settings(cfg, {k: v for k, v in given.items() if v is not None}, whole)
        if raising := settings is not None and score_thr != 0:
            raise_detection_limits(cfg)
        self.model, self.classes = source.load(self._device)
        if accelerate:
            accelerate_model(self.model)
        self.pipeline = ImagePipeline(cfg)
        fixed = self.model.input_size if is_onnx(self.file) else None
        self._file_size = None if settings and settings.get("tile_size") else fixed
        # A file's own limit cannot be raised as a torch model's is.
        self._most_objects = self.model.most_objects if is_onnx(self.file) and raising else None
        self.tiling = None if settings is None else make_tiling(self.pipeline, fixed, **settings)
        # A fixed input size does not show whether the model was trained on tiles or whole images.
        chosen = settings is not None and ("scale" in settings or "tile_size" in settings)
        self._guessing = self.pipeline.size is not None and not chosen
        if chosen and self.pipeline.size is not None:
            pad_any_tile(self.model, self.pipeline.size)
        self._warned_of_guess = False
        self.score_thr = over_stored(score_thr, source.stored_score_thr, self.classes)
        self._model_threshold = ModelThreshold(self.model, cfg)
        self._latest: list[Any] = []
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
        tiles = tile_grid(size, self.tiling.tile, self.tiling.overlap)
        return None if len(tiles) > 1 and self._fits_file(size, self.tiling) else tiles

    windows = tiles
    """Another name for :meth:`tiles`."""

    @overload
    def __call__(
        self, image: ImageLike, on_tile: OnTile | None = ..., *, score_thr: ScoreThr | None = ...
    ) -> ImageDetections: ...

    @overload
    def __call__(
        self,
        image: list[Any] | tuple[ImageLike, ...],
        on_tile: OnTile | None = ...,
        *,
        score_thr: ScoreThr | None = ...,
    ) -> list[ImageDetections]: ...

    def __call__(
        self,
        image: ImageLike | Sequence[ImageLike],
        on_tile: OnTile | None = None,
        *,
        score_thr: ScoreThr | None = None,
    ) -> ImageDetections | list[ImageDetections]:
        """Find the objects in an image, or in each of several.

        Args:
            image: A file, a PIL image, a uint8 BGR array of ``[H, W, 3]``, or an RGB tensor of
                ``[3, H, W]`` that is uint8 or from 0 to 1. Either may be grey instead, and has a
                further channel for each of the config's ``bands`` after the third. Several are a
                list, a tuple, or an array or tensor with a fourth dimension in front.
            on_tile: Called after each tile with the number of its image's tiles that are done, and
                the number of all.
            score_thr: For this call, in any form that the constructor takes. A class that it does
                not name keeps the detector's threshold.

        Returns:
            The detections by falling score, or a list of them for several images. The ``[N, 5]``
            boxes are ``(cx, cy, w, h, angle)`` in the image's pixels, in the ``le90`` convention
            unless they have one of the ``headings``.
        """
        if not (on_tile is None or callable(on_tile)):
            raise UserError(
                f"on_tile must be a function, got a {type(on_tile).__name__}. Give several images "
                "as a list, and a threshold as score_thr."
            )
        thresholds = by_label(self.score_thr, self.classes)
        if score_thr is not None:
            thresholds = by_label(read_thresholds(score_thr), self.classes, thresholds)
        as_tested = score_thr is None and self.score_thr == 0
        batch = as_batch(image)
        images: list[Any] = [image] if batch is None else batch
        # The user holds a stack, and not the views of it.
        held = [image] * len(images) if is_stack(image) else images
        self._latest[:] = [one for one in held if not isinstance(one, TileReader)]
        jobs: list[_Job] = []
        with (
            self._model_threshold.at_most(1 if as_tested else float(thresholds.min())),
            closing(self._inputs(images, jobs, on_tile)) as inputs,
        ):
            for group in self.batching.batches(inputs, lambda one: one.packed["inputs"]):
                for one, found in zip(group, self._predict(group, thresholds), strict=True):
                    one.job.add(one.tile, self._in_image(found, one))
        results = [
            self._result(job, ImageSource(self.pipeline.opener, held[index], self._latest, index))
            for index, job in enumerate(jobs)
        ]
        return results[0] if batch is None else results

    def _inputs(
        self, images: Sequence[Any], jobs: list[_Job], on_tile: OnTile | None
    ) -> Generator[_Input, None, None]:
        """Open one image at a time, add its job to ``jobs``, and yield its tiles that have data."""
        for index, image in enumerate(images):
            name = f"Image {index} of the batch" if len(images) > 1 else "The image"
            with self.pipeline.opener.open(image, name) as reader:
                tiles, tiling = self.tiles(reader.size), self.tiling
                if tiles is None or tiling is None:
                    jobs.append(_Job(reader.size, np.array([[0, 0, *reader.size]]), False, on_tile))
                    yield _Input(self.pipeline.pack(reader.whole()), jobs[-1], 0)
                    continue
                self._warn_of_guess()
                jobs.append(job := _Job(reader.size, tiles, True, on_tile))
                for place, tile in enumerate(tiles):
                    if (part := reader.tile(tile)) is None:
                        job.add(place, _NOTHING)
                    else:
                        packed = self.pipeline.pack_tile(part, tiling.scale, tiling.tile)
                        yield _Input(packed, job, place)

    def _predict(self, group: Sequence[_Input], thresholds: np.ndarray) -> list[Detections]:
        with torch.no_grad(), scope_of(self._cfg), indexing_on(self._device.type):
            samples = self.model.test_step(pseudo_collate([one.packed for one in group]))
        return [self._kept(one.get("pred_instances", {}), thresholds) for one in samples]

    def _kept(self, found: Any, thresholds: np.ndarray) -> Detections:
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
        labels = found.labels.cpu().numpy()
        kept = finite & (scores >= thresholds.astype(np.float32).take(labels, mode="clip"))
        if len(scores) == self._most_objects and scores.min() >= thresholds.min():
            self._most_objects = None
            warn(
                f"{self.file} gives at most {len(scores)} objects in a tile, so some are lost. "
                "Export it with a higher model.test_cfg.max_per_img, or without --nms."
            )
        heading_labels = tuple(found.get("heading_labels", ()))
        return Detections(boxes, labels, scores, heading_labels).select(kept)

    def _in_image(self, found: Detections, one: _Input) -> Detections:
        """Move a tile's detections to its place, without those that lie on its padding."""
        if not one.job.cut or self.tiling is None:
            return found
        tile = one.job.tiles[one.tile]
        part_size = np.minimum(tile[2:], one.job.size) - tile[:2]
        padded = (part_size < self.tiling.tile) & (self.pipeline.size is not None)
        on_image: Any = ~(padded & (found.boxes[:, :2] > part_size)).any(axis=1)
        found.boxes[:, :2] += tile[:2]
        return found.select(on_image)

    def _result(self, job: _Job, source: ImageSource) -> ImageDetections:
        margin = 0.0
        if job.cut and self.tiling is not None:
            margin = min(_SEAM_MARGIN / self.tiling.scale, self.tiling.overlap / 4)
        per_tile = [job.found[place] for place in range(len(job.tiles))]
        found = join_tiles(job.tiles, per_tile, margin=margin, horizontal=self._horizontal)
        boxes, headed = torch.from_numpy(found.boxes), torch.from_numpy(found.headed)
        return ImageDetections(
            regularize_headless(boxes, "le90", headed).numpy(),
            found.labels,
            found.scores,
            found.heading_labels,
            self.classes,
            job.size,
            source,
        )

    def _fits(self, size: tuple[int, int]) -> bool:
        """Whether the test pipeline shrinks neither side of a ``(width, height)``."""
        # Save resizing a huge blank image: no usual input is four times as long as it is wide.
        if self.pipeline.size is None or max(size) > 4 * max(self.pipeline.size):
            return False
        return min(size) > 1 and bool((np.array(self.pipeline.resized(size)) >= size).all())

    def _fits_file(self, size: tuple[int, int], tiling: Tiling) -> bool:
        """Whether an image just over a tile fits an ONNX file: ``keep_ratio`` rounds twice."""
        if self._file_size is None or self.pipeline.size or tiling.scale != self.pipeline.scale:
            return False
        close = min(size) * tiling.scale >= 1 and (size <= 1.1 * np.array(tiling.tile)).all()
        return bool(close and (np.array(self.pipeline.resized(size)) <= self._file_size).all())

    def _warn_of_guess(self) -> None:
        if self._guessing and not self._warned_of_guess:
            self._warned_of_guess = True
            warn(
                "Images that the test pipeline would shrink are cut into tiles at their own "
                "resolution. If the model was trained on shrunken images, pass --whole or --scale."
            )
