"""``mmext check-data``."""

import copy
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope
from torch import nn

from mmext.datasets import Problem, find_splits
from mmext.datasets.discovery.unread_labels import unread_labels
from mmext.datasets.formats.registry import load_format
from mmext.datasets.io.stretch import ReadOptions
from mmext.engine.bands import follow_tiles, require_fitting_bands
from mmext.engine.checkpoint.class_rows import build_without_downloads
from mmext.engine.config import load_config, scope_of
from mmext.engine.config_checks import require_scope_package
from mmext.engine.eval_context import random_state_kept
from mmext.utils import UserError
from mmext.utils.config_files import named_path
from mmext.utils.files import PathLike
from mmext.utils.text import format_names

from . import boxes, classes
from .anchors import AnchorMatches, check_matches, find_anchor_head, match_anchors
from .annotations import SplitAnnotations
from .config_request import ConfigRequest
from .heading import check_heading_options, mark_config_headings, mark_headings
from .imagery import check_same_bands, unread_bands
from .items import same_categories
from .pipelines import TransformError
from .problems import error, exception_text, warning
from .reader import DataReader, pipeline_steps
from .report import DataReport, summarise
from .sheet import Faults, draw_sheet
from .starter_config import StarterConfig, plan_starter
from .stock_recipe import StockRecipe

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
    bands: Sequence[int] | None = None,
    minutes: float | None = None,
    size: str | None = None,
    base: PathLike | None = None,
    device: str | torch.device | None = None,
    heading: bool | Sequence[str] = False,
    front_side: int | None = None,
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
        bands: For a folder, the bands to read, as in :class:`~mmext.datasets.LoadImage`. With over
            three, the written config has a model that takes them all.
        minutes: How long the written config's run is to take here, by timing some of its steps. By
            default its length follows the number of objects.
        size: Its model: ``'small'``, ``'medium'`` or ``'large'``. The default is small for a CPU,
            and medium for a GPU.
        base: A config whose model, weights and optimiser it is to have instead.
        device: What it is to train on. The default is MMEngine's choice.
        heading: For a folder, the names of the classes that have a heading, or True for all. The
            written config then predicts it.
        front_side: As in :class:`~mmext.datasets.LoadRotatedAnnotations`. The default is 1.

    Returns:
        The statistics and the problems of each split. ``str()`` gives what the command prints.

    Raises:
        UserError: The source cannot be read at all, or an argument is wrong.

    Example:
        >>> from mmext.datasets import generate_scenes
        >>> generate_scenes("scenes/train", 2, seed=0, size=128)
        >>> report = check_data("scenes", write_config="my_config.py")
        >>> report.passed, report.splits["train"].images, report.config.name
        (True, 2, 'my_config.py')
    """
    path = named_path(source)
    if not path.exists():
        raise UserError(
            f"There is nothing at {source}. Give a config file, or a folder of images and labels."
        )
    _check_options(path, write_config, format, cfg_options)
    if bands is not None and not path.is_dir():
        raise UserError(f"--bands is for a folder. In {path}, give mmext.LoadImage the bands.")
    check_heading_options(heading, front_side, path, base)
    reading = ReadOptions.of("image", bands)
    request = ConfigRequest(write_config, overwrite, minutes, size, base, device)
    sheet_path = _sheet_path(sheet, path.resolve().name if path.is_dir() else path.stem)

    checker, starter = _Checker(DataReader(decode, reading.bands)), None
    with random_state_kept():
        if path.is_dir():
            starter = checker.check_folder(
                path.resolve(), format, request, heading, front_side or 1
            )
        else:
            checker.check_config(load_config(path, cfg_options=cfg_options))
    report = checker.report()

    annotations = checker.annotations()
    images = (image.path.resolve() for anns in annotations for image in anns.images)
    if sheet_path.exists() and sheet_path.resolve() in images:
        raise UserError(f"{sheet_path} is one of the images. Name another file with --sheet.")
    shown = starter.reading if starter else reading if path.is_dir() else None
    if draw_sheet([(anns, checker.faults(anns)) for anns in annotations], sheet_path, shown):
        report.sheet = sheet_path
    if request.target is not None and starter is not None and report.passed:
        request.write(starter, report)
    elif request.target is not None:
        report.notes.append(f"{request.target} is not written, because of the errors.")
    elif starter is not None and starter.settings.tiles is not None:
        report.notes.append("The images are large. Cut them with mmext split, or --write-config.")
    return report


def _check_options(path: Path, write_config: Any, format: str | None, cfg_options: Any) -> None:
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


def _sheet_path(name: PathLike | None, stem: str) -> Path:
    path = Path("work_dirs", "check-data", f"{stem}.jpg") if name is None else Path(name)
    path = path.expanduser()
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg") or path.is_dir():
        raise UserError(f"--sheet needs the name of a .png or .jpg file, got {name}.")
    return path


class _Checker:
    """Runs the checks, and adds what they find to the reader's problems and notes."""

    def __init__(self, reader: DataReader) -> None:
        self._reader = reader
        self._matches: dict[str, AnchorMatches] = {}

    def annotations(self, *roles: str) -> list[SplitAnnotations]:
        """The parts of the splits in these roles, such as ``'train'``, or of all splits."""
        by_role = self._reader.annotations
        return [anns for role in roles or by_role for anns in by_role.get(role, ())]

    def check_folder(
        self,
        root: Path,
        format: str | None,
        request: ConfigRequest,
        heading: bool | Sequence[str],
        front_side: int,
    ) -> StarterConfig | None:
        """Check a folder, and return the config that would train on it."""
        load_format(format)
        reader, splits = self._reader, find_splits(root)
        reader.add_splits(splits, format)
        reported = []
        if "train" not in splits:
            message = f"{root} has no training split. Give the folder above it, or add `train`."
            reader.problems.append(error("folder", message))
        elif splits["train"].labels is None:
            message = (
                f"Found no labels for the images in {splits['train'].images}. Give the folder that "
                "holds both, with a DOTA, YOLO or XML file of each image's name, or COCO JSON."
            )
            reported.append("train")
            reader.problems.append(error("folder", message))
        reader.problems += unread_labels(root, splits.values())
        reader.problems += [*self._label_problems(reported), *self._shared_images()]
        facts = [one for anns in self.annotations() for one in anns.facts.values()]
        if heading:
            reader.problems += mark_headings(self.annotations(), heading, front_side)
        starter = plan_starter(root, splits, reader, format, request.recipe, request.on_gpu)
        if not (starter.reading if starter else reader).bands and (note := unread_bands(facts)):
            reader.notes.append(note)
        if starter is not None:
            cfg = starter.load()
            with scope_of(cfg):
                reader.annotations["train"][0].steps = pipeline_steps(cfg.train_pipeline)
                # The recipe's own assigner gives every object positives.
                if isinstance(request.recipe, StockRecipe):
                    self._check_anchors(build_without_downloads(cfg.model))
        return starter

    def check_config(self, cfg: Config) -> None:
        """Check a config's data sets, and how they fit its model."""
        require_scope_package(cfg)
        reader = self._reader
        with DefaultScope.overwrite_default_scope(cfg.get("default_scope") or "mmengine"):
            reader.add_config(cfg)
            if not (reader.annotations or reader.problems or reader.notes):
                raise UserError(
                    f"{cfg.filename} has no train_dataloader, val_dataloader or test_dataloader "
                    "with a dataset. Give a complete config, or a folder of images and labels."
                )
            reader.problems += self._label_problems()
            reader.problems += mark_config_headings(self.annotations(), cfg)
            try:
                of_tiles = (text for level, text in follow_tiles(cfg) if level == logging.WARNING)
                reader.problems += [warning("bands", text) for text in of_tiles]
                require_fitting_bands(cfg)
            except UserError as failure:
                reader.problems.append(error("bands", str(failure)))
            try:
                # If a step fails, `extend` keeps the problems that came before it.
                reader.problems.extend(self._config_problems(cfg))
            except TransformError as failure:
                reader.problems.append(error("pipeline", str(failure)))
            if cfg.get("model") is None:
                reader.notes.append("num_classes and anchors are not checked: there is no model.")
                return
            try:
                model = MODELS.build(copy.deepcopy(cfg.model))
            except Exception as failure:  # The report on the data is worth having all the same.
                message = f"The model cannot be built: {exception_text(failure)}."
                reader.problems.append(error("model", message))
                return
            training = self.annotations("train")
            if len({anns.classes for anns in training}) == 1:
                top = max(anns.labels[anns.usable].max(initial=-1) for anns in training)
                reader.problems += classes.check_class_count(
                    classes.class_counts(model), training[0].classes, top, strict=True
                )
            self._check_anchors(model)

    def _shared_images(self) -> Iterator[Problem]:
        in_train = {image.path for anns in self.annotations("train") for image in anns.images}
        for anns in self.annotations("val", "test"):
            if shared := [image.path.name for image in anns.images if image.path in in_train]:
                yield warning(
                    "folder",
                    f"{anns.name}: {len(shared)} image(s) are also in train, so the score "
                    f"flatters: {format_names(shared)}. Keep each image in one split.",
                )

    def _label_problems(self, reported: Collection[str] = ()) -> Iterator[Problem]:
        # A split that could not be read is empty, and its error has been reported already.
        unread = {*reported, *(name for name, one in self._reader.labels.items() if one.errors)}
        for role in ("train", "val"):
            parts = self.annotations(role)
            if parts and not any(one.usable.any() or one.name in unread for one in parts):
                yield classes.no_objects(role, training=role == "train")
        for anns in self.annotations():
            yield from boxes.check_positions(anns)
            yield from boxes.check_duplicates(anns)
            if anns.name not in self._reader.labels and anns.no_area.any():
                yield warning(
                    "no-area",
                    f"{anns.name}: {anns.no_area.sum()} object(s) have no area: "
                    f"{anns.locations(anns.no_area)}. Correct their corners, or delete them.",
                )
        if training := self.annotations("train"):
            yield from classes.check_unused(training)

    def _config_problems(self, cfg: Config) -> Iterator[Problem]:
        training, datasets = self.annotations("train"), self._reader.datasets
        for anns in training:
            yield from boxes.check_transform_order(anns, training=True)
        for role in ("val", "test"):
            metrics = str(cfg.get(f"{role}_evaluator"))
            for anns in self.annotations(role):
                if any(name in metrics for name in boxes.SCORED_BY_PIPELINE):
                    yield from boxes.check_transform_order(anns, training=False)
                if training:
                    first = training[0]
                    same = same_categories(datasets[first.name], datasets[anns.name])
                    yield from classes.check_same_classes(
                        first.classes, anns.classes, anns.name, same_ids=same
                    )
                    yield from boxes.check_same_scale(first, anns)
                    yield from check_same_bands(anns.name, first.options, anns.options)

    def _check_anchors(self, model: nn.Module) -> None:
        reader, stage = self._reader, find_anchor_head(model)
        if stage is None:
            reader.notes.append("Anchors are not checked: the model assigns no fixed ones by IoU.")
            return
        for anns in self.annotations("train"):
            try:
                matches = match_anchors(anns, *stage, _ANCHOR_IMAGES)
            except TransformError as failure:
                reader.problems.append(error("pipeline", str(failure)))
                return
            except Exception as failure:  # Another package's assigner may want other boxes.
                reader.notes.append(f"Anchors are not checked, after {exception_text(failure)}.")
                return
            if matches is not None:
                self._matches[anns.name] = matches
                reader.notes.append(matches.method)
                reader.problems += check_matches(anns, matches)

    def faults(self, anns: SplitAnnotations) -> Faults:
        faults = {"off the image": anns.off_image, "without area": anns.no_area}
        if matches := self._matches.get(anns.name):
            faults["without anchor"] = matches.unmatched & ~anns.off_image
        return faults

    def report(self) -> DataReport:
        reader = self._reader
        splits = {
            one.name: summarise(one, reader.labels.get(one.name), self._matches.get(one.name))
            for one in self.annotations()
        }
        # Two splits may share their files.
        return DataReport(splits, list(dict.fromkeys(reader.problems)), reader.notes)
