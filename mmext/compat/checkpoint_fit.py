"""Refusing the weights of another model, of which MMEngine only warns."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.logging import print_log
from mmengine.runner import runner as _runner

from mmext.utils import UserError

from .patching import replaced
from .saved_config import saved_model_config


@contextmanager
def fitting_checkpoints(*, fine_tuning: bool = False) -> Iterator[None]:
    """Make runners raise :class:`UserError` for a checkpoint that does not fit their model.

    A model with the method ``options_to_match`` is also asked about the config in the checkpoint.

    Args:
        fine_tuning: Accept one that supplies at least half of the model's tensors, and only warn
            of other settings.
    """
    load_to_model = _runner._load_checkpoint_to_model

    def load(model: torch.nn.Module, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        with fit_checked(model, checkpoint, fine_tuning):
            return load_to_model(model, checkpoint, *args, **kwargs)

    with replaced(_runner, "_load_checkpoint_to_model", load):
        yield


def require_related_tensors(
    model: torch.nn.Module, state_dict: Mapping[str, Any], prefix: str = ""
) -> None:
    """Refuse tensors that are mostly not the model's, unless the others are half of the model.

    This is the least that any use needs: a part of the model passes, and so does the model with
    much else.
    """
    own = _counted(model.state_dict())
    given = _counted({k[len(prefix) :]: v for k, v in state_dict.items() if k.startswith(prefix)})
    missing = [name for name in own if name not in given]
    misshapen = [
        name
        for name, tensor in own.items()
        if name in given and getattr(given[name], "shape", None) != getattr(tensor, "shape", None)
    ]
    if 2 * (len(own) - len(missing) - len(misshapen)) < min(len(own), len(given)):
        foreign = [name for name in given if name not in own]
        found = _listed({"missing": missing, "of another shape": misshapen, "unknown": foreign})
        raise UserError(
            f"The checkpoint does not fit the config's model of {len(own)} tensors: {found}. Use "
            "the config that it was trained with. Weights of a backbone alone go in "
            "model.backbone.init_cfg."
        )


@contextmanager
def fit_checked(
    model: torch.nn.Module, checkpoint: Mapping[str, Any], fine_tuning: bool
) -> Iterator[None]:
    """Apply the checks of :func:`fitting_checkpoints` to the loading that this block does."""
    _compare_settings(model, checkpoint, fine_tuning)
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


def _compare_settings(
    model: torch.nn.Module, checkpoint: Mapping[str, Any], fine_tuning: bool
) -> None:
    compare = getattr(model, "options_to_match", None)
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
    total = len(_counted(model.state_dict()))
    if fine_tuning and 2 * (len(missing) + len(misshapen)) <= total:
        return
    faults = {
        "missing": missing,
        "of another shape": misshapen,
        "in layers that the model lacks": _of_a_deeper_model(model, unexpected),
    }
    found = _listed(faults)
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


def _counted(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name: t for name, t in tensors.items() if not name.endswith("num_batches_tracked")}


def _listed(faults: Mapping[str, Sequence[str]]) -> str:
    return "; ".join(
        f"{len(names)} {fault} ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})"
        for fault, names in faults.items()
        if names
    )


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
