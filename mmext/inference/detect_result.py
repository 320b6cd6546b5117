"""What ``mmext detect`` found."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mmext.utils.text import printable

from .results import ImageDetections


@dataclass(frozen=True)
class ImageResult:
    """One image's detections.

    Attributes:
        path: The image file.
        name: The stem of its output files.
        size: Its ``(width, height)``.
        tiles: The number of tiles that it was cut into.
        detections: The objects, by falling score.
    """

    path: Path
    name: str
    size: tuple[int, int]
    tiles: int
    detections: ImageDetections

    @property
    def corners(self) -> np.ndarray:
        """The boxes as float64 ``[N, 4, 2]`` corners."""
        return self.detections.corners


@dataclass(frozen=True)
class VideoResult:
    """One video's summary. Its objects are only in its file, since they need not fit in memory.

    Attributes:
        path: The video file.
        name: The stem of its output files.
        size: An upright frame's ``(width, height)``.
        fps: Its mean frame rate.
        frames: The number of frames that were done.
        counts: The number of detections in all of them, by class name.
        interrupted: Whether Ctrl-C or SIGTERM came before its end.
        fault: Why some of its frames could not be read, or ''.
    """

    path: Path
    name: str
    size: tuple[int, int]
    fps: float
    frames: int
    counts: dict[str, int]
    interrupted: bool
    fault: str

    @property
    def ending(self) -> dict[str, Any]:
        """How far the run came, as its JSON files say it."""
        error = "it was interrupted" if self.interrupted else self.fault
        return {"frames": self.frames, "complete": not error, "error": error or None}


@dataclass
class DetectResult:
    """What :func:`detect` found. ``str()`` counts the objects of each class.

    Attributes:
        classes: The class names, by label.
        images: For each image that was read, its ``path``, ``name``, ``size`` as (width, height),
            number of ``tiles``, ``detections``, and their ``[N, 4, 2]`` ``corners``.
        skipped: The error message of each file or folder that could not be read, or not to its end.
        out: The output folder, if files were written.
        videos: For each video, its ``path``, ``name``, ``size``, ``fps``, number of ``frames``, and
            ``counts`` of detections by class name.
    """

    classes: tuple[str, ...]
    images: list[ImageResult] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    out: Path | None = None
    videos: list[VideoResult] = field(default_factory=list)

    def __str__(self) -> str:
        counts = Counter(name for one in self.images for name in one.detections.names.tolist())
        for video in self.videos:
            counts.update(video.counts)
        named = dict.fromkeys(self.classes)
        kinds = ", ".join(f"{counts[name]} {name}" for name in named if counts[name])
        places = [f"{len(self.images)} image(s)"] if self.images or not self.videos else []
        if self.videos:
            frames = sum(video.frames for video in self.videos)
            places.append(f"{frames} frame(s) of {len(self.videos)} video(s)")
        text = f"{counts.total()} object(s) in {' and '.join(places)}"
        text += f": {kinds}." if kinds else "."
        return printable(text if self.out is None else f"{text} The results are in {self.out}")
