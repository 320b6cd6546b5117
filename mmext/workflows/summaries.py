"""The few lines with which a run begins and ends on the console."""

import os
import shlex
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from mmengine.runner import Runner

from mmext.engine.checkpoint.location import latest_checkpoint
from mmext.engine.dist import unwrapped
from mmext.inference.onnx_detector import OnnxDetector
from mmext.utils.files import PathLike
from mmext.utils.text import format_names, printable

_VALIDATION_METRICS, _TEST_METRICS = 2, 20


def describe_run(runner: Runner, *, training: bool) -> str:
    """The model, the data, the device and the log of a run whose weights are loaded."""
    from mmext.data_tools.check.items import classes_of  # This needs mmcv._ext.

    model = unwrapped(runner.model)
    weights = list(model.parameters())
    about = f"{type(model).__name__}, {sum(one.numel() for one in weights):,} parameters"
    if isinstance(model, OnnxDetector):
        about = f"{short_path(model.path)}, on {model.runtime}"
    elif training and runner.iter:
        about += f", resumed after iteration {runner.iter:,}"
    elif source := runner.cfg.get("load_from"):
        about += f", from {short_path(source)}"

    dataset = (runner.train_dataloader if training else runner.test_dataloader).dataset
    data = f"{len(dataset):,} images"
    if training and runner.val_loop is not None:
        data += f", and {len(runner.val_dataloader.dataset):,} to validate on"
    if classes := classes_of(dataset):
        data += f"; {format_names(classes, 3)}"

    device = weights[0].device if weights else torch.device("cpu")
    place = str(device)
    if device.type == "cpu":
        place += f", {torch.get_num_threads()} thread(s)"
    elif device.type == "cuda":
        place += f", {torch.cuda.get_device_name(device)}"
    if runner.world_size > 1:
        place += f", in each of {runner.world_size} processes"
    log = short_path(runner.logger.log_file or runner.log_dir)
    return labelled([("Model", about), ("Data", data), ("Device", place), ("Log", log)])


def describe_validation(iteration: int, metrics: Mapping[str, Any]) -> str:
    """One line, with the first metrics, which by custom are the means."""
    scores = [f"{name} {value}" for name, value in _numbers(metrics)[:_VALIDATION_METRICS]]
    return printable(f"Validation at iteration {iteration:,}: {', '.join(scores) or 'no score'}")


def describe_test(metrics: Mapping[str, Any], outputs: Mapping[str, PathLike | None]) -> str:
    """The metrics, and the paths of the outputs that there are."""
    scores = _numbers(metrics)
    lines = [labelled(scores[:_TEST_METRICS]) or "There is no score. The log says why."]
    if len(scores) > _TEST_METRICS:
        lines.append(f"The log has {len(scores) - _TEST_METRICS} more.")
    paths = [(name, short_path(path)) for name, path in outputs.items() if path is not None]
    return "\n".join(filter(None, [*lines, labelled(paths)]))


def describe_training(runner: Runner, config: PathLike | None) -> str:
    """The checkpoint, the report and the next command.

    Args:
        runner: The finished runner.
        config: The config for that command, or ``None`` for the work folder's copy.
    """
    from mmext.hooks.report.writing import PAGE  # This needs mmcv._ext.

    checkpoint, report = latest_checkpoint(runner.work_dir)[0], Path(runner.log_dir, PAGE)
    saved = short_path(checkpoint) if checkpoint else "none; see default_hooks.checkpoint"
    rows = [("Checkpoint", saved)]
    if report.is_file():
        rows.append(("Report", short_path(report)))
    else:
        rows.append(("Log", short_path(runner.logger.log_file or runner.log_dir)))
    if checkpoint and runner.cfg.get("test_dataloader"):
        config = config or short_path(Path(runner.work_dir, Path(runner.cfg.filename).name))
        paths = [os.fspath(config), short_path(runner.work_dir)]
        words = [f"./{path}" if path.startswith("-") else path for path in paths]
        rows.append(("Next", shlex.join(["mmext", "test", *words])))
    return labelled(rows)


def labelled(rows: Sequence[tuple[str, str]]) -> str:
    """A line for each label and its text, with the texts aligned."""
    width = max((len(label) for label, _ in rows), default=0) + 1
    return "\n".join(printable(f"{label + ':':<{width}} {text}") for label, text in rows)


def short_path(path: PathLike) -> str:
    """The path from the current folder if it lies in there, and otherwise as it is."""
    inside = Path(path).is_relative_to(Path.cwd())
    return os.path.relpath(path) if inside else os.fspath(path)


def _numbers(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [
        (str(name), f"{float(value):.4f}")
        for name, value in metrics.items()
        if isinstance(value, Real)
    ]
