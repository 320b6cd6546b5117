"""The part of the data check that training runs first, on a sample of the data sets it built."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mmengine.runner import Runner
from torch import nn

from mmext.datasets import Problem, image_size
from mmext.datasets.problems import errors_in, warnings_in
from mmext.engine.dist import first_message, unwrapped
from mmext.engine.eval_context import random_state_kept
from mmext.hooks.model_accuracy.sample_images import DatasetPart, dataset_parts
from mmext.utils import UserError

from . import boxes, classes
from .anchors import check_matches, first_stage, match_anchors
from .findings import cause
from .items import NotReadable, classes_of, labelled_images, same_categories
from .pipelines import is_a, own_steps, reads_local_images
from .survey import Survey, spread

_IMAGES, _ANCHOR_IMAGES = 200, 8


def check_before_training(runner: Runner) -> None:
    """Log what is doubtful in the runner's data. Every rank must call this.

    Raises:
        UserError: On every rank, if the data cannot train or score the model.
    """
    if not isinstance(runner, Runner):
        runner.logger.info("No quick data check: this runner builds its parts in its own order.")
        return
    # Runner.train() would build these next, in this order, and a sampler may talk to other ranks.
    loops = runner.train_loop, runner.val_loop
    message = None
    if runner.rank == 0:
        with random_state_kept():
            message = _QuickCheck(runner).run(*loops)
    if message := first_message(message):
        raise UserError(message)


class _QuickCheck:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._skipped: list[str] = []
        self._seen = 0

    def run(self, train_loop: Any, val_loop: Any) -> str | None:
        """Log the outcome, and return the errors as one message."""
        problems: list[Problem] = []
        own: list[str] = []
        try:
            taught = list(dataset_parts(train_loop.dataloader.dataset))
            asked = [] if val_loop is None else list(dataset_parts(val_loop.dataloader.dataset))
            own = own_steps([x for part in taught + asked for x in (part.dataset, *part.steps)])
            for problem in self._problems(taught, asked):
                problems.append(problem)
        except Exception as failure:  # Other people's data sets can fail in any way, and yet train.
            self._skipped.append(f"the rest, after {cause(failure)}")
        if own:
            self._skipped.append(f"stopping on errors, as {own[0]} may change the labels")
            problems = [replace(problem, severity="warning") for problem in problems]
        errors = [problem.message for problem in errors_in(problems)]
        for problem in warnings_in(problems):
            self._runner.logger.warning(problem.message)
        skipped = f" Skipped: {'; '.join(self._skipped)}." if self._skipped else ""
        self._runner.logger.info(
            f"Quick data check of {self._seen} images: {len(errors)} error(s), "
            f"{len(problems) - len(errors)} warning(s).{skipped}"
        )
        if not errors:
            return None
        return "\n".join(
            [
                *errors,
                "`mmext check-data CONFIG` shows more. To train all the same, add "
                "`--cfg-options check_data=False`.",
            ]
        )

    def _problems(self, taught: list[DatasetPart], asked: list[DatasetPart]) -> Iterator[Problem]:
        model = self._runner.model
        model = unwrapped(model)
        yield from self._class_problems(taught, asked, model)

        surveys = self._surveys("train", taught)
        bare = len(surveys) == len(taught) and not any(survey.usable.any() for survey in surveys)
        if bare and all(label < 0 for label in _top_labels(taught)):
            yield classes.no_objects("train", training=True)
        for survey in surveys:
            yield from boxes.check_places(survey)
            yield from boxes.check_label_step(survey, training=True)

        metrics = getattr(self._runner.val_evaluator, "metrics", ()) if asked else ()
        for survey in self._surveys("val", asked):
            yield from boxes.check_places(survey)
            if any(is_a(metric, *boxes.SCORED_BY_PIPELINE) for metric in metrics):
                yield from boxes.check_label_step(survey, training=False)
            if surveys:
                yield from boxes.check_same_scale(surveys[0], survey)

        if (stage := first_stage(model)) is None:
            self._skipped.append("anchors, as the model assigns no fixed ones by IoU")
            return
        for survey in surveys:
            matches = match_anchors(survey, *stage, _ANCHOR_IMAGES)
            # A few such objects are ordinary, and are left to the full check.
            if matches and (matches.unmatched.sum() > (matches.best_iou >= 0).sum() / 2):
                whole = match_anchors(survey, *stage, _IMAGES)
                yield from check_matches(survey, whole or matches)

    def _class_problems(
        self, taught: list[DatasetPart], asked: list[DatasetPart], model: nn.Module
    ) -> Iterator[Problem]:
        lists = {classes_of(part.dataset) for part in taught}
        if len(lists) > 1 or not all(lists):
            self._skipped.append("classes, as the training set has no single list of them")
            return
        (names,) = lists
        heads = classes.class_counts(model)
        if not heads:
            self._skipped.append("classes, as the model has no bbox_head with a fixed count")
            return
        top, room = -1, min(heads.values())
        if room < len(names):
            top = next((label for label in _top_labels(taught) if label >= room), -1)
        yield from classes.check_class_count(heads, names, top, strict=False)
        for part in asked:
            same = same_categories(taught[0].dataset, part.dataset)
            yield from classes.check_same_classes(
                names, classes_of(part.dataset), "val", same_ids=same
            )

    def _surveys(self, name: str, parts: Sequence[DatasetPart]) -> list[Survey]:
        surveys = []
        for number, part in enumerate(parts, 1):
            title = name if len(parts) == 1 else f"{name} {number}"
            chosen = spread(len(part.dataset), max(_IMAGES // len(parts), 20))
            try:
                images = labelled_images(part.dataset, chosen, part.steps)
            except NotReadable as reason:
                self._skipped.append(f"the labels of {title}, as {reason}")
                continue
            local = reads_local_images(part.steps)
            sizes = [_size(image.path) if local else None for image in images]
            if unknown := sizes.count(None):
                self._skipped.append(f"{unknown} {title} image(s) whose size could not be read")
            self._seen += len(images)
            surveys.append(Survey(title, classes_of(part.dataset), images, sizes, part.steps))
        return surveys


def _top_labels(parts: Sequence[DatasetPart]) -> Iterator[int]:
    """Yield each image's highest label, or -1. Only a doubt that the sample left calls for it."""
    for part in parts:
        for index in range(len(part.dataset)):
            instances = part.dataset.get_data_info(index).get("instances") or ()
            used = [one.get("bbox_label", 0) for one in instances if not one.get("ignore_flag")]
            yield max(used, default=-1)


def _size(path: Any) -> tuple[int, int] | None:
    try:
        return image_size(path)
    except UserError:
        return None
