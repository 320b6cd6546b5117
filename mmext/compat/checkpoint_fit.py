"""Refusing the weights of another model, of which MMEngine only warns."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.runner import runner as _runner

from mmext.utils import UserError

from .patching import replaced


@contextmanager
def fitting_checkpoints(*, fine_tuning: bool = False) -> Iterator[None]:
    """Make runners raise :class:`UserError` for a checkpoint that does not fit their model.

    Args:
        fine_tuning: Accept one that supplies at least half of the model's tensors.
    """
    load_to_model = _runner._load_checkpoint_to_model

    def load(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _checked(model, fine_tuning):
            return load_to_model(model, *args, **kwargs)

    with replaced(_runner, "_load_checkpoint_to_model", load):
        yield


@contextmanager
def _checked(model: torch.nn.Module, fine_tuning: bool) -> Iterator[None]:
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


def _require_fit(
    model: torch.nn.Module,
    missing: Sequence[str],
    misshapen: Sequence[str],
    unexpected: Sequence[str],
    fine_tuning: bool,
) -> None:
    missing = [name for name in missing if not name.endswith("num_batches_tracked")]
    total = sum(not name.endswith("num_batches_tracked") for name in model.state_dict())
    if fine_tuning and 2 * (len(missing) + len(misshapen)) <= total:
        return
    faults = {
        "missing": missing,
        "of another shape": misshapen,
        "in layers that the model lacks": _of_a_deeper_model(model, unexpected),
    }
    found = "; ".join(
        f"{len(names)} {fault} ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})"
        for fault, names in faults.items()
        if names
    )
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
