"""``mmext check-data``."""

import copy
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope
from torch import nn

from mmext.datasets import Problem, find_splits
from mmext.datasets.discovery.unread_labels import unread_labels
from mmext.engine.config import load_config, named_path
from mmext.engine.config_checks import require_scope_package
from mmext.engine.eval_context import random_state_kept
from mmext.utils import UserError, atomic_write
from mmext.utils.files import PathLike, make_writable_folder
from mmext.utils.text import format_names

from . import boxes, classes
from .anchors import Matches, check_matches, first_stage, match_anchors
from .findings import cause, error, warning
from .items import same_categories
from .pipelines import StepFailed
from .reading import Reading, pipeline_steps
from .report import DataReport, summarise
from .sheet import Faults, draw_sheet
from .starter import Starter, plan_starter
from .survey import Survey
from .tiles import cut_tiles

__all__ = ["DataReport", "check_data"]

_ANCHOR_IMAGES = 2000


def check_data(
    source: PathLike,
    *,
    sheet: PathLike | None = None,
    write_config: PathLike | None = None,
    overwrite: bool = False,
    format: str | None = None,
    decode: bool = True,
    cfg_options: Mapping[str, Any] | None = None,
) -> DataReport:
    """Check every image and label of a config's data sets, or of a folder.

    Faults in the data do not raise: they are the report's ``errors`` and ``warnings``.

    Args:
        source: A config file, or a folder of images and labels.
        sheet: The PNG or JPEG file for the samples. The default is
            ``work_dirs/check-data/<name of the source>.jpg``.
        write_config: For a folder without errors, write a config that trains on it to this file.
            Very large images are cut into tiles, in a new folder beside the file.
        overwrite: Let ``write_config`` replace a file.
        format: The format of a folder's labels, if it is not to be found from the files.
        decode: Decode every image, which finds damaged ones. Otherwise read only their headers.
        cfg_options: Values by dotted key, which override a config's.

    Raises:
        UserError: The source cannot be read at all, or an argument is wrong.
    """
    path = named_path(source)
    if not path.exists():
        raise UserError(
            f"There is nothing at {source}. Give a config file, or a folder of images and labels."
        )
    _require_fitting_options(path, write_config, format, cfg_options)
    target = None if write_config is None else _config_path(write_config, overwrite)
    picture = _sheet_path(sheet, path.resolve().name if path.is_dir() else path.stem)

    check, starter = _Check(Reading(decode)), None
    with random_state_kept():
        if path.is_dir():
            starter = check.folder(path.resolve(), format)
        else:
            check.config(load_config(path, cfg_options=cfg_options))
    report = check.report()

    surveys = check.surveys()
    if picture.exists() and any(
        picture.resolve() == image.path.resolve() for survey in surveys for image in survey.images
    ):
        raise UserError(f"{picture} is one of the images. Name another file with --sheet.")
    if draw_sheet([(survey, check.faults(survey)) for survey in surveys], picture):
        report.sheet = picture
    if target is not None and starter is not None and report.passed:
        _write_config(starter, target, report)
    elif target is not None:
        report.notes.append(f"{target} is not written, because of the errors.")
    return report


def _require_fitting_options(
    path: Path, write_config: PathLike | None, format: str | None, cfg_options: Any
) -> None:
    if path.is_dir():
        if cfg_options:
            raise UserError(f"--cfg-options changes a config, but {path} is a folder.")
    elif path.suffix not in (".py", ".yml", ".yaml", ".json"):
        raise UserError(f"{path} is no config. Give the folder that holds the images and labels.")
    elif write_config is not None or format is not None:
        raise UserError(
            f"--write-config and --format are for a folder, but {path} is a file. Give the folder "
            "that holds the images and labels."
        )


def _config_path(name: PathLike, overwrite: bool) -> Path:
    path = Path(name).expanduser()
    if path.suffix != ".py" or path.is_dir():
        raise UserError(f"--write-config needs the name of a .py file, got {name}.")
    if path.exists() and not overwrite:
        raise UserError(f"{name} exists. Name another file, or add --overwrite to replace it.")
    make_writable_folder(path.parent, "the config's folder", "--write-config")
    return path


def _sheet_path(name: PathLike | None, stem: str) -> Path:
    path = Path("work_dirs", "check-data", f"{stem}.jpg") if name is None else Path(name)
    path = path.expanduser()
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg") or path.is_dir():
        raise UserError(f"--sheet needs the name of a .png or .jpg file, got {name}.")
    return path


def _write_config(starter: Starter, target: Path, report: DataReport) -> None:
    if starter.recipe.tiles is not None:
        starter = cut_tiles(starter, target)
        report.notes.append(f"The images are large, so the config reads tiles: {starter.root}")
    report.notes.append(starter.scoring)
    if starter.skip_empty:
        report.notes.append("Training leaves out the images without objects (filter_empty_gt).")
    with atomic_write(target) as partial:
        partial.write_text(starter.text(), encoding="utf-8")
    report.config = target


