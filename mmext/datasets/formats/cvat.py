"""CVAT 1.1: one XML file, with shapes by ``<image>``, or for a video by ``<track>``."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import filterfalse
from pathlib import Path

from mmext.registry import LABEL_FORMATS
from mmext.utils import UserError
from mmext.utils.text import format_names

from ..discovery.splits import split_word
from ..io.folders import IMAGE_SUFFIXES, list_folder
from ..messages import quote
from .base import (
    WHOLE_NUMBER,
    BadObject,
    LabelFile,
    RawObject,
    box_corners,
    check_name,
    parse_coordinate,
    parse_flag,
    stated_size,
)
from .label_format import LabelFormat
from .masks import run_length_points
from .sample import FileSample
from .xml_elements import Element, child_text, parse_points, read_xml

MAX_XML_BYTES = 2**29

_START = re.compile(r"<annotations\b[^>]*>.*?<(?:version|meta|image|track)\b", re.S)
_FRAME = re.compile(r"frame_\d{6,}")
_NO_BOX = ("polyline", "points", "cuboid", "skeleton")


@LABEL_FORMATS.register_module("cvat")
class Cvat(LabelFormat):
    """A tag is the label. An image's key is its name, behind its subset in a project's export."""

    suffixes = (".xml",)
    per_image = False
    lists_classes = True

    def recognise(self, sample: FileSample) -> int:
        start = sample.start.find("<annotations")
        return start >= 0 and bool(_START.match(sample.start, start))

    def read(self, file: LabelFile) -> None:
        root = read_xml(file.path, MAX_XML_BYTES)
        if root is None or root.tag != "annotations":
            raise UserError(
                f"{file.path}: not a CVAT file, as it does not begin with <annotations>. Export "
                "the labels as 'CVAT for images 1.1'."
            )
        for label in root.iterfind("meta//labels/label"):
            with file.at(label.sourceline):
                # A skeleton's joints are labels too, with a parent.
                if child_text(label, "type") not in (*_NO_BOX, "tag"):
                    _declare(file, child_text(label, "name"))
        for image in root.iterchildren("image"):
            with file.at(image.sourceline):
                _read_image(file, image)
        subsets = _subsets(file)
        if any(map(split_word, subsets)) and (rest := sorted(filterfalse(split_word, subsets))):
            cause = (
                f"the subset(s) {format_names(rest)} are in no split. To use their images, assign "
                "their tasks to Train or Validation in CVAT"
            )
            file.report(root.sourceline, cause, "warning")
        tracks = list(root.iterchildren("track"))
        if len({track.get("task_id") for track in tracks}) > 1:
            raise UserError(
                f"{file.path}: the tracks are of several tasks, whose frames cannot be told apart. "
                "Export the project as 'CVAT for images 1.1'."
            )
        if tracks:
            width, height = (root.findtext(f"meta//original_size/{s}") for s in ("width", "height"))
            file.stated_size = stated_size(width, height)
            file.notes["is_video"] = True
        for track in tracks:
            _read_track(file, track)

    def listed_images(self, file: LabelFile, folder: Path) -> dict[str, LabelFile]:
        if file.notes.get("is_video"):
            # No track names a frame without objects.
            frames = (path.stem for path in list_folder(folder, "image"))
            for name in filter(_FRAME.fullmatch, frames):
                file.image(name)
        # A project's export has one file, and a folder of images for each subset.
        subsets = _subsets(file)
        for name in reversed(folder.parts[-3:]):
            if own := {one for one in subsets if _role(one) == _role(name)}:
                own = {name} & own or own
                return {
                    key: one for key, one in file.images.items() if one.notes.get("subset") in own
                }
        splits = sorted(filter(split_word, subsets))
        if len(set(map(split_word, splits))) > 1 and not (folder / splits[0]).is_dir():
            raise UserError(
                f"{file.path} has the subsets {format_names(splits)}, but their images share "
                f"{folder}. Put each subset's in a subfolder of its name, as CVAT exports them."
            )
        return file.images

    def image_names(self, name: str) -> Iterable[str]:
        # A video's frames are listed without a suffix.
        yield name
        yield from (name + suffix for suffix in sorted(IMAGE_SUFFIXES))

    def class_names(self, files: Callable[[], Sequence[LabelFile]]) -> Sequence[str]:
        return [name for file in files() for name in file.categories]


def _subsets(file: LabelFile) -> set[str]:
    return {subset for one in file.images.values() if (subset := one.notes.get("subset"))}


def _role(name: str) -> str:
    return split_word(name) or name


def _declare(file: LabelFile, name: str) -> None:
    if name not in file.categories:
        check_name(name)
        file.categories[name] = name


def _read_image(file: LabelFile, image: Element) -> None:
    name, subset = image.get("name"), image.get("subset")
    key = f"{subset}/{name}" if subset else name
    if not name or key in file.images:
        raise BadObject("the image has no name, or another has the same. Give it its file's name")
    size = stated_size(image.get("width"), image.get("height"))
    file.images[key] = LabelFile(file.path, stated_size=size, notes={"subset": subset})
    _refuse_text(image)
    for shape in image:
        with file.at(shape.sourceline):
            _read_shape(file, shape, shape.get("label", ""), file.images[key])


def _read_track(file: LabelFile, track: Element) -> None:
    """CVAT exports a shape for every frame, those between key frames too."""
    with file.at(track.sourceline):
        _refuse_text(track)
    for shape in track:
        with file.at(shape.sourceline):
            if shape.tag == "attribute" or parse_flag(shape.get("outside", ""), "outside"):
                continue
            if not (frame := WHOLE_NUMBER.fullmatch(shape.get("frame", ""))):
                raise BadObject(f"<{shape.tag[:80]}> has no frame number. Add it")
            image = file.image(f"frame_{int(frame[1]):06d}")
            image.stated_size = file.stated_size
            _read_shape(file, shape, track.get("label", ""), image)


def _refuse_text(parent: Element) -> None:
    """A shape that has lost its ``<`` is still well-formed XML."""
    if text := "".join([parent.text or "", *(shape.tail or "" for shape in parent)]).strip():
        raise BadObject(f"{quote(text)} is not a shape. Correct it, or delete it")


def _read_shape(file: LabelFile, shape: Element, label: str, image: LabelFile) -> None:
    if shape.tag in _NO_BOX:
        image.leave_out(shape.sourceline, shape.tag)
    elif shape.tag != "tag":
        outline, name = _outline(shape), " ".join(label.split())
        if not name:
            raise BadObject(f"<{shape.tag}> has no label. Give it its class")
        _declare(file, name)
        marks = (one.text or "" for one in shape if one.get("name", "").lower() == "difficult")
        difficulty = parse_flag(next(marks, "").strip(), "difficult")
        image.objects.append(RawObject(outline, (name,), shape.sourceline, difficulty))


def _outline(shape: Element) -> list[float]:
    def values(*names: str) -> list[float]:
        return [parse_coordinate(shape.get(name, ""), name) for name in names]

    angle = math.radians(parse_coordinate(shape.get("rotation", "0"), "rotation"))
    if shape.tag == "box":
        left, top, right, bottom = values("xtl", "ytl", "xbr", "ybr")
        return box_corners(
            (left + right) / 2, (top + bottom) / 2, right - left, bottom - top, angle
        )
    if shape.tag == "ellipse":
        x, y, x_radius, y_radius = values("cx", "cy", "rx", "ry")
        return box_corners(x, y, 2 * abs(x_radius), 2 * abs(y_radius), angle)
    if shape.tag == "polygon":
        return parse_points(shape.get("points", "").strip("; ").split(";"), "points")
    if shape.tag == "mask":
        runs = [WHOLE_NUMBER.fullmatch(run.strip()) for run in shape.get("rle", "").split(",")]
        counts = [run and int(run[1]) for run in runs]
        points = run_length_points(counts, values("width", "height"))
        return (points + values("left", "top")).ravel().tolist()
    raise BadObject(f"{quote(shape.tag)} is not one of CVAT's shapes. Correct it, or delete it")
