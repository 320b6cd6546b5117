"""``mmext detect``."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmext.datasets.io.image_files import as_paths, distinct_names, find_images
from mmext.datasets.io.tile_reader import UnreadableImage
from mmext.datasets.messages import warn
from mmext.evaluation.submission import submission_names
from mmext.utils import UserError
from mmext.utils.arguments import Arguments
from mmext.utils.files import PathLike
from mmext.utils.model_files import DEFAULT_SCORE_THR, is_config
from mmext.utils.progress import ImageProgress
from mmext.utils.signals import uninterrupted

from .detect_result import DetectResult, ImageResult, VideoResult
from .detector import Detector
from .inputs import ImageSource
from .picture import detection_picture
from .result_files import DetectionFolder, is_picture_folder
from .thresholds import ScoreThr, by_label
from .video import is_video
from .video_results import detect_in_video

_MAX_JPEG_SIDE = 65500


def detect(
    config: PathLike,
    checkpoint: Any = None,
    images: PathLike | Iterable[PathLike] | None = None,
    *,
    out: PathLike | None = None,
    score_thr: ScoreThr = DEFAULT_SCORE_THR,
    scale: float | None = None,
    tile_size: int | None = None,
    overlap: int | None = None,
    whole: bool = False,
    batch_size: int | None = None,
    picture_size: int = 8192,
    format: str | None = None,
    device: str = "cpu",
    cfg_options: Mapping[str, Any] | None = None,
    progress: bool = True,
    runtime: str | None = None,
    accelerate: bool = False,
) -> DetectResult:
    """Find the objects in images of any size and in videos, and write pictures, labels and JSON.

    An image that cannot be read is reported on standard error and listed in the result's
    ``skipped``. For arrays, or to load a model once for many calls, use :class:`Detector`.

    Args:
        config: A model or a config file, as for :class:`Detector`.
        checkpoint: The model after a config file. After a model, ``images`` may take this place.
        images: Image and video files, and folders, which are searched for images with their
            subfolders.
        out: A folder for pictures, DOTA text, ``detections.json``, and GeoJSON for georeferenced
            images. With None nothing is written. A video needs it, for an annotated copy and
            each frame's objects.
        score_thr: Detections with a lower score are left out. A number, a mapping from class names
            to numbers, or the path of an error report's ``errors.json``.
        scale: The factor by which an image is resized for the network. This and the next four
            have the defaults that :class:`Detector` describes.
        tile_size: The side of a tile, in the image's pixels.
        overlap: The image's pixels that neighbouring tiles share.
        whole: Cut no image, and resize each as ``mmext test`` does.
        batch_size: The most tiles or frames that go through the model together.
        picture_size: The longest side of a picture or an annotated video. With 0 there are none.
        format: A further format to write the detections in, as labels: any that
            ``mmext convert`` writes. Its files go to the subfolder of its name.
        device: Any of torch's devices, such as ``'cuda'``, ``'cuda:1'`` or ``'mps'``.
        cfg_options: Values by dotted key, which override the config's.
        progress: Show progress on standard error.
        runtime: For an ONNX file: ``'onnxruntime'``, which is the default, or ``'openvino'``.
        accelerate: Call :func:`mmext.engine.accelerate_model` on the model.

    Returns:
        The detections of each image, and the inputs that were skipped.

    Example:
        >>> result = detect("my_config.py", "model.pth", "images", out="found")  # doctest: +SKIP
        >>> boxes = result.images[0].detections.boxes  # doctest: +SKIP
    """
    if images is None and not is_config(config):
        checkpoint, images = None, checkpoint
    if images is None:
        raise UserError("There is no image. Name files or folders after the model.")
    Arguments().integer("--picture-size", picture_size, 0, _MAX_JPEG_SIDE)
    if format is not None and out is None:
        raise UserError("A format is for the files that are written. Name their folder with out.")
    folder = None if out is None else DetectionFolder(Path(out).expanduser(), format)
    try:
        paths = as_paths(images)
    except TypeError:
        raise UserError(
            "detect takes files and folders. Give any other image to Detector."
        ) from None
    files, unreadable = find_images(paths, leave_out=is_picture_folder)
    if not files:
        reasons = " ".join(["There is no image.", *unreadable.values()])
        raise UserError(f"{reasons} Name files or folders, and each video itself.")
    if (video := next(filter(is_video, files), None)) and (out is None or format is not None):
        raise UserError(
            f"{video} is a video, whose objects go to a JSON Lines file and to no label format. "
            + ("Name a folder for it with out." if out is None else "Leave out --format.")
        )
    names = distinct_names(files)
    if folder:
        folder.check_overwrites(files, names)
    detector = Detector(
        config,
        checkpoint,
        score_thr=score_thr,
        scale=scale,
        tile_size=tile_size,
        overlap=overlap,
        whole=whole,
        batch_size=batch_size,
        device=device,
        cfg_options=cfg_options,
        runtime=runtime,
        accelerate=accelerate,
    )
    result = DetectResult(
        detector.classes, skipped=dict(unreadable), out=folder.path if folder else None
    )
    settings = {
        "config": os.fspath(config),
        "checkpoint": detector.file,
        "score_thr": detector.score_thr,
        "tiling": dataclasses.asdict(detector.tiling) if detector.tiling else None,
    }
    if folder:
        submission_names(detector.classes)  # Fail now on class names that clash as file names.
        folder.create(result, settings)

    def detect_in(path: Path, name: str, bar: ImageProgress) -> str:
        """Detect in one image, and return its line for the log. Its pixels are freed on return."""
        with detector.pipeline.opener.open(path) as image:
            on_map, note = folder.is_on_map(path) if folder else (False, "")
            grid = detector.tiles(image.size)
            tiles = 1 if grid is None else len(grid)
            source = ImageSource(detector.pipeline.opener, path)
            found = dataclasses.replace(detector(image, bar.tiles), source=source)
            done = ImageResult(path, name, image.size, tiles, found)
            drawn = (image, done.detections, detector.classes, picture_size)
            picture = detection_picture(*drawn) if folder and picture_size else None
        if folder:
            with uninterrupted():  # An image's files and its scores go together.
                if not (result.images or result.videos):
                    folder.supersede(result, settings)
                folder.add(done, picture, on_map)
                result.images.append(done)
            folder.save_progress(result, settings)
        else:
            result.images.append(done)
        count, renamed = len(done.detections.boxes), "" if name == path.stem else f", as {name}"
        return f"{path}: {image.summary(tiles)}, {count} object(s){renamed}{note}"

    def detect_in_frames(path: Path, name: str, bar: ImageProgress, folder: DetectionFolder) -> str:
        """The same for a video. One that is damaged keeps the results of its other frames."""

        def keep(video: VideoResult, files: list[Path]) -> None:
            if not (result.images or result.videos):
                folder.supersede(result, settings)
            folder.add_video(video, files)
            result.videos.append(video)

        done = detect_in_video(
            detector,
            path,
            name,
            folder.path,
            picture_size=picture_size,
            settings=settings,
            on_frame=functools.partial(bar.tiles, unit="frame"),
            keep=keep,
        )
        folder.save_progress(result, settings)
        if done.fault:
            raise UnreadableImage(
                f"a part of {path}: {done.fault}. {done.frames} frame(s) are in the results."
            )
        count, renamed = sum(done.counts.values()), "" if name == path.stem else f", as {name}"
        size = f"{done.size[0]} x {done.size[1]}"
        return f"{path}: {size}, {done.frames} frame(s), {count} object(s){renamed}"

    complete = False
    try:
        with ImageProgress(len(unreadable) + len(files), shown=progress) as bar:
            for message in unreadable.values():
                bar.finish(message, failed=True)
            for path, name in zip(files, names, strict=True):
                try:
                    if folder and is_video(path):
                        bar.finish(detect_in_frames(path, name, bar, folder))
                    else:
                        bar.finish(detect_in(path, name, bar))
                except UnreadableImage as error:
                    result.skipped[path] = str(error)
                    bar.finish(str(error), failed=True)
        complete = True
    finally:
        if folder and (complete or result.images or result.videos):
            with uninterrupted():
                folder.finish(result, settings, complete=complete)
    least = by_label(detector.score_thr, detector.classes).min()
    if 0 < detector.best_score < least:
        warn(
            f"The best score was {detector.best_score:.3f}, below --score-thr {least:g}. "
            "Lower that, train for longer, or check --scale."
        )
    return result
