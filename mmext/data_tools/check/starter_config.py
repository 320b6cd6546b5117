"""The short config that trains on a folder."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmext.datasets import Split, read_split
from mmext.datasets.io.stretch import ReadOptions
from mmext.datasets.io.tile_stretch import read_tile_stretch
from mmext.engine.bands import multiband_model
from mmext.engine.config import load_config
from mmext.engine.config_text import string_literal
from mmext.utils.arguments import are_numbers

from .imagery import choose_reading
from .reader import DataReader
from .train_settings import TrainSettings, choose_train_settings

# With fewer images, a held-out fifth gives a noisy score, and training needs them all.
_MIN_IMAGES_TO_HOLD_OUT = 10

_TEMPLATE = """\
# Written by `mmext check-data`, with sizes chosen from the data.
_base_ = "mmext::_base_/own_data.py"

classes = {classes}
model = dict(
    bbox_head_init=dict(num_classes=len(classes)),
    bbox_head_refine=dict(num_classes=len(classes)),{detections}{multiband}
)
train_cfg = dict(max_iters={settings.iterations}, val_interval={settings.iterations})

# The network learns from small crops, and sees the images at about {scale:g} times their size.
train_pipeline = [
    dict(type="mmext.LoadImage", {reading}),
    dict(type="mmext.LoadRotatedAnnotations"),
    dict(
        type="mmext.RandomRotatedCrop",
        crop_size={settings.crop_size},
        scale_range=({low:.2g}, {high:.2g}),
        rotate_prob={rotate_prob},
        border_value=114,
    ),{colours}
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="mmext.LoadImage", {reading}),
    dict(type="Resize", scale_factor={scale!r}, keep_ratio=True),
    dict(type="mmext.LoadRotatedAnnotations"),
    dict(type="PackDetInputs"),
]
"""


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
    """

    root: Path
    splits: Mapping[str, Split]
    classes: Sequence[str]
    format: str | None
    settings: TrainSettings
    reading: ReadOptions
    scoring: str
    skip_empty: bool

    def text(self) -> str:
        """Return the config's source."""
        settings, scale = self.settings, self.settings.scale
        most = settings.detections
        test_cfg = f"\n    test_cfg=dict(nms_pre={3 * most}, max_per_img={most}),"
        parts = multiband_model(self.reading.channels) if self.reading.channels > 3 else {}
        text = _TEMPLATE.format(
            classes=_tuple_literal(self.classes),
            detections=test_cfg if most > 300 else "",
            multiband="".join(_part_text(*item) for item in parts.items()),
            reading=", ".join(f"{k}={_literal(v)}" for k, v in self.reading.stated().items()),
            # That step knows only three channels.
            colours="" if parts else '\n    dict(type="PhotoMetricDistortion"),',
            settings=settings,
            scale=scale,
            low=0.75 * scale,
            high=1.25 * scale,
            rotate_prob=0.5 if settings.rotate else 0,
        )
        text += f"\ndata_root = {_literal(str(self.root))}\n{self._dataloader_text('train')}"
        text += f"# {self.scoring}\n{self._dataloader_text('val')}"
        if "test" in self.splits:
            return text + self._dataloader_text("test")
        return text + "test_dataloader = val_dataloader\n"

    def load(self) -> Config:
        """Read the config as training would."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "config.py")
            path.write_text(self.text(), encoding="utf-8")
            return load_config(path)

    def _dataloader_text(self, role: str) -> str:
        arguments = self.splits[role].dataset_args(self.root)
        if self.format is not None:
            arguments["format"] = self.format
        if role == "train" and self.skip_empty:
            arguments["filter_cfg"] = {"filter_empty_gt": True}
        source = {name: _literal(value) for name, value in arguments.items()}
        source["data_root"], source["metainfo"] = "data_root", "dict(classes=classes)"
        source["pipeline"] = "train_pipeline" if role == "train" else "test_pipeline"
        lines = "".join(f"        {name}={value},\n" for name, value in source.items())
        batch = f"    batch_size={self.settings.batch_size},\n" if role == "train" else ""
        return f"{role}_dataloader = dict(\n{batch}    dataset=dict(\n{lines}    ),\n)\n"


def plan_starter(
    root: Path, splits: Mapping[str, Split], reader: DataReader, format: str | None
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
    return StarterConfig(
        root=root,
        splits=chosen,
        classes=training.classes,
        format=format,
        settings=choose_train_settings(
            training, [annotations[role] for role in labelled if role != "train"]
        ),
        reading=replace(reading, bands=reader.bands or reading.bands),
        scoring=scoring,
        skip_empty=bool(reader.labels["train"].images_without_labels),
    )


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


def _part_text(name: str, settings: Mapping[str, Any]) -> str:
    lines = "".join(f"        {key}={_literal(value)},\n" for key, value in settings.items())
    return f"\n    {name}=dict(\n{lines}    ),"


def _tuple_literal(names: Sequence[str]) -> str:
    words = [_literal(name) for name in names]
    if len(line := ", ".join(words)) <= 86:
        return f"({line},)" if len(words) == 1 else f"({line})"
    return "(\n" + "".join(f"    {word},\n" for word in words) + ")"


def _literal(value: Any) -> str:
    """Python source for a value, in which MMEngine finds no ``{{ }}`` to fill in."""
    if isinstance(value, Mapping):
        return f"dict({', '.join(f'{key}={_literal(item)}' for key, item in value.items())})"
    if isinstance(value, list) and not are_numbers(value):
        return "[\n" + "".join(f"{' ' * 12}{_literal(item)},\n" for item in value) + f"{' ' * 8}]"
    return string_literal(value) if isinstance(value, str) else repr(value)
