"""LabelMe and X-AnyLabeling: a JSON file per image, with a list of ``shapes``."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmext.registry import LABEL_FORMATS
from mmext.utils import UserError

from ..messages import quote
from .base import BadObject, LabelFile, RawObject, parse_flag, polygon, stated_size, upright_corners
from .json_values import class_field, flat_points, read_json
from .label_format import ImageObjects, LabelFormat
from .masks import png_mask_outline
from .sample import FileSample

_FOUR_CORNERS = ("rotation", "oriented_rectangle", "quadrilateral", "ellipse")
_NO_BOX = ("point", "points", "line", "linestrip", "cuboid")
_ONLY_X_ANYLABELING = {"difficult", "direction", "kie_linking", "checked"}
# X-AnyLabeling warns of a file without a version. It has kept this layout since that release.
_VERSION = "2.4.0"


@LABEL_FORMATS.register_module("labelme")
class LabelMe(LabelFormat):
    """A tag is the shape's label. Polygons of one label and ``group_id`` are one object's parts."""

    suffixes = (".json",)
    label_folder = None
    reserved_names = ("__ignore__", "_background_")

    def recognise(self, sample: FileSample) -> int:
        return _has_shapes(sample) and not _ONLY_X_ANYLABELING & sample.keys

    def read(self, file: LabelFile) -> None:
        content = read_json(file.path)
        if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
            raise UserError(
                f"{file.path}: not a file of LabelMe or X-AnyLabeling, as it has no list of "
                "shapes. Save it again from the tool, or move it away."
            )
        file.unit = "shape"
        file.stated_size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
        groups: dict[tuple[str, int], list[float]] = {}
        for position, shape in enumerate(content["shapes"], start=1):
            with file.at(position):
                name, kind = class_field(shape, "label"), shape.get("shape_type") or "polygon"
                if kind in _NO_BOX or name in self.reserved_names:
                    file.leave_out(position, kind if kind in _NO_BOX else name)
                    continue
                outline, group = _outline(shape, kind), shape.get("group_id")
                if kind == "polygon" and type(group) is int:
                    whole = groups.setdefault((name, group), outline)
                    if whole is not outline:
                        whole += outline
                        continue
                file.objects.append(RawObject(outline, (name,), position, _difficulty(shape)))


@LABEL_FORMATS.register_module("x-anylabeling")
class XAnyLabeling(LabelMe):
    """LabelMe's file with more kinds of shape, of which ``rotation`` is the one written."""

    keeps = ("difficulty", "scores")

    def recognise(self, sample: FileSample) -> int:
        # The file of an image without objects may look like LabelMe's, so these count for more.
        return 10 * (_has_shapes(sample) and bool(_ONLY_X_ANYLABELING & sample.keys))

    def encode(self, images: Sequence[ImageObjects], classes: Sequence[str], path: Path) -> str:
        (image,) = images
        shapes = []
        for index, points in enumerate(image.corners.astype(float).round(3).tolist()):
            (x1, y1), (x2, y2) = points[:2]
            score = None if image.scores is None else round(float(image.scores[index]), 6)
            shapes.append(
                {
                    "label": classes[image.class_ids[index]],
                    "score": score,
                    "points": points,
                    "group_id": None,
                    "description": "",
                    "difficult": bool(image.difficulty[index]),
                    "shape_type": "rotation",
                    "flags": {},
                    "attributes": {},
                    "direction": math.atan2(y2 - y1, x2 - x1) % math.tau,
                }
            )
        content = {
            "version": _VERSION,
            "flags": {},
            "checked": False,
            "shapes": shapes,
            "imagePath": _relative(image.path, path.parent),
            "imageData": None,
            "imageHeight": int(image.size[1]),
            "imageWidth": int(image.size[0]),
        }
        return json.dumps(content, ensure_ascii=False, indent=2)


def _has_shapes(sample: FileSample) -> bool:
    # An embedded image may come first, and fill the sample.
    return bool({"shapes[", "imageData"} & sample.keys)


def _outline(shape: dict[str, Any], kind: Any) -> list[float]:
    points = flat_points(shape.get("points"), "points")
    count = len(points) // 2
    if kind == "polygon":
        return polygon(points, "points")
    if kind in (*_FOUR_CORNERS, "rectangle") and count == 4:
        return points
    if kind == "rectangle" and count == 2:
        return upright_corners(*points)
    if kind == "circle" and count == 2:
        x, y, radius = *points[:2], math.dist(points[:2], points[2:])
        return upright_corners(x - radius, y - radius, x + radius, y + radius)
    if kind == "mask" and count == 2:
        return png_mask_outline(shape.get("mask"), *points[:2])
    raise BadObject(
        f"a shape of the type {quote(str(kind))} with {count} point(s) is not known. Draw it "
        "again as a polygon"
    )


def _difficulty(shape: dict[str, Any]) -> int:
    flags = shape.get("flags")
    flag = flags.get("difficult") if isinstance(flags, dict) else None
    return parse_flag(str(shape.get("difficult") or flag or 0), "difficult")


def _relative(image: Path, folder: Path) -> str:
    try:
        return Path(
            os.path.relpath(image.parent.resolve() / image.name, folder.resolve())
        ).as_posix()
    except ValueError:  # On Windows, the two are on different drives.
        return image.absolute().as_posix()
