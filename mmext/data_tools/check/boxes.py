"""Checks of box positions, in the label files and after the pipeline."""

from collections.abc import Iterator

import numpy as np

from mmext.datasets import Problem
from mmext.utils.text import format_names

from .annotations import SplitAnnotations
from .pipelines import PipelineScale, split_at_annotations, untracked_steps
from .problems import error, warning

SCORED_BY_PIPELINE = ("DOTAMetric", "VOCMetric")
"""The metrics that take the ground truth from the pipeline. COCO's read it from their file."""

_SCALE_REMEDY = (
    "Use the images that were labelled, or scale the labels as the images were scaled or cut."
)


def check_positions(anns: SplitAnnotations) -> Iterator[Problem]:
    """Find boxes that lie off their images, or that were drawn at another scale."""
    measured = anns.usable & np.isfinite(anns.sizes[anns.image_index, 0])
    if not measured.any():
        return
    if anns.corners[measured].max() <= 2 and anns.sizes[anns.image_index[measured]].min() >= 16:
        yield error(
            "scale",
            f"{anns.name}: all boxes lie within 2 px of the top left corner, so the labels seem "
            f"to be fractions of the image: {anns.locations(measured)}. Write them in pixels.",
        )
        return
    stated = list(_check_stated_sizes(anns, measured))
    yield from stated
    off, total = anns.off_image & measured, int(measured.sum())
    extent = anns.boxes[measured, :2] / anns.sizes[anns.image_index[measured]]
    if off.any():
        found = (
            f"{anns.name}: {off.sum()} of {total} objects have their centre off the image: "
            f"{anns.locations(off)}."
        )
        if off.sum() <= max(total / 5, 2) and off.sum() < total:
            yield warning("off-image", f"{found} Correct or delete them, unless a tile cuts them.")
            return
        far = np.percentile(extent, 98, axis=0)
        level = error if off.sum() > total / 2 else warning
        yield level(
            "off-image",
            f"{found} The labels reach {far[0]:.2g} times the width and {far[1]:.2g} times the "
            f"height. {_SCALE_REMEDY}",
        )
    elif not stated and _is_large_sample(anns, measured):
        yield from _check_top_left(anns, measured, extent)


def _check_top_left(
    anns: SplitAnnotations, measured: np.ndarray, centres: np.ndarray
) -> Iterator[Problem]:
    """Warn if the objects, whose centres are given as fractions, keep to the top left."""
    sizes = anns.sizes[anns.image_index[measured]]
    reach = (anns.corners[measured].max(axis=1) / sizes).max(axis=0)
    # Photographs of one object have it in the middle, and far from the right and the bottom too.
    if centres.max() < 0.7 and reach.max() < 0.8 and np.median(centres, axis=0).max() < 0.42:
        yield warning(
            "scale",
            f"{anns.name}: all {len(centres)} objects lie in the left {reach[0]:.0%} and the "
            f"top {reach[1]:.0%} of their images, as labels of smaller images would. "
            f"If the boxes miss their objects: {_SCALE_REMEDY[0].lower()}{_SCALE_REMEDY[1:]}",
        )


def _is_large_sample(anns: SplitAnnotations, mask: np.ndarray) -> bool:
    """Whether there are too many of these objects for them to share a corner by chance."""
    return mask.sum() >= 20 and len(np.unique(anns.image_index[mask])) >= 3


