"""``mmext demo``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mmcv
import torch
from mmengine.runner import Runner

from mmext.compat.mmengine_patches.devices import running_on
from mmext.compat.patching import environment
from mmext.datasets import generate_scenes
from mmext.engine.any_boxes import rotated
from mmext.evaluation import DOTAMetric
from mmext.hooks import OpAccuracyHook, OpProfilerHook
from mmext.hooks.report.writing import PAGE
from mmext.utils.config_files import find_config
from mmext.utils.devices import usable_device
from mmext.utils.files import PathLike, make_work_dir
from mmext.utils.text import printable

from .console import open_console
from .summaries import labelled, short_path
from .train import train

_CONFIG = "s2anet/s2anet_tiny_scenes.py"
_SCENES = {"train": 600, "val": 100}
_PICTURES = 12


@dataclass(frozen=True)
class DemoResult:
    """What the demo found. As a string, it is the summary that the command prints.

    Attributes:
        map50: The mAP at IoU 0.5 on the held-out scenes.
        axis_aligned_map50: The same, for the upright rectangles around the same detections.
        tables: The tables of the operator hooks that were on. The summary has the last, which is
            the profiler's.
        pictures: The folder with pictures of detections.
        log_dir: The folder with the log and the hooks' records.

    Example:
        >>> result = demo()  # doctest: +SKIP
        >>> print(result.map50, sorted(result.pictures.iterdir()))  # doctest: +SKIP
    """

    map50: float
    axis_aligned_map50: float
    tables: tuple[str, ...]
    pictures: Path
    log_dir: Path

    def __str__(self) -> str:
        upright = f"(made axis-aligned: {self.axis_aligned_map50:.3f})"
        rows = [
            ("mAP50 on held-out scenes", f"{self.map50:.3f} {upright}"),
            ("Pictures of detections", short_path(self.pictures)),
            ("Log and hook records", short_path(self.log_dir)),
        ]
        if (self.log_dir / PAGE).is_file():
            rows.append(("The hooks' report", short_path(self.log_dir / PAGE)))
        return "\n\n".join([*self.tables[-1:], labelled(rows)])


def demo(
    work_dir: PathLike = "work_dirs/demo",
    *,
    cfg_options: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    verbose: bool = False,
) -> DemoResult:
    """Generate scenes, train a small S2ANet on them, and score and draw it on others.

    Args:
        work_dir: The folder for the scenes, logs, checkpoints and pictures.
        cfg_options: Values by dotted key, which override those of the demo's config.
        device: Any of torch's devices, such as ``'cpu'``, ``'cuda:1'`` or ``'mps'``. The default
            is MMEngine's choice.
        verbose: Show all of MMEngine's output, in place of a few lines and the progress.

    Returns:
        The scores, the hooks' tables, and the folders of the pictures and the log.

    Example:
        >>> print(demo("work_dirs/demo"))  # doctest: +SKIP
    """
    place = None if device is None else usable_device(device)
    config = find_config(_CONFIG)
    folder = Path(work_dir).absolute()
    make_work_dir(folder)
    for seed, (split, count) in enumerate(_SCENES.items()):
        scenes = folder / "data" / "scenes" / split
        print(printable(f"Generating {count} scenes in {short_path(scenes)}"), flush=True)
        generate_scenes(scenes, count, seed=seed)
    with open_console(verbose=verbose, in_pipes=True):
        with environment(MMEXT_DATA=str(folder / "data")):
            runner = train(
                config, work_dir=folder, cfg_options=cfg_options, device=place, verbose=verbose
            )
        with running_on(place):
            return _score_and_draw(runner, folder)


def _score_and_draw(runner: Runner, folder: Path) -> DemoResult:
    runner.model.eval()
    with torch.no_grad():
        samples = [s for batch in runner.val_dataloader for s in runner.model.val_step(batch)]
    _draw(runner, samples[:_PICTURES], folder / "pictures")
    plain = [sample.to_dict() for sample in samples]
    runner.logger.info("Scoring the detections as they are, and then made axis-aligned")
    return DemoResult(
        map50=_map50(runner, plain),
        axis_aligned_map50=_map50(runner, [_axis_aligned(sample) for sample in plain]),
        tables=tuple(
            hook.table()
            for kind in (OpAccuracyHook, OpProfilerHook)
            for hook in runner.hooks
            if isinstance(hook, kind)
        ),
        pictures=folder / "pictures",
        log_dir=Path(runner.log_dir),
    )


def _draw(runner: Runner, samples: Sequence[Any], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for sample in samples:
        name = Path(sample.img_path).name
        image = mmcv.imread(sample.img_path, channel_order="rgb")
        runner.visualizer.add_datasample(name, image, sample, out_file=str(folder / name))


def _map50(runner: Runner, samples: Sequence[Mapping[str, Any]]) -> float:
    metric = DOTAMetric()
    metric.dataset_meta = runner.val_dataloader.dataset.metainfo
    metric.process(None, samples)
    return float(metric.evaluate(len(samples))["dota/AP50"])


def _axis_aligned(sample: Mapping[str, Any]) -> dict[str, Any]:
    """The sample with each detection replaced by the upright rectangle around it."""
    found = sample["pred_instances"]
    upright = rotated(getattr(found["bboxes"], "tensor", found["bboxes"]), upright=True)
    return {**sample, "pred_instances": {**found, "bboxes": upright}}
