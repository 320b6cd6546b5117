"""The image files of a command: finding them, naming each apart, and writing them."""

import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from mmext.utils import UserError, atomic_write
from mmext.utils.files import PathLike
from mmext.utils.text import format_names, printable

from ..messages import warn
from .folders import IMAGE_SUFFIXES
from .stretch import swap_red_and_blue

# File systems allow 255 bytes, and a number, a tile's place and a suffix may follow.
_NAME_BYTES = 200


def as_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return one path or several as a list."""
    several = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [Path(path).expanduser() for path in several]


def find_images(
    sources: Iterable[Path], leave_out: Callable[[Path], bool] = lambda folder: False
) -> tuple[list[Path], dict[Path, str]]:
    """Return the files, and the images in and under the folders, each once; and what went wrong.

    The search passes over hidden entries, the subfolders that ``leave_out`` picks, and, with a
    warning, links to folders.
    """
    images: dict[str, Path] = {}
    faults: dict[Path, str] = {}
    links: list[str] = []

    def note(error: OSError) -> None:
        faults[Path(error.filename)] = f"{error.filename}: cannot be opened ({error.strerror})."

    for source in sources:
        found = [source] if os.path.isfile(source) else []
        for folder, folders, files in () if found else os.walk(source, onerror=note):
            folders[:] = sorted(
                name
                for name in folders
                if not name.startswith(".") and not leave_out(Path(folder, name))
            )
            links += [
                str(Path(folder, name)) for name in folders if Path(folder, name).is_symlink()
            ]
            found += [
                Path(folder, name)
                for name in sorted(files)
                if not name.startswith(".") and Path(name).suffix.lower() in IMAGE_SUFFIXES
            ]
        if not found:
            faults.setdefault(source, f"{source}: the folder has no images.")
        for path in found:
            images.setdefault(os.path.join(os.path.realpath(path.parent), path.name), path)
    if links:
        warn(
            "Links to folders are searched only if you name them: "
            f"{printable(format_names(links))}."
        )
    return list(images.values()), faults


def distinct_names(paths: Sequence[Path]) -> list[str]:
    """Return each file's stem; where stems are equal, with its folder, its suffix or a number."""
    names = [_plain(path.stem) for path in paths]
    folders = [Path(os.path.abspath(path)).parent.name for path in paths]
    for pattern, parts in (("{1}_{0}", folders), ("{0}_{1}", [p.suffix[1:] for p in paths])):
        variants = Counter(name for name, _ in set(zip(map(name_key, names), parts, strict=True)))
        names = [
            _plain(pattern.format(name, part)) if variants[name_key(name)] > 1 else name
            for name, part in zip(names, parts, strict=True)
        ]
    reserved, seen = set(map(name_key, names)), set()
    for index, name in enumerate(names):
        if name_key(name) in seen:
            numbered = (f"{name}_{number}" for number in itertools.count(2))
            names[index] = next(one for one in numbered if name_key(one) not in reserved)
            reserved.add(name_key(names[index]))
        seen.add(name_key(name))
    return names


def _plain(name: str) -> str:
    """A name that hides no file, breaks no line of results, and is short enough."""
    name = re.sub(r"^\.|[\x00-\x1f\x7f-\x9f\u2028\u2029]", "_", name)
    while len(os.fsencode(name)) > _NAME_BYTES:
        name = name[:-1]
    return name


def name_key(name: str) -> str:
    """Some file systems tell neither letter cases nor the two forms of an accent apart."""
    return unicodedata.normalize("NFC", name).casefold()


def write_image(path: Path, image: np.ndarray) -> None:
    """Write an image whole, in the format of the path's suffix.

    Only TIFF holds more than three channels. ``bands=(1, 2, 3, 4, ...)`` reads them back.
    """
    data: bytes | memoryview
    if image.ndim == 3 and image.shape[2] > 3:
        if path.suffix.lower() not in (".tif", ".tiff"):
            raise UserError(f"{path}: only TIFF holds {image.shape[2]} bands. Choose that format.")
        from .gdal import encode_tiff

        data = encode_tiff(image[..., swap_red_and_blue(range(image.shape[2]))])
    else:
        # cv2.imwrite gives no reason for a failure, and on Windows takes only ASCII paths.
        encoded, array = cv2.imencode(path.suffix, image)
        if not encoded:
            raise UserError(
                f"OpenCV cannot encode {path}. Choose a smaller size or another format."
            )
        data = array.data
    with atomic_write(path) as partial:
        partial.write_bytes(data)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn the system's refusal to write in this block into a :class:`UserError`."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write in {folder}: {error.strerror}. Mend that, or name another with --out."
        ) from error
