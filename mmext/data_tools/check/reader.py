"""Reading every label and image of a folder or a config, and collecting all problems."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.registry import DATASETS
from rich.console import Console
from rich.progress import track

from mmext.datasets import (
    OrientedDataset,
    Problem,
    Split,
    SplitLabels,
    read_split,
)
from mmext.datasets.discovery.class_mapping import merge_class_lists
from mmext.datasets.io.stretch import ReadOptions
from mmext.utils import UserError

from .annotations import SplitAnnotations
from .imagery import ImageFacts, check_reading, inspect_image
from .items import UnsupportedDataset, classes_of, labelled_images
from .missing_images import all_missing
from .pipelines import reads_local_images
from .problems import error, exception_text

_THREADS = 4


@dataclass
class DataReader:
    """Reads the splits of a folder or a config, and holds what was found.

    Attributes:
        decode: Whether images are decoded, and not only measured by their headers.
        bands: Those that are chosen for a folder's images.
        annotations: By role (``'train'``, ``'val'``, ``'test'``), one for each part of a data set.
        labels: By the split's name, what mmext's own readers gave for it.
        datasets: By the split's name, the data set of a config.
        problems: Those of single files.
        notes: What was left out, and why.
    """

    decode: bool
    bands: tuple[int, ...] | None = None
    annotations: dict[str, list[SplitAnnotations]] = field(default_factory=dict)
    labels: dict[str, SplitLabels] = field(default_factory=dict)
    datasets: dict[str, Any] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _facts: dict[Path, ImageFacts | None] = field(default_factory=dict)

    def add_splits(self, splits: Mapping[str, Split], format: str | None) -> None:
        """Read a folder's splits, all with the classes of the first, or of all their lists."""
        classes: Sequence[str] | None = merge_class_lists(splits.values())
        for role, split in splits.items():
            found = read_split(split, format=format if split.labels else None, classes=classes)
            classes = classes or found.classes or None
            sizes = [None] * len(found.images)
            anns = SplitAnnotations(role, found.classes, found.images, sizes, format=found.format)
            # A written config reads large images as tiles.
            self._open_images(anns, ReadOptions("image", self.bands), whole=False)
            self._add_labels(role, found)
            self.annotations[role] = [anns]

    def add_config(self, cfg: Config) -> None:
        """Read a config's data sets, inside any wrappers. Its default scope must be in force."""
        earlier: dict[str, Any] = {}
        for role in ("train", "val", "test"):
            settings = (cfg.get(f"{role}_dataloader") or {}).get("dataset")
            if settings is None:
                continue
            if same := next((name for name, other in earlier.items() if other == settings), None):
                self.notes.append(f"{role} is the same data set as {same}.")
                continue
            earlier[role] = settings
            parts = list(_inner_datasets(settings))
            for number, (part, pipeline) in enumerate(parts, 1):
                name = role if len(parts) == 1 else f"{role} {number}"
                try:
                    self.annotations.setdefault(role, []).append(self._read(name, part, pipeline))
                except UnsupportedDataset as reason:
                    self.notes.append(f"{name} is not checked, as {reason}.")
                except Exception as failure:  # Another package's reader can fail in any way.
                    message = f"{name}: the data set cannot be built: {exception_text(failure)}."
                    self.problems.append(error("folder", message))

    def _read(
        self, name: str, settings: Mapping[str, Any], pipeline: Sequence[Any]
    ) -> SplitAnnotations:
        settings, steps = copy.deepcopy(settings), pipeline_steps(pipeline)
        kind = settings["type"]
        kind = DATASETS.get(kind) if isinstance(kind, str) and "mmext." in kind else kind
        if isinstance(kind, type) and issubclass(kind, OrientedDataset):
            dataset = DATASETS.build({**settings, "lazy_init": True})
            found = dataset.read()
            self._add_labels(name, found)
            classes, images, format = found.classes, found.images, found.format
        else:
            dataset = DATASETS.build(settings)
            images = labelled_images(dataset, range(len(dataset)), steps)
            classes, format = classes_of(dataset), type(dataset).__name__
            self.notes.append(f"{name} is read by {format}: what that drops is not counted.")
        self.datasets[name] = dataset
        anns = SplitAnnotations(name, classes, images, [None] * len(images), steps, format)
        if not reads_local_images(steps):
            self.notes.append(
                f"{name}'s images are not opened, nor its boxes held to them, as its pipeline has "
                "no LoadImage or LoadImageFromFile for local files."
            )
        elif missing := all_missing(name, [image.path for image in images]):
            self.problems.append(missing)
        else:
            self._open_images(anns, anns.options or ReadOptions("image"), whole=True)
            self.problems += check_reading(name, anns.facts, anns.options)
        return anns

    def _add_labels(self, name: str, found: SplitLabels) -> None:
        self.labels[name] = found
        self.problems += found.problems

    def _open_images(self, anns: SplitAnnotations, options: ReadOptions, whole: bool) -> None:
        paths = [image.path for image in anns.images]
        new = [path for path in dict.fromkeys(paths) if path not in self._facts]

        def open_image(path: Path) -> ImageFacts | UserError:
            try:
                return inspect_image(path, options, decode=self.decode, whole=whole)
            except UserError as failure:
                return failure

        console = Console(stderr=True)
        with ThreadPoolExecutor(_THREADS) as pool:
            results = track(
                pool.map(open_image, new),
                f"Opening the images of {anns.name}",
                total=len(new),
                console=console,
                transient=True,
                disable=not console.is_terminal,
            )
            try:
                for path, result in zip(new, results, strict=True):
                    self._facts[path] = None if isinstance(result, UserError) else result
                    if isinstance(result, UserError):
                        self.problems.append(error("image", str(result)))
            finally:
                pool.shutdown(cancel_futures=True)
        anns.set_facts({path: facts for path in paths if (facts := self._facts[path])})


def pipeline_steps(pipeline: Sequence[Any]) -> list[Any]:
    """Build a config's transforms. Its default scope must be in force."""
    return Compose(copy.deepcopy(pipeline)).transforms


def _inner_datasets(
    settings: Mapping[str, Any], outer: Sequence[Any] = ()
) -> Iterator[tuple[Mapping[str, Any], list[Any]]]:
    """Yield the config of each data set inside the wrappers, with its pipeline and theirs."""
    pipeline = [*(settings.get("pipeline") or ()), *outer]
    inner = settings.get("datasets") or ([settings["dataset"]] if "dataset" in settings else [])
    for one in inner:
        yield from _inner_datasets(one, pipeline)
    if not inner:
        yield settings, pipeline
