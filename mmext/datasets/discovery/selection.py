"""Which of the images in a split's folders it uses."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from mmext.utils import UserError
from mmext.utils.text import format_names

from ..io.folders import stem_of
from ..problems import Problem
from .image_lists import ImageIndex, listed_images, listed_stem
from .splits import Split, validation_stems


def select_images(
    found: Mapping[Split, Sequence[Path]], subset: str | None, problems: list[Problem]
) -> list[Path]:
    """Return the images that the parts' lists and the subset leave, each once.

    Args:
        found: The images of each part of a split.
        subset: As in :class:`Split`.
        problems: Takes an error for the listed images that cannot be found.

    Raises:
        UserError: A list is empty, or there are too few images for a subset.
    """
    listed: set[Path] = set()
    for path in dict.fromkeys(part.image_list for part in found if part.image_list):
        own = {part: images for part, images in found.items() if part.image_list == path}
        listed.update(_listed(path, own, problems))
    everything = ((part, image) for part, images in found.items() for image in images)
    kept = (image for part, image in everything if not part.image_list or image in listed)
    chosen = list(dict.fromkeys(kept))
    if subset and chosen:
        val = validation_stems(set(map(stem_of, chosen)))
        chosen = [image for image in chosen if (stem_of(image) in val) == (subset == "val")]
        if not chosen:
            folder = next(iter(found)).images
            raise UserError(f"{folder} has one image, so none can be held out. Add more.")
    return chosen


def _listed(
    path: Path, found: Mapping[Split, Sequence[Path]], problems: list[Problem]
) -> list[Path]:
    listed = listed_images(path)
    if not listed:
        raise UserError(f"The data set is empty: {path} names no image. List one on each line.")
    index = ImageIndex(dict.fromkeys(image for images in found.values() for image in images))
    matches = {name: index.find(name, path.parent) for name in listed}
    folders = format_names([str(part.images) for part in found])
    for count, fault, remedy in (
        (0, "have no image", "Add the images, or delete the lines"),
        (2, "fit several images", "Write each with its folder"),
    ):
        wrong = [name for name, images in matches.items() if min(len(images), 2) == count]
        if names := [f"{listed_stem(name)[:80]} (line {listed[name]})" for name in wrong]:
            message = (
                f"{path}: {len(names)} name(s) {fault} in {folders}: {format_names(names)}. "
                f"{remedy}."
            )
            problems.append(Problem("error", message, "no-image"))
    return [images[0] for images in matches.values() if len(images) == 1]
