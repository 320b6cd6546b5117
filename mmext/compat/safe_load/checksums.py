"""The checksums in torch's zip format, which ``torch.load`` does not look at."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from ..patching import patch

_CHUNK = 1 << 20
_verifying = ContextVar("verifying", default=False)


class ChecksumError(Exception):
    """An archive's contents are not those that were written."""


@contextmanager
def checksums_verified() -> Iterator[None]:
    """A context in which ``torch.load`` raises :class:`ChecksumError` for a damaged archive."""
    torch_load = torch.load

    def load(f: Any, *args: Any, **kwargs: Any) -> Any:
        if not _verifying.get():  # These contexts nest, and one reading is enough.
            _verify(f)
        token = _verifying.set(True)
        try:
            return torch_load(f, *args, **kwargs)
        finally:
            _verifying.reset(token)

    with patch("checksums", torch, load=load):
        yield


def _verify(file: Any) -> None:
    start = None if isinstance(file, str | os.PathLike) else file.tell()
    try:
        with zipfile.ZipFile(file) as archive:
            for record in archive.infolist():
                # torch writes 0 after set_crc32_options(False), and for tensors under skip_data().
                if record.CRC:
                    _read_through(archive, record)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        pass  # The old format, or a file with no directory of records, which torch judges.
    finally:
        if start is not None:
            file.seek(start)


def _read_through(archive: zipfile.ZipFile, record: zipfile.ZipInfo) -> None:
    try:
        with archive.open(record) as contents:
            while contents.read(_CHUNK):
                pass
    except (zipfile.BadZipFile, EOFError, ValueError) as error:
        where = f"{record.filename} in {archive.filename or 'the archive'}"
        raise ChecksumError(f"{where} does not match its checksum") from error
