"""``mmext convert``."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from rich.console import Console
from rich.progress import track

from mmext.datasets import LabelledImage, Split, find_splits, image_size, read_split
from mmext.datasets.discovery.class_mapping import merge_class_lists
from mmext.datasets.discovery.unread_labels import unread_labels
from mmext.datasets.formats.label_format import ImageObjects
from mmext.datasets.formats.registry import get_format, load_format
from mmext.datasets.formats.writing import CLASS_LIST_NAME, LabelWriter, class_list_text
from mmext.datasets.io.image_files import distinct_names
from mmext.datasets.messages import warn
from mmext.datasets.problems import raise_errors
from mmext.utils import UserError
from mmext.utils.files import PathLike
from mmext.utils.text import printable

from ..output_folder import require_empty, staging_folder
from .losses import Losses

# The files in which GDAL finds an image's place on the map and its mask: after its whole name, and
# in place of its suffix.
_AFTER_NAME = (".aux.xml", ".msk")
_AFTER_STEM = (".tfw", ".tifw", ".tiffw", ".jgw", ".jpgw", ".pgw", ".pngw", ".j2w", ".wld", ".prj")


@dataclass
class ConvertResult:
    """What :func:`convert` wrote.

    Attributes:
        out: The output folder.
        format: The format of its labels.
        classes: The class names, in order.
        images: The number of images in each split.
        objects: The number of objects that were written.
        renamed: The new name of each image that could not keep its own.
        warnings: What the format could not hold.
    """

    out: Path
    format: str
    classes: tuple[str, ...]
    images: dict[str, int] = field(default_factory=dict)
    objects: int = 0
    renamed: dict[Path, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        splits = ", ".join(f"{count} in {role}" for role, count in self.images.items())
        text = (
            f"{self.objects} object(s) of {sum(self.images.values())} image(s) ({splits}), as "
            f"{self.format}. The data set is in {self.out}"
        )
        for path, name in list(self.renamed.items())[:1]:
            text = f"{len(self.renamed)} image(s) have new names, as {name} for {path}.\n{text}"
        return "\n".join(map(printable, text.split("\n")))


def convert(
    folder: PathLike,
    to: str,
    out: PathLike,
    *,
    format: str | None = None,
    classes: Sequence[str] | None = None,
    link: bool = False,
    progress: bool = True,
) -> ConvertResult:
    """Write a data set again, with its labels in another format.

    The splits, the order of the classes and that of each object's corners are kept. What the
    format cannot hold is logged as a warning, and listed in the result.

    Args:
        folder: Data in any layout that :func:`~mmext.datasets.find_splits` knows.
        to: ``'dota'``, ``'yolo'``, ``'coco'``, ``'x-anylabeling'``, ``'geojson'``, or another
            registered format that can be written.
        out: A new or empty folder outside ``folder``, which fills only when all is written.
        format: The format of the labels in ``folder``, as in :func:`~mmext.datasets.read_split`.
        classes: The class names, as there.
        link: Make symbolic links to the images, in place of copies.
        progress: Show progress on a terminal.

    Returns:
        The numbers of images and objects, and the warnings.

    Raises:
        UserError: The labels have errors, or cannot be written in that format.

    Example:
        >>> from mmext.datasets import generate_scenes
        >>> generate_scenes("scenes", 2, seed=0)
        >>> result = convert("scenes", "coco", "scenes-coco")
        >>> result.images, result.warnings
        ({'train': 2}, [])
    """
    kind = get_format(to, to_write=True)
    source, target = Path(folder).expanduser(), Path(out).expanduser()
    if not source.is_dir():
        raise UserError(f"{source} is not a folder. Name the one that holds the images and labels.")
    if target.resolve().is_relative_to(source.resolve()):
        raise UserError(
            f"{target} is within {source}, which would then hold the data twice. Name a folder "
            "outside it with --out."
        )
    require_empty(target, "files")
    load_format(format)
    splits = find_splits(source)
    images, names = _read(source, splits, format, classes)

    result, losses = ConvertResult(target, kind.name, names), Losses(kind)
    subfolders = {role: "" if [*splits] == ["train"] else role for role in splits}
    with staging_folder(target) as stage:
        for role, sources in images.items():
            place = stage / subfolders[role]
            copies = _copy_images(sources, place / "images", link, progress)
            pairs = list(zip(sources, copies, strict=True))
            result.images[role] = len(pairs)
            result.renamed |= {
                one.path: new.name for one, new in pairs if one.path.name != new.name
            }
            if splits[role].labels:
                writer = LabelWriter(to, place / (kind.label_folder or "images"), names)
                written = [_write(writer, image, copy, losses) for image, copy in pairs]
                writer.finish()
                labels = writer.folder if kind.per_image else writer.paths([])[0]
                again = read_split(Split(place / "images", labels), format=to, classes=names)
                losses.compare(sources, written, again)
                result.objects += sum(len(one.class_ids) for one in written)
        if kind.numbered_classes:
            (stage / "data.yaml").write_bytes(_data_yaml(subfolders, names).encode())
        elif not kind.lists_classes:
            (stage / CLASS_LIST_NAME).write_bytes(class_list_text(names).encode())
    result.warnings = losses.messages()
    for message in result.warnings:
        warn(message)
    return result


def _read(
    root: Path, splits: dict[str, Split], format: str | None, classes: Sequence[str] | None
) -> tuple[dict[str, list[LabelledImage]], tuple[str, ...]]:
    """Return each split's images, and the classes by which all of them are numbered."""
    raise_errors(unread_labels(root, splits.values()))
    if classes is None:
        classes = merge_class_lists(splits.values())
    images = {}
    for role, split in splits.items():
        found = read_split(split, format=format if split.labels else None, classes=classes)
        found.raise_errors()
        images[role], classes = found.images, found.classes or None
    if not classes or not any(split.labels for split in splits.values()):
        raise UserError(
            f"Found no labelled objects in {root}. Give the folder that holds both the images and "
            "their labels."
        )
    return images, tuple(classes)


