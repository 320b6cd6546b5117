"""Checks of where the boxes lie: in their files, and after the pipeline."""

from collections.abc import Iterator

import numpy as np

from mmext.datasets import Problem
from mmext.utils.text import format_names

from .findings import error, warning
from .pipelines import Scaling, around_labels, unfollowed_steps
from .survey import Survey

SCORED_BY_PIPELINE = ("DOTAMetric", "VOCMetric")
"""The metrics that take the ground truth from the pipeline. COCO's read it from their file."""

_SAME_IMAGES = (
    "Use the images that were labelled, or scale the labels as the images were scaled or cut."
)


def check_places(survey: Survey) -> Iterator[Problem]:
    """Find boxes that lie off their images, or that were drawn at another scale."""
    measured = survey.usable & np.isfinite(survey.sizes[survey.image, 0])
    if not measured.any():
        return
    if survey.corners[measured].max() <= 2 and survey.sizes[survey.image[measured]].min() >= 16:
        yield error(
            "scale",
            f"{survey.name}: all boxes lie within 2 px of the top left corner, so the labels seem "
            f"to be fractions of the image: {survey.places(measured)}. Write them in pixels.",
        )
        return
    stated = list(_check_stated_sizes(survey, measured))
    yield from stated
    off, total = survey.off & measured, int(measured.sum())
    reach = survey.boxes[measured, :2] / survey.sizes[survey.image[measured]]
    if off.any():
        found = (
            f"{survey.name}: {off.sum()} of {total} objects have their centre off the image: "
            f"{survey.places(off)}."
        )
        if off.sum() <= max(total / 5, 2) and off.sum() < total:
            yield warning("off-image", f"{found} Correct or delete them, unless a tile cuts them.")
            return
        far = np.percentile(reach, 98, axis=0)
        level = error if off.sum() > total / 2 else warning
        yield level(
            "off-image",
            f"{found} The labels reach {far[0]:.2g} times the width and {far[1]:.2g} times the "
            f"height. {_SAME_IMAGES}",
        )
    elif not stated and _are_many(survey, measured) and reach.max() < 0.7:
        yield warning(
            "scale",
            f"{survey.name}: all {total} objects lie in the left {reach[:, 0].max():.0%} and the "
            f"top {reach[:, 1].max():.0%} of their images, as labels of smaller images would. "
            f"If the boxes miss their objects: {_SAME_IMAGES[0].lower()}{_SAME_IMAGES[1:]}",
        )


def _are_many(survey: Survey, chosen: np.ndarray) -> bool:
    """Whether chance alone would not gather these objects in one corner."""
    return chosen.sum() >= 20 and len(np.unique(survey.image[chosen])) >= 3


def _check_stated_sizes(survey: Survey, measured: np.ndarray) -> Iterator[Problem]:
    # Labelling tools write a size of 0 where they could not read one.
    stated = np.array([image.stated_size or (0, 0) for image in survey.images], float)
    differs = (stated > 0).all(axis=1) & (np.abs(stated - survey.sizes) > 1).any(axis=1)
    if not differs.any():
        return
    names = [
        "{} is {:.0f}x{:.0f}, not {:.0f}x{:.0f}".format(
            survey.images[index].path, *survey.sizes[index], *stated[index]
        )
        for index in np.flatnonzero(differs).tolist()
    ]
    # The size alone may be stale. The boxes show which of the two frames they were drawn in.
    affected = measured & differs[survey.image]
    frames, sizes = stated[survey.image[affected]], survey.sizes[survey.image[affected]]
    wrong = (
        affected.sum() > measured.sum() / 2
        and (survey.boxes[affected, :2] <= frames).all(axis=1).mean() > 0.99
        and (
            survey.off[affected].mean() > 0.1
            or (_are_many(survey, affected) and np.median((frames / sizes).prod(axis=1)) < 0.7)
        )
    )
    verdict = "The boxes fit the stated size." if wrong else "The boxes may miss their objects."
    turned = (stated[differs] == survey.sizes[differs, ::-1]).all()
    remedy = "Save the images the way up that they were labelled." if turned else _SAME_IMAGES
    yield (error if wrong else warning)(
        "scale",
        f"{survey.name}: {len(names)} image(s) are not of the size that their labels state: "
        f"{format_names(names, limit=3)}. {verdict} {remedy}",
    )


def check_repeats(survey: Survey) -> Iterator[Problem]:
    """Find objects that are labelled twice, of which a detector can find only one."""
    points = np.sort(survey.corners.round(1), axis=1).reshape(-1, 8)
    # Sorted coordinates alone cannot tell a box from its mirror image.
    slant = (survey.corners.round(1).prod(axis=2)).sum(axis=1).round(1)
    keys = np.column_stack([survey.image, survey.labels, points, slant])
    repeated = survey.usable.copy()
    repeated[np.unique(keys, axis=0, return_index=True)[1]] = False
    if repeated.any():
        yield warning(
            "repeat",
            f"{survey.name}: {repeated.sum()} object(s) repeat an earlier one's box and class: "
            f"{survey.places(repeated)}. Delete them: each counts as a miss.",
        )


def check_label_step(survey: Survey, *, training: bool) -> Iterator[Problem]:
    """Training needs boxes that are resized with the image, and scoring needs them left alone."""
    halves = around_labels(survey.steps)
    images = [image for image, _ in survey.filled()][:8]
    if halves is None or not images:
        return
    scaling = Scaling(halves[0] if training else halves[1])
    factors = np.array([scaling.of(survey.sizes[image]) for image in images])
    if np.mean(np.abs(np.log(factors)).max(axis=1) > 0.05) <= 0.5:
        return
    factor = f"{np.median(factors):.2g}"
    if training:
        yield error(
            "pipeline",
            f"{survey.name}: the pipeline scales the image by {factor} before it loads the "
            "annotations, so the boxes miss their objects. Load them right after the image.",
        )
    else:
        yield error(
            "pipeline",
            f"{survey.name}: the pipeline scales the boxes by {factor}, but detections are scored "
            "in the original image's coordinates. Load the annotations after Resize, just before "
            "PackDetInputs.",
        )


def check_same_scale(training: Survey, other: Survey) -> Iterator[Problem]:
    """Warn if the network is scored on objects of quite another size than it learns from."""
    taught, asked = _size_in_network(training), _size_in_network(other)
    if taught and asked and not 0.4 < asked / taught < 2.5:
        yield warning(
            "scale",
            f"After resizing, the median object is {taught:.3g} px across in {training.name} and "
            f"{asked:.3g} px in {other.name}. Resize both to about the same scale.",
        )


def _size_in_network(survey: Survey) -> float | None:
    if unfollowed_steps(survey.steps):
        return None
    scaling, filled = Scaling(survey.steps), list(survey.filled())
    areas = [
        survey.boxes[rows, 2:4].prod(axis=1) * scaling.of(survey.sizes[image]).prod()
        for image, rows in filled[:: len(filled) // 16 + 1]
    ]
    return float(np.median(np.concatenate(areas)) ** 0.5) if areas else None
