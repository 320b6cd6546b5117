"""COCO: one JSON file with the images, the categories and the annotations of a split."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmext.registry import LABEL_FORMATS
from mmext.utils import UserError

from ..io.text import read_text
from ..messages import quote
from ..problems import Problem
from .base import WHOLE_NUMBER, BadObject, LabelFile, RawObject, check_name, parse_flag, stated_size
from .coco_shapes import annotation_corners
from .label_format import ImageObjects, LabelFormat
from .sample import FileSample

MAX_JSON_BYTES = 2**31
"""The largest COCO file; that of COCO's own training split is under a quarter of it."""

_LISTS = {"images[", "annotations[", "categories[", "licenses["}
_USUAL_NAME = re.compile(r"coco|instances|annotations|^(?:train|val|valid|test)\.", re.I)


@LABEL_FORMATS.register_module("coco")
class Coco(LabelFormat):
    """An object's tag is its category's name."""

    suffixes = (".json",)
    per_image = False
    fallback = True
    lists_classes = True
    label_folder = "annotations"
    keeps = ("difficulty", "crowd", "scores")

    def recognise(self, sample: FileSample) -> int:
        # An empty or unreadable export goes by its name, so that the reader says what is wrong.
        if not sample.start.strip("\0"):
            return bool(_USUAL_NAME.search(sample.path.name))
        return bool(_LISTS & sample.keys)

    def read(self, file: LabelFile) -> None:
        path = file.path
        try:
            lists = _load_lists(path)
            if "annotations" not in lists:
                message = f"{path}: there is no list of annotations, so no image has objects."
                file.problems.append(Problem("warning", message))
            _read_categories(file, lists["categories"])
            images = _read_images(file, lists["images"])
            _read_annotations(file, lists.get("annotations", []), images)
        except RecursionError:
            raise UserError(f"{path}: nested too deeply. Check that it is a COCO file.") from None

    def class_names(self, files: Callable[[], Sequence[LabelFile]]) -> Sequence[str]:
        return category_names(files())

    def encode(self, images: Sequence[ImageObjects], classes: Sequence[str], path: Path) -> str:
        entries, annotations = [], []
        for key, image in enumerate(images, start=1):
            width, height = map(int, image.size)
            entries.append(
                {"id": key, "file_name": image.path.name, "width": width, "height": height}
            )
            for index in range(len(image.corners)):
                ids = {"id": len(annotations) + 1, "image_id": key}
                annotations.append(ids | _annotation(image, index))
        categories = [{"id": key, "name": name} for key, name in enumerate(classes, start=1)]
        # pycocotools opens a file in the locale's encoding, so the text stays ASCII.
        return json.dumps(
            {"info": {}, "images": entries, "categories": categories, "annotations": annotations}
        )


def _annotation(image: ImageObjects, index: int) -> dict[str, Any]:
    corners = image.corners[index].astype(np.float64).round(2)
    low, high = corners.min(axis=0), corners.max(axis=0)
    (ax, ay), (bx, by) = corners[2:] - corners[:2]
    entry = {
        "category_id": int(image.class_ids[index]) + 1,
        "segmentation": [corners.ravel().tolist()],
        "bbox": [*low.tolist(), *(high - low).round(2).tolist()],
        "area": round(float(abs(ax * by - ay * bx)) / 2, 2),
        "iscrowd": int(image.crowd is not None and image.crowd[index]),
    }
    if image.difficulty[index]:
        entry["difficult"] = int(image.difficulty[index])
    if image.scores is not None:
        entry["score"] = round(float(image.scores[index]), 6)
    return entry


def _load_lists(path: Path) -> dict[str, list[Any]]:
    """Return the lists in the file's outermost object, by key."""
    try:
        content = json.loads(read_text(path, MAX_JSON_BYTES), object_pairs_hook=_checked_dict)
    except ValueError as error:
        raise UserError(f"{path}: broken JSON ({error}). Correct it, or export it again.") from None
    items = content.items() if isinstance(content, dict) else ()
    lists = {key: value for key, value in items if isinstance(value, list)}
    if missing := [key for key in ("images", "categories") if key not in lists]:
        raise UserError(
            f"{path}: not a COCO file, as it has no list of {' or '.join(missing)}. Export the "
            "labels as COCO JSON."
        )
    return lists


