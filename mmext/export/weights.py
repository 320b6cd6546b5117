"""Writing any detector as one safetensors file, with its settings and without a run's state."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from mmext import __version__
from mmext.datasets.io.image_files import writing_to
from mmext.engine.checkpoint.exported import METADATA_KEY, WEIGHTS_VERSION
from mmext.engine.heading import heading_head
from mmext.inference.model_source import ModelSource
from mmext.utils import UserError, atomic_write
from mmext.utils.files import make_writable_folder

from .settings import carried_settings


def write_weights(
    source: ModelSource, path: Path, score_thr: float | Mapping[str, float] | None
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Write a model whose weights have been found to fit it, and give the metadata and notes."""
    settings = copy.deepcopy(source.cfg.model)  # Some detectors write into theirs.
    model, classes = source.load(torch.device("cpu"))
    # Loading has taken the labels that have a heading from the checkpoint.
    if (head := heading_head({"model": settings})) and (loaded := heading_head(source.cfg)):
        head["heading"] = loaded["heading"]
    entries, notes = carried_settings(source.cfg, classes, score_thr, settings)
    state = model.state_dict()
    if others := [name for name, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise UserError(
            f"A safetensors file holds only tensors, and the model's {others[0]} is none. Keep "
            "the checkpoint."
        )
    metadata = {
        "format_version": WEIGHTS_VERSION,
        "mmext_version": __version__,
        "classes": list(classes),
        **entries,
        "module_versions": {name: one.get("version") for name, one in state._metadata.items()},
    }
    # Copies, since the format has no place for strides or for tensors that share memory.
    tensors = {
        name: value.clone(memory_format=torch.contiguous_format) for name, value in state.items()
    }
    make_writable_folder(path.parent, "the output folder", "--out")
    with writing_to(path.parent), atomic_write(path) as partial:
        partial.write_bytes(save(tensors, {METADATA_KEY: json.dumps(metadata)}))
    return metadata, notes
