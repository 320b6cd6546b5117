"""The part of the data check that a run makes first, on a sample of the data sets it built."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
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
from .anchors import check_matches, find_anchor_head, match_anchors
from .annotations import SplitAnnotations, evenly_spaced
from .imagery import check_same_bands
from .items import UnsupportedDataset, classes_of, labelled_images, same_categories
from .missing_images import all_missing
from .pipelines import custom_steps, has_class_name, reads_local_images
from .problems import exception_text

_IMAGES, _ANCHOR_IMAGES = 200, 8


def check_before_training(runner: Runner) -> None:
    """Log what is doubtful in the runner's data. Every rank must call this.

    Raises:
        UserError: On every rank, if the data cannot train or score the model.
    """
    if not isinstance(runner, Runner):
        _require_images(runner, {"train": runner.train_loop, "val": runner.val_loop})
        runner.logger.info("No quick data check: this runner builds its parts in its own order.")
        return
    # Runner.train() would build these next, in this order, and a sampler may talk to other ranks.
    loops = runner.train_loop, runner.val_loop
    _require_images(runner, dict(zip(("train", "val"), loops, strict=True)))
    message = None
    if runner.rank == 0:
        with random_state_kept():
            message = _QuickCheck(runner).run(*loops)
    if message := first_message(message):
        raise UserError(message)


def check_before_testing(runner: Runner) -> None:
    """Raise :class:`UserError` on every rank if the test set's images are all missing."""
    _require_images(runner, {"test": runner.test_loop})


def _require_images(runner: Runner, loops: Mapping[str, Any]) -> None:
    problem = None
    if runner.rank == 0:
        # Other people's data sets can fail in any way, and yet run.
        with random_state_kept(), suppress(Exception):
            problem = next(filter(None, _missing_images(loops)), None)
    if message := first_message(problem.message if problem else None):
        raise UserError(message)


def _missing_images(loops: Mapping[str, Any]) -> Iterator[Problem | None]:
    for name, loop in loops.items():
        for part in dataset_parts(loop.dataloader.dataset) if loop is not None else ():
            # A step or a data set of the user's own may fetch the image, or change its path.
            if reads_local_images(part.steps[:1]) and not custom_steps([part.dataset]):
                indices = evenly_spaced(len(part.dataset), _IMAGES)
                paths = [Path(part.dataset.get_data_info(index)["img_path"]) for index in indices]
                yield all_missing(name, paths)


