"""The metadata of exported files, and a safetensors file as a checkpoint."""

import json
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from safetensors import SafetensorError, safe_open

from mmext import __version__
from mmext.utils import UserError

METADATA_KEY = "mmext"
WEIGHTS_VERSION = 1


def parse_metadata(text: str, filename: str, newest: int) -> dict[str, Any]:
    """Read what an exported file holds under :data:`METADATA_KEY`, up to a format version."""
    try:
        metadata = json.loads(text)
        if metadata["format_version"] > newest:
            raise UserError(
                f"{filename} has format {metadata['format_version']}, and mmext {__version__} "
                f"reads formats up to {newest}. Upgrade mmext."
            )
        classes = metadata["classes"]
        if not (isinstance(classes, list) and all(isinstance(name, str) for name in classes)):
            raise TypeError("classes is not a list of names")
        for key in ("module_versions", "load_image", "test_cfg"):
            if not isinstance(metadata.get(key, {}), dict):
                raise TypeError(f"{key} is not an object")
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"The metadata of {filename} is damaged ({error!r}). Export the model again."
        ) from error
    return dict(metadata)


def checkpoint_meta(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Give an exported file's metadata under the names that a checkpoint's ``meta`` has."""
    return {
        "cfg": metadata.get("config"),
        "dataset_meta": {"classes": metadata["classes"]},
        "score_thr": metadata.get("score_thr"),
    }


def read_safetensors(filename: str) -> dict[str, Any]:
    """Read mmext's file as a checkpoint, and any other as bare weights."""
    try:
        with safe_open(filename, "pt") as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
            weights = OrderedDict((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"Cannot read {filename} as a safetensors file: {error}. If it is damaged or cut "
            "short, fetch it again."
        ) from error
    if text is None:
        return {"state_dict": weights}
    metadata = parse_metadata(text, filename, WEIGHTS_VERSION)
    # Without these, some of MMDetection's layers take the names for those of an old release.
    versions = metadata.get("module_versions", {})
    weights._metadata = {name: {"version": one} for name, one in versions.items()}  # type: ignore[attr-defined]
    return {"state_dict": weights, "meta": checkpoint_meta(metadata)}
