"""A config's model with a checkpoint's weights and class names, built without its data set."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DATASETS, MODELS

from mmext.datasets.messages import warn
from mmext.models.layout import feed_channels_last
from mmext.utils.files import PathLike

from ..config import dicts_in, scope_of, tested_dataset
from ..config_checks import require_scope_package, require_settings
from .fit import load_weights


def load_model(
    cfg: Config, checkpoint: PathLike, device: torch.device
) -> tuple[Any, tuple[str, ...]]:
    """Return the model, ready to predict, and a name for each of its classes."""
    require_settings(cfg, "detection", "model", "test_dataloader")
    require_scope_package(cfg)
    for settings in dicts_in(cfg.model):
        # timm's backbones download as they are built. All others wait for `init_weights`.
        if settings.get("pretrained") is True:
            settings["pretrained"] = False
    with scope_of(cfg):
        model = revert_sync_batchnorm(MODELS.build(cfg.model))
        meta = load_weights(model, checkpoint).get("meta", {})
        classes = _class_names(cfg, meta, os.fspath(checkpoint))
    model.to(device).eval()
    if cfg.get("channels_last"):
        feed_channels_last(model)
    return model, classes


def _class_names(cfg: Config, meta: Mapping[str, Any], checkpoint: str) -> tuple[str, ...]:
    # An RPN may have a count of its own, which is 1.
    counts = [one["num_classes"] for one in dicts_in(cfg.model) if one.get("num_classes")]
    count = max(counts, default=0)
    # Early releases of MMDetection 3 wrote the key in capitals, and MMCV 1.x one level higher.
    saved = {key.lower(): value for key, value in (meta.get("dataset_meta") or meta).items()}
    names = saved.get("classes")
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
    names = [names] if isinstance(names, str) else [str(name) for name in names]
    return (*names, *(f"class-{label}" for label in range(len(names), count)))
