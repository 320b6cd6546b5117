"""From what a user names, one model or a config and a checkpoint, to settings and a network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config import Config

from mmext.compat.mending import install_mends
from mmext.engine.bands import as_trained, load_steps, read_options
from mmext.engine.checkpoint.exported import checkpoint_meta
from mmext.engine.checkpoint.files import find_checkpoint, load_checkpoint
from mmext.engine.checkpoint.location import is_local, require_model_files
from mmext.engine.checkpoint.trained_model import load_model
from mmext.engine.components import has_whole_model
from mmext.engine.config import (
    dicts_in,
    log_warnings,
    override,
    read_config,
    scope_of,
    tested_dataset,
)
from mmext.engine.config_options import flattened
from mmext.engine.heading import require_fitting_fronts
from mmext.engine.stored_config import as_config, stored_config
from mmext.registry import MODELS
from mmext.utils import UserError
from mmext.utils.files import PathLike
from mmext.utils.model_files import DEFAULT_SCORE_THR, RUNTIMES, is_config, is_onnx, is_safetensors

from .onnx_detector import stored_test_cfg
from .runtimes import read_metadata
from .thresholds import read_thresholds

# In an exported file's config, this stands for a path on the machine that wrote it.
LEFT_OUT = "<left out>"
# What a config says of how torch runs a model.
_FOR_TORCH = ("custom_hooks", "runner_type", "strategy", "compile", "channels_last")


@dataclass(frozen=True)
class ModelSource:
    """A trained model that is not yet built, so that its settings can still be changed.

    Attributes:
        cfg: Its settings. For an ONNX file, ``model`` is an ``OnnxDetector``.
        file: The checkpoint or exported file.
        stored_score_thr: The threshold, or those by class name, that it was exported with.
        warnings: Those on the overrides, which a test has yet to write to its log.
        saved: The checkpoint, if it had to be read.
    """

    cfg: Config
    file: str
    stored_score_thr: float | dict[str, float] | None
    warnings: list[str]
    saved: dict[str, Any] | None

    def score_thr(self, given: Any) -> Any:
        """Give the threshold to use: the stored one, unless the user has given another."""
        stored = self.stored_score_thr
        return stored if given is DEFAULT_SCORE_THR and stored is not None else given

    def require_torch_for(
        self, device: torch.device | None, accelerate: bool, launcher: str = "none"
    ) -> None:
        """Raise :class:`UserError` if an ONNX file is asked for what only a torch model can do."""
        asked = {
            f"--device {device}": device is not None and device.type != "cpu",
            "--accelerate": accelerate,
            "--launcher": launcher != "none",
        }
        if is_onnx(self.file) and (flag := next((key for key in asked if asked[key]), None)):
            raise UserError(
                f"{flag} is for a torch model, and {self.file} runs on the CPU, in one process. "
                "Leave that out, or name a checkpoint."
            )

    def load(self, device: torch.device) -> tuple[Any, tuple[str, ...]]:
        """Return the model, ready to predict, and a name for each of its classes."""
        if is_onnx(self.file):
            with scope_of(self.cfg):
                model = MODELS.build(self.cfg.model)
            return model.eval(), model.classes
        try:
            return load_model(self.cfg, self.file, device, self.saved)
        except TypeError as error:
            if is_config(self.cfg.filename):  # The traceback leads to the user's own code.
                raise
            raise UserError(
                f"The model in {self.cfg.filename} cannot be built: {error}. If a newer mmext or "
                "MMDetection trained it, upgrade. Otherwise name its config before it."
            ) from error


def open_model(
    config: PathLike,
    checkpoint: PathLike | None = None,
    *,
    runtime: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    work_dir: PathLike | None = None,
    loaders: Sequence[str] = (),
    testing: bool = False,
) -> ModelSource:
    """Find a model's settings, and run no code but that of a config which is named.

    Args:
        config: A config. Or a model: a work folder, a checkpoint, an exported file or ``hf://``.
        checkpoint: With a config, such a model.
        runtime: What runs an ONNX file.
        cfg_options: Values by dotted key, which override the settings.
        work_dir: The folder for logs.
        loaders: Those whose data sets will be built, such as ``'test_dataloader'``.
        testing: Whether a runner will load the weights, for a test.
    """
    location = require_model_files(config, checkpoint)
    install_mends()
    options = cfg_options or {}
    cfg, warnings = None, list[str]()
    if checkpoint is not None:
        cfg, warnings = read_config(config, work_dir, options, testing=testing)
    file = find_checkpoint(location, folders=testing and not (cfg is None or has_whole_model(cfg)))
    if cfg is None and is_local(location) and not is_local(file):
        raise UserError(
            f"The latest checkpoint of {location} is at {file}, and a model's folder may not have "
            "anything fetched. If you trust that address, name it instead."
        )
    metadata = read_metadata(file) if is_onnx(file) else None
    if metadata is None and runtime is not None:
        raise UserError(
            f"--runtime is for an ONNX file, and torch runs {location}. Leave it out, or write "
            "such a file with `mmext export`."
        )
    saved = None
    if metadata is None and (cfg is None or is_safetensors(file)):
        saved = load_checkpoint(file)
    meta = checkpoint_meta(metadata) if metadata else (saved or {}).get("meta", {})

    if cfg is None:
        if metadata is None:
            cfg = stored_config(meta.get("cfg"), location, loaders=loaders)
        else:
            cfg = _onnx_config(metadata, location, loaders)
        warnings = override(cfg, location, work_dir, options, testing=testing)
    if not testing:
        log_warnings(warnings)
    if metadata is not None:
        _use_onnx(cfg, file, metadata, runtime or RUNTIMES[0], options)
        if testing:
            require_fitting_fronts(cfg, loaders, heading=bool(metadata.get("heading_labels")))
    # As text, a threshold would name a file to read.
    if not isinstance(score_thr := meta.get("score_thr"), int | float | Mapping | None):
        raise UserError(f"The score_thr in {location} is no number. Export the model again.")
    thresholds = None if score_thr is None else read_thresholds(score_thr)
    return ModelSource(cfg, file, thresholds, warnings, None if testing else saved)


def require_data_paths(cfg: Config, purpose: str) -> None:
    """Raise :class:`UserError` if an exported file left out paths that the user has not given."""
    if keys := [key for key, value in flattened(cfg.to_dict()) if value == LEFT_OUT]:
        raise UserError(
            f"{cfg.filename} does not say where its data is, which {purpose} needs. Name a config "
            f"before it, or pass --cfg-options {' '.join(f'{key}=PATH' for key in keys)}"
        )


def _onnx_config(metadata: Mapping[str, Any], filename: str, loaders: Sequence[str]) -> Config:
    size = metadata["width"], metadata["height"]
    if "config" in metadata:
        cfg = stored_config(metadata["config"], filename, model=False, loaders=loaders)
    else:  # The first release stored no config.
        factor = metadata["scale_factor"]
        resize = {"scale": size} if factor is None else {"scale_factor": float(factor)}
        steps = [
            _load_step(metadata),
            *([{"type": "Resize", "keep_ratio": True, **resize}] if factor != 1 else []),
            {"type": "mmext.LoadRotatedAnnotations"},
            {"type": "PackDetInputs"},
        ]
        dataset = {
            "type": "mmext.OrientedDataset",
            "data_root": LEFT_OUT,
            "ann_file": LEFT_OUT,
            "data_prefix": {"img_path": LEFT_OUT},
            "metainfo": {"classes": tuple(metadata["classes"])},
            "test_mode": True,
            "pipeline": steps,
        }
        values = {
            "default_scope": "mmdet",
            "test_dataloader": {"sampler": {"type": "DefaultSampler", "shuffle": False}},
            "test_evaluator": {"type": "mmext.DOTAMetric"},
        }
        cfg = as_config(values, filename)
        cfg.test_dataloader.dataset = dataset
    cfg.model = {"test_cfg": stored_test_cfg(metadata)}  # For the check of the overrides.
    sizing = _steps_with_a_size(cfg)
    # --size replaces the size that the last of them gives.
    if not metadata.get("dynamic") and sizing and _size_of(*sizing[-1]) != size:
        for step, key in sizing:
            step[key] = size
    return cfg


def _steps_with_a_size(cfg: Config) -> list[tuple[dict[str, Any], str]]:
    """The test pipeline's steps that resize or pad to a stated size, each with its key for it."""
    found = []
    for step in dicts_in(tested_dataset(cfg).get("pipeline")):
        kind = str(getattr(step.get("type"), "__name__", step.get("type"))).rpartition(".")[2]
        key = {"Resize": "scale", "Pad": "size"}.get(kind)
        if key is not None and step.get(key) is not None:
            found.append((step, key))
    return found


