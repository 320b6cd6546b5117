"""Text files with a line per object, as DOTA and YOLO have them."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ..io.text import normalize_unicode, read_lines
from ..messages import quote
from .base import MAX_COORDINATE, NUMBER, BadObject, LabelFile, RawObject, parse_coordinate

MAX_LINE = 100_000
"""The most characters on one line."""

# As 'imagesource:GoogleEarth', 'gsd:0.146' and 'acquisition dates:2017-08-13'.
_HEADER = re.compile(r"[^\W\d][\w -]{0,40}:")
_COLUMNS = re.compile(r"\W+".join(f"{axis}_?{n}" for n in "1234" for axis in "xy"), re.I)
# A comment needs the space, so that a damaged first coordinate does not hide its object.
_COMMENT = re.compile(r"#(?: |$)")


def read_rows(file: LabelFile, parse: Callable[[list[str], str, int], RawObject]) -> None:
    """Read a file, with ``parse(fields, line, line_number)`` for each line that is an object."""
    titles: list[tuple[int, str]] = []
    with file.recording_errors():
        for number, line in object_lines(file.path):
            if not (file.objects or file.problems) and len(titles) < 5 and _is_title(line):
                titles.append((number, line))
                continue
            with file.at(number):
                file.objects.append(parse(split_fields(line), line, number))
    for number, line in titles:
        cause = f"{quote(line)} is not an object. Delete the line, or begin it with '# '"
        # With no object below, it is more likely another kind of file than a title.
        file.report(number, cause, "warning" if file.objects else "error")


def object_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines that are not blank, a comment, or a header above the objects."""
    at_top = True
    for number, line in enumerate(read_lines(path), start=1):
        line = normalize_unicode(line)
        if not line.strip(",; \t") or _COMMENT.match(line) or (at_top and _is_header(line)):
            continue
        at_top = at_top and _is_title(line)
        yield number, line


def _is_header(line: str) -> bool:
    # A lost line end joins the first object to its header, and must not hide it.
    if _HEADER.match(line):
        return len(NUMBER.findall(line[:1000])) < 8
    return len(line) < 200 and bool(_COLUMNS.search(line)) and len(NUMBER.findall(line)) == 8


def _is_title(line: str) -> bool:
    return len(line) < 200 and line.lstrip('"#')[:1].isalpha() and len(NUMBER.findall(line)) < 4


def split_fields(line: str) -> list[str]:
    """Split a line at spaces, tabs, commas or semicolons."""
    if len(line) > MAX_LINE:
        raise BadObject(
            f"longer than the limit of {MAX_LINE:,} characters. Give each object its own line"
        )
    for separator in ";,":
        if line.count(separator) >= 8:
            fields = [unquote(field) for field in line.rstrip(separator).split(separator)]
            # Decimal commas also give eight commas, but with spaces inside the fields.
            if all(len(field.split()) <= 1 for field in fields[:8]):
                return fields
    return [unquote(field) for field in line.split()] if '"' in line else line.split()


def unquote(field: str) -> str:
    """Remove the quotes that a spreadsheet puts round a field."""
    field = field.strip()
    return field[1:-1] if len(field) > 1 and field[0] == field[-1] == '"' else field


def corner_fields(fields: list[str], layout: str) -> list[float]:
    """Return the coordinates in ``fields``, of a line that should read as ``layout``."""
    try:
        values = list(map(float, fields))
        # NaN fails the comparison.
        if sum(map(abs, values)) <= MAX_COORDINATE and "_" not in "".join(fields):
            return values
    except ValueError:
        pass
    remedy = f"Write the line as '{layout}', or begin it with '# ' if it is not an object"
    numbered = enumerate(fields, start=1)
    return [parse_coordinate(field, f"coordinate {n}", remedy) for n, field in numbered]
