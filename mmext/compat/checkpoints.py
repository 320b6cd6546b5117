"""How a runner writes and reads checkpoints under mmext's commands.

Format 1 is MMEngine's layout with ``meta['mmext_format']`` added and each log history stored as
two tensors, so that a plain ``torch.load`` reads it with ``weights_only`` on.
"""

import copy
import logging
import os
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config, ConfigDict
from mmengine.logging import HistoryBuffer, print_log
from mmengine.model import is_model_wrapper
from mmengine.runner import checkpoint as _checkpoint
from mmengine.runner import runner as _runner

from mmext import __version__
from mmext.utils import UserError, atomic_write

from .checkpoint_fit import fit_checked
from .patching import replaced
from .safe_load import SavedConfig, mmengine_classes_allowed, weights_only_forced
from .safe_load.legacy_format import legacy_files_repacked

FORMAT_VERSION = 1


@contextmanager
def safe_checkpoints(*, resuming: bool = False) -> Iterator[None]:
    """Make MMEngine use :func:`save_checkpoint` and :func:`load_checkpoint` in this block."""

    def read(filename: str, map_location: Any = None, logger: Any = None) -> dict[str, Any]:
        return load_checkpoint(os.fspath(filename), map_location)

    find_loader = _checkpoint.CheckpointLoader._get_checkpoint_loader

    def find_safe_loader(filename: str) -> Callable[..., Any]:
        return _no_code_run(filename)(find_loader(filename))

    with (
        mmengine_classes_allowed(),
        # For models that read their own pretrained weights, as MMDetection's Swin and PVT do.
        replaced(_checkpoint.CheckpointLoader, "_get_checkpoint_loader", find_safe_loader),
        # For MMEngine's own load_checkpoint, and with it for `init_cfg=dict(type='Pretrained')`.
        replaced(_checkpoint, "_load_checkpoint", read),
        replaced(_runner, "save_checkpoint", save_checkpoint),
        replaced(_runner, "_load_checkpoint", partial(load_checkpoint, resuming=resuming)),
        replaced(_runner, "find_latest_checkpoint", find_latest_checkpoint),
    ):
        yield


def load_weights(
    model: torch.nn.Module, filename: str | os.PathLike[str], *, fine_tuning: bool = False
) -> dict[str, Any]:
    """Load a checkpoint into a model with the checks of mmext's commands, and return it.

    Args:
        model: The model, or its DDP wrapper.
        filename: A path, or any address that MMEngine has a loader for.
        fine_tuning: Check as for ``load_from``, and not as for testing.
    """
    checkpoint = load_checkpoint(os.fspath(filename))
    model = model.module if is_model_wrapper(model) else model  # type: ignore[assignment]
    with fit_checked(model, checkpoint, fine_tuning):
        _checkpoint._load_checkpoint_to_model(model, checkpoint)
    return checkpoint


def is_local(location: str) -> bool:
    """Whether a checkpoint's location is a path, and not a URL or a model zoo's name."""
    return "://" not in location


def save_checkpoint(checkpoint: dict[str, Any], filename: str, **backend: Any) -> None:
    """Write a checkpoint in mmext's format. A local file appears whole or not at all."""
    stored = {key: _plain(value) for key, value in checkpoint.items()}
    stored["meta"] = {
        **stored.get("meta", {}),
        "mmext_format": FORMAT_VERSION,
        "mmext_version": __version__,
    }
    if not is_local(filename) or any(backend.values()):
        _checkpoint.save_checkpoint(stored, filename, **backend)
        return
    with atomic_write(filename) as path, path.open("wb") as file:
        torch.save(stored, file)
        file.flush()
        # Without this, a power cut can leave the new name on a file with no contents.
        os.fsync(file.fileno())


def load_checkpoint(
    filename: str, map_location: Any = "cpu", *, resuming: bool = False
) -> dict[str, Any]:
    """Read a checkpoint of mmext, MMEngine or MMCV 1.x, and run no code from it.

    Args:
        filename: A path, or any address that MMEngine has a loader for.
        map_location: As in ``torch.load``.
        resuming: Refuse a file that holds weights but no training state.
    """
    if is_local(filename):
        require_checkpoint_file(filename)
    with _no_code_run(filename):
        checkpoint = _checkpoint.CheckpointLoader.load_checkpoint(filename, map_location)
    if not isinstance(checkpoint, dict):
        raise UserError(
            f"{filename} holds a {type(checkpoint).__name__}, not a checkpoint. "
            "Name a file that training wrote, or a saved state_dict."
        )
    meta = checkpoint.get("meta", {})
    if meta.get("mmext_format", 0) > FORMAT_VERSION:
        raise UserError(
            f"{filename} has checkpoint format {meta['mmext_format']}, and mmext {__version__} "
            f"reads formats up to {FORMAT_VERSION}. Upgrade mmext."
        )
    if resuming and not ("iter" in meta and "message_hub" in checkpoint):
        raise UserError(
            f"{filename} holds no training state, so a run cannot resume from it. To start from "
            f"its weights, pass --cfg-options load_from={filename} in place of --resume."
        )
    # Under MMCV 1.x's name, Runner.resume would run this text as Python to look for `gpu_ids`.
    if "config" in meta:
        meta.setdefault("cfg", meta.pop("config"))
    if "mmext_format" in meta:
        histories = checkpoint.get("message_hub", {}).get("log_scalars", {})
        for name, history in histories.items():
            histories[name] = HistoryBuffer(history["values"].tolist(), history["counts"].tolist())
    return checkpoint


