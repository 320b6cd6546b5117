"""How a config reads its images, held against its model, its tiles and a checkpoint's training."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.logging import print_log

from mmext.datasets.io.stretch import ReadOptions
from mmext.datasets.io.tile_stretch import read_tile_stretch
from mmext.utils import UserError

from .checkpoint.saved_config import saved_config
from .config import dicts_in

_LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")
_STRETCH = ("value_range", "percentiles")
# MMCV's and MMDetection's steps that fail on further channels, or drop them.
_MOST_CHANNELS = {
    **dict.fromkeys(("PhotoMetricDistortion", "YOLOXHSVRandomAug", "Mosaic", "CachedMosaic"), 3),
    **dict.fromkeys(("MixUp", "CachedMixUp", "Expand", "RandomCenterCropPad"), 3),
    "Pad": 4,
}


def load_steps(settings: Any) -> Iterator[dict[str, Any]]:
    """Yield the settings of each ``mmext.LoadImage`` in a part of a config."""
    return (one for one in dicts_in(settings) if _name(one) == "LoadImage")


def read_options(step: Mapping[str, Any]) -> ReadOptions:
    """Return the checked arguments of one of :func:`load_steps`."""
    return ReadOptions.of(step.get("value_range"), step.get("bands"), step.get("percentiles"))


def multiband_model(channels: int) -> dict[str, dict[str, Any]]:
    """Return what to change in a model for ImageNet's colours, to train it on more channels."""
    further = channels - 3  # They get the colours' average, as the widened filters do.
    return {
        "data_preprocessor": {
            "type": "mmext.MultibandDataPreprocessor",
            "mean": [123.675, 116.28, 103.53, *[114.5] * further],
            "std": [58.395, 57.12, 57.375, *[57.6] * further],
        },
        # A frozen first layer would never learn what the further bands mean.
        "backbone": {"in_channels": channels, "frozen_stages": -1},
    }


def require_fitting_bands(cfg: Config, *loaders: str) -> None:
    """Raise :class:`UserError` if over three bands are read, and some part cannot take them.

    Only the ``loaders`` that are named are looked at, and by default all three.
    """
    counts = [
        (name, ReadOptions.of(bands=step.get("bands")).channels)
        for name in loaders or _LOADERS
        for step in load_steps(cfg.get(name))
    ]
    channels = max((count for _, count in counts), default=3)
    if channels == 3:
        return
    for name, count in counts:
        if count != channels:
            raise UserError(
                f"{name} reads {count} bands, and another pipeline {channels}. Give each "
                "mmext.LoadImage the same bands."
            )
        for step in map(_name, dicts_in(cfg[name])):
            if channels > _MOST_CHANNELS.get(step, channels):
                raise UserError(
                    f"{step} takes {_MOST_CHANNELS[step]} bands at most, and {name} reads "
                    f"{channels}. Take it out of the pipeline."
                )
    model = cfg.get("model") or {}
    backbone, preprocessor = model.get("backbone") or {}, model.get("data_preprocessor") or {}
    unfit = []
    means = len(preprocessor.get("mean") or ())
    if _name(preprocessor) == "DetDataPreprocessor":
        if means > 1 or preprocessor.get("bgr_to_rgb") or preprocessor.get("rgb_to_bgr"):
            unfit.append("data_preprocessor")
    elif _name(preprocessor) == "MultibandDataPreprocessor" and means != channels:
        unfit.append("data_preprocessor")
    if _name(backbone).startswith("ResNe") and backbone.get("in_channels", 3) != channels:
        unfit.append("backbone")
    if unfit:
        options = [
            f"model.{part}.{key}={value}".replace(" ", "")
            for part in unfit
            for key, value in multiband_model(channels)[part].items()
        ]
        raise UserError(
            f"mmext.LoadImage reads {channels} bands, which do not fit the model's "
            f"{' and '.join(unfit)}. Set these in the config, or pass --cfg-options "
            + " ".join(f"'{option}'" if "[" in option else option for option in options)
        )


