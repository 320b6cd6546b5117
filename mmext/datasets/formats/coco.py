"""COCO: one JSON file with the images, the categories and the annotations of a split."""

import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmext.registry import LABEL_FORMATS
from mmext.utils import UserError

from ..messages import quote
from ..problems import Problem
from .base import WHOLE_NUMBER, BadObject, LabelFile, RawObject, check_name, parse_flag, stated_size
from .coco_shapes import annotation_corners
from .json_values import class_field, read_json, text_field
from .label_format import ImageObjects, LabelFormat
from .sample import FileSample

_LISTS = {"images[", "annotations[", "licenses["}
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
        if '"mmext-detections"' in sample.start[:64]:
            return False
        # Label Studio's notes.json has only categories. A COCO file may begin with very many.
        return bool(_LISTS & sample.keys) or ("categories[" in sample.keys and sample.is_cut)

    def read(self, file: LabelFile) -> None:
        lists = _load_lists(file.path)
        if "annotations" not in lists:
            message = f"{file.path}: there is no list of annotations, so no image has objects."
            file.problems.append(Problem("warning", message))
        read_categories(file, lists["categories"])
        images = _read_images(file, lists["images"])
        _read_annotations(file, lists.get("annotations", []), images, isinstance(self, Detectron2))

    def class_names(self, files: Callable[[], Sequence[LabelFile]]) -> Sequence[str]:
        return category_names(files())

    def encode(self, images: Sequence[ImageObjects], classes: Sequence[str], path: Path) -> str:
        entries = []
        annotations: list[dict[str, Any]] = []
        paths = [os.path.abspath(image.path) for image in images]
        root = os.path.commonpath(list(map(os.path.dirname, paths))) if paths else ""
        for key, image in enumerate(images, start=1):
            name = Path(paths[key - 1]).relative_to(root).as_posix()
            width, height = map(int, image.size)
            entries.append({"id": key, "file_name": name, "width": width, "height": height})
            for index in range(len(image.corners)):
                ids = {"id": len(annotations) + 1, "image_id": key}
                annotations.append(ids | _annotation(image, index))
        categories = [{"id": key, "name": name} for key, name in enumerate(classes, start=1)]
        # pycocotools opens a file in the locale's encoding, so the text stays ASCII.
        return json.dumps(
            {"info": {}, "images": entries, "categories": categories, "annotations": annotations}
        )


@LABEL_FORMATS.register_module("detectron2")
class Detectron2(Coco):
    """COCO whose boxes of five numbers are Detectron2's, whose own exporter does not say so."""

    name = "coco"
    encode = LabelFormat.encode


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
    content = read_json(path)
    items = content.items() if isinstance(content, dict) else ()
    lists = {key: value for key, value in items if isinstance(value, list)}
    if missing := [key for key in ("images", "categories") if key not in lists]:
        raise UserError(
            f"{path}: not a COCO file, as it has no list of {' or '.join(missing)}. Export the "
            "labels as COCO JSON."
        )
    return lists


def read_categories(file: LabelFile, entries: list[Any]) -> None:
    """Fill in the file's ``categories``."""
    for position, entry in enumerate(entries, start=1):
        with file.at(f"category {position}"):
            key, name = text_field(entry, "id"), class_field(entry, "name")
            check_name(name)
            if file.categories.setdefault(key, name) != name:
                raise BadObject(f"the id {quote(key)} is used twice. Give each category its own")
            if isinstance(group := entry.get("supercategory"), str) and group != name:
                file.notes.setdefault("groups", set()).add(group)


def category_of(file: LabelFile, entry: Any, key: str = "category_id") -> str:
    """Return the name of an annotation's category."""
    category = text_field(entry, key)
    if category not in file.categories:
        raise BadObject(f"no category has the id {quote(category)}. Add it, or correct {key}")
    return file.categories[category]


def _read_images(file: LabelFile, entries: list[Any]) -> dict[str, LabelFile]:
    by_id: dict[str, LabelFile] = {}
    for position, entry in enumerate(entries, start=1):
        with file.at(f"image {position}"):
            key, name = text_field(entry, "id"), text_field(entry, "file_name")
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


def _read_annotations(
    file: LabelFile, entries: list[Any], images: dict[str, LabelFile], detectron2: bool
) -> None:
    upright, crowded_masks, is_cvat = [], [], False
    for position, entry in enumerate(entries, start=1):
        key = entry.get("id") if isinstance(entry, dict) else None
        place = f"annotation {position}" + (f" (id {key})" if type(key) is int else "")
        with file.at(place):
            image = text_field(entry, "image_id")
            if image not in images:
                raise BadObject(f"no image has the id {quote(image)}. Add it, or correct image_id")
            tag = (category_of(file, entry),)
            corners, has_angle = annotation_corners(entry, detectron2)
            crowd, ignore, difficulty = (
                parse_flag(str(entry.get(name) or 0), name)
                for name in ("iscrowd", "ignore", "difficult")
            )
            images[image].objects.append(
                RawObject(corners, tag, position, difficulty, crowd + ignore > 0)
            )
            if not has_angle:
                upright.append(place)
            if crowd and isinstance(entry.get("segmentation"), dict):
                crowded_masks.append(place)
                is_cvat |= isinstance(entry.get("attributes"), dict)
    # In COCO itself, one annotation in a hundred is a crowd.
    if is_cvat or 2 * len(crowded_masks) > len(entries):
        file.report(
            crowded_masks[0],
            f"{len(crowded_masks)} mask(s) have iscrowd 1, starting with this one, so none of them "
            "is trained on or scored. CVAT marks every mask so. If they are single objects, export "
            "them as 'CVAT for images 1.1', or set iscrowd to 0",
            "warning",
        )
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
