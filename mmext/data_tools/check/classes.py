"""Checks that the splits and the model agree on the classes."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import nn

from mmext.datasets import Problem
from mmext.datasets.labels import class_key
from mmext.utils.text import format_names

from .annotations import SplitAnnotations
from .pipelines import has_class_name
from .problems import error, warning


def class_counts(model: nn.Module) -> dict[str, int]:
    """Return ``num_classes`` of each head that classifies boxes, by the module's name."""
    if any(name.endswith("language_model") for name, _ in model.named_modules()):
        return {}
    return {
        name: count
        for name, module in model.named_modules()
        if "bbox_head" in name
        and type(module).__name__.endswith("Head")
        and not has_class_name(
            module, "RPNHead", "GARPNHead", "CascadeRPNHead", "StageCascadeRPNHead"
        )
        and isinstance(count := getattr(module, "num_classes", None), int)
    }


def check_class_count(
    heads: dict[str, int], classes: Sequence[str], top_label: int, *, strict: bool
) -> Iterator[Problem]:
    """Compare the heads with the training set, whose highest label in use is ``top_label``.

    A count that differs but has room for every label can train. Only ``strict`` makes it an error.
    """
    wrong = {name: count for name, count in heads.items() if count != len(classes)}
    if not wrong or not classes:
        return
    found = (
        f"The training set has {len(classes)} class(es) ({format_names(classes)}), but num_classes "
        f"is {format_names([f'{count} in {name}' for name, count in wrong.items()])}."
    )
    remedy = f"Set num_classes={len(classes)} in every head, or correct the data set's metainfo."
    if top_label >= min(wrong.values()):
        lost = repr(classes[top_label]) if top_label < len(classes) else f"label {top_label}"
        yield error("classes", f"{found} The model cannot learn {lost}. {remedy}")
    else:
        if max(wrong.values()) > len(classes):
            found += " Scoring stops if a spare class is detected."
        yield (error if strict else warning)("classes", f"{found} {remedy}")


def check_same_classes(
    training: Sequence[str], other: Sequence[str], name: str, *, same_ids: bool = False
) -> Iterator[Problem]:
    """Compare the classes of the split ``name`` with training's.

    ``same_ids`` says that both are COCO files with the same categories in the same order, from
    which MMDetection takes the labels, whatever the order of the names.
    """
    if not training or not other or tuple(training) == tuple(other):
        return
    first, second = ([class_key(text) for text in names] for names in (training, other))
    changed = [i for i in range(min(len(first), len(second))) if first[i] != second[i]]
    moved = any(first[label] in second or second[label] in first for label in changed)
    # Renamed classes, or further ones at the end of a list, do not change what a label means.
    wrong = changed and (moved or len(first) != len(second)) and not same_ids
    detail = ""
    if changed:
        detail = f"label {changed[0]} is {training[changed[0]]!r} and {other[changed[0]]!r}, and "
    yield (error if wrong else warning)(
        "classes",
        f"The classes of train and {name} differ: {detail}they have {len(training)} "
        f"({format_names(training)}) and {len(other)} ({format_names(other)}). Give both data sets "
        "the same metainfo=dict(classes=...).",
    )


def no_objects(name: str, *, training: bool) -> Problem:
    """The problem of a split in which there is nothing to learn, or to score."""
    return (error if training else warning)(
        "empty",
        f"{name}: no image has an object to {'train on' if training else 'score'}. Check the path "
        "of the labels, and that metainfo's classes are spelt as they are there.",
    )


def check_unused(annotations: Sequence[SplitAnnotations]) -> Iterator[Problem]:
    """Find classes of which the parts of the training set have no object."""
    used = {
        anns.classes[label]
        for anns in annotations
        for label in np.unique(anns.labels[anns.usable])
        if 0 <= label < len(anns.classes)
    }
    unused = [repr(name) for name in annotations[0].classes if name not in used]
    if used and unused:
        yield warning(
            "classes",
            f"train: {len(unused)} class(es) have no object, and will not be learnt: "
            f"{format_names(unused)}. Label some, or take them out of the classes.",
        )
