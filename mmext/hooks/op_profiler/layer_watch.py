"""Dividing one step among a model's layers: time, arithmetic, and what is kept for backward.

Methods are wrapped, and no module gets a hook: a hook would turn fused paths off, and would miss a
head's ``loss``. Autograd numbers its nodes as they are made, which tells each node's layer.
"""

import bisect
import copy
import functools
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import graph

from mmext.compat.patching import patch
from mmext.engine.dist import unwrapped
from mmext.ops.runtime.observers import OpCall, profiled_range
from mmext.ops.runtime.timer import Timer
from mmext.ops.spec import Cost

from ..base.overhead import (
    add_overhead,
    hook_overhead,
    in_hook_overhead,
    overhead_seconds,
    waited_seconds,
)
from .layer_scopes import CALLS, Scope, call_costs, entries, tensors_in
from .memory import StepMemory


@dataclass
class Row:
    """One scope in one direction. ``cost`` is by formula, and ``kernels`` by operators' specs."""

    calls: int = 0
    ms: float = 0.0
    cost: Cost = Cost(0, 0)  # noqa: RUF009
    kernels: Cost = Cost(0, 0)  # noqa: RUF009
    dtype: str | None = None
    timers: list[Timer] = field(default_factory=list)


@dataclass
class _Span:
    """The autograd nodes from number ``first`` on, and the work that their backward pass has."""

    first: int
    scope: Scope
    cost: Cost | None = None


