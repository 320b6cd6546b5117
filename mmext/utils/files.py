"""Writing files atomically, and making the folders that commands write in."""

import errno
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import UserError

PathLike = str | os.PathLike[str]

# The disk is full, the user's quota is, or the file has reached the size that is allowed.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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
    except (OSError, RuntimeError) as error:
        # A failed write names no file, and torch.save reports it as a fault of its archive.
        if full := full_disk(error):
            raise OSError(full.errno, full.strerror, os.fspath(target)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def full_disk(error: BaseException | None) -> OSError | None:
    """The lack of room that ``error`` is, or that was being handled when it arose."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return error
        error = error.__context__
    return None


def full_disk_message(error: OSError, place: PathLike | None = None) -> str:
    """What to tell the user of :func:`full_disk`'s error. ``place`` serves if it names no file."""
    name = error.filename or place
    where = f"to write {name}" if name else "to write the output"
    return f"There is no room {where}: {error.strerror}. Free some space, or use another disk."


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
