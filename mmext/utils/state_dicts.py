"""Comparing the tensors of two state dicts by name and shape."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .errors import UserError


def require_related_tensors(
    own: Mapping[str, Any], state_dict: Mapping[str, Any], prefix: str = ""
) -> None:
    """Refuse a state dict unless half of its tensors, or half of the model's ``own``, match.

    This is the weakest check: a part of the model passes, and so does the model with much else.
    """
    own = without_counters(own)
    given = without_counters(
        {k[len(prefix) :]: v for k, v in state_dict.items() if k.startswith(prefix)}
    )
    missing = [name for name in own if name not in given]
    misshapen = [
        name
        for name, tensor in own.items()
        if name in given and getattr(given[name], "shape", None) != getattr(tensor, "shape", None)
    ]
    if 2 * (len(own) - len(missing) - len(misshapen)) < min(len(own), len(given)):
        foreign = [name for name in given if name not in own]
        found = format_mismatches(
            {"missing": missing, "of another shape": misshapen, "unknown": foreign}
        )
        raise UserError(
            f"The checkpoint does not fit the config's model of {len(own)} tensors: {found}. Use "
            "the config that it was trained with. Weights of a backbone alone go in "
            "model.backbone.init_cfg."
        )


def without_counters(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors but for batch norm's step counters, which many files leave out."""
    return {name: t for name, t in tensors.items() if not name.endswith("num_batches_tracked")}


def format_mismatches(faults: Mapping[str, Sequence[str]]) -> str:
    """Each kind of mismatch with its count and first three names, or "" if there is none."""
    return "; ".join(
        f"{len(names)} {fault} ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})"
        for fault, names in faults.items()
        if names
    )


def non_finite_tensors(tensors: Mapping[str, Any]) -> list[str]:
    """The names of the dense tensors in a state dict that hold a NaN or an infinity."""
    return [name for name, tensor in _floats(tensors) if not tensor.isfinite().all()]


def nan_tensors(tensors: Mapping[str, Any]) -> list[str]:
    """Those that hold a NaN. An infinity may be there by design, as in a mask."""
    return [name for name, tensor in _floats(tensors) if tensor.isnan().any()]


def _floats(tensors: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return (
        (name, tensor.float() if tensor.itemsize == 1 else tensor)
        for name, tensor in tensors.items()
        # A module's extra state may be any object. torch has no isfinite for most 8-bit floats.
        if getattr(getattr(tensor, "dtype", None), "is_floating_point", False)
        and str(tensor.layout) == "torch.strided"
    )
