"""The file that lists a data set's classes: ``data.yaml``, ``classes.txt`` or ``*.names``."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from mmext.utils import UserError

from ..formats.base import WHOLE_NUMBER, BadObject, check_name
from ..formats.registry import holds_objects
from ..io.folders import CLASS_LIST, list_names
from ..io.text import read_text
from ..labels import class_key
from .data_yaml import MAX_LIST_BYTES, describes_data, keys_of, read_yaml
from .declared import find_declaration
from .splits import Split, is_inner_folder

_MAY_LIST = re.compile(rf"{CLASS_LIST.pattern}|.*\.ya?ml", re.I)
_NUMBERED = re.compile(r"(\d{1,9})(?:\s*[:,;]\s*|\s+)(\S.*)")


@dataclass(frozen=True)
class ClassList:
    """The names in a file, by YOLO's class index, in the order of the indices."""

    path: Path
    names: dict[int, str]


def find_class_list(split: Split) -> ClassList | None:
    """Return the list in a split's label folder, or the nearest one above it in the same data set.

    Raises:
        UserError: The list is broken, or two in one folder disagree.
    """
    if split.class_list and (named := _read(split.class_list, named=True)):
        return named
    for folder in _folders_to_search(split):
        names = filter(_MAY_LIST.fullmatch, list_names(folder, "data"))
        lists = [found for name in names if (found := _read(folder / name))]
        for other in lists[1:]:
            if _class_keys(other) != _class_keys(lists[0]):
                raise UserError(
                    f"{lists[0].path} and {other.path.name} list different classes. Correct or "
                    "remove one."
                )
        if lists:
            return lists[0]
    return None


def _folders_to_search(split: Split) -> Iterator[Path]:
    """Yield the label folder, and the folders above it that belong to its data set."""
    assert split.labels is not None
    labels, images = split.labels.absolute(), split.images.absolute()
    if not labels.is_file():
        yield labels
    has_images_beside = images != labels and images.parent == labels.parent
    inside = (
        has_images_beside or is_inner_folder(labels.name) or is_inner_folder(labels.parent.name)
    )
    for folder in labels.parents[:3]:
        if inside or _declares(folder, split):
            yield folder
        inside = inside and is_inner_folder(folder.name)


def _declares(folder: Path, split: Split) -> bool:
    # The folder may be unrelated to the data set, so its errors are not reported.
    with contextlib.suppress(UserError):
        if declaration := find_declaration(folder):
            own = [path.absolute() for path in (split.images, split.image_list) if path]
            places = (place for places in declaration.places.values() for place in places)
            return any(path.is_relative_to(place) for place in places for path in own)
    return False


def key_point_numbers(path: Path) -> int:
    """Return how many numbers a ``data.yaml`` announces after each box; 0 unless it is of poses."""
    if path.suffix.lower() not in (".yaml", ".yml") or "kpt_shape" not in read_text(
        path, MAX_LIST_BYTES
    ):
        return 0
    shape = keys_of(read_yaml(path), path).get("kpt_shape")
    sides = (
        [str(one.value) for one in shape.value] if isinstance(shape, yaml.SequenceNode) else [""]
    )
    return math.prod(int(side) if re.fullmatch(r"[0-9]{1,4}", side) else 0 for side in sides)


def _class_keys(found: ClassList) -> dict[int, str]:
    return {index: class_key(name) for index, name in found.names.items()}


def _read(path: Path, named: bool = False) -> ClassList | None:
    """Read a list of classes, which unless the user ``named`` it must look like one."""
    if named:
        names = (_yaml_names if path.suffix.lower() in (".yaml", ".yml") else _text_names)(path)
    elif CLASS_LIST.fullmatch(path.name) and path.is_file():
        # The labels of an image called labels.png have such a name too.
        names = {} if holds_objects(path) else _text_names(path)
    else:
        names = _yaml_names(path) if describes_data(path) else {}
    return ClassList(path, dict(sorted(names.items()))) if names else None


def _checked(name: str, path: Path, line: int) -> str:
    try:
        check_name(name)
    except BadObject as error:
        raise UserError(f"{path}, line {line}: {error}.") from None
    return name


def _text_names(path: Path) -> dict[int, str]:
    lines = [" ".join(line.split()) for line in read_text(path, MAX_LIST_BYTES).split("\n")]
    names = [
        _checked(line, path, number)
        for number, line in enumerate(lines, start=1)
        if line and not line.startswith("# ")
    ]
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if [int(match[1]) for match in numbered] == list(range(len(names))):
        names = [match[2] for match in numbered]
    return dict(enumerate(names))


def _yaml_names(path: Path) -> dict[int, str]:
    root = read_yaml(path)
    keys = keys_of(root, path)
    # classes.yaml may be the bare list or mapping.
    bare = isinstance(root, yaml.SequenceNode) or (keys and all(map(str.isdecimal, keys)))
    node = root if bare else keys.get("names")
    if node is None:
        return {}
    if isinstance(node, yaml.SequenceNode):
        entries = {str(index): value for index, value in enumerate(node.value)}
    else:
        entries = keys_of(node, path) or {"": node}
    names = {}
    for key, value in entries.items():
        index = WHOLE_NUMBER.fullmatch(key)
        name = " ".join(value.value.split()) if isinstance(value, yaml.ScalarNode) else ""
        if not index or not name:
            raise UserError(
                f"{path}, line {value.start_mark.line + 1}: expected class names. Write them as "
                "names: [car, ship], or as lines of '0: car' below names."
            )
        if int(index[1]) in names:
            raise UserError(
                f"{path}, line {value.start_mark.line + 1}: the index {int(index[1])} is there "
                "twice. Keep one."
            )
        names[int(index[1])] = _checked(name, path, value.start_mark.line + 1)
    count = keys.get("nc")
    if isinstance(count, yaml.ScalarNode) and count.value != str(len(names)):
        raise UserError(
            f"{path}, line {count.start_mark.line + 1}: nc is not {len(names)}, the number of "
            "names. Correct one of the two, or remove nc."
        )
    return names
