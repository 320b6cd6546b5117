"""An operator's one description, which the hooks and the generic tests read."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor

Args = tuple[Any, ...]
Outputs = tuple[Tensor, ...]
Rule = Literal["exact", "relative", "absolute"]


class Cost(NamedTuple):
    """The bytes that a call must read and write, and the arithmetic that it must do.

    Attributes:
        bytes: The bytes of the inputs and outputs.
        flops: The floating-point operations.
    """

    bytes: int
    flops: int


class Pair(NamedTuple):
    """A kernel's output, the reference's, and the rule by which they are compared.

    ``exact`` asks for ``diff3 == 0``, ``relative`` bounds ``diff1`` and ``diff2``, and
    ``absolute`` bounds ``diff3``. The bound that the rule and the types give is raised to
    ``least_threshold``, for a kernel that is coarser than its type. ``underflow`` is how far each
    element may be moved by intermediate values that are subnormal in float16, in that type's
    smallest steps. It broadcasts, and the relative rule adds one step for the result itself.
    """

    actual: Tensor
    expected: Tensor
    rule: Rule = "relative"
    least_threshold: float = 0.0
    underflow: Tensor | float = 0.0


Compare = Callable[[Args, Outputs, Outputs], Sequence[Pair]]
Shrink = Callable[[Args, Outputs, random.Random], tuple[Args, Outputs]]


def by_rule(*rules: Rule) -> Compare:
    """Make an :class:`OpSpec`'s ``compare`` that checks each output unchanged.

    Args:
        *rules: ``'exact'``, ``'relative'`` or ``'absolute'``. One rule serves all outputs; several
            go to one output each.

    Returns:
        A function from a call's arguments, the kernel's outputs and the reference's to the pairs to
        measure.
    """

    def compare(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
        each = rules * len(expected) if len(rules) == 1 else rules
        return [Pair(*fields) for fields in zip(actual, expected, each, strict=True)]

    return compare


def no_reference(*args: Any) -> NoReturn:
    """The ``reference`` of an operator that is only timed."""
    raise NotImplementedError("this operator has no reference")


_RELATIVE = by_rule("relative")


@dataclass(frozen=True, eq=False)
class OpSpec:
    """One direction of one operator.

    Args:
        name: What records and messages call the operator. Both directions share it.
        kernel: The fast implementation. It takes positional arguments and returns a tensor or a
            tuple of tensors.
        reference: Plain PyTorch with the same arguments, sharing no code with the kernel. It may
            compute in a wider type.
        cost: The :class:`Cost` of a call, from the same arguments.
        samples: Given a type and a device, small argument tuples that cover the operator's options.
            The check at first use on a GPU runs the first two, so those should reach every kernel.
        compare: Given the arguments, the kernel's outputs and the reference's, the pairs to
            measure. This is where differences at a tie or another discontinuity are tolerated.
        shrink: Given a call's arguments and outputs, the arguments of a cheap call, with the part
            of the real outputs that it must reproduce. Small calls are returned whole.
        direction: ``'forward'`` or ``'backward'``.
        follows_tf32: Whether its matrix products on a GPU are in TF32 when torch allows that. Its
            float32 results are then checked at float16's threshold.
    """

    name: str
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    cost: Callable[..., Cost]
    samples: Callable[[torch.dtype, torch.device], Iterable[Args]]
    compare: Compare = _RELATIVE
    shrink: Shrink | None = None
    direction: Literal["forward", "backward"] = "forward"
    follows_tf32: bool = False


def nbytes(*tensors: Tensor | None) -> int:
    return sum(t.numel() * t.element_size() for t in tensors if t is not None)


def pick(count: int, limit: int, rng: random.Random) -> list[int]:
    """At most ``limit`` of ``range(count)``, in order."""
    return sorted(rng.sample(range(count), min(count, limit)))
