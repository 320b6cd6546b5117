"""Naming mmext's runner, loops and hooks in a config, so that the saved config says what ran."""

from typing import Any

from mmengine import hooks, runner
from mmengine._strategy import DDPStrategy, SingleDeviceStrategy
from mmengine.config import Config
from mmengine.registry import HOOKS, LOOPS, RUNNERS, STRATEGIES, Registry

from .bands import load_steps

_LOOPS = {
    runner.EpochBasedTrainLoop: "mmext.ResumableEpochLoop",
    runner.IterBasedTrainLoop: "mmext.ResumableIterLoop",
    runner.ValLoop: "mmext.WholeBatchValLoop",
    runner.TestLoop: "mmext.WholeBatchTestLoop",
}


def runner_class(cfg: Config) -> type:
    """The class that ``runner_type`` names, which by default is MMEngine's ``Runner``."""
    return _resolve(RUNNERS, cfg, {"type": cfg.get("runner_type")}, runner.Runner)


def has_whole_model(cfg: Config) -> bool:
    """Whether each process holds all of the model, which FSDP and DeepSpeed shard."""
    if issubclass(runner_class(cfg), runner.FlexibleRunner):
        strategy = _resolve(STRATEGIES, cfg, cfg.get("strategy") or {}, SingleDeviceStrategy)
        return strategy in (SingleDeviceStrategy, DDPStrategy)
    return issubclass(runner_class(cfg), runner.Runner)


def use_mmext_loops(cfg: Config) -> None:
    """Replace MMEngine's four loops in ``cfg`` by their subclasses. Other loops stay."""
    train = cfg.get("train_cfg")
    if isinstance(train, dict) and "by_epoch" in train and "type" not in train:
        train["type"] = "EpochBasedTrainLoop" if train.pop("by_epoch") else "IterBasedTrainLoop"
    defaults = {"train_cfg": object, "val_cfg": runner.ValLoop, "test_cfg": runner.TestLoop}
    for key, default in defaults.items():
        loop = cfg.get(key)
        if isinstance(loop, dict) and (ours := _LOOPS.get(_resolve(LOOPS, cfg, loop, default))):
            loop["type"] = ours


def use_mmext_hooks(cfg: Config) -> None:
    """Replace MMEngine's ``CheckpointHook`` in ``cfg`` by mmext's. Add ``ResumeStateHook``.

    A loop by iteration stays in epoch 0, so its validations are logged by iteration. A
    ``DetVisualizationHook`` that draws is replaced too, where ``mmext.LoadImage`` reads the images.
    """
    if cfg.get("default_hooks") is None:
        cfg.default_hooks = {}
    if "checkpoint" not in cfg.default_hooks:
        cfg.default_hooks.checkpoint = {"type": "CheckpointHook", "interval": 1}  # As MMEngine's.
    cfg.default_hooks.resume_state = {"type": "mmext.ResumeStateHook"}
    for hook in [*cfg.default_hooks.values(), *(cfg.get("custom_hooks") or ())]:
        if isinstance(hook, dict) and _resolve(HOOKS, cfg, hook, object) is hooks.CheckpointHook:
            hook["type"] = "mmext.CheckpointHook"
        elif isinstance(hook, dict) and hook.get("draw") and any(load_steps(cfg.to_dict())):
            drawing = _resolve(HOOKS, cfg, hook, object)
            if (
                drawing.__module__.startswith("mmdet.")
                and drawing.__name__ == "DetVisualizationHook"
            ):
                hook["type"] = "mmext.DetVisualizationHook"
    loop = cfg.get("train_cfg")
    if isinstance(loop, dict) and issubclass(
        _resolve(LOOPS, cfg, loop, object), runner.IterBasedTrainLoop
    ):
        logger = cfg.default_hooks.setdefault("logger", {"type": "LoggerHook"})
        if isinstance(logger, dict) and _resolve(HOOKS, cfg, logger, object) is hooks.LoggerHook:
            cfg.default_hooks.logger.setdefault("log_metric_by_epoch", False)


def _resolve(registry: Registry, cfg: Config, settings: Any, default: type) -> type:
    """The class that ``settings`` name for the config's runner, or ``object`` if there is none."""
    kind = settings.get("type") or default
    if isinstance(kind, str):
        scope = settings.get("_scope_") or cfg.get("default_scope", "mmengine")
        with registry.switch_scope_and_registry(scope) as scoped:
            kind = scoped.get(kind)
    return kind if isinstance(kind, type) else object
