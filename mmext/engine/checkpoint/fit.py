"""Loading weights into a model, and refusing another model's, of which MMEngine only warns."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.logging import print_log
from mmengine.runner.checkpoint import _load_checkpoint_to_model
from torch.nn.parameter import is_lazy

from mmext.utils import UserError
from mmext.utils.files import PathLike
from mmext.utils.state_dicts import (
    format_mismatches,
    nan_tensors,
    non_finite_tensors,
    without_counters,
)
from mmext.utils.text import format_names

from ..dist import unwrapped
from .files import load_checkpoint
from .saved_config import saved_model_config


def load_weights(
    model: torch.nn.Module, filename: PathLike, *, fine_tuning: bool = False
) -> dict[str, Any]:
    """Load a checkpoint into a model, with the checks of mmext's commands.

    Tensors with a NaN or an infinity are loaded, and named in a warning.

    Args:
        model: The model, or its DDP wrapper.
        filename: A file, a work folder, or any address that MMEngine has a loader for.
        fine_tuning: Check as for ``load_from``: accept a file that supplies at least half of the
            model's tensors, and only warn of other settings.

    Returns:
        The checkpoint, with its tensors on the CPU.

    Raises:
        UserError: If the file is damaged, cannot be read safely, or does not fit the model.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> torch.save({"state_dict": model.state_dict(), "meta": {"epoch": 12}}, "epoch_12.pth")
        >>> checkpoint = load_weights(model, "epoch_12.pth")  # doctest: +SKIP
        >>> checkpoint["meta"]  # doctest: +SKIP
        {'epoch': 12}
    """
    checkpoint = load_checkpoint(os.fspath(filename))
    load_into_model(model, checkpoint, fine_tuning=fine_tuning)
    return checkpoint


def load_into_model(
    model: torch.nn.Module,
    checkpoint: Mapping[str, Any],
    *,
    fine_tuning: bool,
    require_finite: bool = False,
) -> None:
    """Load a checkpoint that has been read, checked as in :func:`load_weights`."""
    compare_settings(model, checkpoint, fine_tuning=fine_tuning)
    with fit_checked(model, fine_tuning=fine_tuning, require_finite=require_finite):
        _load_checkpoint_to_model(unwrapped(model), checkpoint)


@contextmanager
def fit_checked(
    model: torch.nn.Module, *, fine_tuning: bool, require_finite: bool = False
) -> Iterator[None]:
    """Check the state dict that this block loads into the model, as :func:`load_weights` does.

    With ``require_finite``, a NaN, or an infinite parameter, is an error and not only a warning.
    """
    model = unwrapped(model)
    # A mask or a quantiser's range may be infinite by design. A parameter may be unset as yet.
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    by_design = set(non_finite_tensors(_tensors(model)))
    nan_by_design = set(nan_tensors(_tensors(model))) - parameters
    # The loader's own findings count, since modules may rename or resize tensors as they load.
    errors: list[str] = []

    def before(*args: Any) -> None:
        nonlocal errors
        errors = args[-1]  # The list to which every module adds its errors.

    def after(module: torch.nn.Module, keys: Any) -> None:
        misshapen = re.findall(r"size mismatch for (\S+):", "\n".join(errors))
        _require_fit(model, keys.missing_keys, misshapen, keys.unexpected_keys, fine_tuning)

    with (
        model._register_load_state_dict_pre_hook(before),
        model.register_load_state_dict_post_hook(after),
    ):
        yield
    loaded = _tensors(model)
    found = non_finite_tensors(loaded)
    nans = set(nan_tensors({name: loaded[name] for name in found})) - nan_by_design
    if names := [name for name in found if name in nans or name not in by_design]:
        # A frozen layer can work with an infinite variance, and training lets that one be.
        diverged = bool(nans or parameters.intersection(names))
        message = (
            f"The checkpoint has NaN or infinite values in {len(names)} tensor(s): "
            f"{format_names(names)}. Its training {'' if diverged else 'may have '}diverged. Use "
            "an earlier checkpoint, or train again with a lower learning rate."
        )
        if require_finite and diverged:
            raise UserError(message)
        print_log(message, "current", logging.WARNING)


def _tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    return {name: tensor.detach() for name, tensor in named if not is_lazy(tensor)}


def compare_settings(
    model: torch.nn.Module, checkpoint: Mapping[str, Any], *, fine_tuning: bool
) -> None:
    """Ask a model with the method ``options_to_match`` about the config in the checkpoint."""
    compare = getattr(unwrapped(model), "options_to_match", None)
    if compare is None or (trained_as := saved_model_config(checkpoint)) is None:
        return
    if options := compare(trained_as):
        message = (
            "The checkpoint was trained with other settings than the config's, so its boxes would "
            f"come out wrong. To match it, pass --cfg-options {' '.join(options)}"
        )
        if not fine_tuning:
            raise UserError(message)
        print_log(message, "current", logging.WARNING)


def _require_fit(
    model: torch.nn.Module,
    missing: Sequence[str],
    misshapen: Sequence[str],
    unexpected: Sequence[str],
    fine_tuning: bool,
) -> None:
    rebuilt = _rebuilt_from_weights(model)
    missing = [n for n in missing if n not in rebuilt and not n.endswith("num_batches_tracked")]
    total = len(without_counters(model.state_dict()))
    if fine_tuning and 2 * (len(missing) + len(misshapen)) <= total:
        return
    faults = {
        "missing": missing,
        "of another shape": misshapen,
        "in layers that the model lacks": _of_a_deeper_model(model, unexpected),
    }
    found = format_mismatches(faults)
    if not found:
        return
    remedy = (
        "Point load_from at a checkpoint of a like model. Weights of a backbone alone go in "
        "model.backbone.init_cfg."
        if fine_tuning
        else "Use the config and --cfg-options that it was trained with; training saves them in "
        "its work folder. To fine-tune from it, train with --cfg-options load_from=CHECKPOINT."
    )
    raise UserError(
        f"The checkpoint does not fit the config's model of {total} tensors: {found}. {remedy}"
    )


def _rebuilt_from_weights(model: torch.nn.Module) -> set[str]:
    """The buffers that e2cnn's convolutions, as in ReDet, work out anew when they leave training.

    They drop them in training, so a checkpoint lacks them. A frozen layer keeps those that it has.
    """
    return {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules(remove_duplicate=False)
        if module.training and any(c.__module__.startswith("e2cnn.") for c in type(module).__mro__)
        for name in ("filter", "expanded_bias")
    }


def _of_a_deeper_model(model: torch.nn.Module, unexpected: Sequence[str]) -> list[str]:
    """The tensors of numbered blocks past the end of a stack, as a ResNet-34 has for a ResNet-18.

    Other spare tensors, such as a teacher's or a classifier's, do no harm.
    """
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}

    def is_past_the_end(name: str) -> bool:
        parts = name.split(".")[:-1]
        absent = (part for i, part in enumerate(parts) if ".".join(parts[: i + 1]) not in modules)
        return next(absent, "").isdigit()

    return [name for name in unexpected if is_past_the_end(name)]
