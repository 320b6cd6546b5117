"""Matching a checkpoint's classes to a data set's by name."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import mmengine
from mmengine.logging import MMLogger
from torch import Tensor, nn

from mmext.datasets.labels import class_key
from mmext.datasets.messages import warn
from mmext.utils import UserError
from mmext.utils.progress import NOTICE
from mmext.utils.text import format_names

from ..config import dicts_in
from ..dist import unwrapped
from .class_rows import class_count, find_class_rows
from .saved_config import saved_config

Purpose = Literal["testing", "fine-tuning", "resuming"]


def saved_class_names(checkpoint: Mapping[str, Any]) -> list[str]:
    """The names of the classes that a checkpoint was trained on, if it has them."""
    meta = checkpoint.get("meta") or {}
    # Early releases of MMDetection 3 wrote the key in capitals, and MMCV 1.x one level higher.
    saved = {key.lower(): value for key, value in (meta.get("dataset_meta") or meta).items()}
    return as_names(saved.get("classes"))


def as_names(classes: Any) -> list[str]:
    """A data set's ``classes`` as a list. ``("car")`` is a common slip for ``("car",)``."""
    if classes is None:
        return []
    return [classes] if isinstance(classes, str) else [str(name) for name in classes]


def match_classes(
    checkpoint: dict[str, Any], model: nn.Module, settings: Any, dataset: Any, purpose: Purpose
) -> None:
    """Move the rows in the checkpoint's ``state_dict`` to the labels that the data set uses.

    Args:
        checkpoint: As it was read. Its tensors are replaced, and not written to.
        model: What it will be loaded into. A new class keeps that model's rows.
        settings: The model's config.
        dataset: The built data set.
        purpose: What the weights are for.

    Raises:
        UserError: If labels would be mixed up in testing or resuming.
    """
    model = unwrapped(model)
    # A model with a language model is told its classes by a prompt.
    if hasattr(model, "language_model") or (new := names_to_match(checkpoint, dataset)) is None:
        return
    old = saved_class_names(checkpoint)
    labels = _labels_by_name(old, new)
    moved = any(label not in (None, place) for place, label in enumerate(labels))
    if moved and purpose == "resuming":
        raise UserError(
            f"{_orders(old, new)} A run cannot resume with other labels. List the classes in the "
            "checkpoint's order, or fine-tune with --cfg-options load_from=CHECKPOINT."
        )
    resized = purpose == "fine-tuning" and len(old) != len(new) and set(labels) != {None}
    outcome = "Each label takes the checkpoint's class in that place."
    if moved or resized:
        if unclear := _move_rows(checkpoint, model, settings, labels, purpose):
            warn(f"{_orders(old, new)} {unclear}")
            return
        note = "The checkpoint's classes are matched to the data set's by name."
        MMLogger.get_current_instance().info(note, extra=NOTICE)
        outcome = "The others are matched by name."
    elif purpose == "fine-tuning" and len(old) != len(new):
        outcome = "No class is in both, so none is matched."
    _warn_of_other_names(old, new, labels, outcome)


def names_to_match(checkpoint: Mapping[str, Any], dataset: Any) -> list[str] | None:
    """A data set's classes by label, or None if the checkpoint's labels are to stay as they are."""
    old = saved_class_names(checkpoint)
    new = as_names((getattr(dataset, "metainfo", None) or {}).get("classes"))
    if not old or not new or old == new:
        return None
    if (coco := _coco_dataset(dataset)) is None:
        return new
    if sorted(old) == sorted(new) and _was_trained_with(checkpoint, coco.ann_file):
        return None
    return _coco_names(coco)


def matched_labels(old: Sequence[str], new: Sequence[str]) -> list[int]:
    """For each class of a model whose rows cannot move, its label in a test set, or else -1."""
    labels = _labels_by_name(old, new)
    _warn_of_other_names(old, new, labels, "The others are matched by name.")
    labels = _with_leftovers([*labels, *[None] * (len(old) - len(new))])[: len(new)]
    return [labels.index(label) if label in labels else -1 for label in range(len(old))]


def _warn_of_other_names(
    old: Sequence[str], new: Sequence[str], labels: Sequence[int | None], outcome: str
) -> None:
    only = {
        "checkpoint": [name for label, name in enumerate(old) if label not in labels],
        "data set": [name for name, label in zip(new, labels, strict=True) if label is None],
    }
    if differences := [f"Only the {key} has {_listed(one)}." for key, one in only.items() if one]:
        warn(f"The names of the classes differ. {' '.join(differences)} {outcome}")