def _checked_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # Of two lists of annotations, json would keep the last and say nothing.
    result = dict(pairs)
    if len(result) < len(pairs) and "images" in result:
        raise ValueError("a key of the outermost object is there twice")
    return result


def _field(entry: Any, key: str) -> str:
    """Return a name or an id as text, so that 7, 7.0 and "7" are one id."""
    value = entry.get(key) if isinstance(entry, dict) else None
    text = str(value).strip() if isinstance(value, str | int | float) else ""
    # JSON can spell half of a surrogate pair, which cannot be printed or stored.
    if not text or not (text.isascii() or text.encode(errors="replace").decode() == text):
        raise BadObject(f"{key} is missing or is not plain text or a number. Correct it")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else text


def _read_categories(file: LabelFile, entries: list[Any]) -> None:
    for position, entry in enumerate(entries, start=1):
        with file.at(f"category {position}"):
            key, name = _field(entry, "id"), " ".join(_field(entry, "name").split())
            check_name(name)
            if file.categories.setdefault(key, name) != name:
                raise BadObject(f"the id {quote(key)} is used twice. Give each category its own")
            if isinstance(group := entry.get("supercategory"), str) and group != name:
                file.notes.setdefault("groups", set()).add(group)


def _read_images(file: LabelFile, entries: list[Any]) -> dict[str, LabelFile]:
    by_id: dict[str, LabelFile] = {}
    for position, entry in enumerate(entries, start=1):
        with file.at(f"image {position}"):
            key, name = _field(entry, "id"), _field(entry, "file_name")
            if key in by_id or name in file.images:
                raise BadObject(
                    f"the id {quote(key)} or the file_name {quote(name)} is used twice. List each "
                    "image once, with an id of its own"
                )
            size = stated_size(entry.get("width"), entry.get("height"))
            by_id[key] = file.images[name] = LabelFile(
                file.path, stated_size=size, unit="annotation"
            )
    return by_id


def _read_annotations(file: LabelFile, entries: list[Any], images: dict[str, LabelFile]) -> None:
    upright = []
    for position, entry in enumerate(entries, start=1):
        key = entry.get("id") if isinstance(entry, dict) else None
        place = f"annotation {position}" + (f" (id {key})" if type(key) is int else "")
        with file.at(place):
            image, category = _field(entry, "image_id"), _field(entry, "category_id")
            if image not in images:
                raise BadObject(f"no image has the id {quote(image)}. Add it, or correct image_id")
            if category not in file.categories:
                raise BadObject(
                    f"no category has the id {quote(category)}. Add it, or correct category_id"
                )
            corners, has_angle = annotation_corners(entry)
            crowd, ignore, difficulty = (
                parse_flag(str(entry.get(name) or 0), name)
                for name in ("iscrowd", "ignore", "difficult")
            )
            tag = (file.categories[category],)
            images[image].objects.append(
                RawObject(corners, tag, position, difficulty, crowd + ignore > 0)
            )
            if not has_angle:
                upright.append(place)
    if upright:
        file.report(
            upright[0],
            f"{len(upright)} annotation(s) have only a bbox and count as upright, starting with "
            "this one. Give each turned object a polygon in segmentation",
            "warning",
        )


def category_names(files: Sequence[LabelFile]) -> list[str]:
    """Return the categories of all splits in the order of their ids.

    A category that only groups others and has no objects, as Roboflow adds one, is no class.
    """
    used = {one.tag[0] for file in files for one in file.all_objects()}
    only_groups = {name for file in files for name in file.notes.get("groups", ())} - used
    found = {
        (int(key) if WHOLE_NUMBER.fullmatch(key) and key.isdecimal() else float("inf"), name)
        for file in files
        for key, name in file.categories.items()
        if name not in only_groups
    }
    return [name for _, name in sorted(found)]