class _StandIn:
    """A method's wrapper. A deep copy of the layer must run its own weights, so it gets none."""

    def __init__(self, wrapper: Callable[..., Any], method: Callable[..., Any]) -> None:
        self._wrapper, self._method = wrapper, method
        functools.update_wrapper(self, method, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        return copy.deepcopy(self._method, memo)


class LayerWatch:
    """A context for one step. On CUDA it records events, which :meth:`rows` reads.

    Args:
        model: As the runner has it.
        device: Where the step runs.
        compiled: The whole step is compiled. It is then one row, since wrappers would recompile it.
        trace: Show the layers to torch.profiler.
    """

    def __init__(
        self, model: nn.Module, device: torch.device, compiled: bool, trace: bool = False
    ) -> None:
        self._model, self._device = unwrapped(model), device
        self.memory = StepMemory(self._model, device)
        self._compiled, self._trace = compiled, trace
        self._root = Scope("", type(self._model).__name__)
        self._scope = self._root.work("<compiled>") if compiled else self._root
        # After the last node, DDP waits for the other ranks' gradients.
        self._after_nodes = self._root if model is self._model else self._root.work("<all-reduce>")
        self._direction = "forward"
        self._running: list[Any] = []  # The modules that are being called.
        self._rows: defaultdict[tuple[Scope, str], Row] = defaultdict(Row)
        # Each lap's row, the host's clock, the hooks' waits so far, and on CUDA an event.
        self._laps: list[tuple[Row | None, float, float, Any]] = []
        self._spans: defaultdict[int, list[_Span]] = defaultdict(list)  # Each thread counts apart.
        self._undo, self._node_range, self._counting = ExitStack(), ExitStack(), ExitStack()
        self._counting_thread: int | None = None

    def __enter__(self) -> None:
        with ExitStack() as undo, hook_overhead():
            if not self._compiled:
                for owner, scopes in entries(self._model):
                    wrappers = {m: self._wrapped(owner, m, scope) for m, scope in scopes.items()}
                    undo.push(patch("layer_scopes", owner, **wrappers))
                backward = functools.partial(_untraced(self._backward), torch.autograd.backward)
                undo.push(patch("layer_backward", torch.autograd, backward=backward))
                forbid = functools.partial(self._uncounted, graph.disable_saved_tensors_hooks)
                undo.push(patch("layer_transforms", graph, disable_saved_tensors_hooks=forbid))
            self._count_saved()
            undo.push(self._counting)
            self._undo = undo.pop_all()
        self._lap(None)
        self._switch(self._scope)

    def __exit__(self, *exception: object) -> None:
        self._lap(self._row)
        self.memory.count_kept(freed_too=self._compiled)
        self.memory.finish()
        with hook_overhead():
            self._node_range.close()
            self._undo.close()

    @contextmanager
    def optimizer(self) -> Iterator[None]:
        """Count a block as the optimiser's."""
        before = self._switch(self._root.work("<optimizer>"))
        self._row.calls = 1
        yield
        self._switch(before)

    def add_operator(self, call: OpCall, cost: Cost, dtype: str | None) -> None:
        row = self._row
        row.kernels, row.dtype = _sum(row.kernels, cost), row.dtype or dtype
        row.timers.append(call.timer)

    def rows(self) -> dict[tuple[Scope, str], Row]:
        """The finished step, by scope and direction. Call this once."""
        if last := self._laps[-1][-1]:
            last.synchronize()
        for (_, *start), (row, *end) in zip(self._laps, self._laps[1:], strict=False):
            if row is not None:
                row.ms += _lap_ms(start, end)
        rows = dict(self._rows)
        for (scope, _), row in rows.items():
            row.ms = max(row.ms - sum(timer.delay_ms() for timer in row.timers), 0.0)
            forward = rows.get((scope, "forward"), row)
            row.calls, row.dtype = max(forward.calls, 1), row.dtype or forward.dtype
        return rows

    @property
    def _row(self) -> Row:
        return self._rows[self._scope, self._direction]

    def _lap(self, row: Row | None) -> None:
        """Give the time since the last lap to a row, or to none."""
        event = None
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
        start = time.perf_counter()
        clock = start - overhead_seconds()
        self._laps.append((row, clock, waited_seconds(), event))
        self.memory.sample(clock)
        self._leave_out(start)

    def _leave_out(self, start: float) -> None:
        """Keep this class's own work out of the times. A GPU's events cannot tell it apart."""
        if self._device.type != "cuda":
            add_overhead(time.perf_counter() - start)

    def _switch(self, scope: Scope) -> Scope:
        self._lap(self._row)
        before, self._scope = self._scope, scope
        self._spans[threading.get_ident()].append(_Span(torch.autograd._get_sequence_nr(), scope))
        return before

    def _wrapped(self, owner: Any, name: str, scope: Scope) -> Callable[..., Any]:
        method = getattr(owner, name)
        is_call = name in CALLS

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or in_hook_overhead():
                return method(*args, **kwargs)
            if is_call:
                inside = bool(self._running) and self._running[-1] is owner
            else:  # A method that a head's loss calls is part of that loss.
                inside = scope == self._scope or scope.layer == self._scope.owner
            if inside:
                return method(*args, **kwargs)
            before = self._switch(scope)
            self._row.calls += scope != before
            self._running.append(owner if is_call else None)
            try:
                with self._range(scope):
                    result = method(*args, **kwargs)
                if is_call:
                    self._count(owner, (args, kwargs), result)
                return result
            except Exception as error:
                self.memory.note_failure(error, scope.layer)
                raise
            finally:
                self._running.pop()
                self._switch(before)

        return _StandIn(wrapped, method)

    def _range(self, scope: Scope) -> Any:
        return profiled_range(f"{scope.layer} {self._direction}") if self._trace else ExitStack()

    def _count(self, module: nn.Module, args: Any, result: Any) -> None:
        row, start = self._row, time.perf_counter()
        for output in tensors_in(result):
            self.memory.note_output(output, self._scope.layer)
            row.dtype = row.dtype or str(output.dtype).removeprefix("torch.")
        if costs := call_costs(module, args, result):
            row.cost = _sum(row.cost, costs[0])
            # Counted once a node of the call runs. Attention's own nodes are in its last span.
            self._spans[threading.get_ident()][-1].cost = costs[1]
        self._leave_out(start)

    def _count_saved(self) -> None:
        hooks = graph.saved_tensors_hooks(_untraced(self._pack), _untraced(_unpack))
        self._counting.enter_context(hooks)
        self._counting_thread = threading.get_ident()

    @contextmanager
    def _uncounted(self, forbid: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
        """``torch.func.grad`` and its kin forbid saved-tensor hooks, so these step aside."""
        with ExitStack() as afterwards:
            if self._counting_thread == threading.get_ident():
                self._counting_thread = None
                self._counting.close()
                afterwards.callback(self._count_saved)
            with forbid(*args, **kwargs):
                yield

    def _pack(self, tensor: Tensor) -> tuple[Tensor, int, str]:
        start = time.perf_counter()
        if self._direction == "forward" and not in_hook_overhead():
            self.memory.note_kept(tensor, self._scope.layer)
        # Detached, since an output that held its own node would never be freed.
        packed = tensor.detach(), tensor._version, self._scope.layer
        self._leave_out(start)
        return packed

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kw: Any) -> None:
        """Reentrant checkpointing comes here again, from inside a node."""
        if in_hook_overhead():
            return backward(tensors, *args, **kw)
        self._lap(self._row)
        scope, direction = self._scope, self._direction
        with hook_overhead():
            self.memory.count_kept()
            handles = list(self._hook_nodes(tensors))
        self._lap(None)
        self._direction = "backward"
        try:
            backward(tensors, *args, **kw)
        except Exception as error:
            self.memory.note_failure(error, self._scope.layer)
            raise
        finally:
            self._scope = self._after_nodes if direction == "forward" else scope
            self._switch(scope)
            self._direction = direction
            with hook_overhead():
                for handle in handles:
                    handle.remove()
            self._lap(None)
        return None

    def _hook_nodes(self, tensors: Any) -> Iterator[Any]:
        spans = self._spans[threading.get_ident()]
        firsts = [span.first for span in spans]
        waiting: list[Any] = [tensor.grad_fn for tensor in tensors_in(tensors)]
        seen: set[Any] = {None}
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            # A weight's gradient is stored straight after the node that gave it, and in its scope.
            if not hasattr(node, "variable") and spans:
                span = spans[max(bisect.bisect_right(firsts, node._sequence_nr()) - 1, 0)]
                yield node.register_prehook(functools.partial(self._enter_node, span))
            yield node.register_hook(self._leave_node)

    def _enter_node(self, span: _Span, gradients: Any) -> None:
        # No lap ends here: the hooks on the layer's output have just run, and are its time.
        self._scope = span.scope
        if span.cost is not None:
            self._row.cost, span.cost = _sum(self._row.cost, span.cost), None
        if self._trace:
            self._node_range.enter_context(self._range(span.scope))

    def _leave_node(self, *gradients: Any) -> None:
        self._lap(self._row)
        if self._trace:
            self._node_range.close()


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    # The compiler takes seconds to import where it is not in use.
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def _unpack(packed: tuple[Tensor, int, str]) -> Tensor:
    tensor, version, layer = packed
    if tensor._version != version:  # Under these hooks autograd leaves out its own check.
        raise RuntimeError(
            f"A tensor of shape {list(tensor.shape)}, which {layer or 'the model'} kept for the "
            "backward pass, has been modified by an inplace operation. Clone it before the change."
        )
    return tensor


def _sum(one: Cost, other: Cost) -> Cost:
    return Cost(one.bytes + other.bytes, one.flops + other.flops)


def _lap_ms(start: list[Any], end: list[Any]) -> float:
    (clock, waited, event), (end_clock, end_waited, end_event) = start, end
    if event is None:
        return (end_clock - clock) * 1e3
    return max(event.elapsed_time(end_event) - (end_waited - waited) * 1e3, 0.0)
