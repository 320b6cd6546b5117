"""The check, once a step, that the loss and the gradients are finite."""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from mmengine.dist import all_gather_object
from torch import Tensor

from mmext.engine.dist import largest_of_ranks
from mmext.engine.random_state import RandomState

from ..base.journal import Journal
from ..base.optimizers import each_wrapper, scales_loss, wrap_method
from ..base.overhead import hook_overhead
from .batches import image_files
from .origin import Replayer
from .overflows import OverflowJudge
from .tracer import Origin

# Gradients that are still not finite at so small a scale did not overflow because of the scaler.
_HARMLESS_SCALE = 2.0**-10
_MOST_REPORTS = 20
_NO_RECURRENCE = (
    "It did not recur when the batch was replayed with the same random state. That points to "
    "something that differs between runs: uninitialised memory, a race in a kernel, compiled "
    "code, statistics shared among ranks, or the hardware."
)


class NonFiniteStep(NamedTuple):
    """A step that was not finite. ``fields`` are those of its event."""

    message: str
    fields: dict[str, Any]
    explained: bool


class FiniteGuard:
    """Checks after each backward pass, and so before clipping, the loss scaler and the optimiser.

    It synchronises with the GPU once, unless a step has to be explained.

    Of a streak of bad steps only the first is explained. Every rank calls ``found`` in the same
    step, with its own finding if that is explained, and otherwise with the best of any rank.

    Attributes:
        checks: The number of backward passes so far.
    """

    def __init__(
        self,
        replayer: Replayer,
        journal: Journal,
        found: Callable[[NonFiniteStep], None],
        patches: ExitStack,
    ) -> None:
        self.checks = 0
        self._replayer, self._journal, self._found = replayer, journal, found
        self._kept: tuple[Any, RandomState] | None = None
        self._in_streak = False
        self._reports = 0
        for wrapper in each_wrapper(replayer.optim_wrapper):
            check = functools.partial(self._check, wrapper, OverflowJudge())
            patches.push(wrap_method(wrapper, "backward", after=check))

    def keep(self, batch: Any) -> None:
        """Hold the batch of the step that is about to run. Nothing is copied."""
        self._kept = batch, RandomState()

    def release(self) -> None:
        self._kept = None

    def expect_recovery(self) -> None:
        """The last bad step left the weights intact, so the next bad step is reported again."""
        self._in_streak = False

    def _check(
        self, wrapper: Any, judge: OverflowJudge, loss: Tensor, *args: Any, **kwargs: Any
    ) -> None:
        if self._kept is None:
            return
        self.checks += 1
        with hook_overhead():
            groups = wrapper.optimizer.param_groups
            grads = [p.grad for group in groups for p in group["params"] if p.grad is not None]
            totals = _totals([loss.detach(), *grads])
            flags = ~totals.isfinite()
            # get_scale() would synchronise a second time.
            one = totals.new_ones((), dtype=torch.float32)
            factor = wrapper.loss_scaler.scale(one) if scales_loss(wrapper) else one
            state = torch.stack([flags.any(), flags[0], totals.isnan().any(), factor])
        # Not the hooks' overhead: what the host waits for is the backward pass.
        bad, loss_bad, has_nan, scale = largest_of_ranks(state)
        ordinary = False
        if scales_loss(wrapper):
            ordinary = not loss_bad and judge.is_ordinary(scale, has_nan=bool(has_nan))
            judge.note(scale, finite=not bad, updates=wrapper.should_update())
        if not bad:
            self._in_streak = False
        elif not (ordinary or self._in_streak or self._reports == _MOST_REPORTS):
            with hook_overhead():
                own = self._explain(wrapper, not flags[0], *self._kept) if flags.any() else None
                self._report(own)

    def _report(self, own: NonFiniteStep | None) -> None:
        findings = [finding for finding in (own, *all_gather_object(own)) if finding]
        if findings:
            self._in_streak = True
            self._reports += 1
            best = max(findings, key=lambda finding: finding.explained)
            last = " Later ones will not be reported." if self._reports == _MOST_REPORTS else ""
            self._found(best._replace(message=best.message + last))

    def _explain(
        self, wrapper: Any, loss_finite: bool, batch: Any, state: RandomState
    ) -> NonFiniteStep | None:
        may_overflow = loss_finite and scales_loss(wrapper)
        origin: Origin | None = None
        try:
            if may_overflow and self._replayer.is_finite(batch, state, _HARMLESS_SCALE):
                return None
            origin = self._replayer.explain(batch, state, _HARMLESS_SCALE if may_overflow else 1.0)
            words = origin.words if origin else _NO_RECURRENCE
        except Exception as error:  # Reporting the NaN matters more than a failed replay.
            words = f"The batch could not be replayed: {type(error).__name__}: {error}."
        if may_overflow and origin is None:
            return None
        images = image_files(batch)
        what = "A gradient" if loss_finite else "The loss"
        message = f"{what} is not finite at {self._journal.when}. {words}"
        if images:
            message += f" The batch's images: {', '.join(images)}."
        place = {name: getattr(origin, name, None) for name in ("op", "direction", "layer")}
        fields = {**place, "images": images, "inputs_finite": place["op"] is not None}
        return NonFiniteStep(message, fields, origin is not None)


@torch.no_grad()
def _totals(tensors: list[Tensor]) -> Tensor:
    """For each tensor that has elements: NaN if one is, else infinity if one is, else a number."""
    dense = [t._values() if t.is_sparse else t for t in tensors]
    dense = [t for t in dense if t.numel()]
    device = dense[-1].device
    if device.type == "cpu":
        # On a CPU a plain sum is faster than a norm. It can overflow where no element does.
        sums = torch.stack([t.sum().to(device) for t in dense])
        if sums.isfinite().all():
            return sums
    # On a GPU this is a few launches in all.
    return torch.stack([largest.to(device) for largest in torch._foreach_norm(dense, math.inf)])
