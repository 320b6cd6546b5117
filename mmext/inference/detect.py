"""``mmext detect``."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmext.datasets.io.image_files import as_paths, distinct_names, find_images
from mmext.datasets.messages import warn
from mmext.evaluation.submission import submission_names
from mmext.utils import UserError
from mmext.utils.arguments import Arguments
from mmext.utils.files import PathLike
from mmext.utils.progress import ImageProgress

from .detector import Detector
from .result_files import DetectionFolder, DetectResult, ImageResult, is_drawn

__all__ = ["DetectResult", "detect"]

_LONGEST_JPEG_SIDE = 65500


def detect(
    config: PathLike,
    checkpoint: PathLike,
    images: PathLike | Iterable[PathLike],
    *,
    out: PathLike | None = None,
    score_thr: float = 0.3,
    scale: float | None = None,
    tile_size: int | None = None,
    overlap: int | None = None,
    whole: bool = False,
    picture_size: int = 8192,
    device: str = "cpu",
    cfg_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> DetectResult:
    """Find the objects in images of any size.

    An image that cannot be read is told on standard error and listed in the result's ``skipped``.
    The arguments that are not described here are those of :class:`Detector`.

    Args:
        images: Image files, and folders, which are searched with their subfolders.
        out: A folder for pictures, DOTA text and ``detections.json``. With None nothing is written.
        picture_size: The longest side of a picture. With 0 there are no pictures.
        progress: Show progress on standard error.
    """
    Arguments().integer("--picture-size", picture_size, 0, _LONGEST_JPEG_SIDE)
    folder = None if out is None else DetectionFolder(Path(out).expanduser())
    files, faults = find_images(as_paths(images), leave_out=is_drawn)
    if not files:
        raise UserError(
            " ".join(["There is no image.", *faults.values(), "Name files or folders."])
        )
    names = distinct_names(files)
    if folder:
        folder.require_free(files, names)
    detector = Detector(
        config,
        checkpoint,
        score_thr=score_thr,
        scale=scale,
        tile_size=tile_size,
        overlap=overlap,
        whole=whole,
        device=device,
        cfg_options=cfg_options,
    )
    result = DetectResult(
        detector.classes, skipped=dict(faults), out=folder.path if folder else None
    )
    settings = {
        "config": os.fspath(config),
        "checkpoint": os.fspath(checkpoint),
        "score_thr": float(score_thr),
        "tiling": detector.tiling and dataclasses.asdict(detector.tiling),
    }
    if folder:
        submission_names(detector.classes)  # Refuses now what it would refuse at the end.
        folder.claim(result, settings)

    def run(path: Path, name: str, shown: ImageProgress) -> None:
        """A function, so that one image is freed before the next is read."""
        try:
            image = detector.pipeline.read(path)
        except UserError as error:
            result.skipped[path] = str(error)
            shown.finish(str(error), failed=True)
            return
        size = (image.shape[1], image.shape[0])
        grid = detector.tiles(size)
        tiles = 1 if grid is None else len(grid)
        done = ImageResult(path, name, size, tiles, detector(image, shown.tiles))
        if folder:
            folder.add(done, image, detector.classes, picture_size)
        result.images.append(done)
        count, renamed = len(done.detections.boxes), f", as {name}" * (name != path.stem)
        shown.finish(f"{path}: {size[0]} x {size[1]}, {tiles} tile(s), {count} object(s){renamed}")

    complete = False
    try:
        with ImageProgress(len(faults) + len(files), shown=progress) as shown:
            for fault in faults.values():
                shown.finish(fault, failed=True)
            for path, name in zip(files, names, strict=True):
                run(path, name, shown)
        complete = True
    finally:
        if folder and (complete or result.images):
            folder.finish(result, settings, complete=complete)
    if 0 < detector.best_score < score_thr:
        warn(
            f"The best score was {detector.best_score:.3f}, below --score-thr {score_thr:g}. "
            "Lower that, train for longer, or check --scale."
        )
    return result
