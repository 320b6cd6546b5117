"""The check, once a step, that the loss and the gradients are finite."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from mmengine.dist import all_gather_object
from torch import Tensor

from .batches import image_files
from .journal import Journal
from .nan_origin import Replayer
from .nan_tracer import Origin, all_finite
from .optimizers import each_wrapper, scales_loss, surround
from .own_time import own_work
from .random_state import RandomState
from .ranks import on_any_rank

# Gradients that are still not finite at so small a scale did not overflow because of the scaler.
_HARMLESS_SCALE = 2.0**-10
_MOST_REPORTS = 20
_NO_RECURRENCE = (
    "It did not recur when the batch was replayed with the same random state. That points to "
    "something that differs between runs: uninitialised memory, a race in a kernel, compiled "
    "code, statistics shared among ranks, or the hardware."
)


class Finding(NamedTuple):
    """A step that was not finite. ``fields`` are those of its event."""

    message: str
    fields: dict[str, Any]
    explained: bool


class FiniteGuard:
    """Looks after each backward pass, so before clipping, the loss scaler and the optimiser.

    Of a streak of bad steps only the first is explained. Every rank calls ``found`` in the same
    step, with its own finding if that is explained, and otherwise with the best of any rank.

    Attributes:
        checks: The number of backward passes so far.
    """

    def __init__(
        self, replayer: Replayer, journal: Journal, found: Callable[[Finding], None]
    ) -> None:
        self.checks = 0
        self._replayer, self._journal, self._found = replayer, journal, found
        self._kept: tuple[Any, RandomState] | None = None
        self._in_streak = False
        self._reports = 0
        for wrapper in each_wrapper(replayer.optim_wrapper):
            surround(wrapper, "backward", after=functools.partial(self._check, wrapper))

    def keep(self, batch: Any) -> None:
        """Hold the batch of the step that is about to run. Nothing is copied."""
        self._kept = batch, RandomState()

    def release(self) -> None:
        self._kept = None

    def expect_recovery(self) -> None:
        """The last bad step left the weights sound, so the next one is news again."""
        self._in_streak = False

    def _check(self, wrapper: Any, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._kept is None:
            return
        self.checks += 1
        with own_work(waits_for_gpu=True):
            groups = wrapper.optimizer.param_groups
            grads = [p.grad for group in groups for p in group["params"] if p.grad is not None]
            bad = not _quickly_finite([loss.detach(), *grads])
            if not on_any_rank(bad):
                self._in_streak = False
                return
            if self._in_streak or self._reports == _MOST_REPORTS:
                return
            own = self._explain(wrapper, all_finite(loss), *self._kept) if bad else None
            findings = [finding for finding in (own, *all_gather_object(own)) if finding]
            if findings:
                self._in_streak = True
                self._reports += 1
                best = max(findings, key=lambda finding: finding.explained)
                last = " Later ones will not be reported." * (self._reports == _MOST_REPORTS)
                self._found(best._replace(message=best.message + last))

    def _explain(
        self, wrapper: Any, loss_finite: bool, batch: Any, state: RandomState
    ) -> Finding | None:
        may_overflow = loss_finite and scales_loss(wrapper)
        origin: Origin | None = None
        try:
            origin = self._replayer.explain(batch, state, _HARMLESS_SCALE if may_overflow else 1.0)
            words = origin.words if origin else _NO_RECURRENCE
        except Exception as error:  # The news of the NaN matters more than a replay that failed.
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
        return Finding(message, fields, origin is not None)


def _quickly_finite(tensors: list[Tensor]) -> bool:
    """One pass over the numbers, and one wait for the device."""
    dense = [t._values() if t.is_sparse else t for t in tensors]
    device = dense[-1].device
    with torch.no_grad():
        # On a GPU this is a few launches in all. On a CPU a plain sum is the faster.
        totals = torch._foreach_norm(dense) if device.type == "cuda" else [t.sum() for t in dense]
        if torch.stack([total.to(device) for total in totals]).isfinite().all():
            return True
    return all_finite(dense)  # A total can overflow where no element does.
