"""Telling a stalled or collapsed model from one that is slow to start, or dips briefly."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .sample_scores import Score

# An AP under this is chance.
_ZERO = 0.02
# A collapse is a fall to under this share of the best AP,
_COLLAPSED = 0.25
# which must have been this high, and have rested on this many objects.
_LEAST_PEAK, _LEAST_FOUND = 0.1, 3
# From this AP, a fall to zero needs no second check to confirm it.
_SURE_PEAK = 0.3


@dataclass
class Trend:
    """What is remembered of the scores so far. It holds plain numbers, to go in checkpoints.

    Attributes:
        objects: The size of the sample that the rest is about.
        best: The highest weighted AP, at the iteration ``best_iter``, with the mAP ``best_map``
            and the learning rate ``best_lr``.
        alive_iter: The last iteration with an accuracy above zero, or 0.
        low_checks: The checks in a row that were far below the best.
    """

    objects: int = 0
    best: float = 0.0
    best_iter: int = 0
    best_map: float = 0.0
    best_lr: float = 0.0
    alive_iter: int = 0
    low_checks: int = 0

    def add(self, score: "Score", iteration: int, lr: float) -> None:
        if score.objects != self.objects:
            # The run was resumed with another sample, whose scores are not comparable.
            self.objects, self.best = score.objects, 0.0
        if score.weighted_ap > self.best:
            self.best, self.best_map = score.weighted_ap, score.mean_ap
            self.best_iter, self.best_lr = iteration, lr
        if not is_zero(score):
            self.alive_iter = iteration
        had_learnt = self.best >= _LEAST_PEAK and self.best * self.objects >= _LEAST_FOUND
        low = had_learnt and score.weighted_ap < _COLLAPSED * self.best
        self.low_checks = self.low_checks + 1 if low else 0

    def verdict(self, score: "Score", iteration: int, patience: int, *, final: bool) -> str | None:
        """``'collapse'``, ``'zero_accuracy'`` or ``None``, once ``score`` has been added.

        ``final`` says that no later check can do better.
        """
        sure = final or (self.best >= _SURE_PEAK and is_zero(score))
        if self.low_checks >= (1 if sure else 2):
            return "collapse"
        if is_zero(score) and iteration - self.alive_iter >= patience:
            return "zero_accuracy"
        return None


def is_zero(score: "Score") -> bool:
    return max(score.mean_ap, score.weighted_ap) < _ZERO
