"""Writing a folder of labels in any format that has an ``encode``."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from mmext.utils import UserError, atomic_write

from .label_format import ImageObjects
from .registry import get_format

CLASS_LIST_NAME = "classes.txt"


class LabelWriter:
    """Writes each image's file in :meth:`add`, and what covers all images in :meth:`finish`.

    That is the one file of a format such as COCO, and a ``classes.txt`` if classes are numbered.

    Args:
        format: A registered name, or a class's import path.
        folder: Where the files go. It is made when the first is written.
        classes: The names that the objects' ``class_ids`` index.
        stem: The name of the one file of a format that is not ``per_image``.
        write: Gives the path to write a file at, as ``atomic_write`` does.

    Raises:
        UserError: The format is unknown, or can only be read.
    """

    def __init__(
        self,
        format: str,
        folder: Path,
        classes: Sequence[str],
        *,
        stem: str = "annotations",
        write: Callable[[Path], AbstractContextManager[Path]] = atomic_write,
    ) -> None:
        self.format = get_format(format, to_write=True)
        self.folder, self.classes = folder, tuple(classes)
        self._stem, self._write = stem, write
        self._held: list[ImageObjects] = []
        self._class_list = folder / CLASS_LIST_NAME if self.format.numbered_classes else None

    def paths(self, names: Iterable[str]) -> list[Path]:
        """Return every file that would be written for images of these names.

        Raises:
            UserError: An image's file would be the list of classes.
        """
        files = map(self._path, names if self.format.per_image else [self._stem])
        return [*files, *filter(None, [self._class_list])]

    def add(self, image: ImageObjects) -> None:
        """Write an image's objects, or hold them until :meth:`finish`."""
        if self.format.per_image:
            self._encode([image], image.name)
        else:
            self._held.append(image)

    def finish(self) -> None:
        """Write the files that cover all the images that were added."""
        if not self.format.per_image:
            self._encode(self._held, self._stem)
        if self._class_list:
            self._save(self._class_list, class_list_text(self.classes))

    def _path(self, name: str) -> Path:
        path = self.folder / f"{name}{self.format.suffixes[0]}"
        if self._class_list and str(path).lower() == str(self._class_list).lower():
            raise UserError(f"{path.name} lists the classes, so no image can be {name}. Rename it.")
        return path

    def _encode(self, images: list[ImageObjects], name: str) -> None:
        path = self._path(name)
        self._save(path, self.format.encode(images, self.classes, path))

    def _save(self, path: Path, text: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._write(path) as partial:
            # A file's name need not be UTF-8. In JSON, the escape reads back as the same name.
            partial.write_bytes(text.encode(errors="backslashreplace"))


def class_list_text(classes: Sequence[str]) -> str:
    """Return a ``classes.txt``. It is numbered if a name would pass for a comment or an index."""
    names = [" ".join(name.split()) for name in classes]
    if any(name.startswith("# ") for name in names) or all(
        re.match(rf"0*{index}[\s:,;]", name) for index, name in enumerate(names)
    ):
        names = [f"{index}: {name}" for index, name in enumerate(names)]
    return "".join(f"{name}\n" for name in names)
