"""Writing a checkpoint atomically, and reading one without running code from it.

Format 1 is MMEngine's layout with ``meta['mmext_format']`` added and each log history stored as
two tensors, so that a plain ``torch.load`` reads it with ``weights_only`` on.
"""

import copy
import logging
import os
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.error import URLError

import numpy as np
import torch
from mmengine.config import Config, ConfigDict
from mmengine.logging import HistoryBuffer, print_log
from mmengine.runner import checkpoint as _checkpoint
from mmengine.runner import save_checkpoint as _save_in_place

from mmext import __version__
from mmext.compat.safe_load import SavedConfig, mmengine_classes_allowed, weights_only_forced
from mmext.compat.safe_load.checksums import ChecksumError, checksums_verified
from mmext.compat.safe_load.legacy_format import legacy_files_repacked
from mmext.utils import UserError, atomic_write
from mmext.utils.model_files import download, is_on_hub, is_onnx, is_safetensors

from .exported import read_safetensors
from .location import is_local, is_work_folder, latest_checkpoint, require_checkpoint

FORMAT_VERSION = 1


class DamagedCheckpointError(UserError):
    """A checkpoint's bytes are not those that were written."""


def save_checkpoint(checkpoint: dict[str, Any], filename: str, **backend: Any) -> None:
    """Write a checkpoint in mmext's format. A local file appears whole or not at all."""
    stored = _plain(checkpoint)
    versions = {"mmext_format": FORMAT_VERSION, "mmext_version": __version__}
    stored["meta"] = {**stored.get("meta", {}), **versions}
    if not is_local(filename) or any(backend.values()):
        _save_in_place(stored, filename, **backend)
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
        filename: A file, a work folder, or any address that MMEngine has a loader for.
        map_location: As in ``torch.load``.
        resuming: Refuse a file that holds weights but no training state.
    """
    filename = find_checkpoint(filename)
    if is_onnx(filename):
        raise UserError(
            f"{filename} is an ONNX file, which only `mmext detect` and `mmext test` can run. Name "
            "the checkpoint that it came from."
        )
    if is_local(filename) and is_safetensors(filename):
        checkpoint = read_safetensors(filename)
    else:
        with weights_only_loading(filename):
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
            # MMEngine's own hook writes, for `published_keys`, what this function has read.
            if not isinstance(history, HistoryBuffer):
                histories[name] = HistoryBuffer(
                    *(history[k].tolist() for k in ("values", "counts"))
                )
    return checkpoint


def find_checkpoint(location: str, *, folders: bool = False) -> str:
    """As :func:`require_checkpoint`, and log a fault of a work folder's ``last_checkpoint``.

    A file on the Hugging Face Hub is downloaded.
    """
    if is_on_hub(location):
        return str(download(location))
    if is_work_folder(location) and (warning := latest_checkpoint(location)[1]):
        print_log(warning, "current", logging.WARNING)
    return require_checkpoint(location, folders=folders)


@contextmanager
def weights_only_loading(filename: str) -> Iterator[None]:
    """Force ``weights_only`` and verify checksums here. A failed read is a :class:`UserError`."""
    try:
        # MMEngine's loaders have no such argument, and the one for URLs turns weights_only off.
        with (
            mmengine_classes_allowed(),
            legacy_files_repacked(),
            checksums_verified(),
            weights_only_forced(),
        ):
            yield
    except UserError:
        raise
    except ImportError as error:
        # MMEngine imports torchvision to look up a `torchvision://` address, and likewise others.
        raise UserError(
            f"Reading {filename} needs a package that cannot be imported: {error}. Install it, "
            "or download the weights and name the file. For a backbone, "
            "init_cfg=dict(type='mmext.Pretrained', checkpoint='hf://OWNER/NAME') also serves."
        ) from error
    except (PermissionError, URLError) as error:
        raise UserError(
            f"Cannot read the checkpoint {filename}: {error}. Check that it can be reached and "
            "read from here."
        ) from error
    except ChecksumError as error:
        raise DamagedCheckpointError(
            f"The checkpoint {filename} is damaged: {error}. Fetch it again or use an earlier one."
        ) from error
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
        raise DamagedCheckpointError(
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
