"""The short config that trains on a folder."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmext.datasets import Split, SplitLabels, read_split
from mmext.datasets.io.stretch import ReadOptions
from mmext.datasets.io.tile_stretch import read_tile_stretch
from mmext.engine.config import load_config
from mmext.engine.config_text import string_literal

from .config_source import Code, assignment
from .imagery import choose_reading
from .reader import DataReader
from .recipe import Recipe
from .stock_recipe import StockRecipe
from .train_settings import CPU, GPU, STOCK_ON_CPU, TrainSettings, choose_train_settings

# With fewer images, a held-out fifth gives a noisy score, and training needs them all.
_MIN_IMAGES_TO_HOLD_OUT = 10
_MOST_WORKERS = 8
# The crops' scales, as multiples of the test scale. A model misses objects that are only a little
# larger or smaller than any that it has seen, as when a drone flies lower.
_ZOOM = (0.63, 1.5)


@dataclass(frozen=True)
class StarterConfig:
    """A config for a folder.

    Attributes:
        root: The folder, as an absolute path.
        splits: ``'train'`` and ``'val'``, which may be one, and ``'test'`` if it has labels.
        classes: The names, by label.
        format: The label format, if the user named it.
        settings: The sizes.
        reading: The bands and the stretch.
        scoring: A sentence on which images give the score.
        skip_empty: Whether training leaves out the images without objects.
        recipe: The model and the schedule.
        on_gpu: Whether it is for a GPU.
        heading_labels: The labels of the classes that have a heading.
        front_side: The side of their corners that is the front.
    """

    root: Path
    splits: Mapping[str, Split]
    classes: Sequence[str]
    format: str | None
    settings: TrainSettings
    reading: ReadOptions
    scoring: str
    skip_empty: bool
    recipe: Recipe | StockRecipe
    on_gpu: bool
    heading_labels: Sequence[int] = ()
    front_side: int = 1

    def text(self) -> str:
        """Return the config's source."""
        settings, (training, testing) = self.settings, self._pipelines()
        parts = [
            "# Written by `mmext check-data`, with settings chosen from the data.\n",
            assignment("_base_", self.recipe.base),
            "\n",
            assignment("classes", tuple(self.classes)),
            self.recipe.text(settings, self.reading.channels),
            self._heading_text(),
            "channels_last = False\n" if self.on_gpu else "",
            "\n# The network learns from small crops, and sees the images at about ",
            f"{settings.scale:g} times their size.\n",
            assignment("train_pipeline", training),
            assignment("test_pipeline", testing),
            "\n",
            assignment("data_root", str(self.root)),
            assignment("train_dataloader", self._loader("train")),
            f"# {self.scoring}\n",
            assignment("val_dataloader", self._loader("val")),
        ]
        test = self._loader("test") if "test" in self.splits else Code("val_dataloader")
        return "".join([*parts, assignment("test_dataloader", test)])

    def load(self) -> Config:
        """Read the config as training would."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "config.py")
            path.write_text(self.text(), encoding="utf-8")
            return load_config(path)

    def _heading_text(self) -> str:
        names = [string_literal(self.classes[label]) for label in self.heading_labels]
        labels = [Code(f"classes.index({name})") for name in names]
        return assignment('model["bbox_head"]["heading"]', labels) if labels else ""

    def _pipelines(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        recipe = self.recipe
        scale = self.settings.test_scale(recipe.pad_size_divisor(self.settings))
        image = {"type": "mmext.LoadImage", **self.reading.stated()}
        labels: dict[str, Any] = {"type": "mmext.LoadRotatedAnnotations"}
        if self.heading_labels:
            labels["front_side"] = self.front_side
        pack = {"type": f"{recipe.scope}PackDetInputs"}
        training = [image, labels, self._crop()]
        if self.reading.channels == 3:  # That step knows no others.
            training.append({"type": f"{recipe.scope}PhotoMetricDistortion"})
        if recipe.box_type != "mmext_rbox":
            training.append({"type": "mmext.ConvertRotatedBoxType", "box_type": recipe.box_type})
        if recipe.box_type == "hbox":
            labels = {**labels, "box_type": "hbox"}
        resize = {"type": f"{recipe.scope}Resize", "scale_factor": scale, "keep_ratio": True}
        return [*training, *recipe.label_steps, pack], [image, resize, labels, pack]

    def _crop(self) -> dict[str, Any]:
        settings = self.settings
        crop = {
            "type": "mmext.RandomRotatedCrop",
            "crop_size": settings.crop_size,
            "scale_range": tuple(float(f"{by * settings.scale:.3g}") for by in _ZOOM),
            "rotate_prob": (0.3 if settings.has_top else 0.5) if settings.rotate else 0,
            "quarter_turns": not settings.has_top,
            "object_prob": 0.8,
            "border_value": 114,
        }
        if settings.class_weights is not None:
            crop["class_weights"] = settings.class_weights
        if settings.upright_at_edges:  # The crop's edge gets the same rule, and so teaches it.
            crop |= {"upright_below": 0.9, "min_visible": 0.25}
        return crop

    def _loader(self, role: str) -> dict[str, Any]:
        training, loader = role == "train", self.recipe.loader(role)
        dataset = {"type": "mmext.OrientedDataset", **self.splits[role].dataset_args(self.root)}
        if self.format is not None:
            dataset["format"] = self.format
        if training and self.skip_empty:
            dataset["filter_cfg"] = {"filter_empty_gt": True}
        dataset["data_root"], dataset["metainfo"] = Code("data_root"), {"classes": Code("classes")}
        dataset["pipeline"] = Code("train_pipeline" if training else "test_pipeline")
        if not training:
            dataset["test_mode"] = True
        elif (share := self.settings.oversample) is not None:
            dataset = {"type": "ClassBalancedDataset", "oversample_thr": share, "dataset": dataset}
        if training:
            loader["batch_size"] = self.settings.batch_size
        if self.on_gpu:
            loader["num_workers"] = min(os.cpu_count() or 1, _MOST_WORKERS if training else 2)
        return loader | {"dataset": dataset}


def plan_starter(
    root: Path,
    splits: Mapping[str, Split],
    reader: DataReader,
    format: str | None,
    recipe: Recipe | StockRecipe,
    on_gpu: bool,
) -> StarterConfig | None:
    """Return the config for a folder that has been read, or None if it has nothing to train on."""
    annotations = {role: parts[0] for role, parts in reader.annotations.items()}
    labelled = [role for role, anns in annotations.items() if any(anns.nonempty_images())]
    if "train" not in labelled:
        return None
    chosen = {role: splits[role] for role in labelled}
    training, scoring = annotations["train"], "Scores come from the validation split."
    if "val" not in chosen:
        chosen["train"], chosen["val"], scoring = _hold_out(splits["train"], reader, format)
        if "val" in splits:
            scoring = f"The validation split has no objects. {scoring}"
    reading = read_tile_stretch(splits["train"].images)
    if reading is None or (reading.depends_on_bands and reader.bands not in (None, reading.bands)):
        reading = choose_reading([*training.facts.values()], reader.bands)
    budget = GPU if on_gpu else CPU if isinstance(recipe, Recipe) else STOCK_ON_CPU
    return StarterConfig(
        root=root,
        splits=chosen,
        classes=training.classes,
        format=format,
        settings=choose_train_settings(
            training, [annotations[role] for role in labelled if role != "train"], budget
        ),
        reading=replace(reading, bands=reader.bands or reading.bands),
        scoring=scoring,
        skip_empty=_has_unlabelled(reader.labels["train"]),
        recipe=recipe,
        on_gpu=on_gpu,
        heading_labels=training.heading_labels,
        front_side=training.front_side,
    )


def _has_unlabelled(found: SplitLabels) -> bool:
    """Whether training would take for background some images that may only wait for labels.

    The reader warns of just those, and not where a missing file is the format's way to say empty.
    """
    doubted = any(problem.kind == "no-label" for problem in found.problems)
    return doubted and any(image.label_file is None for image in found.images)


def _hold_out(split: Split, reader: DataReader, format: str | None) -> tuple[Split, Split, str]:
    anns = reader.annotations["train"][0]
    reason = f"there are under {_MIN_IMAGES_TO_HOLD_OUT} labelled images"
    if len(list(anns.nonempty_images())) >= _MIN_IMAGES_TO_HOLD_OUT:
        training, validation = replace(split, subset="train"), replace(split, subset="val")
        held = read_split(validation, format=format, classes=anns.classes).images
        paths = {image.path for image in held}
        held_out = [anns.images[image].path in paths for image in anns.image_index[anns.usable]]
        labels = anns.labels[anns.usable].tolist()
        in_train = {label for label, out in zip(labels, held_out, strict=True) if not out}
        if any(held_out) and in_train == set(labels):
            scoring = "Scores come from a fifth of the images, which training leaves out."
            return training, validation, scoring
        reason = "holding out a fifth would lose a class, or have no object"
    scoring = f"Scores come from the training images, so they flatter: {reason}."
    return split, split, scoring
