"""Following each value that is not finite back to the call that made it."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mmext.ops.runtime.observers import OpCall

from ..base.layer_lookup import LayerFinder
from ..records import Site

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NOT_THE_MODEL = tuple(
    str(folder)
    for folder in (
        Path(torch.__file__).parent,
        Path(__file__).parents[1],
        Path(__file__).parents[2] / "ops",
        Path(__file__).parents[2] / "models" / "layers" / "cpu",
        Path(__file__).parents[2] / "models" / "module_hooks.py",
    )
)


class CollectiveInReplayError(RuntimeError):
    """The model would wait for ranks that are not replaying with it."""


class Origin(NamedTuple):
    """Where a value that is not finite came from.

    ``op`` is ``None`` for a value that the step was given. ``rank`` puts origins in the order in
    which they are suspected.
    """

    words: str
    rank: float
    op: str | None = None
    direction: str | None = None
    layer: str | None = None


def floats_in(values: Any) -> list[Tensor]:
    """The dense floating-point tensors in a nest of lists, tuples and dicts."""
    return [
        leaf
        for leaf in tree_leaves(values)
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.layout == torch.strided
    ]


def all_finite(values: Any) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in floats_in(values))


class NaNTracer(TorchDispatchMode):
    """Checks the result of every operator of both passes, torch's own included.

    The first such value of a step is often harmless: a mask of infinities, or a 0/0 that is not
    chosen. So each bad result inherits the origin of a bad input, and only the origin that reaches
    the loss or a gradient is reported.

    Args:
        model: The module whose layers and weights are named.
        examine: Called at once with an observed operator's call that made such a value.
    """

    def __init__(self, model: torch.nn.Module, examine: Callable[[OpCall, Site], None]) -> None:
        super().__init__()
        self._layers = LayerFinder(model)
        self._examine = examine
        self._origins: dict[StorageWeakRef, Origin] = {}
        self._lines: dict[int, str] = {}
        self._count = 0
        self._paused = False
        for name, weight in model.named_parameters():
            words = (
                f"The weight {name} was not finite before this iteration, so the last update or "
                "the checkpoint spoilt it. Lower the learning rate, or check the checkpoint."
            )
            self.suspect(weight, Origin(words, -1, layer=name.rpartition(".")[0]))
        # Last, because the step that failed has already corrupted the running statistics.
        for name, buffer in model.named_buffers():
            words = f"The buffer {name} is not finite."
            self.suspect(buffer, Origin(words, math.inf, layer=name.rpartition(".")[0]))

    def suspect(self, values: Any, origin: Origin) -> None:
        """Give ``origin`` to those of ``values`` that are not finite."""
        for tensor in floats_in(values):
            if not all_finite(tensor):
                self._origins[_storage(tensor)] = origin

    def origin_of(self, values: Any) -> Origin | None:
        """The likeliest origin among those of ``values`` that are not finite."""
        suspects = [
            (origin.rank == math.inf, not tensor.isnan().any(), origin.rank, origin)
            for tensor in (floats_in(values) if self._origins else ())
            if (origin := self._origins.get(_storage(tensor))) and not all_finite(tensor)
        ]
        return min(suspects, key=lambda suspect: suspect[:3])[3] if suspects else None

    def observe(self, call: OpCall) -> None:
        """The observer for operators with a spec, which are named in place of what they call."""
        with self.paused():
            site = Site.of(call, self._layers.layer_of(call))
            inherited = self.origin_of(call.args)
            if not inherited and not all_finite(call.outputs) and all_finite(call.args):
                self._examine(call, site)
            self._note(site.op, site.direction, site.layer, call.args, call.outputs, inherited)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            raise CollectiveInReplayError(f"the model calls {func}, which needs the other ranks")
        if self._paused or func.is_view or func.namespace == "mmext":
            return func(*args, **kwargs)
        # Before the call, which may overwrite its input.
        inherited = self.origin_of((args, kwargs))
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if name in _UNINITIALISED:
            return result.zero_()
        node = torch._C._current_autograd_node()
        # A layer that runs inside a backward pass is being recomputed by activation checkpointing.
        if node is not None and not self._layers.innermost_module():
            place = node.name(), "backward", self._layers.backward_layer()
        else:
            place = f"{func.namespace}::{name}", "forward", self._layers.forward_layer()
        self._note(*place, (args, kwargs), result, inherited)
        return result

    def _note(
        self,
        op: str,
        direction: str,
        layer: str | None,
        inputs: Any,
        outputs: Any,
        inherited: Origin | None,
    ) -> None:
        line = self._source_line(direction)
        bad = [tensor for tensor in floats_in(outputs) if not all_finite(tensor)]
        if not bad:
            return
        if inherited is None:
            written = {_storage(tensor) for tensor in floats_in(outputs)}
            read = [tensor for tensor in floats_in(inputs) if _storage(tensor) not in written]
            where = f" in {layer}" if layer else ""
            words = _account(f"{op} {direction}{where}{line}", read, bad)
            self._count += 1
            inherited = Origin(words, self._count, op, direction, layer)
        for tensor in bad:
            self._origins[_storage(tensor)] = inherited

    def _source_line(self, direction: str) -> str:
        """The line of the model's code that made the call, or a backward call's forward call."""
        if direction == "backward":
            node = torch._C._current_autograd_node()
            return "" if node is None else self._lines.get(node._sequence_nr(), "")
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_MODEL):
            frame = frame.f_back
        line = f" ({Path(frame.f_code.co_filename).name}:{frame.f_lineno})" if frame else ""
        self._lines.setdefault(torch.autograd._get_sequence_nr() - 1, line)
        return line


def _account(place: str, inputs: list[Tensor], bad: Iterable[Tensor]) -> str:
    value = "NaN" if any(tensor.isnan().any() for tensor in bad) else "infinity"
    if not all_finite(inputs):
        return (
            f"{place} was the first to read {value}. It comes from a constant, or from compiled "
            "code that neither torch nor register_op knows."
        )
    sizes = [float(tensor.abs().max()) for tensor in inputs if tensor.numel()]
    largest = f", of magnitude up to {max(sizes):.3g}" if sizes else ""
    return f"{place} gave {value} from finite input{largest}."


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
