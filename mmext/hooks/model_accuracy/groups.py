"""Accuracy and positives by class and by size, and why one class lags behind the others."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmext.evaluation.average_precision import score_classes
from mmext.evaluation.ranking import rank_detections

from . import diagnosis
from .positives import LABEL, POSITIVES, PositiveCounts
from .sample_images import ENOUGH_OBJECTS
from .sample_scores import Outcome

# Where each size ends: the square root of an area, in the pixels of the network's input.
_SIZES = {"tiny": 16, "small": 32, "medium": 96, "large": np.inf}
# A class lags if it has under this share of the best class's AP, which must be this high.
_LAGS, _LEARNT = 0.2, 0.5
# A fault explains a class's failure if it touches this share of the objects.
_EXPLAINS = 0.3


class Groups:
    """The sample's outcomes beside an assigner's objects in training.

    Attributes:
        classes: The record's field of that name.
        sizes: Likewise.
    """

    def __init__(
        self, outcomes: Sequence[Outcome], tally: PositiveCounts, names: Sequence[str]
    ) -> None:
        self.classes: dict[str, dict[str, Any]] = {}
        self.sizes: dict[str, dict[str, Any]] = {}
        self._outcomes, self._tally = outcomes, tally
        if not outcomes:
            return
        pairs = [(outcome.found, outcome.truth) for outcome in outcomes]
        highest = max(int(part.labels.max(initial=0)) for pair in pairs for part in pair)
        self._names = [*names, *(f"label {n}" for n in range(len(names), highest + 1))]
        self._ranking = ranking = rank_detections(pairs, len(self._names))
        hit, counted = ranking.hits(0.5)
        self._wanted, rows = ~ranking.ignored, tally.rows
        found = np.isin(np.arange(len(self._wanted)), ranking.targets[hit])

        def group(in_sample: np.ndarray, in_training: np.ndarray) -> dict[str, Any]:
            hits, positives = found[in_sample & self._wanted], rows[in_training, POSITIVES]
            return {
                "objects": len(hits),
                "recall": _mean(hits),
                "train_objects": len(positives),
                "positives_per_object": _mean(positives),
                "objects_without_positives": _mean(positives == 0),
            }

        scores = score_classes(ranking, hit, counted, self._wanted, "area")
        for label, (name, result) in enumerate(zip(self._names, scores, strict=True)):
            figures = group(ranking.object_labels == label, rows[:, LABEL] == label)
            if figures["objects"] or figures["train_objects"]:
                self.classes[name] = {"ap": result.ap if result.objects else None, **figures}
        sample_sizes = np.concatenate([_size_numbers(o.truth.boxes, o.scale) for o in outcomes])
        for number, name in enumerate(_SIZES):
            figures = group(sample_sizes == number, _size_numbers(rows) == number)
            if figures["objects"] or figures["train_objects"]:
                self.sizes[name] = figures

    def lagging(self) -> list[str]:
        """The classes that are far behind one that has been learnt."""
        aps = self._aps()
        best = max(aps.values(), default=0)
        return [name for name, ap in aps.items() if best >= _LEARNT and ap < _LAGS * best]

    def explain(self, name: str) -> str:
        """Say that one of :meth:`lagging` is not learning, and why."""
        aps = self._aps()
        best = max(aps, key=aps.__getitem__)
        return (
            f"The class {name!r} is not learning: its AP is {aps[name]:.2f} on "
            f"{self.classes[name]['objects']} objects, while {best!r} has {aps[best]:.2f}. "
            f"{self._untaught(name, best) or self._mistaken(name) or self._unexplained(name)}"
        )

    def _aps(self) -> dict[str, float]:
        return {name: c["ap"] for name, c in self.classes.items() if c["objects"] >= ENOUGH_OBJECTS}

    def _untaught(self, name: str, best: str) -> str | None:
        own, other = self.classes[name], self.classes[best]
        if not other["train_objects"]:
            return None  # No assigner was seen at work.
        if own["train_objects"] < 0.05 * other["train_objects"]:
            return (
                f"It is rare: the latest training batches had {own['train_objects']} of it, and "
                f"{other['train_objects']} of {best!r}. Check its name in the training labels, "
                "label more of it, or repeat its images with ClassBalancedDataset."
            )
        positives, unmatched = own["positives_per_object"], own["objects_without_positives"]
        if unmatched < _EXPLAINS and positives > other["positives_per_object"] / 2:
            return None
        rows = self._tally.rows[self._tally.rows[:, LABEL] == self._names.index(name)]
        starved = rows[rows[:, POSITIVES] <= np.median(rows[:, POSITIVES]), :LABEL]
        evidence = PositiveCounts(examples=starved.tolist(), anchors=self._tally.anchors)
        return (
            f"Its objects get {positives:.1f} positives each and {unmatched:.0%} get none, against "
            f"{other['positives_per_object']:.1f} each for {best!r}. "
            f"{diagnosis.diagnose_no_positives(evidence)}"
        )

    def _mistaken(self, name: str) -> str | None:
        label, own, ranking = self._names.index(name), self.classes[name], self._ranking
        taken_for = Counter(
            {
                given: count
                for (true, given), count in diagnosis.label_pairs(self._outcomes).items()
                if true == label != given
            }
        )
        if (share := taken_for.total() / own["objects"]) >= _EXPLAINS:
            return (
                f"Its boxes are found, but {share:.0%} of its objects are taken for another class, "
                f"most often {self._names[taken_for.most_common(1)[0][0]]!r}. Check that the "
                "labels tell the two apart."
            )
        if own["recall"] >= 0.5:
            return (
                f"{own['recall']:.0%} of its objects are found, but false alarms score higher. "
                "Check that the labels leave none of its objects out."
            )
        near = np.unique(ranking.targets[ranking.hits(0.25)[0]])
        share = np.count_nonzero(ranking.object_labels[near] == label) / own["objects"]
        if share - own["recall"] >= _EXPLAINS:
            return (
                f"Its boxes are imprecise: {share:.0%} of its objects are found at an IoU of 0.25, "
                f"and {own['recall']:.0%} at 0.5. Train on larger images, or add a finer level."
            )
        return None

    def _unexplained(self, name: str) -> str:
        own = self.classes[name]
        taught = own["positives_per_object"]
        return (
            f"Only {own['recall']:.0%} of its objects are found"
            + (f", though each gets {taught:.1f} positives in training" if taught else "")
            + ". Look at its labels in both sets, lower test_cfg's score_thr, or train for longer."
        )


def _size_numbers(boxes: np.ndarray, scale: float = 1.0) -> np.ndarray:
    sizes = np.sqrt(np.abs(boxes[:, 2] * boxes[:, 3])) * scale
    return np.searchsorted(list(_SIZES.values()), sizes, side="right")


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean(dtype=np.float64)) if len(values) else None
