"""Checks of a command's paths, made before the seconds that importing torch takes.

They catch what is missing or cannot be written. The command's function checks the rest.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from mmext.engine.checkpoint.location import require_checkpoint, require_model_files
from mmext.utils import UserError
from mmext.utils.config_files import require_config_file
from mmext.utils.files import make_writable_folder
from mmext.utils.text import format_names

# What DeepSpeed, ColossalAI and torch.distributed.checkpoint put in a checkpoint's folder.
_SHARDS = (".pt", ".pth", ".bin", ".safetensors", ".distcp")


def require_model(config: str, checkpoint: str | None, *, sharded: bool = False) -> None:
    """Check a config and any checkpoint. One that is ``sharded`` may be a folder of shards."""
    require_config_file(config)
    if checkpoint is not None:
        require_checkpoint(checkpoint, folders=sharded and _has_shards(checkpoint))


def require_trained_model(config: str, checkpoint: str | None, *, sharded: bool = False) -> None:
    """As :func:`require_model`, for a config and a checkpoint, or a model by itself."""
    model = require_model_files(config, checkpoint)
    require_checkpoint(model, folders=sharded and checkpoint is not None and _has_shards(model))


def _has_shards(location: str) -> bool:
    folder = Path(os.path.expanduser(location))
    return os.path.isdir(folder) and any(file.suffix in _SHARDS for file in folder.glob("*"))


def require_input(path: str | Path, remedy: str) -> None:
    """Raise :class:`UserError` if there is nothing at ``path``."""
    require_any_input([os.fspath(path)], remedy)


def require_any_input(paths: Sequence[str], remedy: str) -> None:
    """As :func:`require_input`, for a command that skips some missing inputs but not all."""
    if not any(os.path.lexists(os.path.expanduser(path)) for path in paths):
        raise UserError(f"There is nothing at {format_names(paths)}. {remedy}")


def require_folder_output(path: str | None, flag: str, what: str = "the output folder") -> None:
    """Raise :class:`UserError` if a folder could not be made or written in. Nothing is made."""
    if path is None:
        return
    folder = Path(os.path.expanduser(path))
    nearest = next((one for one in (folder, *folder.parents) if os.path.lexists(one)), folder)
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK)):
        make_writable_folder(folder, what, flag)  # For the system's own reason.


def require_file_output(path: str | None, flag: str) -> None:
    """As :func:`require_folder_output`, for the folder that a file would be in."""
    if path is not None:
        require_folder_output(os.fspath(Path(path).parent), flag)


def require_work_dir(path: str | None) -> None:
    """As :func:`require_folder_output`, for ``--work-dir``."""
    require_folder_output(path, "--work-dir", "the work folder")
