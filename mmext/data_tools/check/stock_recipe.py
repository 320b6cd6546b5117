"""The model and the schedule of a config that ``--base`` adapts to a folder."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from mmext.engine.bands import multiband_model
from mmext.engine.config import dicts_in, load_config
from mmext.engine.config_checks import require_scope_package
from mmext.engine.heading import heading_head
from mmext.utils import UserError
from mmext.utils.config_files import require_config_file
from mmext.utils.files import PathLike

from .config_source import assignment
from .recipe import CLASS_COUNT
from .train_settings import TrainSettings

# These tell of the base's data set and its epochs, so they are replaced and not merged.
_REPLACED = (
    *("train_dataloader", "val_dataloader", "test_dataloader", "val_evaluator", "test_evaluator"),
    *("train_cfg", "val_cfg", "test_cfg", "param_scheduler"),
)
_HOOKS = ("mmext.OpProfilerHook", "mmext.OpAccuracyHook", "mmext.ModelAccuracyHook")


class StockRecipe:
    """Keeps another config's model, weights and optimiser. It has the interface of ``Recipe``.

    Raises:
        UserError: If the config is not of a detector that learns from boxes alone.
    """

    scope = "mmdet."

    def __init__(self, path: PathLike) -> None:
        name = os.fspath(path)
        # MMEngine would put another package's scope on every part that its prefix loads.
        self.base = name if name.startswith("mmext::") else str(require_config_file(path).resolve())
        cfg = self._cfg = load_config(self.base)
        require_scope_package(cfg)
        self._class_counts = list(_class_counts(cfg.get("model"), "model"))
        steps = [one for one in dicts_in(cfg.get("train_dataloader")) if "type" in one]
        labels = next((one for one in steps if str(one["type"]).endswith("Annotations")), None)
        if not self._class_counts or labels is None or not cfg.get("optim_wrapper"):
            raise UserError(
                f"--base needs a whole config for training, and {name} lacks a model with "
                "num_classes, an optim_wrapper, or a train_dataloader that loads annotations. Give "
                "one such as mmext::s2anet/s2anet_r50_dota.py."
            )
        if labels.get("with_mask") or labels.get("with_seg") or "Panoptic" in str(labels["type"]):
            raise UserError(f"{name} trains on masks. Give --base a detector of boxes alone.")
        if heading_head(cfg):
            raise UserError(
                f"{name} predicts a heading, for classes of its own. Give --heading in place of "
                "--base."
            )
        own = "Rotated" in str(labels["type"])
        self.box_type = labels.get("box_type", "mmext_rbox" if own else "hbox")
        self.label_steps = [one for one in steps if str(one["type"]).endswith("ConvertBoxType")]

    def pad_size_divisor(self, settings: TrainSettings) -> int:
        """The model pads its input to a multiple of this. A stock one may leave that to a step."""
        inherited = self._cfg.model.get("data_preprocessor") or {}
        return max(int(inherited.get("pad_size_divisor") or 1), 32)

    def text(self, settings: TrainSettings, channels: int) -> str:
        """The source of the model and the schedule, for images of so many channels."""
        text = "".join(assignment(f"_base_.{key}", CLASS_COUNT) for key in self._class_counts)
        text += "".join(f"del _base_.{key}\n" for key in _REPLACED if key in self._cfg)
        padding = {"pad_size_divisor": self.pad_size_divisor(settings)}
        model: dict[str, Any] = {"data_preprocessor": padding}
        # A stock model's batch augmentations expect its own sizes.
        if (self._cfg.model.get("data_preprocessor") or {}).get("batch_augments"):
            model["data_preprocessor"]["batch_augments"] = None
        backbone = self._cfg.model.get("backbone") or {}
        if channels == 3 and backbone.get("in_channels", 3) != 3:
            raise UserError(
                f"{self.base} takes {backbone['in_channels']} bands, and the folder is read with "
                "three. Give as many --bands, or another --base."
            )
        if channels > 3:
            if backbone.get("type") != "mmext.ResNet":
                raise UserError(
                    f"Only mmext.ResNet widens its pretrained weights for {channels} bands, and "
                    f"{self.base} has another backbone. Give three --bands, or leave out --base."
                )
            for name, part in multiband_model(channels).items():
                model[name] = model.get(name, {}) | part
        steps = settings.iterations
        warm_up = {"start_factor": 0.001, "by_epoch": False, "end": min(steps // 10 + 2, 500)}
        values = {
            "model": model,
            "train_cfg": {"type": "IterBasedTrainLoop", "max_iters": steps, "val_interval": steps},
            "val_cfg": {"type": "ValLoop"},
            "test_cfg": {"type": "TestLoop"},
            "param_scheduler": [
                {"type": "LinearLR", **warm_up},
                {"type": "CosineAnnealingLR", "by_epoch": False},
            ],
            "default_hooks": {
                "checkpoint": {"type": "CheckpointHook", "by_epoch": False, "interval": 1000}
            },
            "log_processor": {"by_epoch": False},
            "custom_hooks": [{"type": name} for name in _HOOKS],
            "val_evaluator": {"type": "mmext.DOTAMetric"},
            "test_evaluator": {"type": "mmext.DOTAMetric"},
        }
        # It may name a metric of the base's evaluator.
        if ((self._cfg.get("default_hooks") or {}).get("checkpoint") or {}).get("save_best"):
            text += "del _base_.default_hooks.checkpoint.save_best\n"
        return text + "".join(assignment(*item) for item in values.items())

    def loader(self, role: str) -> dict[str, Any]:
        """The settings that a data loader does not inherit, but for its data set."""
        kind = "InfiniteSampler" if role == "train" else "DefaultSampler"
        sampler = {"type": kind, "shuffle": role == "train"}
        return {"batch_size": 1, "num_workers": 0, "sampler": sampler}


def _class_counts(settings: Any, path: str) -> Iterator[str]:
    """Yield the path of each ``num_classes`` but an RPN's."""
    if isinstance(settings, Mapping):
        for key, value in settings.items():
            if key == "num_classes":
                yield f"{path}.{key}"
            elif key != "rpn_head" and str(key).isidentifier():
                yield from _class_counts(value, f"{path}.{key}")
    elif isinstance(settings, list | tuple):
        for index, value in enumerate(settings):
            yield from _class_counts(value, f"{path}[{index}]")