def _labels_by_name(old: Sequence[str], new: Sequence[str]) -> list[int | None]:
    """For each new class, the old label of that name: as it is spelt, or else nearly so."""
    labels: list[int | None] = [None] * len(new)
    for key in (str, class_key):
        free: dict[str, list[int]] = {}
        for label in sorted(set(range(len(old))).difference(labels)):
            free.setdefault(key(old[label]), []).append(label)
        for place, name in enumerate(new):
            if labels[place] is None and (candidates := free.get(key(name))):
                labels[place] = candidates.pop(0)
    return labels


def _move_rows(
    checkpoint: dict[str, Any],
    model: nn.Module,
    settings: Any,
    labels: list[int | None],
    purpose: Purpose,
) -> str | None:
    """Move what can be moved, and return a warning about the rest."""
    from mmext.models.detectors.s2anet_checkpoints import name_from_0x  # This needs mmcv._ext.

    count = class_count(settings, len(labels)) or 0
    layouts = find_class_rows(model, settings, count) if count else {}
    unclear = [name for name, rows in layouts.items() if rows is None]
    if purpose == "testing" and (unclear or (not layouts and _tells_classes_apart(model))):
        raise UserError(
            "The checkpoint has its classes in another order than the data set, and mmext cannot "
            f"tell which rows of {format_names(unclear) or 'the model'} belong to which class. "
            f"List the data set's classes in this order: {saved_class_names(checkpoint)}."
        )
    if not layouts:
        return (
            "mmext cannot tell which rows of the model belong to which class, and moves none: it "
            "finds them by changing num_classes in the model's config."
        )
    labels = [*labels, *[None] * (count - len(labels))]
    if purpose == "testing":
        labels = _with_leftovers(labels)
    tensors, own = checkpoint.get("state_dict", checkpoint), model.state_dict()
    keys = {name_from_0x(key.removeprefix("module.")): key for key in tensors}
    highest = max(label or 0 for label in labels)
    for name, rows in layouts.items():
        source = tensors.get(keys.get(name))
        if rows is None:
            continue
        if not isinstance(source, Tensor):
            unclear.append(name)
            continue
        # A tensor of another shape is left for the check of the checkpoint's fit to name.
        alike = source.dim() == own[name].dim() and source.shape[1:] == own[name].shape[1:]
        had = (rows.count(source) if alike else None) or 0
        if had > highest and (had == count or purpose == "fine-tuning"):
            tensors[keys[name]] = rows.take(source, own[name], labels)
    if not unclear:
        return None
    return (
        f"mmext cannot tell which rows of the checkpoint belong to which class in "
        f"{format_names(unclear)}, and leaves those tensors as they are."
    )


def _tells_classes_apart(model: nn.Module) -> bool:
    counts = (getattr(module, "num_classes", None) for module in model.modules())
    return any(isinstance(count, int) and count > 1 for count in counts)


def _with_leftovers(labels: list[int | None]) -> list[int | None]:
    """Give each unmatched class a spare label, its own if it can, as a renamed class needs."""
    spare = set(range(len(labels))).difference(labels)
    kept = [place if old is None and place in spare else old for place, old in enumerate(labels)]
    rest = iter(sorted(spare.difference(kept)))
    return [next(rest, None) if old is None else old for old in kept]


def _coco_dataset(dataset: Any) -> Any:
    """The data set inside any wrappers, if it is of MMDetection's COCO kind.

    Those number the classes as their annotation file does, in whatever order ``metainfo`` has them.
    """
    while dataset is not None and not hasattr(dataset, "cat2label"):
        dataset = getattr(dataset, "datasets", [getattr(dataset, "dataset", None)])[0]
    return dataset if hasattr(dataset, "cat_ids") else None


def _coco_names(dataset: Any) -> list[str]:
    backend = getattr(dataset, "backend_args", None)
    categories = mmengine.load(dataset.ann_file, "json", backend_args=backend)["categories"]
    names = {category["id"]: str(category["name"]) for category in categories}
    return [names[number] for number in dataset.cat_ids]


def _was_trained_with(checkpoint: Mapping[str, Any], ann_file: str) -> bool:
    files = (
        os.path.join(one.get("data_root") or "", one["ann_file"])
        for one in dicts_in(saved_config(checkpoint))
        if isinstance(one.get("ann_file"), str)
    )
    return os.path.abspath(ann_file) in map(os.path.abspath, files)


def _orders(old: Sequence[str], new: Sequence[str]) -> str:
    return f"The checkpoint's classes are {_listed(old)}, and the data set's are {_listed(new)}."


def _listed(names: Sequence[str]) -> str:
    return format_names([repr(name) for name in names])
