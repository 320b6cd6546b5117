"""The folder that ``mmext detect`` writes."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mmext import __version__
from mmext.datasets.formats.label_format import ImageObjects
from mmext.datasets.formats.registry import get_format
from mmext.datasets.formats.writing import LabelWriter
from mmext.datasets.io.georeference import NotGeoreferenced, read_georeference
from mmext.datasets.io.image_files import write_image, writing_to
from mmext.datasets.io.tile_reader import UnreadableImage
from mmext.evaluation import write_submission
from mmext.evaluation.submission import submission_names
from mmext.utils import UserError, atomic_write
from mmext.utils.files import make_writable_folder
from mmext.utils.text import format_names, printable

from .detect_result import DetectResult, ImageResult, VideoResult
from .results import image_json
from .video import is_video

FORMAT_VERSION = 1
_FORMAT = "mmext-detections"
# A line for each label file and picture that was written. The number is the format's version.
_CHECKSUMS = ".checksums-1"
# The index is written anew between images, as long as that takes at most this share of the time.
_INDEX_TIME_SHARE = 0.02
_ON_MAP = "geojson"


class DetectionFolder:
    """The output folder. It replaces the files of an earlier run, and no others.

    Labels go to a subfolder for each format: DOTA, ``format``, and GeoJSON for images on the map.
    """

    def __init__(self, path: Path, format: str | None = None) -> None:
        self.path = path
        self._formats = {
            get_format(name, to_write=True).name: name for name in ("dota", format or "dota")
        }
        self._writers = self._label_writers(())
        self._pictures, self._labels = path / "pictures", path / "dota"
        self._tasks, self._videos = path / "Task1", path / "videos"
        # So that a run which was stopped never replaces the results of a whole video.
        self._interrupted = self._videos / "interrupted"
        self._index, self._earlier = path / "detections.json", path / "detections.earlier.json"
        self._index_due = 0.0

    def check_overwrites(self, inputs: Sequence[Path], names: Sequence[str]) -> None:
        """Raise :class:`UserError` if results of these names could replace a file of the user's."""
        videos = [name for file, name in zip(inputs, names, strict=True) if is_video(file)]
        names = [name for file, name in zip(inputs, names, strict=True) if not is_video(file)]
        folders = [self._pictures, self._labels, self._tasks]
        folders += [self._videos, self._interrupted] if videos else []
        for file in inputs:
            # Neither a symbolic link nor its target may be replaced.
            for parent in (file.parent, Path(os.path.realpath(file)).parent):
                if any(_same_file(parent, folder) for folder in folders):
                    raise UserError(
                        f"{file} is in a folder that the results would be written to. "
                        "Name another with --out."
                    )
        taken = [place for place in (self._index, *folders) if os.path.lexists(place)]
        if taken and not _is_output_folder(self.path):
            raise UserError(
                f"{taken[0]} is in the way, and mmext detect did not write it. "
                "Name another folder with --out."
            )
        with writing_to(self.path):
            record = self.path / _CHECKSUMS
            ours = set(record.read_bytes().split()) if record.exists() else set()
            files = [file for writer in self._writers.values() for file in writer.paths(names)]
            for folder in self._videos, self._interrupted:
                files += [file for name in videos for file in _video_files(folder, name)]
            present = filter(Path.exists, [*files, *map(self._picture_file, names)])
            changed = [printable(str(f)) for f in present if _checksum(f.name, f) not in ours]
        if changed:
            raise UserError(
                f"{len(changed)} file(s) were edited or added since mmext detect wrote here, and "
                f"would be replaced: {format_names(changed)}. Move them, or name another folder "
                "with --out."
            )

    def create(self, result: DetectResult, settings: dict[str, Any]) -> None:
        """Make the folder, and mark it so that a run that is killed can be repeated."""
        make_writable_folder(self.path, "the output folder", "--out")
        self._writers = self._label_writers(result.classes)
        if not self._index.exists():
            with writing_to(self.path):
                self._write_index(result, {**settings, "complete": False})

    def supersede(self, result: DetectResult, settings: dict[str, Any]) -> None:
        """Before the first image is added: no earlier result may pass for this one from now on."""
        with writing_to(self.path):
            if _index_has(self._index, b'"complete": true'):
                with atomic_write(self._earlier) as partial:
                    shutil.copyfile(self._index, partial)
            self._write_index(result, {**settings, "complete": False})
            for name in submission_names(result.classes):
                (self._tasks / name).unlink(missing_ok=True)

    def save_progress(self, result: DetectResult, settings: dict[str, Any]) -> None:
        """Keep the scores so far from a kill or a full disk, if that is cheap enough by now."""
        if (start := time.monotonic()) >= self._index_due:
            with writing_to(self.path):
                self._write_index(result, {**settings, "complete": False})
            self._index_due = start + (time.monotonic() - start) / _INDEX_TIME_SHARE

    def is_on_map(self, image: Path) -> tuple[bool, str]:
        """Return whether an image gets GeoJSON, and a note for the log if it falls just short.

        Raises:
            UnreadableImage: It gets none, though that format was asked for.
        """
        try:
            read_georeference(image)
        except UserError as error:
            if _ON_MAP in self._formats:
                raise UnreadableImage(str(error)) from None
            return False, "" if isinstance(error, NotGeoreferenced) else f". No GeoJSON: {error}"
        return True, ""

    def add(self, result: ImageResult, picture: np.ndarray | None, on_map: bool) -> None:
        """Write one image's labels and picture, and its GeoJSON if it is ``on_map``."""
        found = result.detections
        about = (result.path, result.name, result.size)
        ordinary = np.zeros_like(found.labels)
        objects = ImageObjects(
            *about, result.corners, found.labels, ordinary, found.scores, headed=found.headed
        )
        with writing_to(self.path):
            for name, writer in self._writers.items():
                if on_map or name in self._formats:
                    writer.add(objects)
            if picture is not None:
                with self._write_with_checksum(self._picture_file(result.name)) as partial:
                    write_image(partial, picture)

    def add_video(self, result: VideoResult, files: Sequence[Path]) -> None:
        """Move a video's finished files to their places."""
        folder = self._interrupted if result.interrupted else self._videos
        with writing_to(self.path):
            for file in _video_files(self._interrupted, result.name):
                file.unlink(missing_ok=True)
            with suppress(OSError):  # It is not there, or holds another video's.
                self._interrupted.rmdir()
            for file in files:
                with self._write_with_checksum(folder / f"{result.name}{file.suffix}") as partial:
                    shutil.move(file, partial)

    def finish(self, result: DetectResult, settings: dict[str, Any], *, complete: bool) -> None:
        """Write the files that cover all images. The index, which vouches for them, is last."""
        named = [(image.name, image.detections) for image in result.images]
        with writing_to(self.path):
            for writer in self._writers.values():
                writer.finish()
            if result.images or not result.videos:
                write_submission(self._tasks, named, result.classes)
            self._write_index(result, {**settings, "complete": complete})
            if complete:
                self._earlier.unlink(missing_ok=True)

    def _label_writers(self, classes: Sequence[str]) -> dict[str, LabelWriter]:
        write = self._write_with_checksum
        return {
            name: LabelWriter(format, self.path / name, classes, write=write)
            for name, format in {_ON_MAP: _ON_MAP, **self._formats}.items()
        }

    def _picture_file(self, name: str) -> Path:
        return self._pictures / f"{name}.jpg"

    @contextmanager
    def _write_with_checksum(self, file: Path) -> Iterator[Path]:
        """Record the checksum before the rename, so that a killed run leaves no file unlisted."""
        with atomic_write(file) as partial:
            yield partial
            with (self.path / _CHECKSUMS).open("ab") as record:
                record.write(b"\n" + _checksum(file.name, partial))

    def _write_index(self, result: DetectResult, settings: dict[str, Any]) -> None:
        document = {
            "format": _FORMAT,
            "version": FORMAT_VERSION,
            "mmext": __version__,
            **settings,
            "classes": result.classes,
            "skipped": [{"path": str(p), "error": error} for p, error in result.skipped.items()],
            **({"videos": list(map(_video_json, result.videos))} if result.videos else {}),
            "images": result.images,
        }
        with atomic_write(self._index) as partial, partial.open("w", encoding="ascii") as file:
            # `default` converts one image at a time: a million objects take a gigabyte as dicts.
            json.dump(document, file, default=_image_json)


