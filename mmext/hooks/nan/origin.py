"""Replaying a batch whose loss or gradients were not finite, to say why."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from mmext.compat.mmcv_watch import watch_mmcv
from mmext.engine.random_state import RandomState
from mmext.ops.runtime.observers import Observer, OpCall, observing_alone

from ..records import Site
from .batches import bad_labels, without
from .dry_run import dry_run_step
from .tracer import NaNTracer, Origin, all_finite

_IN_THE_BATCH = Origin(
    "The batch's images were not finite when they reached the model. Check their files and the "
    "pipeline.",
    -2,
)
# By how much the largest weight must have grown for training to count as diverged.
_DIVERGED = 100
_UNTRACED = Origin("It recurs in a replay, but no operator that torch knows made it.", 0)


@dataclass
class Replayer:
    """Replays steps of ``model``, which is the module inside any DDP wrapper.

    Attributes:
        prepare: Sees each observed call first, and may replace its outputs as the real step would.
        examine: Gets an observed call that made a value that is not finite.
    """

    model: torch.nn.Module
    optim_wrapper: Any
    prepare: Observer
    examine: Callable[[OpCall, Site], None]

    def __post_init__(self) -> None:
        self._largest_at_start, _ = _largest_weight(self.model)

    def is_finite(self, batch: Any, state: RandomState, loss_scale: float) -> bool:
        """Whether a batch's gradients are finite. Nothing is traced, so this costs one step."""
        verdicts: list[bool] = []

        def backward(loss: Tensor, **kwargs: Any) -> None:
            (loss * loss_scale).backward(**kwargs)
            verdicts.append(all_finite([loss, *(w.grad for w in self.model.parameters())]))

        self._rerun(batch, state, backward, self.prepare, nullcontext())
        return all(verdicts)

    def explain(self, batch: Any, state: RandomState, loss_scale: float = 1.0) -> Origin | None:
        """The origin, with its cause if that shows, or ``None`` if the replay is finite."""
        origin = self._trace(batch, state, loss_scale)
        if origin is None:
            return None
        labels = bad_labels(batch)
        if labels and not self._trace(without(batch, labels), state, loss_scale):
            more = f", and {len(labels) - 1} more of the batch are as bad" if labels[1:] else ""
            cause = (
                f"The cause is a bad label: {labels[0].words}{more}. The replay is finite without "
                "such boxes, so mend the label file, or drop them with FilterAnnotations."
            )
        else:
            cause = self._divergence() if origin.op else ""
        return origin._replace(words=f"{origin.words} {cause}".rstrip())

    def _divergence(self) -> str:
        largest, name = _largest_weight(self.model)
        if largest <= _DIVERGED * max(self._largest_at_start, 1):
            return ""
        return (
            "Training has diverged: the largest weight has grown from "
            f"{self._largest_at_start:.3g} to {largest:.3g}, in {name}. Lower the learning rate, "
            "warm up for longer, or clip the gradients."
        )

    def _trace(self, batch: Any, state: RandomState, loss_scale: float) -> Origin | None:
        tracer = NaNTracer(self.model, self.examine)
        tracer.suspect(batch, _IN_THE_BATCH)
        found: list[Origin] = []

        def observe(call: OpCall) -> None:
            with tracer.paused():
                self.prepare(call)
            tracer.observe(call)

        def is_bad(values: Any) -> bool:
            with tracer.paused():
                if not all_finite(values):
                    found.append(tracer.origin_of(values) or _UNTRACED)
            return bool(found)

        def backward(loss: Tensor, **kwargs: Any) -> None:
            if not is_bad(loss):
                (loss * loss_scale).backward(**kwargs)
                is_bad([weight.grad for weight in self.model.parameters()])

        self._rerun(batch, state, backward, observe, tracer)
        return found[0] if found else None

    def _rerun(
        self,
        batch: Any,
        state: RandomState,
        backward: Callable[..., None],
        observe: Observer,
        tracer: AbstractContextManager[Any],
    ) -> None:
        with dry_run_step(self.model, self.optim_wrapper, backward), observing_alone(observe):
            state.restore()
            with watch_mmcv(), tracer:
                # The class's method, since the instance may hold a compiled or a watched one.
                step = type(self.model).train_step  # type: ignore[attr-defined]
                step(self.model, batch, optim_wrapper=self.optim_wrapper)


def _largest_weight(model: torch.nn.Module) -> tuple[float, str]:
    """The greatest finite magnitude among the weights that learn, and that weight's name."""
    sizes = (
        (float(weight.detach().abs().nan_to_num(0, 0).max()), name)
        for name, weight in model.named_parameters()
        if weight.requires_grad and not is_lazy(weight) and weight.numel()
    )
    return max(sizes, default=(0.0, ""))
