"""Label Studio's JSON and JSON-MIN: a list of tasks, with regions in percent of the image."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

from mmext.registry import LABEL_FORMATS
from mmext.utils import UserError

from ..io.folders import IMAGE_SUFFIXES, list_folder
from ..io.images import image_size
from .base import BadObject, LabelFile, RawObject, polygon, stated_size
from .json_values import class_field, flat_points, numbers, read_json, text_field
from .label_format import LabelFormat
from .sample import FileSample

Outline = Callable[[float, float], list[float]]
"""Gives a region's points in pixels, from the width and the height of one percent of its image."""

_FULL = {"annotations[", "completions["}
_MINIMAL = {"annotation_id", "rectanglelabels[", "polygonlabels[", "ellipselabels["}
_GEOMETRY = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points")
_NO_BOX = {"keypointlabels": "key point", "rle": "brush", "vertices": "vector"}
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-(?:[0-9a-f]{4}-[0-9a-f-]{22}-)?")


@LABEL_FORMATS.register_module("label-studio")
class LabelStudio(LabelFormat):
    """A tag is a region's labels. Its corners wait for :meth:`to_pixels`, which has the size."""

    suffixes = (".json",)
    per_image = False

    def recognise(self, sample: FileSample) -> int:
        is_full = _FULL & sample.keys and {"data{", "result["} & sample.keys
        return sample.start.lstrip().startswith("[") and bool(is_full or _MINIMAL & sample.keys)

    def read(self, file: LabelFile) -> None:
        tasks = read_json(file.path)
        if not isinstance(tasks, list) or not all(isinstance(task, dict) for task in tasks):
            raise UserError(
                f"{file.path}: not an export of Label Studio, as it is no list of tasks. Export "
                "the project as JSON."
            )
        # JSON-MIN lists a task once for each of its annotations.
        found: dict[str, list[tuple[int, dict[str, Any]]]] = {}
        for position, task in enumerate(tasks, start=1):
            with file.at(f"task {position}"):
                for annotation in _annotations(task):
                    found.setdefault(_image_name(task, annotation), []).append(
                        (position, annotation)
                    )
        doubtful = []
        for name, annotations in found.items():
            marked = [one for one in annotations if one[1].get("ground_truth")] or annotations
            position, annotation = max(reversed(marked), key=lambda one: _date(one[1]))
            doubtful += [position] * (len(marked) > 1)
            image = LabelFile(file.path, unit=f"task {position}, region", notes={"outlines": []})
            file.images[name] = image
            with file.at(f"task {position}"):
                _read_regions(image, list(_regions(annotation)))
        if doubtful:
            file.report(
                f"task {doubtful[0]}",
                f"{len(doubtful)} image(s) have several annotations, starting with this one, and "
                "only the newest is read. To choose another, mark it as the ground truth",
                "warning",
            )

    def listed_images(self, file: LabelFile, folder: Path) -> dict[str, LabelFile]:
        # An upload gets a random prefix and underscores for its spaces, and loses other signs.
        names = {path.name for path in list_folder(folder, "image", recursive=True)}
        originals = defaultdict(list)
        for name in names:
            originals[re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))].append(name)
        listed = {}
        for key, image in file.images.items():
            name = PureWindowsPath(key).name
            plain = _UPLOAD_PREFIX.sub("", name)
            found = originals[plain] if names.isdisjoint([name, plain]) else []
            listed[found[0] if len(found) == 1 and found[0] not in listed else key] = image
        return listed

    def image_names(self, name: str) -> Iterable[str]:
        parts = name.split("/")
        ends = ("/".join(parts[n:]) for n in range(len(parts)))
        return [*ends, _UPLOAD_PREFIX.sub("", PureWindowsPath(name).name)]

    def to_pixels(self, file: LabelFile, image: Path) -> None:
        file.in_pixels = True
        if not file.objects:
            return
        width, height = image_size(image)
        pairs = zip(file.objects, file.notes["outlines"], strict=True)
        file.objects = [one._replace(corners=at(width / 100, height / 100)) for one, at in pairs]
        # Percentages hold for a resized image, but not for one of another shape.
        stated = file.stated_size or (width, height)
        if min(stated) == 1 or math.isclose(stated[0] * height, stated[1] * width, rel_tol=0.01):
            file.stated_size = None


