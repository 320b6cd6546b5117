"""Writing files atomically, and making the folders that commands write in."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import UserError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Write a file under a temporary name, and rename it if the block succeeds.

    Args:
        path: The file. Its folder is made if it is missing.

    Yields:
        A hidden path beside ``path`` to write to. It keeps the suffix, for writers that choose a
        format by it.

    Example:
        >>> with atomic_write("notes.txt") as partial:
        ...     _ = partial.write_text("done")
        >>> Path("notes.txt").read_text()
        'done'
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".partial-{uuid.uuid4().hex}{target.suffix}")
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def make_work_dir(path: PathLike) -> None:
    """Make the folder, or raise :class:`UserError`."""
    make_writable_folder(path, "the work folder", "--work-dir")


def make_writable_folder(path: PathLike, what: str, flag: str) -> None:
    """Make the folder that ``flag`` names and check it is writable, or raise :class:`UserError`."""
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UserError(
            f"Cannot make {what} {path}, or write in it: {error.strerror}. "
            f"Name another with {flag}."
        ) from error
