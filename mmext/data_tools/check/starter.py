"""The short config that trains on a folder."""

import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmext.datasets import Split, read_split
from mmext.engine.config import load_config

from .reading import Reading
from .recipe import Recipe, choose_recipe

# With fewer, a fifth of the images scores by chance, and is missed in training.
_LEAST_TO_HOLD_OUT = 10

_TEMPLATE = """\
# Written by `mmext check-data`, with sizes chosen from the data.
_base_ = "mmext::_base_/own_data.py"

classes = {classes}
model = dict(
    bbox_head_init=dict(num_classes=len(classes)),
    bbox_head_refine=dict(num_classes=len(classes)),{detections}
)
train_cfg = dict(max_iters={recipe.iterations}, val_interval={recipe.iterations})

# The network learns from small windows, and sees the images at about {scale:g} times their size.
train_pipeline = [
    dict(type="mmext.LoadImage", value_range="image"),
    dict(type="mmext.LoadRotatedAnnotations"),
    dict(
        type="mmext.RandomRotatedCrop",
        crop_size={recipe.window},
        scale_range=({low:.2g}, {high:.2g}),
        rotate_prob={rotate_prob},
        border_value=114,
    ),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="mmext.LoadImage", value_range="image"),
    dict(type="Resize", scale_factor={scale!r}, keep_ratio=True),
    dict(type="mmext.LoadRotatedAnnotations"),
    dict(type="PackDetInputs"),
]
"""


@dataclass(frozen=True)
class Starter:
    """A config for a folder.

    Attributes:
        root: The folder, as an absolute path.
        splits: ``'train'`` and ``'val'``, which may be one, and ``'test'`` if it has labels.
        classes: The names, by label.
        format: The label format, if the user named it.
        recipe: The sizes.
        scoring: A sentence on which images give the score.
        skip_empty: Whether training leaves out the images without objects.
    """

    root: Path
    splits: Mapping[str, Split]
    classes: Sequence[str]
    format: str | None
    recipe: Recipe
    scoring: str
    skip_empty: bool

    def text(self) -> str:
        """Return the config's source."""
        recipe, scale = self.recipe, self.recipe.scale
        most = recipe.detections
        text = _TEMPLATE.format(
            classes=_tuple(self.classes),
            detections=f"\n    test_cfg=dict(nms_pre={3 * most}, max_per_img={most}),"
            * (most > 300),
            recipe=recipe,
            scale=scale,
            low=0.75 * scale,
            high=1.25 * scale,
            rotate_prob=0.5 if recipe.rotate else 0,
        )
        text += f"\ndata_root = {_literal(str(self.root))}\n{self._loader('train')}"
        text += f"# {self.scoring}\n{self._loader('val')}"
        last = (
            self._loader("test") if "test" in self.splits else "test_dataloader = val_dataloader\n"
        )
        return text + last

    def load(self) -> Config:
        """Read the config as training would."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "config.py")
            path.write_text(self.text(), encoding="utf-8")
            return load_config(path)

    def _loader(self, role: str) -> str:
        arguments = self.splits[role].dataset_args(self.root)
        if self.format is not None:
            arguments["format"] = self.format
        if role == "train" and self.skip_empty:
            arguments["filter_cfg"] = {"filter_empty_gt": True}
        settings = {name: _literal(value) for name, value in arguments.items()}
        settings["data_root"], settings["metainfo"] = "data_root", "dict(classes=classes)"
        settings["pipeline"] = "train_pipeline" if role == "train" else "test_pipeline"
        lines = "".join(f"        {name}={value},\n" for name, value in settings.items())
        batch = f"    batch_size={self.recipe.batch_size},\n" * (role == "train")
        return f"{role}_dataloader = dict(\n{batch}    dataset=dict(\n{lines}    ),\n)\n"


def plan_starter(
    root: Path, splits: Mapping[str, Split], reading: Reading, format: str | None
) -> Starter | None:
    """Return the config for a folder that has been read, or None if it has nothing to train on."""
    surveys = {role: parts[0] for role, parts in reading.surveys.items()}
    labelled = [role for role, survey in surveys.items() if any(survey.filled())]
    if "train" not in labelled:
        return None
    chosen = {role: splits[role] for role in labelled}
    training, scoring = surveys["train"], "Scores come from the validation split."
    if "val" not in chosen:
        chosen["train"], chosen["val"], scoring = _hold_out(splits["train"], reading, format)
    return Starter(
        root=root,
        splits=chosen,
        classes=training.classes,
        format=format,
        recipe=choose_recipe(training, [surveys[role] for role in labelled if role != "train"]),
        scoring=scoring,
        skip_empty=bool(reading.labels["train"].images_without_labels),
    )


def _hold_out(split: Split, reading: Reading, format: str | None) -> tuple[Split, Split, str]:
    survey = reading.surveys["train"][0]
    reason = f"there are under {_LEAST_TO_HOLD_OUT} labelled images"
    if len(list(survey.filled())) >= _LEAST_TO_HOLD_OUT:
        training, validation = replace(split, subset="train"), replace(split, subset="val")
        held = read_split(validation, format=format, classes=survey.classes).images
        paths = {image.path for image in held}
        apart = [survey.images[image].path in paths for image in survey.image[survey.usable]]
        labels = survey.labels[survey.usable].tolist()
        taught = {label for label, out in zip(labels, apart, strict=True) if not out}
        if any(apart) and taught == set(labels):
            scoring = "Scores come from a fifth of the images, which training leaves out."
            return training, validation, scoring
        reason = "holding out a fifth would lose a class, or have no object"
    scoring = f"Scores come from the training images, so they flatter: {reason}."
    return split, split, scoring


def _tuple(names: Sequence[str]) -> str:
    words = [_literal(name) for name in names]
    if len(line := ", ".join(words)) <= 86:
        return f"({line}{',' * (len(words) == 1)})"
    return "(\n" + "".join(f"    {word},\n" for word in words) + ")"


def _literal(value: Any) -> str:
    """Python source for a value, in which MMEngine finds no ``{{ }}`` to fill in."""
    if isinstance(value, Mapping):
        return f"dict({', '.join(f'{key}={_literal(item)}' for key, item in value.items())})"
    if not isinstance(value, str):
        return repr(value)
    source = json.dumps(value, ensure_ascii=False) if value.isprintable() else repr(value)
    return re.sub(r"\{(?=\{)", r"\\x7b", source)