def as_trained(own: ReadOptions, checkpoint: Mapping[str, Any]) -> ReadOptions:
    """Return how to read images for a checkpoint, given how the config reads them.

    The bands and the stretch come from the checkpoint where the config states none. Where both
    state one and they differ, as they may for another sensor, the config's stands, with a warning.
    """
    trained = _readings(saved_config(checkpoint), *_LOADERS)
    for keys in ("bands",), _STRETCH:
        ours = own.stated(*keys)
        theirs = [stated for one in trained if (stated := one.stated(*keys))]
        if theirs and not ours:
            own = replace(own, **theirs[0])
            message = f"Images are read with {_text(theirs[0])}, as the checkpoint was trained."
            print_log(message, "current")
        elif theirs and ours not in theirs:
            message = (
                f"The checkpoint was trained on images read with {_text(theirs[0])}, but the "
                f"config's mmext.LoadImage has {_text(ours)}, which is used. Unless these images "
                "are of another kind, take that out."
            )
            print_log(message, "current", logging.WARNING)
    return own


def compare_resumed(cfg: Config, checkpoint: Mapping[str, Any]) -> None:
    """Warn if training goes on with other bands or another stretch than the checkpoint had."""
    before, now = (_readings(one, "train_dataloader") for one in (saved_config(checkpoint), cfg))
    if before and (changed := [one for one in now if one not in before]):
        message = (
            f"The checkpoint was trained on images read with {_text(before[0].stated())}, and "
            f"training goes on with {_text(changed[0].stated())}. Unless that is meant, stop, and "
            "give mmext.LoadImage its earlier arguments."
        )
        print_log(message, "current", logging.WARNING)


def follow_tiles(cfg: Config) -> list[tuple[int, str]]:
    """Give ``cfg`` the stretch of the tiles that it trains on, so that checkpoints carry it.

    A config that states another is left as it is, with a warning. Returns log levels and messages.
    """
    notes = []
    for dataset in dicts_in(cfg.get("train_dataloader")):
        for folder in _image_folders(dataset):
            if (cut := read_tile_stretch(folder)) is None:
                continue
            steps = list(load_steps(dataset))
            own = read_options(steps[0] if steps else {})
            # Tiles that were cut without bands have the colours, whatever their numbers were.
            renumbered = cut.bands is None and own.bands not in (None, (1, 2, 3))
            keys = (*_STRETCH, "bands") if cut.depends_on_bands or renumbered else _STRETCH
            if own.stated(*keys) == cut.stated(*keys):
                continue
            fact = f"The tiles in {folder} were cut with {_text(cut.stated(*keys))}"
            fits = own.bands == cut.bands or "bands" not in keys
            if steps and fits and not own.stated(*_STRETCH):
                for step in load_steps([cfg.get(name) for name in _LOADERS]):
                    if read_options(step) == own:
                        step.update(cut.stated(*_STRETCH))
                notes.append((logging.INFO, f"{fact}, so whole images are read that way too."))
            else:
                message = (
                    f"{fact}, and the config has {_text(own.stated(*keys))}. So mmext detect "
                    "may show the model other pixels than it learns from. Give each "
                    "mmext.LoadImage the tiles' arguments, or cut the tiles again."
                )
                notes.append((logging.WARNING, message))
    return notes


def _image_folders(dataset: Mapping[str, Any]) -> Iterator[Path]:
    """Yield the image folders of a data set that loads them itself, and of its parts."""
    for part in dicts_in(dataset) if "pipeline" in dataset else ():
        prefix = part.get("data_prefix")
        if isinstance(prefix, Mapping) and (folder := prefix.get("img_path", prefix.get("img"))):
            yield Path(dataset.get("data_root") or "", folder)


def _readings(cfg: Any, *loaders: str) -> list[ReadOptions]:
    try:
        return [read_options(step) for name in loaders for step in load_steps(cfg.get(name))]
    except UserError:  # Another package's step of that name.
        return []


def _name(settings: Mapping[str, Any]) -> str:
    kind = settings.get("type")
    return getattr(kind, "__name__", str(kind)).rpartition(".")[2]


def _text(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items()) or "the defaults"
