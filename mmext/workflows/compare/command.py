"""``mmext compare``."""

import copy
import dataclasses
import itertools
import math
import os
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.config import Config
from mmengine.runner import Runner

from mmext.engine.checkpoint.classes import match_classes
from mmext.engine.checkpoint.files import load_checkpoint
from mmext.engine.checkpoint.fit import load_into_model
from mmext.engine.config import load_config, scope_of
from mmext.engine.config_checks import require_scope_package, require_settings
from mmext.engine.random_state import RandomState
from mmext.utils import UserError
from mmext.utils.config_files import named_path
from mmext.utils.devices import has_float64, usable_device
from mmext.utils.files import PathLike
from mmext.utils.state_dicts import format_mismatches

from .findings import add_layers, add_losses
from .result import CompareResult
from .setups import Arithmetic, Setup, build_model, seed_all
from .taps import Tape

_KINDS = ("amp", "compile", "cuda", "float64")
_CPU = torch.device("cpu")


def compare(
    config: PathLike,
    checkpoint: PathLike | None = None,
    *,
    against: PathLike,
    batches: int = 2,
    threshold: float | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
) -> CompareResult:
    """Run the same training batches, weights and random draws in two set-ups.

    Args:
        config: The config file. Its training data serve both sides.
        checkpoint: The weights of both sides. The default is those that training would begin with.
        against: ``'amp'``, ``'compile'``, ``'cuda'``, ``'float64'``, or another config file, whose
            model has the same weights.
        batches: How many batches to run.
        threshold: The greatest relative error of an output or a loss that passes. The default is
            1e-4 for float32, 0.02 for float16 or on CUDA, and 0.1 for bfloat16.
        cfg_options: Values by dotted key, which override those of both configs.
        device: Where both sides run, by default the CPU. Against ``'cuda'``, it is the device that
            is compared with the CPU.

    Returns:
        The losses, each layer's error and the verdict.

    Raises:
        UserError: If an argument is wrong, the device is missing, or the models' weights differ in
            name or shape.

    Example:
        >>> result = compare("my_config.py", against="float64")  # doctest: +SKIP
        >>> result.passed, result.jump  # doctest: +SKIP
        (True, None)
    """
    against = os.fspath(against)
    _check_arguments(against, batches, threshold)
    place = _device(against, device)
    files = (config, config if against in _KINDS else against)
    cfgs = [load_config(file, cfg_options=cfg_options) for file in files]
    for cfg, needed in zip(cfgs, (["train_dataloader"], []), strict=True):
        require_settings(cfg, "a comparison", "model", *needed)
        require_scope_package(cfg)
    ours, theirs = _arithmetic(cfgs[0], cfgs[1], against, place)
    result = CompareResult(
        (f"{files[0]}, {ours}", f"{files[1]}, {theirs}"),
        max(ours.threshold, theirs.threshold) if threshold is None else threshold,
    )
    state = RandomState()
    try:
        data, dataset = _batches(cfgs[0], batches)
        models = _models(cfgs[0], cfgs[1], checkpoint, dataset)
        first, second = Setup(cfgs[0], models[0], ours), Setup(cfgs[1], models[1], theirs)
        _run(result, first, second, data)
    finally:
        state.restore()
    return result


def _run(result: CompareResult, first: Setup, second: Setup, batches: list[Any]) -> None:
    ours, theirs = first.arithmetic, second.arithmetic
    _forget_graphs(first, second)
    for seed, batch in enumerate(batches):
        add_losses(result, first.step(batch, seed, theirs), second.step(batch, seed, ours))
    _forget_graphs(first, second)
    for seed, batch in enumerate(batches):
        recorded = Tape()
        lead = first.step(batch, seed, theirs, recorded)
        held = Tape(recorded)
        follower = second.step(batch, seed, ours, held, lead.calls)
        add_layers(result, (lead, follower), (recorded, held), (ours, theirs))
    _forget_graphs(first, second)