def find_latest_checkpoint(work_dir: str) -> str | None:
    """The location that :func:`latest_checkpoint` gives. Its warning goes to the log."""
    latest, warning = latest_checkpoint(work_dir)
    if warning:
        print_log(warning, "current", logging.WARNING)
    return latest


def latest_checkpoint(work_dir: str) -> tuple[str | None, str | None]:
    """The file that ``last_checkpoint`` names, or else the folder's newest and a warning.

    A kill can come before the first ``last_checkpoint``, and can leave it empty where MMEngine
    wrote it. The path in it also goes stale when the folder is moved.
    """
    folder = Path(work_dir).absolute()
    pointer = folder / "last_checkpoint"
    named = pointer.read_text(errors="replace").strip() if os.path.isfile(pointer) else None
    if named is not None and not is_local(named):
        return named, None
    if named is not None and os.path.isfile(named):
        there, own = Path(named).parent, folder / Path(named).name
        # This folder is a copy, or was moved, and the old place may now hold another run.
        if own.is_file() and (there / pointer.name).exists() and not there.samefile(folder):
            return str(own), f"{pointer} names {named}, in another work folder. Using {own}."
        return named, None
    saved = [
        (path.name == Path(named or "").name, path.stat().st_mtime_ns, int(match[1]), str(path))
        for path in folder.glob("*.pth")
        if (match := re.fullmatch(r"(?:epoch|iter)_(\d+)\.pth", path.name)) and path.is_file()
    ]
    if named is None:
        fault = f"{pointer} is missing"
    else:
        fault = f"{pointer} " + (f"names {named}, which is not a file" if named else "is empty")
    if saved:
        latest = max(saved)[-1]
        return latest, f"{fault}. Using {latest}."
    if named is None:
        return None, None
    raise UserError(
        f"{fault}, and its folder has no epoch_N.pth or iter_N.pth. Name a checkpoint with "
        "--resume CHECKPOINT, or leave out --resume to start afresh."
    )


def require_checkpoint_file(filename: str) -> None:
    """Raise :class:`UserError` unless the path names a file."""
    if not Path(filename).expanduser().is_file():
        raise UserError(
            f"There is no checkpoint file at {filename}. Training writes them to its work "
            "folder, as epoch_N.pth or iter_N.pth."
        )


@contextmanager
def _no_code_run(filename: str) -> Iterator[None]:
    try:
        # MMEngine's loaders have no such argument, and the one for URLs turns weights_only off.
        with mmengine_classes_allowed(), legacy_files_repacked(), weights_only_forced():
            yield
    except UserError:
        raise
    except Exception as error:  # A damaged pickle can fail with nearly any type.
        refused = re.search(r"GLOBAL (\S+)|Unsupported attribute lookup", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused:
            raise UserError(
                f"{filename} holds a Python object ({refused[1] or 'getattr'}) that mmext does "
                "not load, because that could run code. If you trust the file, read it with "
                "torch.load(..., weights_only=False) and save its 'state_dict' alone."
            ) from error
        # torch's advice on a file that is no pickle at all is to turn weights_only off.
        unknown = isinstance(error, pickle.UnpicklingError)
        reason = "not a torch file that can be read safely" if unknown else repr(error)
        raise UserError(
            f"Cannot read the checkpoint {filename}: {reason}. If it is damaged or cut short, "
            "fetch it again or use an earlier one."
        ) from error


def _plain(value: Any) -> Any:
    """Replace the types that ``weights_only`` refuses by built-in ones and tensors."""
    if isinstance(value, HistoryBuffer):
        values, counts = value.data
        return {"values": torch.from_numpy(values), "counts": torch.from_numpy(counts)}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Config | ConfigDict):
        return _plain(value.to_dict())
    if isinstance(value, SavedConfig):
        return _plain(dict(value))
    if type(value) in (list, tuple):
        return type(value)(_plain(item) for item in value)
    if isinstance(value, dict):
        # A copy keeps the type, and with it a state_dict's `_metadata` and a Counter's zeros.
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = _plain(item)
        return result
    return value
