"""One video of ``mmext detect``: an annotated copy, and a line of JSON for each frame."""

import itertools
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from mmext import __version__
from mmext.datasets.io.image_files import writing_to
from mmext.datasets.io.tile_reader import TileReader, reading_image
from mmext.utils.signals import interruption, uninterrupted

from .detect_result import VideoResult
from .detector import Detector
from .picture import detection_picture
from .results import ImageDetections, objects_json
from .video import MAX_VIDEO_SIDE, Frame, VideoReader, VideoWriter

FORMAT_VERSION = 1


def detect_in_video(
    detector: Detector,
    path: Path,
    name: str,
    out: Path,
    *,
    picture_size: int,
    settings: Mapping[str, Any],
    on_frame: Callable[[int, int], None],
    keep: Callable[[VideoResult, list[Path]], None],
) -> VideoResult:
    """Go through a video, holding one batch of frames at a time.

    The files grow in a hidden folder in ``out``. ``keep`` is called to move them once they are
    closed, which they also are after Ctrl-C or SIGTERM, with the frames that were done.

    Raises:
        UnreadableImage: No frame can be read.
    """
    with (
        closing(VideoReader(path)) as video,
        writing_to(out),
        tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as hidden,
        Path(hidden, "video.jsonl").open("w", encoding="ascii") as lines,
        closing(VideoWriter(Path(hidden, "video.mp4"), video.fps)) as pictures,
    ):
        about = {"path": str(path), "width": video.size[0], "height": video.size[1]}
        head = {"format": "mmext-video-detections", "version": FORMAT_VERSION, "mmext": __version__}
        _add(lines, {**head, **settings, "classes": detector.classes, **about, "fps": video.fps})
        frames, counts, side = 0, Counter[str](), min(picture_size, MAX_VIDEO_SIDE)

        def finish(*, interrupted: bool) -> VideoResult:
            done = VideoResult(
                path, name, video.size, video.fps, frames, dict(counts), interrupted, video.fault
            )
            with uninterrupted():
                _add(lines, done.ending)
                lines.close()
                if side:
                    pictures.finish()
                keep(done, sorted(Path(hidden).iterdir()))
            return done

        try:
            for frame, found in _detections(detector, video, path):
                with uninterrupted():  # Both files have the same frames.
                    if side:
                        drawn = TileReader(frame.pixels), found, found.classes, side
                        pictures.write(detection_picture(*drawn, enlarge=False))
                    time = round(frame.time, 6)
                    _add(lines, {"frame": frames, "time": time, "objects": objects_json(found)})
                    counts.update(found.names.tolist())
                    frames += 1
                on_frame(frames, max(frames, video.stated_frames))
        except BaseException as error:
            if frames and interruption(error):
                finish(interrupted=True)
            raise
        return finish(interrupted=False)


def _detections(
    detector: Detector, video: VideoReader, path: Path
) -> Iterator[tuple[Frame, ImageDetections]]:
    frames, size = iter(video), detector.batching.size(video.size[0] * video.size[1])
    while batch := list(itertools.islice(frames, size)):
        with reading_image():
            images: list[np.ndarray] = [
                detector.pipeline.opener.as_loaded(frame.pixels, path) for frame in batch
            ]
        yield from zip(batch, detector(images), strict=True)


def _add(lines: TextIO, record: Mapping[str, Any]) -> None:
    lines.write(json.dumps(record) + "\n")
