"""The stretch that ``mmext split`` gave a folder's tiles, which their 8 bits no longer show."""

import json
from pathlib import Path

from mmext.utils import UserError, atomic_write

from .stretch import ReadOptions

_NAME = ".stretch.json"
_VERSION = 1


def write_tile_stretch(folder: Path, options: ReadOptions) -> None:
    """Record how the tiles in ``folder`` were read from deeper images."""
    with atomic_write(folder / _NAME) as partial:
        partial.write_text(json.dumps({"version": _VERSION, **vars(options)}), "ascii")


def read_tile_stretch(folder: Path) -> ReadOptions | None:
    """Return what :func:`write_tile_stretch` recorded, or None for any other folder."""
    path = folder / _NAME
    try:
        record = json.loads(path.read_bytes())
        if record["version"] != _VERSION:
            raise ValueError(f"its version is {record['version']}, not {_VERSION}")
        return ReadOptions.of(record["value_range"], record["bands"], record["percentiles"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, LookupError, TypeError, UserError) as error:
        raise UserError(
            f"{path}: cannot be read ({error}). Cut the tiles again with this mmext, or delete it."
        ) from None
