"""FAIR1M: XML per image, with a ``<possibleresult>`` and a ring of ``<point>`` per object."""

from mmext.registry import LABEL_FORMATS

from ..messages import quote
from .base import BadObject, LabelFile, RawObject
from .label_format import LabelFormat
from .sample import FileSample
from .voc import read_size
from .xml_elements import child_text, only_child, parse_points, read_objects


@LABEL_FORMATS.register_module("fair1m")
class Fair1m(LabelFormat):
    """A tag is the name in the object's first ``<possibleresult>``."""

    suffixes = (".xml",)

    def recognise(self, sample: FileSample) -> int:
        return "possibleresult" in sample.tags

    def read(self, file: LabelFile) -> None:
        root, objects = read_objects(file.path, "annotation", "object", "points")
        read_size(file, root)
        for one in objects:
            with file.at(one.sourceline):
                result, ring = one.find("possibleresult"), only_child(one, "points")
                if result is None or not (name := child_text(result, "name")):
                    raise BadObject("the object has no <possibleresult><name>. Give it its class")
                if (unit := child_text(one, "coordinate")).lower() not in ("", "pixel"):
                    raise BadObject(f"<coordinate> is {quote(unit)}. Give the points in pixels")
                points = [point.text or "" for point in (() if ring is None else ring)]
                outline = parse_points(points, "<points>")
                file.objects.append(RawObject(outline, (name,), one.sourceline))
