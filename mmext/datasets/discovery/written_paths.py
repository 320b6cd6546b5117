"""Finding the folders that a ``data.yaml`` or a list of images names, after the data has moved."""

import contextlib
import functools
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ..io.image_files import name_key
from .image_lists import common_start, path_parts
from .splits import IMAGE_FOLDERS


def locate(entries: Collection[str], homes: Sequence[Path], base: str = "") -> dict[str, Path]:
    """Return the place of each entry that can be found.

    An entry is followed as it is written. If that leads nowhere, its end is looked for in
    ``homes``. So it is if all entries lead out of them, but are also inside: that is a copy of a
    data set, or Roboflow's ``../train/images``.

    Args:
        entries: Paths as one file gives them.
        homes: The folders from which they may count. The last holds the others.
        base: What stands before each relative entry, as ``path`` does in a ``data.yaml``.
    """
    shared = common_start(path_parts(entry)[:-1] for entry in entries)
    written = _first_existing({entry: _as_written(entry, homes, base) for entry in entries})
    local = _first_existing({entry: _ends(entry, homes, base, shared) for entry in entries})
    home = os.path.realpath(homes[-1])
    is_copy = (
        written.keys() <= local.keys()
        and len({local[entry] for entry in written}) == len(set(written.values()))
        and not any(Path(os.path.realpath(path)).is_relative_to(home) for path in written.values())
    )
    return local if is_copy else local | written


def _first_existing(places: dict[str, Iterator[Path]]) -> dict[str, Path]:
    found = {entry: next(filter(os.path.exists, paths), None) for entry, paths in places.items()}
    return {entry: path for entry, path in found.items() if path}


def _as_written(entry: str, homes: Sequence[Path], base: str) -> Iterator[Path]:
    for home in homes:
        path = home.joinpath(*(os.path.expanduser(one.replace("\\", "/")) for one in (base, entry)))
        if ".." not in path.parts:
            yield path
        elif os.path.exists(path):
            path, inside = path.resolve(), homes[-1].resolve()
            yield homes[-1] / path.relative_to(inside) if path.is_relative_to(inside) else path


def _ends(entry: str, homes: Sequence[Path], base: str, shared: int) -> Iterator[Path]:
    """Yield the path's ends below each home, the longest first."""
    own = path_parts(entry)
    parts = (*path_parts(base), *own)
    # No real path is deeper.
    for length in range(min(len(parts), 64), -1 if not own else 0, -1):
        end = parts[len(parts) - length :]
        # `images` is no stand-in for valid/images, unless every entry begins with that folder.
        too_short = length == 1 and len(own) - 1 > shared and IMAGE_FOLDERS.fullmatch(end[0])
        if not too_short and not any(part == ".." or part.endswith(":") for part in end):
            yield from (functools.reduce(_child, end, home) for home in homes)


def _child(folder: Path, name: str) -> Path:
    """Windows and macOS find a name in any letter case, and with accents in either form."""
    if not os.path.exists(folder / name):
        with contextlib.suppress(OSError, ValueError):
            alike = [one for one in os.listdir(folder) if name_key(one) == name_key(name)]
            return folder / (alike[0] if len(alike) == 1 else name)
    return folder / name
