"""GeoJSON: polygons on the map, in a file for each georeferenced image, as QGIS saves them."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmext.registry import LABEL_FORMATS
from mmext.utils import UserError
from mmext.utils.text import format_names

from ..io.georeference import LON_LAT, is_known_crs, measure, read_georeference
from ..messages import quote
from .base import BadObject, LabelFile, RawObject, check_name, parse_flag
from .json_values import read_json
from .label_format import ImageObjects, LabelFormat
from .sample import FileSample

# A layer's classes are in the first of these fields that it fills.
_CLASS_FIELDS = (
    *("class_name", "classname", "class", "category_name", "category", "label"),
    *("type", "name", "class_id", "category_id"),
)
# The ends of `urn:ogc:def:crs:EPSG::32633`, `EPSG:32633` and `.../def/crs/EPSG/0/32633`.
# A comma leads on to a compound system's heights.
_CRS_NAME = re.compile(r"\b(EPSG|ESRI|IGNF|OGC)[:/](?:[\d.]*[:/])?(\w+)(?:,|$)", re.I)
_WITHOUT_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")
_DECIMALS = 9  # Of a degree: 0.1 mm.


@LABEL_FORMATS.register_module("geojson")
class GeoJson(LabelFormat):
    """Objects stay in the file's coordinates until :meth:`to_pixels`. A tag is the class name."""

    suffixes = (".geojson", ".json")
    label_folder = None
    keeps = ("difficulty", "crowd", "scores")

    def recognise(self, sample: FileSample) -> int:
        return sample.path.suffix.lower() == ".geojson" or "features[" in sample.keys

    def read(self, file: LabelFile) -> None:
        file.unit = "feature"
        features, file.notes["crs"] = _load(file.path)
        drawn = []
        for number, feature in enumerate(features, 1):
            shape = feature.get("geometry")
            fields = shape if isinstance(shape, dict) else {}
            if fields.get("type") in _WITHOUT_AREA:
                file.leave_out(number, fields["type"])
            # QGIS keeps the row of a feature whose shape was deleted, or never drawn.
            elif shape is not None and fields.get("coordinates") not in ([], [[]]):
                drawn.append((number, feature))
        records = [_properties(one) for _, one in drawn]
        field = _class_field(records, file.path)
        for (number, feature), record in zip(drawn, records, strict=True):
            with file.at(number):
                name = _text(record.get(field))
                if not name:
                    raise BadObject(f"its {field} is empty. Fill it in, or delete the feature")
                check_name(name)
                level, crowd = (parse_flag(_text(record.get(k)), k) for k in ("difficult", "crowd"))
                for ring in _outlines(feature["geometry"]):
                    if record.get("clockwise") is True and not _is_clockwise(ring):
                        ring = _reverse(ring)
                    corners = ring.ravel().tolist()
                    file.objects.append(RawObject(corners, (name,), number, level, crowd > 0))

    def to_pixels(self, file: LabelFile, image: Path) -> None:
        objects, file.objects, file.in_pixels = file.objects, [], True
        if not objects:
            return
        place = read_georeference(image)
        points = np.concatenate([one.corners for one in objects]).reshape(-1, 2)
        if file.notes["crs"] is None and (np.abs(points) > (360, 90)).any():
            raise UserError(
                f"{file.path}: its coordinates are not longitudes and latitudes, and it names no "
                "other system. Export the layer again, in EPSG:4326."
            )
        pixels = place.to_pixels(points, file.notes["crs"] or LON_LAT)
        ends = np.cumsum([len(one.corners) // 2 for one in objects])
        outside = []
        for one, ring in zip(objects, np.split(pixels, ends[:-1]), strict=True):
            if (ring.max(axis=0) > 0).all() and (ring.min(axis=0) < place.size).all():
                file.objects.append(one._replace(corners=ring.ravel().tolist()))
            else:
                outside.append(one.line)
        if outside:
            file.report(
                outside[0],
                f"{len(outside)} of {len(objects)} polygon(s) lie off {image.name} and are left "
                "out, starting with this one. If they belong on it, check the coordinate systems",
                "warning",
            )

    def encode(self, images: Sequence[ImageObjects], classes: Sequence[str], path: Path) -> str:
        (image,) = images
        features = (json.dumps(one, ensure_ascii=False) for one in _features(image, classes))
        head = '{"type": "FeatureCollection", "mmext_format": 1, "features": [\n'
        return head + ",\n".join(features) + "\n]}\n"


def _load(path: Path) -> tuple[list[Any], str | None]:
    """Return the features, and the system that the file names, as GeoJSON of 2008 may."""
    content = read_json(path)
    kind = content.get("type") if isinstance(content, dict) else None
    features = [content] if kind == "Feature" else kind and content.get("features")
    if not isinstance(features, list) or not all(isinstance(one, dict) for one in features):
        raise UserError(f"{path}: it has no list of features. Export the layer as GeoJSON.")
    if content.get("crs") is None:
        return features, None
    with contextlib.suppress(KeyError, TypeError):
        # Given the name itself, GDAL would open a path or an address.
        name = _CRS_NAME.search(content["crs"]["properties"]["name"][:200])
        if name and is_known_crs(crs := f"{name[1].upper()}:{name[2]}"):
            return features, crs
    raise UserError(
        f"{path}: its crs, {quote(json.dumps(content['crs']))}, is not known. Export the layer "
        "again, in EPSG:4326."
    )


def _properties(feature: dict[str, Any]) -> dict[str, Any]:
    found = feature.get("properties")
    return {key.lower(): value for key, value in found.items()} if isinstance(found, dict) else {}


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return " ".join(str(value).split()) if isinstance(value, str | int | float) else ""


def _class_field(records: list[dict[str, Any]], path: Path) -> str:
    for field in _CLASS_FIELDS:
        if not records or any(_text(record.get(field)) for record in records):
            return field
    fields = format_names([quote(key) for key in records[0]]) or "none"
    raise UserError(
        f"{path}: no field gives the features' classes; its fields are {fields}. Add a text field "
        "named class, and fill it in."
    )


def _outlines(shape: Any) -> list[np.ndarray]:
    """Return the ``[K, 2]`` outer ring of each of a geometry's polygons, with no point repeated."""
    kind = shape.get("type") if isinstance(shape, dict) else shape
    if kind not in ("Polygon", "MultiPolygon"):
        raise BadObject(f"its geometry is {quote(str(kind))}. Draw it as a polygon")
    try:
        parts = shape["coordinates"] if kind == "MultiPolygon" else [shape["coordinates"]]
        rings = [np.array([(x, y) for x, y, *_ in part[0]], np.float64) for part in parts]
    except (LookupError, TypeError, ValueError, OverflowError):
        rings = []
    if not rings or not all(len(ring) >= 3 and np.isfinite(ring).all() for ring in rings):
        raise BadObject("its coordinates are not rings of three or more points. Draw it again")
    # A ring ends with its first point, and a double click repeats another.
    distinct = [ring[(ring != np.roll(ring, -1, axis=0)).any(axis=1)] for ring in rings]
    rings = [new if len(new) >= 3 else old for new, old in zip(distinct, rings, strict=True)]
    return _join_at_antimeridian(rings)


def _features(image: ImageObjects, classes: Sequence[str]) -> Iterator[dict[str, Any]]:
    corners = read_georeference(image.path).to_lon_lat(image.corners)
    # In a picture of the Earth's whole disc, a box can lie in space. RFC 7946 gives it no geometry.
    located = np.isfinite(corners).all(axis=(1, 2))
    sizes = np.zeros((len(corners), 3))
    headed = np.zeros(len(corners), bool) if image.headed is None else image.headed
    sizes[located] = np.transpose(measure(corners[located], headed[located]))
    for index, ring in enumerate(corners.round(_DECIMALS)):
        record: dict[str, Any] = {"class": classes[image.class_ids[index]]}
        if image.scores is not None:
            record["score"] = round(float(image.scores[index]), 6)
        if image.difficulty[index]:
            record["difficult"] = int(image.difficulty[index])
        if image.crowd is not None and image.crowd[index]:
            record["crowd"] = True
        shape = None
        if located[index]:
            length, width, bearing = sizes[index].round(3).tolist()
            # RFC 7946's rings run counterclockwise. This field lets a reader restore the order.
            clockwise = _is_clockwise(ring)
            bearing %= 360 if headed[index] else 180
            record.update(length=length, width=width, bearing=bearing, clockwise=clockwise)
            if headed[index]:
                record["headed"] = True
            shape = _geometry(_cut_at_antimeridian(_reverse(ring) if clockwise else ring))
        yield {"type": "Feature", "properties": record, "geometry": shape}


def _geometry(rings: Iterable[np.ndarray]) -> dict[str, Any]:
    parts = [[[*ring.tolist(), ring[0].tolist()]] for ring in rings]
    if len(parts) == 1:
        return {"type": "Polygon", "coordinates": parts[0]}
    return {"type": "MultiPolygon", "coordinates": parts}


def _is_clockwise(ring: np.ndarray) -> bool:
    x, y = (ring - ring[0]).T
    x = np.unwrap(x, period=360)
    return bool(x[:-1] @ y[1:] < x[1:] @ y[:-1])


def _reverse(ring: np.ndarray) -> np.ndarray:
    """Run round the other way from the same first point."""
    return np.roll(ring[::-1], 1, axis=0)


def _cut_at_antimeridian(ring: np.ndarray) -> list[np.ndarray]:
    """Return a ring's part on each side, as RFC 7946 asks. That of its first point is first."""
    if np.ptp(ring[:, 0]) <= 180:
        return [ring]
    parts: dict[float, list[Sequence[float]]] = {}
    for (x, y), (next_x, next_y) in zip(ring, np.roll(ring, -1, axis=0), strict=True):
        parts.setdefault(np.sign(x), []).append((x, y))
        if np.sign(x) != np.sign(next_x):
            before, after = 180 - abs(x), 180 - abs(next_x)
            crossing = round(y + (next_y - y) * before / (before + after or 1), _DECIMALS)
            for side in np.sign(x), np.sign(next_x):
                parts.setdefault(side, []).append((180 * side, crossing))
    return [np.array(part) for part in parts.values()]


def _join_at_antimeridian(rings: list[np.ndarray]) -> list[np.ndarray]:
    """Undo :func:`_cut_at_antimeridian`, and return any other rings as they are."""
    cuts = [np.abs(ring[:, 0]) == 180 for ring in rings]
    if len(rings) != 2 or not all(cut.any() for cut in cuts):
        return rings
    first, second = (ring[~cut] for ring, cut in zip(rings, cuts, strict=True))
    if len(first) + len(second) != 4:
        return [np.vstack(rings)]
    leaves, enters = (int(cut.argmax()) for cut in cuts)
    return [np.vstack([first[:leaves], np.roll(second, -enters, axis=0), first[leaves:]])]
