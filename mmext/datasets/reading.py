"""Reading all the labels of a split, in any format, with everything that is wrong with them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmext.utils import UserError
from mmext.utils.text import format_names

from .discovery.class_mapping import ClassMapping
from .discovery.pairing import Pairing
from .discovery.splits import Split
from .formats.base import LabelFile
from .formats.registry import get_format
from .labels import ClassIndex, Labels, have_area
from .problems import Problem, errors_in, raise_errors, warnings_in


@dataclass(frozen=True)
class LabelledImage:
    """An image and its objects.

    Attributes:
        path: The image file.
        label_file: None if it has none.
        labels: The objects that could be read.
        stated_size: The ``(width, height)`` that an XML or COCO file gives for the image.
    """

    path: Path
    label_file: Path | None
    labels: Labels
    stated_size: tuple[int, int] | None = None


@dataclass(frozen=True)
class SplitLabels:
    """What :func:`read_split` found.

    Attributes:
        format: One of ``FORMATS``; None without labels, or if it could not be told.
        classes: The names that the labels' ``class_ids`` index.
        images: The split's images, sorted by name.
        images_without_labels: These count as having no objects; COCO leaves them out.
        labels_without_images: Label files, or the missing images that a COCO file names.
        problems: Every error and warning. Each of the two lists above is summed up in one.
        unshared_classes: The classes come from this split's objects alone, as no other was found.
    """

    format: str | None
    classes: tuple[str, ...]
    images: list[LabelledImage]
    images_without_labels: list[Path]
    labels_without_images: list[Path]
    problems: list[Problem]
    unshared_classes: bool = False

    @property
    def errors(self) -> list[Problem]:
        """The problems that stop a run."""
        return errors_in(self.problems)

    @property
    def warnings(self) -> list[Problem]:
        """The other problems."""
        return warnings_in(self.problems)

    def raise_errors(self) -> None:
        """Stop at errors; if there is none, log the warnings.

        Raises:
            UserError: With the first ten errors.
        """
        raise_errors(self.problems)


def read_split(
    split: Split, *, format: str | None = None, classes: Sequence[str] | None = None
) -> SplitLabels:
    """Read a split's labels. What is wrong with its files is returned, never raised.

    Images are not opened, but for the headers that some formats need, as for a size.

    Args:
        split: Where the files are, as :func:`find_splits` gives it.
        format: One of ``FORMATS`` or a variant, such as ``'yolo-pixels'``, or the name or the
            import path of a :class:`LabelFormat` of your own; None finds it.
        classes: None takes them from the data set's ``data.yaml``, ``classes.txt`` or COCO
            categories, or else from the objects of all its splits, sorted by name.

    Returns:
        The images with their objects (``[N, 4, 2]`` corners), the classes and the problems.

    Raises:
        UserError: ``format`` or ``classes`` is not valid.

    Example:
        >>> from mmext.datasets import find_splits, generate_scenes
        >>> generate_scenes("scenes/train", 2, seed=0)
        >>> found = read_split(find_splits("scenes")["train"])
        >>> found.format, len(found.images), found.problems
        ('dota', 2, [])
    """
    named = None if classes is None else ClassIndex(classes)
    pairing = Pairing(split, None if format is None else get_format(format))
    problems, kind = pairing.problems, "folder"
    try:
        pairing.read()
        kind = "classes"
        mapping = ClassMapping(pairing, named)
    except UserError as error:
        problems.append(Problem("error", str(error), kind))
        problems += [problem for _, file in pairing.pairs if file for problem in file.problems]
        known = named.classes if named else ()
        name = pairing.format.name if pairing.format else None
        return SplitLabels(name, known, [], pairing.unlabelled, pairing.orphans, problems)

    _to_pixels(pairing)
    images = []
    for path, file in pairing.pairs:
        source = file or LabelFile(path)
        labels = source.labels(mapping.find_class)
        images.append(LabelledImage(path, file.path if file else None, labels, source.stated_size))
        problems += source.problems
    problems += _left_out([file for _, file in pairing.pairs if file], split.labels)
    if flat := _without_area(images, split.labels):
        message = (
            f"{split.labels}: {len(flat)} object(s) have no area and are ignored: "
            f"{format_names(flat)}. Correct their corners, or delete them."
        )
        problems.append(Problem("warning", message, "no-area"))
    found = pairing.format.name if pairing.format and split.labels else None
    return SplitLabels(
        found,
        mapping.classes,
        images,
        pairing.unlabelled,
        pairing.orphans,
        problems,
        mapping.unshared,
    )


def _to_pixels(pairing: Pairing) -> None:
    if pairing.format is None:
        return
    pairs = [(image, file) for image, file in pairing.pairs if file]
    pairing.format.check_split([file for _, file in pairs])
    doubts = defaultdict(list)
    for image, file in pairs:
        try:
            pairing.format.to_pixels(file, image)
            if doubt := pairing.format.doubt(file, image):
                doubts[doubt].append(image.name)
        except UserError as error:
            pairing.problems.append(Problem("error", str(error), "image"))
            file.objects = []
    for doubt, names in doubts.items():
        message = f"{pairing.split.images}: {len(names)} image(s) {doubt}: {format_names(names)}."
        pairing.problems.append(Problem("warning", message, "image"))


def _left_out(files: list[LabelFile], labels: Path | None) -> list[Problem]:
    places = [
        f"{file.path.name} {file.unit} {line} ({kind})"
        for file in files
        for line, kind in file.left_out
    ]
    message = (
        f"{labels}: {len(places)} shape(s) make no object's box and are left out: "
        f"{format_names(places)}. If they are objects, draw a box or a polygon round each."
    )
    return [Problem("warning", message)] if places else []


def _without_area(images: list[LabelledImage], labels: Path | None) -> list[str]:
    if not images or have_area(np.concatenate([one.labels.corners for one in images])).all():
        return []
    return [
        f"{image.label_file.name} {image.labels.unit} {line}"
        + (f" (in {image.path.name})" if image.label_file == labels else "")
        for image in images
        if image.label_file
        for line in image.labels.lines[~image.labels.has_area()]
    ]
