"""The class that every label format derives from, and what it is given to write."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ..labels import ClassIndex
from .base import BadObject, LabelFile, Tag
from .sample import FileSample


@dataclass(frozen=True)
class ImageObjects:
    """One image's N objects, to be written.

    Attributes:
        path: The image file, which some formats refer to and GeoJSON opens.
        name: The stem of its label file.
        size: Its ``(width, height)``.
        corners: ``[N, 4, 2]`` in pixels. Their order is kept.
        class_ids: ``[N]``, indices into the classes.
        difficulty: ``[N]``; 0 is an ordinary object.
        scores: ``[N]`` for detections.
        crowd: bool ``[N]``, as in :class:`Labels`.
        headed: bool ``[N]``: the side from the first corner to the second is known to be the front.
    """

    path: Path
    name: str
    size: tuple[int, int]
    corners: np.ndarray
    class_ids: np.ndarray
    difficulty: np.ndarray
    scores: np.ndarray | None = None
    crowd: np.ndarray | None = None
    headed: np.ndarray | None = None


class LabelFormat:
    """A kind of label file. Derive from it, and register the class in ``LABEL_FORMATS``.

    A format needs ``suffixes``, :meth:`recognise` and :meth:`read`; with :meth:`encode` it can be
    written too.

    Attributes:
        name: Its name in the registry, unless the class sets that of which it is a variant.
        suffixes: Those of its files, in lower case. The first is written.
        per_image: Each image has a file of its name. Otherwise one file serves many
            images, and names them.
        omits_empty: An image without objects needs no file.
        fallback: It takes any file with its suffix that no other format recognises.
        numbered_classes: A tag is an index into the data set's list of classes.
        lists_classes: Its files name the classes, so a ``classes.txt`` is not looked for.
        reserved_names: What its tool lists among the classes, but is no class of object.
        folder_is_class: A folder's name gives the class, so folders side by side are one split.
        label_folder: The usual name of its folder beside ``images``; None if its tool keeps the
            files among the images.
        keeps: Which of ``'difficulty'``, ``'crowd'`` and ``'scores'`` it writes.
    """

    name: str = ""
    suffixes: ClassVar[tuple[str, ...]] = ()
    per_image: ClassVar[bool] = True
    omits_empty: ClassVar[bool] = False
    fallback: ClassVar[bool] = False
    numbered_classes: ClassVar[bool] = False
    lists_classes: ClassVar[bool] = False
    reserved_names: ClassVar[tuple[str, ...]] = ()
    folder_is_class: ClassVar[bool] = False
    label_folder: ClassVar[str | None] = "labels"
    keeps: ClassVar[tuple[str, ...]] = ()

    def recognise(self, sample: FileSample) -> int:
        """Tell whether a file with one of the suffixes is of this format.

        Args:
            sample: The file's ``path``, the ``start`` of its text, its first ``rows`` of fields,
                its XML ``tags`` and its JSON ``keys``.

        Returns:
            True or False, or a number of votes. The format with the most votes reads the folder.
        """
        return False

    def read(self, file: LabelFile) -> None:
        """Read ``file.path``. A ``UserError`` is recorded as the file's error.

        Args:
            file: Takes each object by ``file.add(corners, name, line, difficulty=0)``, or in a
                file for many images by ``file.image(file_name).add(...)``. Read each inside
                ``with file.at(line):``, which records a :class:`BadObject` and goes on.
        """
        raise NotImplementedError(f"{type(self).__name__} has no read method.")

    def to_pixels(self, file: LabelFile, image: Path) -> None:
        """Bring the objects into the pixels of the image as it is loaded, if they are not.

        Args:
            file: One image's objects, which are changed in place.
            image: The image file. A ``UserError`` is recorded as its error.
        """

    def doubt(self, file: LabelFile, image: Path) -> str | None:
        """Tell whether the format's tool may have shown an image otherwise than it is loaded.

        Args:
            file: One image's objects.
            image: The image file.

        Returns:
            None, or what a warning says after "3 image(s)". A split gets each text once.
        """
        return None

    def check_split(self, files: Sequence[LabelFile]) -> None:
        """Settle or report what only all of a split's files tell, before :meth:`to_pixels`.

        Args:
            files: Each image's objects.
        """

    def image_stem(self, stem: str) -> str:
        """Name the image of a label file, where no image has the file's own stem.

        Args:
            stem: The label file's name without its suffix.

        Returns:
            The image's stem.
        """
        return stem

    def listed_images(self, file: LabelFile, folder: Path) -> dict[str, LabelFile]:
        """Choose the images that a folder should have, where one file serves many.

        Args:
            file: The file, as it was read.
            folder: The split's image folder.

        Returns:
            The objects of those images, by name.
        """
        return file.images

    def image_names(self, name: str) -> Iterable[str]:
        """List the file names that an image may have, where one file serves many.

        Args:
            name: A key of the file's ``images``.

        Returns:
            The names or relative paths to try, in turn.
        """
        return [name]

    def class_names(self, files: Callable[[], Sequence[LabelFile]]) -> Sequence[str]:
        """List the classes that the format or its files declare.

        Args:
            files: Reads the files of all the data set's splits.

        Returns:
            The names in order. If there are none, the objects' tags give them.
        """
        return ()

    def guess_name(self, tag: Tag) -> tuple[str, bool]:
        """Find the class name in a tag, where no classes are known.

        Args:
            tag: An object's tag.

        Returns:
            The name, and whether a difficulty was cut from its end.
        """
        return tag[0], False

    def find_class(self, tag: Tag, index: ClassIndex) -> tuple[int, int]:
        """Look a tag up. Of several names, from narrow to wide, the first known one wins.

        Args:
            tag: An object's tag.
            index: The classes.

        Returns:
            The class id, and the difficulty that the tag includes.

        Raises:
            BadObject: The class is unknown.
        """
        for name in tag:
            if (class_id := index.find(name)) is not None:
                return class_id, 0
        raise BadObject(index.explain_unknown(tag[min(1, len(tag) - 1)]))

    def encode(self, images: Sequence[ImageObjects], classes: Sequence[str], path: Path) -> str:
        """Make the text of a label file.

        Args:
            images: Those of the file: just one, if the format is ``per_image``.
            classes: The class names.
            path: Where the file will be.

        Returns:
            The text, which is saved as UTF-8.
        """
        raise NotImplementedError(f"{type(self).__name__} has no encode method.")

    @property
    def can_write(self) -> bool:
        """Whether the format has an :meth:`encode` of its own."""
        return type(self).encode is not LabelFormat.encode

    def load(self, path: Path) -> LabelFile:
        """Read a file without raising its errors.

        Args:
            path: The label file.

        Returns:
            Its objects and its problems.
        """
        file = LabelFile(path)
        with file.recording_errors():
            self.read(file)
        return file
