"""Reading and writing video files a frame at a time, with OpenCV's FFmpeg."""

import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from mmext.datasets.io.tile_reader import UnreadableImage
from mmext.datasets.messages import warn
from mmext.utils.files import PathLike

VIDEO_SUFFIXES = (
    *(".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov"),
    *(".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv"),
)
MAX_VIDEO_SIDE = 8190
"""The longest even side that MPEG-4 can hold."""

# OpenCV reports a frame that it cannot decode as it reports the end. So many in a row are the end.
_MAX_FAILURES = 1000
# FFmpeg measures the length of these from what the file has, so it says nothing of a cut.
_STREAMS = (".m2ts", ".mpeg", ".mpg", ".mts", ".ogv", ".ts")
# Matroska's tag with one track's length. FFmpeg writes it at the file's start, mkvmerge at its end.
_TRACK_LENGTH = re.compile(rb"DURATION.{1,32}?(\d\d):(\d\d):(\d\d\.\d+)", re.DOTALL)
_TAG_BYTES = 1 << 16
_MAX_FPS, _USUAL_FPS = 1000, 25.0


class Frame(NamedTuple):
    """A frame's time in seconds from the start, and its upright BGR pixels."""

    time: float
    pixels: np.ndarray


def is_video(path: PathLike) -> bool:
    """Whether a file is taken for a video, by its name."""
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


class VideoReader:
    """The frames of a video that can be decoded, to be gone through once. Close it afterwards.

    Attributes:
        size: The upright ``(width, height)`` of the first frame, which every frame is given.
        fps: The mean frame rate.
        stated_frames: The number of frames by the header. It can be an estimate, or 0.
        fault: Once all frames are read, what is wrong with the file, or ''.

    Raises:
        UnreadableImage: No frame can be decoded.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._gaps, self.fault = path, 0, ""
        self._capture = _capture(path)
        # Some releases of OpenCV leave this off.
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        self.fps = self._capture.get(cv2.CAP_PROP_FPS)
        self.stated_frames = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
        self._next = self._read()
        if self._next is None:
            self.close()
            raise UnreadableImage(
                f"{path}: cannot be opened, is damaged, or is not a video that OpenCV reads. An "
                "MP4 or MOV that was cut off has often lost its index. Replace it, or convert it."
            )
        self.size = (self._next.pixels.shape[1], self._next.pixels.shape[0])
        if not 0 < self.fps <= _MAX_FPS:
            warn(f"{path} states no usable frame rate. It is taken to be {_USUAL_FPS:g}.")
            self.fps, self.stated_frames = _USUAL_FPS, 0

    def __iter__(self) -> Iterator[Frame]:
        count, time = 0, 0.0
        while (frame := self._next) is not None:
            # A decoder gives the last frames of some files no time.
            time = frame.time if frame.time > time or not count else time + 1 / self.fps
            same = frame.pixels.shape[1::-1] == self.size
            yield Frame(time, frame.pixels if same else cv2.resize(frame.pixels, self.size))
            count, self._next = count + 1, self._read()
        self.fault = self._fault(count, time + 1 / self.fps)

    def close(self) -> None:
        self._capture.release()

    def _read(self) -> Frame | None:
        for failures in range(_MAX_FAILURES):
            decoded, pixels = self._capture.read()
            if decoded:
                self._gaps += failures > 0
                return Frame(max(self._capture.get(cv2.CAP_PROP_POS_MSEC), 0) / 1000, pixels)
        return None

    def _fault(self, count: int, end: float) -> str:
        stated_end = self.stated_frames / self.fps
        # A header's length may be that of the sound, which often goes on a little.
        slack = max(1.5 / self.fps, min(0.05 * stated_end, 1))
        if (
            count < self.stated_frames
            and end < stated_end - slack
            and self._path.suffix.lower() not in _STREAMS
            and all(abs(length - end) > slack for length in _track_lengths(self._path))
            # A file that was trimmed without encoding it again counts frames that it does not show.
            and _stored_frames(self._path) < self.stated_frames
        ):
            return (
                f"its frames end at {end:.1f} s of {stated_end:.1f} s, so it is cut off or "
                "damaged, unless its sound is that much longer"
            )
        return "it is damaged, and some frames cannot be decoded" if self._gaps else ""


class VideoWriter:
    """An MP4 file in MPEG-4 Part 2, which every OpenCV wheel can encode. Its methods raise OSError.

    An odd side gets its last row or column twice, where OpenCV would drop it.
    """

    def __init__(self, path: Path, fps: float) -> None:
        # The codec's clock has at most 65,535 ticks in a second.
        self._path, self._fps = path, round(fps, 3 if fps < 65 else 1)
        self._writer: Any = None
        self._frames = 0

    def write(self, picture: np.ndarray) -> None:
        height, width = picture.shape[:2]
        picture = cv2.copyMakeBorder(picture, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        if self._writer is None:
            codec, size = cv2.VideoWriter.fourcc(*"mp4v"), picture.shape[1::-1]
            self._writer = cv2.VideoWriter(
                _name(self._path), cv2.CAP_FFMPEG, codec, self._fps, size
            )
        # Before OpenCV 5, `write` returns None, and only `finish` notices a failure.
        if not self._writer.isOpened() or self._writer.write(picture) is False:
            raise self._failure()
        self._frames += 1

    def close(self) -> None:
        if self._writer is not None:
            self._writer.release()

    def finish(self) -> None:
        """Close the file, and check that it has every frame."""
        self.close()
        if _stored_frames(self._path) != self._frames:
            raise self._failure()

    def _failure(self) -> OSError:
        return OSError(errno.EIO, "OpenCV failed to write the video, as it does on a full disk")


def _name(path: Path) -> Any:
    """An absolute name, which FFmpeg cannot take for an address, as bytes if it is not Unicode."""
    name = os.path.abspath(path)
    return os.fsencode(name) if any("\udc80" <= one <= "\udcff" for one in name) else name


def _capture(path: Path) -> cv2.VideoCapture:
    try:
        return cv2.VideoCapture(_name(path), cv2.CAP_FFMPEG)
    except cv2.error:  # An older OpenCV takes no bytes for a name.
        return cv2.VideoCapture()


def _track_lengths(path: Path) -> list[float]:
    """The seconds of each track of an MKV or WebM, whose header has only the longest's."""
    with path.open("rb") as file:
        start = file.read(_TAG_BYTES)
        file.seek(max(path.stat().st_size - _TAG_BYTES, 0))
        tags = _TRACK_LENGTH.findall(start + file.read())
    return [3600 * int(hours) + 60 * int(minutes) + float(rest) for hours, minutes, rest in tags]


def _stored_frames(path: Path) -> int:
    """Count a file's packets of video, without decoding them."""
    capture = _capture(path)
    try:
        capture.set(cv2.CAP_PROP_FORMAT, -1)
        return sum(iter(capture.grab, False))
    finally:
        capture.release()
