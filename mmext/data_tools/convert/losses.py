"""What a format did not keep, as seen by reading the written labels back."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mmext.datasets import LabelledImage, SplitLabels
from mmext.datasets.formats.label_format import ImageObjects, LabelFormat
from mmext.utils.text import format_names, printable

# Formats round to a hundredth of a pixel, or better.
_TOLERANCE = 0.05

_CROWDS = (
    "{count} crowd region(s) are left out, as {format} cannot mark them: {places}. They now count "
    "as background; label their objects one by one to keep them."
)
_DIFFICULTY = (
    "{count} object(s) lose their difficulty, which {format} cannot hold: {places}. Those that "
    "are no longer difficult now count in scores."
)
_OUTSIDE = (
    "{count} object(s) reach beyond their image: {places}. mmext reads them, but Ultralytics may "
    "pass over an image that has a coordinate outside 0 to 1."
)
_CHANGED = (
    "{count} image(s) have objects that do not read back the same from {format}: {places}. "
    "`mmext check-data` shows whether they lie off the image or have no area."
)


class Losses:
    """Collects the places of each kind of loss."""

    def __init__(self, format: LabelFormat) -> None:
        self._format = format
        self._places: dict[str, list[str]] = defaultdict(list)

    def writable(self, image: LabelledImage) -> np.ndarray:
        """Return bool ``[N]``: the objects that the format can stand for."""
        return ~image.labels.crowd | ("crowd" in self._format.keeps)

    def compare(
        self, sources: Sequence[LabelledImage], written: Sequence[ImageObjects], again: SplitLabels
    ) -> None:
        """Note how a split's objects differ in what was ``written`` and then read ``again``."""
        by_name = {image.path.name: image.labels for image in again.images}
        for source, objects in zip(sources, written, strict=True):
            kept, name = self.writable(source), printable(source.path.name)
            lines, back = source.labels.lines[kept], by_name.get(objects.path.name)
            lost = {_CROWDS: source.labels.lines[~kept]}
            if self._format.numbered_classes:
                outside = (objects.corners < 0) | (objects.corners > objects.size)
                lost[_OUTSIDE] = lines[outside.any(axis=(1, 2))]
            if (
                back is not None
                and np.array_equal(back.class_ids, objects.class_ids)
                and np.allclose(back.corners, objects.corners, rtol=0, atol=_TOLERANCE)
            ):
                lost[_DIFFICULTY] = lines[back.difficulty != objects.difficulty]
            else:
                self._places[_CHANGED].append(name)
            for kind, numbers in lost.items():
                self._places[kind] += [f"{name} ({source.labels.unit} {n})" for n in numbers]

    def messages(self) -> list[str]:
        """Return a sentence or two for each kind of loss."""
        return [
            kind.format(count=len(places), format=self._format.name, places=format_names(places))
            for kind, places in self._places.items()
            if places
        ]
