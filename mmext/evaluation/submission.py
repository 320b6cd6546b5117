"""The files that DOTA's evaluation server and devkit take for the oriented task."""

import re
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from mmext.datasets.messages import warn
from mmext.structures import boxes_to_corners
from mmext.utils import UserError, atomic_write
from mmext.utils.files import PathLike

from .instances import Detections

_NUMBERS = " %.6f" + " %.2f" * 8 + "\n"
_MAX_NAME_BYTES = 255


def submission_names(classes: Sequence[str]) -> list[str]:
    """Return ``Task1_<class>.txt`` for each class, with ``-`` for what is unsafe in a file name.

    A name that is too long for a file is cut short, and ends in a checksum of the whole.
    """
    names = [_file_name(name, keep_marks=False) for name in classes]
    # In Hindi or Thai, two words may differ only in their vowel signs.
    counts = Counter(names)
    names = [
        _file_name(name, keep_marks=counts[plain] > 1)
        for name, plain in zip(classes, names, strict=True)
    ]
    seen: dict[str, int] = {}
    for index, name in enumerate(names):
        # Some file systems do not tell letter cases apart.
        first = seen.setdefault(name.casefold(), index)
        if first != index:
            raise UserError(
                f"The classes {classes[first]!r} and {classes[index]!r} would both be written to "
                f"{name}. Rename one."
            )
    return names


def _file_name(name: str, *, keep_marks: bool) -> str:
    def safe(match: re.Match[str]) -> str:
        return match[0] if keep_marks and unicodedata.category(match[0])[0] == "M" else "-"

    stem, end = ("Task1_" + re.sub(r"[^\w.+-]", safe, name)).encode(), ".txt"
    if len(stem) + len(end) > _MAX_NAME_BYTES:
        end = f"-{zlib.crc32(stem):08x}{end}"
    return stem[: _MAX_NAME_BYTES - len(end)].decode(errors="ignore") + end


def write_submission(
    out_dir: PathLike,
    images: Iterable[tuple[str, Detections]],
    classes: Sequence[str],
    *,
    archive: bool = False,
) -> None:
    """Write a file per class, empty ones too, with lines of ``image score x1 y1 ... x4 y4``.

    Args:
        out_dir: The folder, which is made if it is missing. Each file is replaced whole.
        images: Each image's name and detections. Detections with a NaN or an infinity are left
            out, with a warning.
        classes: The class names, by label.
        archive: Also pack the files as ``Task1.zip``, for upload.

    Example:
        >>> found = Detections(np.array([[50, 30, 40, 10, 0]]), np.array([0]), np.array([0.9]))
        >>> write_submission("results", [("P0001", found)], ["ship"])
        >>> print(Path("results/Task1_ship.txt").read_text())
        P0001 0.900000 30.00 25.00 70.00 25.00 70.00 35.00 30.00 35.00
    """
    names = submission_names(classes)
    lines: list[list[str]] = [[] for _ in classes]
    broken = 0
    spaced = []
    for image, found in images:
        corners = boxes_to_corners(torch.tensor(found.boxes, dtype=torch.float64))
        rows = np.column_stack([found.scores, corners.reshape(-1, 8).numpy()])
        finite = np.isfinite(rows).all(axis=1)
        broken += int((~finite).sum())
        if image.split() != [image]:
            spaced.append(image)
        for label, row in zip(found.labels[finite], rows[finite].tolist(), strict=True):
            lines[label].append(image + _NUMBERS % tuple(row))

    try:
        for name, text in zip(names, lines, strict=True):
            with atomic_write(Path(out_dir, name)) as path:
                path.write_text("".join(text), encoding="utf-8", errors="surrogateescape")
        if archive:
            with (
                atomic_write(Path(out_dir, "Task1.zip")) as path,
                zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed,
            ):
                for name in names:
                    packed.write(Path(out_dir, name), name)
    except OSError as error:
        raise UserError(
            f"Cannot write the detections to {out_dir} ({error.strerror}). Choose another folder."
        ) from None

    if broken:
        warn(
            f"{broken} detection(s) with a NaN or an infinity were not written. The model has "
            "probably diverged; check its training loss."
        )
    if spaced:
        warn(
            f"{len(spaced)} image name(s) hold spaces, such as {spaced[0]!r}. The DOTA devkit "
            "splits lines at spaces, so rename the images before you use it on these files."
        )