def _copy_images(
    images: Sequence[LabelledImage], folder: Path, link: bool, progress: bool
) -> list[Path]:
    """Put the images in one folder, with the files that belong to them, and return their paths."""
    paths = [image.path for image in images]
    copies = [
        folder / f"{stem}{path.suffix}"
        for path, stem in zip(paths, distinct_names(paths), strict=True)
    ]
    folder.mkdir(parents=True)
    console = Console(stderr=True)
    hidden = not (progress and console.is_terminal)
    pairs = list(zip(paths, copies, strict=True))
    for pair in track(pairs, "Copying images", console=console, transient=True, disable=hidden):
        # An image that cannot be read is reported by its own name.
        image_size(pair[0])
        for path, copy in pair, *_companions(*pair):
            if link:
                copy.symlink_to(path.resolve())
            else:
                shutil.copyfile(path, copy)
    return copies


def _companions(image: Path, copy: Path) -> Iterator[tuple[Path, Path]]:
    for endings, part in (_AFTER_NAME, "name"), (_AFTER_STEM, "stem"):
        for ending in endings:
            names = (f"{getattr(image, part)}{one}" for one in (ending, ending.upper()))
            if path := next(filter(Path.is_file, map(image.with_name, names)), None):
                yield path, copy.with_name(getattr(copy, part) + ending)


def _write(writer: LabelWriter, image: LabelledImage, copy: Path, losses: Losses) -> ImageObjects:
    labels, kept = image.labels, losses.writable(image)
    objects = ImageObjects(
        copy,
        copy.stem,
        image_size(image.path),
        labels.corners[kept],
        labels.class_ids[kept],
        labels.difficulty[kept],
        crowd=labels.crowd[kept],
    )
    try:
        writer.add(objects)
    except UserError as error:
        # The copy is about to be removed.
        raise UserError(str(error).replace(str(copy), str(image.path))) from None
    return objects


def _data_yaml(subfolders: dict[str, str], classes: Sequence[str]) -> str:
    """Return the file that Ultralytics trains from. Its paths count from where it lies."""
    folders = {role: Path(name, "images").as_posix() for role, name in subfolders.items()}
    text = "".join(f"{role}: {folder}\n" for role, folder in folders.items())
    if "train" in folders and "val" not in folders:
        text += f"val: {folders['train']}  # There is no validation split.\n"
    return text + yaml.safe_dump({"names": dict(enumerate(classes))}, allow_unicode=True)