class _Check:
    """Runs the checks, and adds what they find to the reading's problems and notes."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._matches: dict[str, Matches] = {}

    def surveys(self, *roles: str) -> list[Survey]:
        found = self._reading.surveys
        return [survey for role in roles or found for survey in found.get(role, ())]

    def folder(self, root: Path, format: str | None) -> Starter | None:
        """Check a folder, and return the config that would train on it."""
        reading, splits = self._reading, find_splits(root)
        reading.add_splits(splits, format)
        told = []
        if "train" not in splits:
            message = f"{root} has no training split. Give the folder above it, or add `train`."
            reading.problems.append(error("folder", message))
        elif splits["train"].labels is None:
            message = (
                f"Found no labels for the images in {splits['train'].images}. Give the folder that "
                "holds both, with a DOTA, YOLO or XML file of each image's name, or COCO JSON."
            )
            told.append("train")
            reading.problems.append(error("folder", message))
        reading.problems += unread_labels(root, splits.values())
        reading.problems += [*self._label_problems(told), *self._shared_images()]
        starter = plan_starter(root, splits, reading, format)
        if starter is not None:
            cfg = starter.load()
            with DefaultScope.overwrite_default_scope(cfg.default_scope):
                reading.surveys["train"][0].steps = pipeline_steps(cfg.train_pipeline)
                reading.notes.append("The model is the one that --write-config sets up.")
                self._match(MODELS.build(cfg.model))
        return starter

    def config(self, cfg: Config) -> None:
        """Check a config's data sets, and how they fit its model."""
        require_scope_package(cfg)
        reading = self._reading
        with DefaultScope.overwrite_default_scope(cfg.get("default_scope") or "mmengine"):
            reading.add_config(cfg)
            if not (reading.surveys or reading.problems or reading.notes):
                raise UserError(
                    f"{cfg.filename} has no train_dataloader, val_dataloader or test_dataloader "
                    "with a dataset. Give a complete config, or a folder of images and labels."
                )
            reading.problems += self._label_problems()
            try:
                for problem in self._config_problems(cfg):
                    reading.problems.append(problem)
            except StepFailed as failure:
                reading.problems.append(error("pipeline", str(failure)))
            if cfg.get("model") is None:
                reading.notes.append("num_classes and anchors are not checked: there is no model.")
                return
            try:
                model = MODELS.build(copy.deepcopy(cfg.model))
            except Exception as failure:  # The report on the data is worth having all the same.
                message = f"The model cannot be built: {cause(failure)}."
                reading.problems.append(error("model", message))
                return
            training = self.surveys("train")
            if len({survey.classes for survey in training}) == 1:
                top = max(survey.labels[survey.usable].max(initial=-1) for survey in training)
                reading.problems += classes.check_class_count(
                    classes.class_counts(model), training[0].classes, top, strict=True
                )
            self._match(model)

    def _shared_images(self) -> Iterator[Problem]:
        taught = {image.path for survey in self.surveys("train") for image in survey.images}
        for survey in self.surveys("val", "test"):
            if shared := [image.path.name for image in survey.images if image.path in taught]:
                yield warning(
                    "folder",
                    f"{survey.name}: {len(shared)} image(s) are also in train, so the score "
                    f"flatters: {format_names(shared)}. Keep each image in one split.",
                )

    def _label_problems(self, told: Collection[str] = ()) -> Iterator[Problem]:
        # A split that could not be read is empty for a reason that is already told.
        unread = {*told, *(name for name, found in self._reading.labels.items() if found.errors)}
        for role in ("train", "val"):
            parts = self.surveys(role)
            if parts and not any(one.usable.any() or one.name in unread for one in parts):
                yield classes.no_objects(role, training=role == "train")
        for survey in self.surveys():
            yield from boxes.check_places(survey)
            yield from boxes.check_repeats(survey)
            if survey.name not in self._reading.labels and survey.flat.any():
                yield warning(
                    "no-area",
                    f"{survey.name}: {survey.flat.sum()} object(s) have no area: "
                    f"{survey.places(survey.flat)}. Correct their corners, or delete them.",
                )
        if training := self.surveys("train"):
            yield from classes.check_unused(training)

    def _config_problems(self, cfg: Config) -> Iterator[Problem]:
        training, datasets = self.surveys("train"), self._reading.datasets
        for survey in training:
            yield from boxes.check_label_step(survey, training=True)
        for role in ("val", "test"):
            metrics = str(cfg.get(f"{role}_evaluator"))
            for survey in self.surveys(role):
                if any(name in metrics for name in boxes.SCORED_BY_PIPELINE):
                    yield from boxes.check_label_step(survey, training=False)
                if training:
                    first = training[0]
                    same = same_categories(datasets[first.name], datasets[survey.name])
                    yield from classes.check_same_classes(
                        first.classes, survey.classes, survey.name, same_ids=same
                    )
                    yield from boxes.check_same_scale(first, survey)

    def _match(self, model: nn.Module) -> None:
        reading, stage = self._reading, first_stage(model)
        if stage is None:
            reading.notes.append("Anchors are not checked: the model assigns no fixed ones by IoU.")
            return
        for survey in self.surveys("train"):
            try:
                matches = match_anchors(survey, *stage, _ANCHOR_IMAGES)
            except StepFailed as failure:
                reading.problems.append(error("pipeline", str(failure)))
                return
            except Exception as failure:  # Another package's assigner may want other boxes.
                reading.notes.append(f"Anchors are not checked, after {cause(failure)}.")
                return
            if matches is not None:
                self._matches[survey.name] = matches
                reading.notes.append(matches.method)
                reading.problems += check_matches(survey, matches)

    def faults(self, survey: Survey) -> Faults:
        faults = {"off the image": survey.off, "without area": survey.flat}
        if matches := self._matches.get(survey.name):
            faults["without anchor"] = matches.unmatched & ~survey.off
        return faults

    def report(self) -> DataReport:
        reading = self._reading
        splits = {
            one.name: summarise(one, reading.labels.get(one.name), self._matches.get(one.name))
            for one in self.surveys()
        }
        # Two splits may share their files.
        return DataReport(splits, list(dict.fromkeys(reading.problems)), reading.notes)
