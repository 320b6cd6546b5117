"""Showing the calls of a compiled MMCV to mmext's observers.

MMCV's function still gets the very arguments that it was given, so its results are the same bit for
bit. The observers see the call with the arguments of mmext's operator, under a name like
``mmcv.roi_align``.
"""

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mmext.ops.runtime import observers
from mmext.ops.runtime.registry import registered_ops
from mmext.ops.spec import Cost, OpSpec, Outputs, nbytes, no_reference

from ..compiled_mmcv.wrappers import (
    Function,
    add_wrapper,
    compiled_extension,
    operator_names,
    operator_of,
    original_function,
    remove_wrapper,
)
from ..mmcv_adapters.base import ADAPTERS, Call, CallAdapter, direction_of
from .tolerances import with_tolerances

__all__ = ["mmcv_specs", "watch_mmcv"]


@contextmanager
def watch_mmcv() -> Iterator[None]:
    """Tell the observers of each call to a compiled MMCV, for the length of a block.

    Blocks may nest. With mmcv-lite nothing happens, and an operator that
    :func:`~mmext.compat.accelerate` has taken over is left alone: those calls reach mmext's
    kernels, which are observed in any case.

    Example:
        >>> import torch
        >>> from mmcv.ops import nms
        >>> from mmext.ops.runtime.observers import observing
        >>> calls = []
        >>> with observing(calls.append), watch_mmcv():
        ...     _ = nms(torch.tensor([[0.0, 0, 4, 4]]), torch.ones(1), 0.5)
        >>> len(calls)
        1
    """
    if compiled_extension(load=False) is None:
        yield
        return
    add_wrapper("mmcv_watch", _watched, outermost=False)
    try:
        yield
    finally:
        remove_wrapper(_watched)


def mmcv_specs() -> dict[str, OpSpec]:
    """The specs of a compiled MMCV's operators, or none without one.

    A spec's kernel runs MMCV's function on the arguments of mmext's operator. Operators that are
    only timed have no spec here.

    Returns:
        The specs, by names such as ``'mmcv.roi_align'`` and ``'mmcv.roi_align_backward'``.
    """
    module = compiled_extension(load=True)
    names = [] if module is None else operator_names(module)
    adapters = (ADAPTERS[name] for name in names if name in ADAPTERS)
    specs = (_checked_spec(adapter.operator, adapter.direction) for adapter in adapters)
    return {spec.name + "_backward" * (spec.direction == "backward"): spec for spec in specs}


@functools.cache
def _checked_spec(operator: str, direction: str) -> OpSpec:
    ours = next(s for s in registered_ops() if (s.name, s.direction) == (operator, direction))
    # MMCV has two functions for the backward pass of one operator.
    adapters = {
        name: adapter
        for name, adapter in ADAPTERS.items()
        if (adapter.operator, adapter.direction) == (operator, direction)
    }

    def kernel(*args: Any) -> Outputs:
        module = compiled_extension(load=True)
        if module is None:
            raise RuntimeError(f"mmcv.{operator} needs a compiled MMCV, and none is installed.")
        parts = []
        for name, adapter in adapters.items():
            positional, keywords = adapter.write(*args)
            result = original_function(module, name)(*positional, **keywords)
            parts.append(adapter.read(*positional, **keywords).outputs(result))
        outputs = tuple(max(same, key=Tensor.numel) for same in zip(*parts, strict=True))
        if not isinstance(args[-1], list):
            return outputs
        # MMCV computes gradients that the last argument does not ask for.
        return tuple(
            o if want else o.new_empty(0) for o, want in zip(outputs, args[-1], strict=True)
        )

    return dataclasses.replace(with_tolerances(ours), name=f"mmcv.{operator}", kernel=kernel)


def _timed_spec(name: str, function: Function) -> OpSpec:
    """For a call that mmext cannot check. All that is known of its cost is its tensors' size."""
    return OpSpec(
        f"mmcv.{operator_of(name)}",
        direction=direction_of(name),
        kernel=function,
        reference=no_reference,
        cost=lambda *args: Cost(nbytes(*(a for a in args if isinstance(a, Tensor))), 0),
        samples=lambda dtype, device: (),
    )


def _read(adapter: CallAdapter | None, args: Any, keywords: Any) -> Call | None:
    """None for a call that is not made as ``mmcv.ops`` makes it. MMCV may take it or refuse it."""
    try:
        return None if adapter is None else adapter.read(*args, **keywords)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None


@functools.lru_cache(maxsize=1024)
def _watched(name: str, function: Function) -> Function:
    adapter, timed = ADAPTERS.get(name), _timed_spec(name, function)

    @functools.wraps(function)
    def watched(*args: Any, **keywords: Any) -> Any:
        call = _read(adapter, args, keywords)
        result = None
        given: Outputs = ()

        def kernel(*_: Any) -> Outputs:
            nonlocal result, given
            result = function(*args, **keywords)
            if call is not None:
                given = call.outputs(result)
            elif isinstance(result, Tensor):
                given = (result,)
            return given

        if adapter is None or call is None:
            observers.call(dataclasses.replace(timed, kernel=kernel), (*args, *keywords.values()))
            return result
        spec = dataclasses.replace(_checked_spec(adapter.operator, timed.direction), kernel=kernel)
        outputs = observers.as_tuple(observers.call(spec, call.args))
        return result if outputs is given else call.write_back(outputs)

    # The compiler cannot trace MMCV's function, and must not trace the observers.
    return torch.compiler.disable(watched)
