"""Gathering the evidence on a training run from all ranks, and judging it.

Every rank holds the same evidence, so all reach the same verdicts and make the same collectives.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.dist import all_gather_object
from mmengine.runner import Runner

from mmext.engine.dist import first_message, unwrapped
from mmext.models.heads.strides import has_warned_of_strides

from ..base.journal import Event
from . import diagnosis
from .groups import Groups
from .positives import PositiveCounter, PositiveCounts
from .sample_images import SampleImage, load_sample, sample_source
from .sample_scores import Outcome, Score, no_score_threshold, predict, score
from .strides import diagnose_strides
from .trend import Trend, is_zero

# Fewer than these say too little about an assigner, or about the labels.
_LEAST_OBJECTS, _LEAST_IMAGES = 50, 100


class ModelChecks:
    """The checks of one training run. The arguments are ``ModelAccuracyHook``'s.

    Attributes:
        trend: What must survive resuming, which ``memory`` restores.
    """

    def __init__(
        self,
        runner: Runner,
        *,
        images: int,
        patience: int,
        max_unmatched: float,
        memory: Mapping[str, Any] | None,
    ) -> None:
        self.trend = Trend(**(memory or {}))
        self._runner, self._patience, self._max_unmatched = runner, patience, max_unmatched
        self._model = unwrapped(runner.model)
        self._counter = PositiveCounter(self._model)
        self._unpublished: defaultdict[str, PositiveCounts] = defaultdict(PositiveCounts)
        self._unjudged: defaultdict[str, PositiveCounts] = defaultdict(PositiveCounts)
        # The training images so far, while none has had an object.
        self._empty_images: int | None = 0
        # Each is reported once. Accuracy is reported again after it has recovered.
        self._reported: set[str] = set()
        self._no_positives: str | None = None
        self._wrong_strides: str | None = None
        self._lagging: list[str] = []

        self._source, dataset = sample_source(runner)
        self._classes = _classes(dataset)
        self._mismatch = diagnosis.diagnose_class_lists(
            _classes(runner.train_dataloader.dataset), self._classes
        )
        if self._mismatch:
            runner.logger.warning(self._mismatch)
        self._sample: list[SampleImage] = []
        failure = None
        try:
            self._sample = load_sample(runner, images)
        except Exception as error:  # A pipeline can fail in any way, and training may not need it.
            failure = f"loading its sample of the {self._source} set failed: {_describe(error)}"
        self._load_failure = first_message(failure)
        if self._load_failure:
            runner.logger.warning(_cannot_score(self._load_failure))

    def begin_step(self, batch: Any) -> None:
        samples = batch.get("data_samples") if isinstance(batch, Mapping) else None
        self._counter.attach(_labels(samples) if isinstance(samples, Sequence) else [])
        if self._empty_images is not None:
            empty = isinstance(samples, Sequence) and all(
                hasattr(sample, "gt_instances") and not len(sample.gt_instances)
                for sample in samples
            )
            self._empty_images = self._empty_images + len(samples or ()) if empty else None

    def end_step(self) -> None:
        self._counter.detach()

    def judge_positives(self) -> list[Event]:
        """Take the assigners' counts, and find those that leave too many objects out."""
        ranks = all_gather_object((self._counter.take(), self._empty_images))
        for tallies, _ in ranks:
            for name, tally in tallies.items():
                self._unpublished[name].add(tally)
                self._unjudged[name].add(tally)
        findings = []
        if self._first_time("strides"):
            self._wrong_strides = first_message(self._check_strides())
            if self._wrong_strides:
                findings.append(Event("wrong_strides", self._wrong_strides))
        empty = [images for _, images in ranks]
        if None not in empty and sum(empty) >= _LEAST_IMAGES and self._first_time("labels"):
            self._no_positives = (
                f"None of the {sum(empty)} training images so far had an object. Check ann_file, "
                "that the names in metainfo's classes are those in the labels, and that the "
                "pipeline does not crop or filter all objects away."
            )
            findings.append(Event("no_positives", self._no_positives))
        for stage, (name, tally) in enumerate(list(self._unjudged.items())):
            if tally.objects < _LEAST_OBJECTS:
                continue
            self._unjudged[name] = PositiveCounts()
            # A later stage matches the boxes of an earlier one, which are poor at first.
            excused = tally.adds_gt or (stage > 0 and self._iteration < self._patience)
            share = tally.unmatched / tally.objects
            if share > self._max_unmatched and not excused and self._first_time(name):
                self._no_positives = (
                    f"{name} gave no positive anchor to {share:.0%} of {tally.objects} objects by "
                    f"train iteration {self._iteration}, so it teaches nothing of them. "
                    f"{self._wrong_strides or diagnosis.diagnose_no_positives(tally)}"
                )
                fields = {"assigner": name, **tally.metrics()}
                findings.append(Event("no_positives", self._no_positives, fields))
        return findings

    def judge_accuracy(self) -> tuple[dict[str, Any], list[Event]]:
        """Score the sample, and give the record of this check with what it found."""
        outcomes, failure = self._predict()
        result = score(outcomes)
        record, groups = self._record(outcomes, result)
        spoilt = first_message(_not_finite(self._model)) if is_zero(result) else None
        if failure and not spoilt:
            new = self._first_time("check_error")
            return record, [Event("check_error", _cannot_score(failure))] if new else []

        if not failure:
            self.trend.add(result, self._iteration, self._lr)
        final = self._iteration == self._runner.max_iters
        kind = self.trend.verdict(result, self._iteration, self._patience, final=final)
        if spoilt or not result.objects:
            # More training cannot fix these, so patience does not apply.
            kind = "collapse" if spoilt and self.trend.alive_iter else "zero_accuracy"
        if kind is None:
            self._reported.discard("accuracy")
            return record, self._judge_classes(groups, final=final)
        if not self._first_time("accuracy"):
            return record, []
        message = f"{self._symptom(kind, result)} {spoilt or self._cause(kind, outcomes, result)}"
        return record, [Event(kind, message, {"mAP": record["metrics"]["mAP"]})]

    def is_in_log(self, finding: Event) -> bool:
        """Whether the model has warned of this by itself, as mmext's do of wrong strides."""
        return finding.kind == "wrong_strides" and has_warned_of_strides(self._model)

    @property
    def _iteration(self) -> int:
        return self._runner.iter + 1

    @property
    def _lr(self) -> float:
        rates = self._runner.optim_wrapper.get_lr()
        return float(max(max(group) for name, group in rates.items() if "base_lr" not in name))

    def _first_time(self, subject: str) -> bool:
        new = subject not in self._reported
        self._reported.add(subject)
        return new

    def _check_strides(self) -> str | None:
        try:
            return diagnose_strides(self._model, self._sample[0].item) if self._sample else None
        except Exception as error:  # As in scoring, a failure must not end training.
            self._runner.logger.info(f"The anchor strides were not checked: {_describe(error)}.")
            return None

    def _judge_classes(self, groups: Groups, *, final: bool) -> list[Event]:
        before, self._lagging = self._lagging, groups.lagging()
        return [
            Event(
                "class_not_learning", groups.explain(name), {"class": name, **groups.classes[name]}
            )
            for name in self._lagging
            if self._iteration >= self._patience
            and (final or name in before)
            and self._first_time(f"class {name}")
        ]

    def _predict(self) -> tuple[list[Outcome], str | None]:
        """The outcomes of all ranks, or none and the reason."""
        if self._load_failure:
            return [], self._load_failure
        share: list[Outcome] | str
        try:
            share = predict(self._model, self._sample)
        except Exception as error:  # Running out of memory here must not end training.
            share = f"the model's val_step failed: {_describe(error)}"
        shares = all_gather_object(share)
        if failure := next((share for share in shares if isinstance(share, str)), None):
            return [], failure
        return [outcome for share in shares for outcome in share], None

    def _record(self, outcomes: Sequence[Outcome], result: Score) -> tuple[dict[str, Any], Groups]:
        tallies, self._unpublished = self._unpublished, defaultdict(PositiveCounts)
        first_stage = next((tally for tally in tallies.values() if tally.objects), PositiveCounts())
        groups = Groups(outcomes, first_stage, self._classes)
        record = {
            "metrics": {
                "mAP": result.mean_ap if result.objects else None,
                "recall": result.recall if result.objects else None,
                **first_stage.metrics(),
            },
            "sample": {
                "source": self._source,
                "images": len(outcomes),
                "objects": result.objects,
                "detections": result.detections,
            },
            "assigners": {
                name: {"objects": tally.objects, **tally.metrics()}
                for name, tally in tallies.items()
            },
            "classes": groups.classes,
            "sizes": groups.sizes,
        }
        return record, groups

    def _symptom(self, kind: str, result: Score) -> str:
        trend, now = self.trend, f"{result.mean_ap:.3f} at train iteration {self._iteration}"
        if kind == "collapse":
            return (
                f"Accuracy has collapsed: the sample's mAP was {trend.best_map:.3f} at iteration "
                f"{trend.best_iter}, and is {now}."
            )
        since = f"since iteration {trend.alive_iter}" if trend.alive_iter else "from the start"
        return f"Accuracy has been zero {since}: the sample's mAP is {now}."

    def _cause(self, kind: str, outcomes: Sequence[Outcome], result: Score) -> str:
        if not result.objects:
            return (
                f"The labels of the {self._source} set have no object to score. Check its "
                "ann_file, and that the names in metainfo's classes are those in the labels."
            )
        collapsed = kind == "collapse"
        if not collapsed and (known := self._mismatch or self._wrong_strides or self._no_positives):
            return known
        if wrong := diagnosis.diagnose_boxes(outcomes, self._classes):
            return wrong
        with no_score_threshold(self._model):
            unfiltered, _ = self._predict()
        if hidden := diagnosis.diagnose_threshold(outcomes, unfiltered):
            return hidden
        if wrong := diagnosis.diagnose_boxes(unfiltered, self._classes):
            return wrong
        history = self._runner.message_hub.log_scalars.get("train/loss")
        losses = [] if history is None else history.data[0]
        silent = "" if result.detections else "The model detects nothing. "
        lr_at_best = self.trend.best_lr if collapsed else None
        return silent + diagnosis.diagnose_training(losses, self._lr, lr_at_best)


def _classes(dataset: Any) -> Sequence[str]:
    return getattr(dataset, "metainfo", {}).get("classes") or ()


def _labels(samples: Sequence[Any]) -> list[torch.Tensor]:
    """Copies, since a view would hold on to a loader worker's shared memory."""
    labels = (getattr(getattr(one, "gt_instances", None), "labels", None) for one in samples)
    return [one.clone() for one in labels if isinstance(one, torch.Tensor) and one.is_cpu]


def _not_finite(model: torch.nn.Module) -> str | None:
    # Other buffers, such as attention masks, may hold infinity on purpose.
    statistics = [(name, value) for name, value in model.named_buffers() if "running_" in name]
    for name, value in (*model.named_parameters(), *statistics):
        if not value.isfinite().all():
            return (
                f"The weights are not finite, first in {name}. Go back to an earlier checkpoint, "
                "with a lower learning rate or clipped gradients. mmext.OpAccuracyHook shows "
                "where such values arise."
            )
    return None


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".rstrip(".")


def _cannot_score(reason: str) -> str:
    return (
        f"ModelAccuracyHook cannot score the model, because {reason}. Training goes on with no "
        "check of its accuracy. Mend that, or remove the hook."
    )
