"""``mmext test``."""

# ruff: noqa: PT028 (ruff takes the function for a pytest test)

import os
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import METRICS

from mmext.engine.config import dicts_in
from mmext.engine.config_checks import require_settings
from mmext.engine.runner import open_runner
from mmext.engine.stored_config import as_config
from mmext.evaluation import DOTAMetric
from mmext.inference.model_source import open_model, require_data_paths
from mmext.utils import UserError
from mmext.utils.config_files import find_config
from mmext.utils.devices import usable_device
from mmext.utils.files import PathLike, make_writable_folder
from mmext.utils.model_files import is_onnx

from .console import open_console
from .error_report import check_error_settings, reporting_errors
from .summaries import describe_test


def test(
    config: PathLike,
    checkpoint: PathLike | None = None,
    *,
    work_dir: PathLike | None = None,
    out: PathLike | None = None,
    show: bool = False,
    show_dir: PathLike | None = None,
    wait_time: float = 2.0,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str = "none",
    errors: bool = True,
    errors_dir: PathLike | None = None,
    errors_score_thr: float | None = None,
    device: str | torch.device | None = None,
    verbose: bool = False,
    runtime: str | None = None,
    accelerate: bool = False,
) -> dict[str, Any]:
    """Score a model on a config's test set, or on the one that it was trained with.

    Args:
        config: The config file. Or a model by itself, as :class:`Detector` takes it.
        checkpoint: After a config: a checkpoint, an exported file, a work folder, ``hf://...``, or
            any address that MMEngine has a loader for.
        work_dir: The folder for logs; see :func:`load_config`.
        out: A folder for DOTA's ``Task1_<class>.txt`` files, or a ``.pkl`` file for
            MMDetection's dump of the predictions.
        show: Show each image with its detections in a window.
        show_dir: Save those pictures. As in MMDetection, a relative path starts at the run's log
            folder.
        wait_time: Seconds for which each picture is shown.
        cfg_options: Values by dotted key, which override the config's.
        launcher: ``'none'``, ``'pytorch'``, ``'slurm'`` or ``'mpi'``.
        errors: Also report where the model goes wrong. That needs labels and ``DOTAMetric``, and
            changes no metric.
        errors_dir: The folder for that report. The default is ``errors`` in the run's log folder.
        errors_score_thr: The least score at which the report counts a detection. The default is
            the one with the best F1.
        device: Any of torch's devices, such as ``'cpu'``, ``'cuda:1'`` or ``'mps'``. The default
            is MMEngine's choice.
        verbose: Show all of MMEngine's output on a terminal too, in place of a progress bar.
        runtime: For an ONNX file: ``'onnxruntime'``, which is the default, or ``'openvino'``.
        accelerate: Run with ``AccelerateHook(model=True)``, for speed.

    Returns:
        The metrics by name.

    Example:
        >>> metrics = test("my_config.py", "work_dirs/my_config/epoch_12.pth")  # doctest: +SKIP
        >>> print(metrics["dota/mAP"])  # doctest: +SKIP
    """
    place = None if device is None else usable_device(device)
    options = {"launcher": launcher, **(cfg_options or {})}
    source = open_model(
        config,
        checkpoint,
        runtime=runtime,
        cfg_options=options,
        work_dir=work_dir,
        loaders=["test_dataloader"],
        testing=True,
    )
    cfg, exported = source.cfg, is_onnx(source.file)
    if checkpoint is None:
        require_data_paths(cfg, "testing")
        cfg = _with_usual_runtime(cfg)
    require_settings(cfg, "testing", "model", "test_dataloader", "test_cfg", "test_evaluator")
    source.require_torch_for(place, accelerate, cfg.launcher)
    place = torch.device("cpu") if exported else place
    cfg.load_from = None if exported else source.file
    # A config that was saved by a resumed run says True, which would build the training loop.
    cfg.resume = False
    if show or show_dir is not None:
        _enable_drawing(cfg, show, show_dir, wait_time)
    wants_pickle = out is not None and Path(out).suffix in (".pkl", ".pickle")
    if out is not None and not wants_pickle:
        _enable_dota_files(cfg, out)
    elif out is not None:
        _require_writable_file(out)
    check_error_settings(errors, errors_dir, errors_score_thr)

    with open_console(verbose=verbose) as console, open_runner(cfg, device=place) as runner:
        for warning in source.warnings:
            runner.logger.warning(warning)
        if exported:
            runner.model.follow(runner.test_dataloader.dataset)
        if accelerate:
            runner.register_hook({"type": "mmext.AccelerateHook", "model": True})
        if cfg.get("check_data", True):
            from mmext.data_tools.check.quick import check_before_testing  # This needs mmcv._ext.

            check_before_testing(runner)
        if out is not None and wants_pickle:
            # Imported late, since it needs the mmcv._ext that load_config supplies.
            from mmdet.evaluation import DumpDetResults

            runner.test_evaluator.metrics.append(DumpDetResults(out_file_path=os.fspath(out)))
        with reporting_errors(runner, errors_dir, errors_score_thr) if errors else nullcontext():
            with console.watching(runner):
                metrics: dict[str, Any] = runner.test()
            pictures = None if show_dir is None else Path(runner.log_dir, show_dir)
            if runner.rank == 0:
                console.say(describe_test(metrics, {"Detections": out, "Pictures": pictures}))
        if pictures is not None:
            runner.logger.info(f"The pictures are in {pictures}")
    return metrics