def _size_of(step: Mapping[str, Any], key: str) -> tuple[int, ...]:
    return tuple(step[key]) if isinstance(step[key], Sequence) else (step[key], step[key])


def _use_onnx(
    cfg: Config, file: str, metadata: Mapping[str, Any], runtime: str, options: Mapping[str, Any]
) -> None:
    """Put the file, with its own ``test_cfg``, in the place of the config's model."""
    changes = {key: value for key, value in options.items() if key.split(".")[0] == "model"}
    for key in changes:
        if metadata.get("nms") or not key.startswith("model.test_cfg"):
            raise UserError(f"{key} is built into {file}. To change it, export the model again.")
    cfg.model = {
        "type": "mmext.OnnxDetector",
        "path": file,
        "runtime": runtime,
        "test_cfg": stored_test_cfg(metadata),
    }
    cfg.merge_from_dict(changes)
    for key in _FOR_TORCH:
        cfg.pop(key, None)
    if not metadata.get("dynamic") and cfg.get("test_dataloader"):
        # Padding beyond the file's size would only have the image shrunk.
        for step, key in _steps_with_a_size(cfg):
            if key == "size":
                most = metadata["width"], metadata["height"]
                step[key] = tuple(map(min, _size_of(step, key), most))
    trained = {"meta": {"cfg": {"test_dataloader": _load_step(metadata)}}}
    for step in load_steps(cfg.get("test_dataloader")):
        step.update(as_trained(read_options(step), trained).stated())


def _load_step(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "mmext.LoadImage", **read_options(metadata.get("load_image", {})).stated()}