def _annotations(task: dict[str, Any]) -> list[dict[str, Any]]:
    """Return those that were submitted. A task without one is not labelled yet."""
    if not isinstance(task.get("data"), dict):
        return [task] if task.get("annotation_id") or any(_regions(task)) else []
    listed = task.get("annotations", task.get("completions"))
    if not isinstance(listed, list) or not all(
        isinstance(one, dict) and isinstance(one.get("result"), list) for one in listed
    ):
        raise BadObject("there is no list of annotations, each with a result. Export it again")
    return [one for one in listed if not (one.get("was_cancelled") or one.get("skipped"))]


def _date(annotation: dict[str, Any]) -> str:
    return str(annotation.get("updated_at") or annotation.get("created_at") or "")


def _image_name(task: dict[str, Any], annotation: dict[str, Any]) -> str:
    """Return the path in the task's URL, whose key the project's own config chooses."""
    data = task["data"] if isinstance(task.get("data"), dict) else task
    views = {str(region["to_name"]) for region in _regions(annotation) if "to_name" in region}
    if len(views) > 1:
        raise BadObject("the regions are on several images. Label each image in a task of its own")
    for key in sorted(data, key=lambda key: (key not in views, key != "image")):
        if isinstance(data[key], str) and data[key].strip():
            place, _, query = text_field(data, key).partition("?")
            # Local storage gives /data/local-files/?d=PATH.
            name = unquote(query[2:] if query.startswith("d=") else place)
            if PureWindowsPath(name).suffix.lower() in IMAGE_SUFFIXES:
                return name
    raise BadObject("the task names no image file. Give it one, or delete the task")


def _regions(annotation: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield each result that has a place in the image, with its value's keys beside its own."""
    if isinstance(annotation.get("result"), list):
        results = annotation["result"]
    else:
        results = [one for value in annotation.values() if type(value) is list for one in value]
    for one in filter(lambda one: isinstance(one, dict), results):
        region = one | one["value"] if isinstance(one.get("value"), dict) else one
        # A span of text or sound has labels too.
        is_labelled = _labels_key(region) and "start" not in region
        is_shape = str(one.get("type")).lower().startswith(("rectangle", "polygon", "ellipse"))
        if is_labelled or is_shape or not region.keys().isdisjoint((*_GEOMETRY, *_NO_BOX)):
            yield region


def _labels_key(region: dict[str, Any]) -> str | None:
    return next((key for key in region if key.endswith("labels") and region[key]), None)


def _read_regions(image: LabelFile, regions: list[dict[str, Any]]) -> None:
    # Each control that describes a region, such as a text field, repeats its geometry.
    places: dict[str, list[tuple[int, dict[str, Any]]]] = {}
    for position, region in enumerate(regions, start=1):
        place = repr([region.get(key) for key in (*_GEOMETRY, "rle")])
        places.setdefault(place, []).append((position, region))
    for twins in places.values():
        labelled = [one for one in twins if _labels_key(one[1])]
        chosen = [one for one in twins if one[1].get("choices")] or twins
        for position, region in labelled or chosen[:1]:
            with image.at(position):
                _read_region(image, position, region)


def _read_region(image: LabelFile, position: int, region: dict[str, Any]) -> None:
    if kind := next((name for key, name in _NO_BOX.items() if key in region), None):
        image.leave_out(position, kind)
        return
    outline, names = _outline(region), region.get(_labels_key(region) or "choices")
    if not isinstance(names, list) or not names:
        raise BadObject("the region has no label. Give it its class, or delete it")
    tag = tuple(class_field({"the label": name}, "the label") for name in names)
    image.stated_size = stated_size(region.get("original_width"), region.get("original_height"))
    image.objects.append(RawObject((), tag, position))
    image.notes["outlines"].append(outline)


def _outline(region: dict[str, Any]) -> Outline:
    if "points" in region:
        points = polygon(flat_points(region["points"], "points"), "points")
        return lambda *steps: [value * steps[n % 2] for n, value in enumerate(points)]
    is_ellipse = "radiusX" in region
    keys = ("x", "y", *(("radiusX", "radiusY") if is_ellipse else ("width", "height")))
    x, y, width, height = (numbers([region.get(key)], key)[0] for key in keys)
    angle = math.radians(numbers([region.get("rotation") or 0], "rotation")[0])
    turn = complex(math.cos(angle), math.sin(angle))
    # An ellipse turns about its centre, and a rectangle about its first corner.
    low = -1 if is_ellipse else 0

    def corners(x_step: float, y_step: float) -> list[float]:
        points = (
            complex(x * x_step, y * y_step)
            + turn * complex(u * width * x_step, v * height * y_step)
            for u, v in ((low, low), (1, low), (1, 1), (low, 1))
        )
        return [value for point in points for value in (point.real, point.imag)]

    return corners