# pytest would otherwise collect this function in any test file that imports it.
test.__test__ = False  # type: ignore[attr-defined]


def _with_usual_runtime(cfg: Config) -> Config:
    """Add a loop, hooks and a visualizer, none of which is taken from a model's file."""
    usual = Config.fromfile(find_config("_base_/default_runtime.py"))
    own = cfg.to_dict()
    usual.merge_from_dict({"test_cfg": {}, "log_processor.by_epoch": False})
    # The model's scope may be MMRotate's, which does not have this hook.
    usual.default_hooks.visualization.type = "mmdet.DetVisualizationHook"
    usual.merge_from_dict(own)
    return as_config(usual.to_dict(), cfg.filename)


def _enable_drawing(cfg: Config, show: bool, show_dir: PathLike | None, wait_time: float) -> None:
    hook = (cfg.get("default_hooks") or {}).get("visualization")
    if hook is None:
        raise UserError(
            "--show and --show-dir need a hook that draws. Add "
            f"`visualization=dict(type='DetVisualizationHook')` to default_hooks in {cfg.filename}."
        )
    hook.draw = True
    if show:
        if sys.platform == "linux" and not (os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
            raise UserError("--show needs a display, and there is none. Use --show-dir DIR.")
        hook.update(show=True, wait_time=wait_time)
    if show_dir is not None:
        if Path(show_dir).is_absolute():
            make_writable_folder(show_dir, "the picture folder", "--show-dir")
        hook.test_out_dir = os.fspath(show_dir)


def _enable_dota_files(cfg: Config, out: PathLike) -> None:
    writers = [one for one in dicts_in(cfg.test_evaluator) if _is_dota_metric(one.get("type"))]
    if not writers:
        raise UserError(
            f"--out {out} asks for a folder of DOTA files, but test_evaluator has no "
            "mmext.DOTAMetric to write them. Add that metric, or name a .pkl file."
        )
    if Path(out).is_file():
        raise UserError(f"--out {out} is a file. Name a folder, or a file that ends in .pkl.")
    make_writable_folder(out, "the output folder", "--out")
    writers[0]["out_dir"] = os.fspath(out)


def _is_dota_metric(kind: Any) -> bool:
    """A pure-Python config has the class itself, and its saved copy the class's import path."""
    found = METRICS.get(kind) if isinstance(kind, str) and "." in kind else kind
    return isinstance(found, type) and issubclass(found, DOTAMetric)


def _require_writable_file(out: PathLike) -> None:
    file = Path(out)
    make_writable_folder(file.parent, "the output folder", "--out")
    if file.is_dir() or (file.exists() and not os.access(file, os.W_OK)):
        raise UserError(f"--out {out} is a folder or a read-only file. Name another.")
