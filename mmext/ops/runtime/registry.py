"""The specs of all operators, mmext's and the user's."""

import functools
from collections.abc import Callable
from typing import Any

from ..spec import OpSpec
from . import observers

_SPECS: dict[tuple[str, str], OpSpec] = {}
_OWN_SPECS: dict[Any, OpSpec] = {}
_INTERNAL: list[OpSpec] = []


def register_op(spec: OpSpec) -> Callable[..., Any]:
    """Register an operator, so that the hooks profile and check it.

    Args:
        spec: One direction of the operator.

    Returns:
        The function to call in place of ``spec.kernel``. Only its calls are seen by the hooks.

    Raises:
        ValueError: If that name and direction are already registered.
    """
    key = (spec.name, spec.direction)
    if key in _SPECS:
        raise ValueError(
            f"register_op: {spec.name!r} already has a {spec.direction} spec. Choose another name."
        )
    _SPECS[key] = spec
    if getattr(spec.kernel, "namespace", None) == "mmext":
        _OWN_SPECS[spec.kernel] = spec  # Its calls are observed beneath the dispatcher.
        return spec.kernel

    @functools.wraps(spec.kernel)
    def observed(*args: Any) -> Any:
        return observers.call(spec, args)

    return observed


def register_spec(kernel: Any, *fields: Any, **named_fields: Any) -> Callable[..., Any]:
    """:func:`register_op` for one of ``torch.ops.mmext``, whose name says what it is.

    ``NAME_backward`` is the backward direction of ``NAME``. The other arguments are those that
    follow ``kernel`` in :class:`OpSpec`.
    """
    name, backward, _ = kernel.__name__.removesuffix(".default").partition("_backward")
    named_fields["direction"] = "backward" if backward else "forward"
    return register_op(OpSpec(name, kernel, *fields, **named_fields))


def registered_ops() -> list[OpSpec]:
    """List the registered operators, mmext's and the user's.

    Returns:
        Every spec, in the order of registration.
    """
    return list(_SPECS.values())


def register_internal(*specs: OpSpec) -> None:
    """Make specs known to the hooks alone, for kernels that are no operators of ``mmext.ops``."""
    _INTERNAL.extend(specs)


def known_specs() -> list[OpSpec]:
    """Those of :func:`registered_ops` and of :func:`register_internal`."""
    return [*_SPECS.values(), *_INTERNAL]


def spec_of(operator: Any) -> OpSpec:
    """The spec of an operator in ``torch.ops.mmext``."""
    return _OWN_SPECS[operator]