def _forget_graphs(*setups: Setup) -> None:
    """torch does not compile again when hooks come or go."""
    if any(setup.arithmetic.compile is not None for setup in setups):
        torch.compiler.reset()


def _check_arguments(against: str, batches: int, threshold: float | None) -> None:
    if against not in _KINDS and not named_path(against).is_file():
        raise UserError(
            f"--against must be {', '.join(_KINDS)} or a config file, and there is no file at "
            f"{against!r}."
        )
    if batches < 1:
        raise UserError(f"--batches must be 1 or more, got {batches}.")
    if threshold is not None and not 0 <= threshold < math.inf:
        raise UserError(f"--threshold must be a relative error of 0 or more, got {threshold}.")


def _device(against: str, device: str | torch.device | None) -> torch.device:
    if against == "cuda" and device is None and not torch.cuda.is_available():
        raise UserError(
            f"--against cuda needs a GPU, and torch {torch.__version__} sees none. Check the "
            "driver, CUDA_VISIBLE_DEVICES and that this build of torch is for CUDA."
        )
    place = usable_device(device or ("cuda" if against == "cuda" else "cpu"))
    if against == "cuda" and place.type == "cpu":
        raise UserError("--against cuda compares --device with the CPU. Name a GPU, or no device.")
    return place


def _arithmetic(
    cfg: Config, other: Config, against: str, device: torch.device
) -> tuple[Arithmetic, Arithmetic]:
    own, change = Arithmetic.of(cfg, device), dataclasses.replace
    if against == "amp":
        return Arithmetic.of(cfg, device, amp=False), Arithmetic.of(cfg, device, amp=True)
    if against == "compile":
        return change(own, compile=None), change(own, compile=own.compile or {})
    if against == "cuda":
        return Arithmetic.of(cfg, _CPU), own
    if against == "float64":
        return own, Arithmetic(device if has_float64(device) else _CPU, torch.float64, None)
    return own, Arithmetic.of(other, device)


def _models(
    cfg: Config, other: Config, checkpoint: PathLike | None, dataset: Any
) -> tuple[Any, Any]:
    tuning = checkpoint is None
    weights = cfg.get("load_from") if tuning else checkpoint
    saved = None if weights is None else load_checkpoint(os.fspath(weights))
    settings = copy.deepcopy(cfg.model)  # Some models write to their config as they are built.
    first = build_model(cfg, initialise=tuning)
    if saved is not None:
        with scope_of(cfg):
            match_classes(saved, first, settings, dataset, "fine-tuning" if tuning else "testing")
        load_into_model(first, saved, fine_tuning=tuning)
    second = build_model(other, initialise=False)
    ours, theirs = (dict(model.named_parameters()) for model in (first, second))
    mismatches = {
        "only in the first": [name for name in ours if name not in theirs],
        "only in the second": [name for name in theirs if name not in ours],
        "of another shape": [n for n in ours if n in theirs and ours[n].shape != theirs[n].shape],
    }
    if found := format_mismatches(mismatches):
        raise UserError(
            f"The models of {cfg.filename} and {other.filename} cannot share their weights: "
            f"{found}. To compare unlike models, train both and use `mmext report A B`."
        )
    second.load_state_dict(first.state_dict(), strict=False)
    return first, second


def _batches(cfg: Config, count: int) -> tuple[list[Any], Any]:
    seed = (cfg.get("randomness") or {}).get("seed") or 0
    settings = {**cfg.train_dataloader, "num_workers": 0, "persistent_workers": False}
    settings.pop("prefetch_factor", None)
    with scope_of(cfg):
        seed_all(seed)
        loader = Runner.build_dataloader(settings, seed=seed)
        batches = list(itertools.islice(loader, count)) if len(loader.dataset) else []
    if not batches:
        raise UserError(f"train_dataloader of {cfg.filename} gives no batch. Run mmext check-data.")
    return batches, loader.dataset
