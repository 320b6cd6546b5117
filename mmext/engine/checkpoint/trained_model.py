"""A config's model with a checkpoint's weights and class names, built without its data set."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DATASETS

from mmext.datasets.messages import warn
from mmext.models.layout import feed_channels_last
from mmext.utils.files import PathLike

from ..bands import as_trained, load_steps, read_options, require_fitting_bands
from ..config import dicts_in, scope_of, tested_dataset
from ..config_checks import require_scope_package, require_settings
from ..heading import heading_head, require_fitting_heading
from .class_rows import build_without_downloads
from .classes import as_names, saved_class_names
from .files import load_checkpoint
from .fit import load_into_model
from .saved_config import saved_config


def load_model(
    cfg: Config, checkpoint: PathLike, device: torch.device, saved: dict[str, Any] | None = None
) -> tuple[Any, tuple[str, ...]]:
    """Return the model, ready to predict, and a name for each of its classes.

    The labels are the checkpoint's, in whatever order the config has the classes. Where the
    test pipeline states no bands or no stretch, ``cfg`` gets the checkpoint's. ``saved`` is the
    checkpoint, if it has been read.
    """
    require_settings(cfg, "detection", "model", "test_dataloader")
    require_scope_package(cfg)
    saved = saved or load_checkpoint(os.fspath(checkpoint))
    for step in load_steps(cfg.test_dataloader):
        step.update(as_trained(read_options(step), saved).stated())
    require_fitting_bands(cfg, "test_dataloader")
    require_fitting_heading(cfg, loaders=())
    # These are labels too, and so must be the checkpoint's.
    if (head := heading_head(cfg)) and (trained := heading_head(saved_config(saved))):
        head["heading"] = trained["heading"]
    with scope_of(cfg):
        model = revert_sync_batchnorm(build_without_downloads(cfg.model))
        load_into_model(model, saved, fine_tuning=False, require_finite=True)
        classes = _class_names(cfg, saved, os.fspath(checkpoint))
    model.to(device).eval()
    if cfg.get("channels_last"):
        feed_channels_last(model)
    return model, classes


def _class_names(cfg: Config, saved: Mapping[str, Any], checkpoint: str) -> tuple[str, ...]:
    # An RPN may have a count of its own, which is 1.
    counts = [one["num_classes"] for one in dicts_in(cfg.model) if one.get("num_classes")]
    count = max(counts, default=0)
    names: Any = saved_class_names(saved)
    if not names:
        dataset = tested_dataset(cfg)
        names = (dataset.get("metainfo") or {}).get("classes")
        if not names:
            kind = dataset.get("type")
            with DATASETS.switch_scope_and_registry(None) as registry:
                kind = registry.get(kind) if isinstance(kind, str) else kind
            usual = getattr(kind, "METAINFO", {}).get("classes") or ()
            names = usual if len(usual) == count else ()
        warn(
            f"{checkpoint} has no class names, so "
            + (
                "those of the config's data set are used."
                if names
                else "the classes are numbered. Name them in test_dataloader.dataset.metainfo."
            )
        )
    names = as_names(names)
    return (*names, *(f"class-{label}" for label in range(len(names), count)))