class _QuickCheck:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._skipped: list[str] = []
        self._image_count = 0

    def run(self, train_loop: Any, val_loop: Any) -> str | None:
        """Log the outcome, and return the errors as one message."""
        problems: list[Problem] = []
        custom: list[str] = []
        try:
            train = list(dataset_parts(train_loop.dataloader.dataset))
            val = [] if val_loop is None else list(dataset_parts(val_loop.dataloader.dataset))
            custom = custom_steps([x for part in train + val for x in (part.dataset, *part.steps)])
            problems.extend(self._problems(train, val))  # A failure keeps the earlier ones.
        except Exception as failure:  # Other people's data sets can fail in any way, and yet train.
            self._skipped.append(f"the rest, after {exception_text(failure)}")
        if custom:
            self._skipped.append(f"stopping on errors, as {custom[0]} may change the labels")
            problems = [replace(problem, severity="warning") for problem in problems]
        errors = [problem.message for problem in errors_in(problems)]
        for problem in warnings_in(problems):
            self._runner.logger.warning(problem.message)
        skipped = f" Skipped: {'; '.join(self._skipped)}." if self._skipped else ""
        self._runner.logger.info(
            f"Quick data check of {self._image_count} images: {len(errors)} error(s), "
            f"{len(problems) - len(errors)} warning(s).{skipped}"
        )
        advice = (
            "`mmext check-data CONFIG` shows more. To train all the same, add "
            "`--cfg-options check_data=False`."
        )
        return "\n".join([*errors, advice]) if errors else None

    def _problems(self, train: list[DatasetPart], val: list[DatasetPart]) -> Iterator[Problem]:
        model = unwrapped(self._runner.model)
        yield from self._class_problems(train, val, model)

        samples = self._sample("train", train)
        empty = len(samples) == len(train) and not any(anns.usable.any() for anns in samples)
        if empty and all(label < 0 for label in _highest_labels(train)):
            yield classes.no_objects("train", training=True)
        for anns in samples:
            yield from boxes.check_positions(anns)
            yield from boxes.check_transform_order(anns, training=True)

        metrics = getattr(self._runner.val_evaluator, "metrics", ()) if val else ()
        for anns in self._sample("val", val):
            yield from boxes.check_positions(anns)
            if any(has_class_name(metric, *boxes.SCORED_BY_PIPELINE) for metric in metrics):
                yield from boxes.check_transform_order(anns, training=False)
            if samples:
                yield from boxes.check_same_scale(samples[0], anns)
                yield from check_same_bands(anns.name, samples[0].options, anns.options)

        if (stage := find_anchor_head(model)) is None:
            self._skipped.append("anchors, as the model assigns no fixed ones by IoU")
            return
        for anns in samples:
            matches = match_anchors(anns, *stage, _ANCHOR_IMAGES)
            # A few unmatched objects are normal. Look at more images only if most are unmatched.
            if matches and (matches.unmatched.sum() > (matches.best_iou >= 0).sum() / 2):
                larger = match_anchors(anns, *stage, _IMAGES)
                yield from check_matches(anns, larger or matches)

    def _class_problems(
        self, train: list[DatasetPart], val: list[DatasetPart], model: nn.Module
    ) -> Iterator[Problem]:
        lists = {classes_of(part.dataset) for part in train}
        if len(lists) > 1 or not all(lists):
            self._skipped.append("classes, as the training set has no single list of them")
            return
        (names,) = lists
        heads = classes.class_counts(model)
        if not heads:
            self._skipped.append("classes, as the model has no bbox_head with a fixed count")
            return
        top, fewest = -1, min(heads.values())
        if fewest < len(names):
            top = next((label for label in _highest_labels(train) if label >= fewest), -1)
        yield from classes.check_class_count(heads, names, top, strict=False)
        for part in val:
            same = same_categories(train[0].dataset, part.dataset)
            yield from classes.check_same_classes(
                names, classes_of(part.dataset), "val", same_ids=same
            )

    def _sample(self, name: str, parts: Sequence[DatasetPart]) -> list[SplitAnnotations]:
        samples = []
        for number, part in enumerate(parts, 1):
            title = name if len(parts) == 1 else f"{name} {number}"
            indices = evenly_spaced(len(part.dataset), max(_IMAGES // len(parts), 20))
            try:
                images = labelled_images(part.dataset, indices, part.steps)
            except UnsupportedDataset as reason:
                self._skipped.append(f"the labels of {title}, as {reason}")
                continue
            local = reads_local_images(part.steps)
            sizes = [_size_or_none(image.path) if local else None for image in images]
            if unknown := sizes.count(None):
                self._skipped.append(f"{unknown} {title} image(s) whose size could not be read")
            self._image_count += len(images)
            names = classes_of(part.dataset)
            samples.append(SplitAnnotations(title, names, images, sizes, part.steps))
        return samples


def _highest_labels(parts: Sequence[DatasetPart]) -> Iterator[int]:
    """Yield each image's highest label, or -1. This is slow: it reads every item."""
    for part in parts:
        for index in range(len(part.dataset)):
            instances = part.dataset.get_data_info(index).get("instances") or ()
            used = [one.get("bbox_label", 0) for one in instances if not one.get("ignore_flag")]
            yield max(used, default=-1)


def _size_or_none(path: Any) -> tuple[int, int] | None:
    try:
        return image_size(path)
    except UserError:
        return None
