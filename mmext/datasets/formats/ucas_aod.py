"""UCAS-AOD: a line of ``x1 y1 ... x4 y4 angle left top width height`` per object."""

from mmext.registry import LABEL_FORMATS

from ..discovery.splits import is_inner_folder
from ..messages import quote
from .base import NUMBER, BadObject, LabelFile, RawObject
from .class_place import are_fractions
from .label_format import LabelFormat
from .sample import FileSample
from .text_rows import corner_fields, read_rows

_LAYOUT = "[class] x1 y1 x2 y2 x3 y3 x4 y4 angle left top width height"
_NUMBERS = 13


@LABEL_FORMATS.register_module("ucas-aod")
class UcasAod(LabelFormat):
    """The class is the folder's name, as ``CAR``. Copies that merge the folders put it first."""

    suffixes = (".txt",)
    folder_is_class = True

    def recognise(self, sample: FileSample) -> int:
        votes = sum(map(_has_upright_box, sample.rows))
        return votes if 2 * votes > len(sample.rows) else 0

    def read(self, file: LabelFile) -> None:
        folders = (folder.name for folder in file.path.absolute().parents)
        folder = next(name for name in folders if not is_inner_folder(name))

        def parse(fields: list[str], line: str, number: int) -> RawObject:
            name, values = _parts(fields)
            if len(values) != _NUMBERS:
                raise BadObject(
                    f"expected UCAS-AOD's '{_LAYOUT}', got {len(fields)} field(s): {quote(line)}. "
                    "Correct the line"
                )
            return RawObject(corner_fields(values[:8], _LAYOUT), (name or folder,), number)

        read_rows(file, parse)


def _parts(fields: list[str]) -> tuple[str, list[str]]:
    has_name = len(fields) == _NUMBERS + 1 and not NUMBER.fullmatch(fields[0])
    return (fields[0], fields[1:]) if has_name else ("", fields)


def _has_upright_box(fields: list[str]) -> bool:
    """Tell the line from a YOLO polygon of six points, by its last four numbers."""
    _, texts = _parts(fields)
    if len(texts) != _NUMBERS or not all(map(NUMBER.fullmatch, texts)):
        return False
    values = list(map(float, texts))
    axes = zip((values[0:8:2], values[1:8:2]), values[9:11], values[11:], strict=True)
    return not are_fractions(values[1:]) and all(
        abs(sum(axis) / 4 - start - side / 2) < side / 2 < max(axis) - min(axis)
        for axis, start, side in axes
    )