def _is_output_folder(folder: Path) -> bool:
    """Whether ``mmext detect`` has written to this folder."""
    return _index_has(folder / "detections.json", f'"{_FORMAT}"'.encode(), within=64)


def _index_has(index: Path, text: bytes, within: int = 1 << 16) -> bool:
    """Look at the head of an index, which has its settings. The rest can take gigabytes."""
    try:
        with index.open("rb") as file:
            return text in file.read(within)
    except OSError:
        return False


def is_picture_folder(folder: Path) -> bool:
    """Whether a folder holds an earlier run's pictures, which must not be taken for input."""
    return folder.name == "pictures" and _is_output_folder(folder.parent)


def _checksum(name: str, file: Path) -> bytes:
    digest = hashlib.sha256(os.fsencode(f"{name}/"))
    with file.open("rb") as content:
        while block := content.read(1 << 18):  # A video need not fit in memory.
            digest.update(block)
    return digest.hexdigest().encode()


def _video_files(folder: Path, name: str) -> list[Path]:
    return [folder / f"{name}{suffix}" for suffix in (".jsonl", ".mp4")]


def _video_json(video: VideoResult) -> dict[str, Any]:
    about = {"path": str(video.path), "name": video.name, "fps": video.fps}
    return {**about, "width": video.size[0], "height": video.size[1], **video.ending}


def _image_json(image: ImageResult) -> dict[str, Any]:
    about = {"path": str(image.path), "name": image.name, "tiles": image.tiles}
    return {**about, **image_json(image.detections)}


def _same_file(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:
        return False
