"""Finding the images that one label file for many names, as COCO's does."""

import os
from pathlib import Path, PureWindowsPath

from ..formats.label_format import LabelFormat
from ..io.folders import IMAGE_SUFFIXES, is_subfolder, list_folder
from .image_lists import ImageIndex, path_parts
from .splits import Split, split_word


class NamedImages:
    """The images in a split's folder, by the names in its label file.

    Attributes:
        own: Those in the folder.
        elsewhere: Those of the other splits, if the file may serve them too.
    """

    def __init__(self, part: Split, format: LabelFormat) -> None:
        self._folder, self._format = part.images, format
        self.own = _images_in(part.images, part.recursive)
        self.elsewhere = {path for one in _other_splits(part) for path in _images_in(one, True)}
        self._index = ImageIndex([*self.own, *self.elsewhere])

    def find(self, name: str) -> list[Path]:
        """Return the images that fit a name best: just one, unless it is missing or unclear."""
        images = next(filter(None, map(self._locate, self._format.image_names(name))), [])
        return [path for path in images if path not in self.elsewhere] or images[:1]

    def _locate(self, name: str) -> list[Path]:
        """The name may be a path on the machine where the image was labelled."""
        parts = path_parts(name)
        if len(parts) > 1 and not PureWindowsPath(name).anchor and ".." not in parts:
            nested = self._folder.joinpath(*parts)
            if os.path.isfile(nested):
                return [nested]
        return self._index.find(name, self._folder, os.path.splitext(name)[1].lower())


def _images_in(folder: Path, recursive: bool) -> list[Path]:
    entries = list_folder(folder, "image", recursive)
    return [path for path in entries if path.suffix.lower() in IMAGE_SUFFIXES]


def _other_splits(part: Split) -> list[Path]:
    """Return ``images/val`` for ``images/train``, unless the label file's path names a split."""
    if part.labels is None:
        return []
    images, labels = (Path(os.path.abspath(path)) for path in (part.images, part.labels))
    for folder in images, *images.parents:
        if labels.is_relative_to(folder):
            break
        if word := split_word(folder.name):
            if any(map(split_word, set(labels.parts) - set(folder.parent.parts))):
                break
            beside = filter(is_subfolder, list_folder(folder.parent, "data"))
            return [one for one in beside if split_word(one.name) not in (None, word)]
    return []