def _check_stated_sizes(anns: SplitAnnotations, measured: np.ndarray) -> Iterator[Problem]:
    # Labelling tools write a size of 0 where they could not read one.
    stated = np.array([image.stated_size or (0, 0) for image in anns.images], float)
    differs = (stated > 0).all(axis=1) & (np.abs(stated - anns.sizes) > 1).any(axis=1)
    if not differs.any():
        return
    names = [
        "{} is {:.0f}x{:.0f}, not {:.0f}x{:.0f}".format(
            anns.images[index].path, *anns.sizes[index], *stated[index]
        )
        for index in np.flatnonzero(differs).tolist()
    ]
    # The stated size may merely be outdated. The boxes show at which size they were drawn.
    affected = measured & differs[anns.image_index]
    images = anns.image_index[affected]
    claimed, sizes = stated[images], anns.sizes[images]
    wrong = False
    if len(images) > measured.sum() / 2:
        fit_claim = (anns.boxes[affected, :2] <= claimed).all(axis=1).mean() > 0.99
        enlarged = _is_large_sample(anns, affected) and np.median((claimed / sizes).prod(1)) < 0.7
        wrong = fit_claim and (anns.off_image[affected].mean() > 0.1 or enlarged)
    verdict = "The boxes fit the stated size." if wrong else "The boxes may miss their objects."
    transposed = (stated[differs] == anns.sizes[differs, ::-1]).all()
    remedy = "Save the images the way up that they were labelled." if transposed else _SCALE_REMEDY
    yield (error if wrong else warning)(
        "scale",
        f"{anns.name}: {len(names)} image(s) are not of the size that their labels state: "
        f"{format_names(names, limit=3)}. {verdict} {remedy}",
    )


def check_duplicates(anns: SplitAnnotations) -> Iterator[Problem]:
    """Find objects that are labelled twice, of which a detector can find only one."""
    points = np.sort(anns.corners.round(1), axis=1).reshape(-1, 8)
    # Sorted coordinates alone cannot tell a box from its mirror image.
    slant = (anns.corners.round(1).prod(axis=2)).sum(axis=1).round(1)
    keys = np.column_stack([anns.image_index, anns.labels, points, slant])
    repeated = anns.usable.copy()
    repeated[np.unique(keys, axis=0, return_index=True)[1]] = False
    if repeated.any():
        yield warning(
            "repeat",
            f"{anns.name}: {repeated.sum()} object(s) repeat an earlier one's box and class: "
            f"{anns.locations(repeated)}. Delete them: each counts as a miss.",
        )


def check_transform_order(anns: SplitAnnotations, *, training: bool) -> Iterator[Problem]:
    """Check where LoadAnnotations stands: before Resize in training, and after it in scoring."""
    halves = split_at_annotations(anns.steps)
    images = [image for image, _ in anns.nonempty_images()][:8]
    if halves is None or not images:
        return
    scaling = PipelineScale(halves[0] if training else halves[1])
    factors = np.array([scaling.factors(anns.sizes[image]) for image in images])
    if np.mean(np.abs(np.log(factors)).max(axis=1) > 0.05) <= 0.5:
        return
    factor = f"{np.median(factors):.2g}"
    if training:
        fault = (
            f"scales the image by {factor} before it loads the annotations, so the boxes miss "
            "their objects. Load them right after the image."
        )
    else:
        fault = (
            f"scales the boxes by {factor}, but detections are scored in the original image's "
            "coordinates. Load the annotations after Resize, just before PackDetInputs."
        )
    yield error("pipeline", f"{anns.name}: the pipeline {fault}")


def check_same_scale(training: SplitAnnotations, other: SplitAnnotations) -> Iterator[Problem]:
    """Warn if, after resizing, a split's objects differ much in size from the training set's."""
    train_size, other_size = _median_resized_size(training), _median_resized_size(other)
    if train_size and other_size and not 0.4 < other_size / train_size < 2.5:
        yield warning(
            "scale",
            f"After resizing, the median object is {train_size:.3g} px across in {training.name} "
            f"and {other_size:.3g} px in {other.name}. Resize both to about the same scale.",
        )


def _median_resized_size(anns: SplitAnnotations) -> float | None:
    if untracked_steps(anns.steps):
        return None
    scaling, filled = PipelineScale(anns.steps), list(anns.nonempty_images())
    areas = [
        anns.boxes[rows, 2:4].prod(axis=1) * scaling.factors(anns.sizes[image]).prod()
        for image, rows in filled[:: len(filled) // 16 + 1]
    ]
    return float(np.median(np.concatenate(areas)) ** 0.5) if areas else None
