"""Files in torch's format from before 1.6, which OpenMMLab's model zoos still use.

torch 2.16 reads only its zip format with ``weights_only`` on. So the old file's bytes are repacked
as a zip in memory. Nothing is unpickled here: that is left to ``torch.load`` and its checks.

The old format is five pickles (a magic number, a version, the writer's system, the contents, the
storages' keys), and then each storage as a count of elements and their bytes.
"""

import io
import os
import pickle
import pickletools
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import torch

from ..patching import patch

_MAGIC = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
_ITEM_SIZES = {
    f"{kind}Storage": size
    for size, kinds in {
        1: ("Bool", "Byte", "Char"),
        2: ("Short", "Half", "BFloat16"),
        4: ("Int", "Float"),
        8: ("Long", "Double", "ComplexFloat"),
        16: ("ComplexDouble",),
    }.items()
    for kind in kinds
}


@contextmanager
def legacy_files_repacked() -> Iterator[None]:
    """A context in which ``torch.load`` gets a file of the old format as a zip."""
    torch_load = torch.load

    def load(f: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, str | os.PathLike):
            with open(f, "rb") as file:
                repacked = _repack(file)
        else:
            start = f.tell()
            repacked = _repack(f)
            f.seek(start)
        return torch_load(repacked or f, *args, **kwargs)

    with patch("legacy_format", torch, load=load):
        yield


def _repack(file: IO[bytes]) -> io.BytesIO | None:
    """The zip, or ``None`` for any other file or a damaged one, which is then torch's to judge."""
    if file.read(len(_MAGIC)) != _MAGIC:
        return None
    with suppress(ValueError, LookupError):
        _version, _system, contents, keys = (_read_pickle(file) for _ in range(4))
        contents, item_sizes = _without_views(contents)
        repacked = io.BytesIO()
        with zipfile.ZipFile(repacked, "w") as archive:
            archive.writestr("archive/version", "3")
            archive.writestr("archive/data.pkl", contents)
            for _, key, _ in pickletools.genops(keys):
                if isinstance(key, str):
                    size = int.from_bytes(_read(file, 8), "little") * item_sizes[key]
                    archive.writestr(f"archive/data/{key}", _read(file, size))
        repacked.seek(0)
        return repacked
    return None


def _read(file: IO[bytes], size: int) -> bytes:
    start = file.tell()
    if size > file.seek(0, os.SEEK_END) - start:
        raise ValueError("The file is cut short.")
    file.seek(start)
    return file.read(size)


def _read_pickle(file: IO[bytes]) -> bytes:
    start = file.tell()
    for _ in pickletools.genops(file):
        pass
    size = file.tell() - start
    file.seek(start)
    return file.read(size)


def _without_views(contents: bytes) -> tuple[bytes, dict[str, int]]:
    """The pickle as a zip has it, and the size of an element by its storage's key.

    The old format names a storage by ``("storage", class, key, device, count, view)``. The zip
    format has no ``view``, which has been ``None`` since torch 1.0.
    """
    memo: dict[int, Any] = {}
    # Each instruction's name, argument and place, with the memo's entries in place of its own.
    steps: list[tuple[str, Any, Any]] = []
    kept, start, item_sizes = bytearray(), 0, {}
    for opcode, argument, place in pickletools.genops(contents):
        if opcode.name.endswith("PUT"):
            memo[argument] = steps[-1][1]  # type: ignore[index]
        elif opcode.name.endswith("GET"):
            steps.append((opcode.name, memo[argument], place))  # type: ignore[index]
        elif opcode.name == "BINPERSID":
            (_, kind, _), (_, key, _), _, _, (view, _, view_place), _ = steps[-6:]
            if view != "NONE":
                raise ValueError("The storage is a view of another.")
            item_sizes[key] = _ITEM_SIZES[str(kind).rpartition(" ")[2]]
            kept += contents[start:view_place]
            start = view_place + 1
        else:
            steps.append((opcode.name, argument, place))
    return bytes(kept + contents[start:]), item_sizes
