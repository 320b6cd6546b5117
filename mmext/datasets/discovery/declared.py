"""The images that Ultralytics' ``data.yaml`` assigns to each split."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from mmext.utils import UserError

from ..io.folders import IMAGE_SUFFIXES, is_subfolder, list_folder
from .data_yaml import describes_data, keys_of, read_yaml
from .image_lists import path_parts
from .splits import is_inner_folder, split_word
from .written_paths import locate

# CVAT names the keys after its subsets: Train, Validation and Test.
_SPLIT_KEY = re.compile(r"train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?", re.I)
_NOTHING = ("", "~", "null", "none", "false")
# Roboflow writes all three splits, even those that got no image, and so no folder.
_ROBOFLOW = ("valid", "images"), ("test", "images")


@dataclass(frozen=True)
class Declaration:
    """What a YAML file says of the splits.

    Attributes:
        path: The file.
        places: By split, its image folders and its lists of images.
        warnings: Of a test split that is not here, without which training can go on.
    """

    path: Path
    places: dict[str, list[Path]]
    warnings: list[str]


def find_declaration(root: Path) -> Declaration | None:
    """Return what the YAML file in ``root`` declares. Of several, ``data.yaml`` counts.

    Raises:
        UserError: It is broken, it names what is not there, or two files disagree.
    """
    entries = list_folder(root, "data")
    files = list(filter(describes_data, entries))
    usual = [path for path in files if path.stem.lower() == "data"]
    found = _read_all(usual, root) or _read_all(files, root) or list(_kept_apart(entries, root))
    for other in found[1:]:
        if other.places != found[0].places:
            raise UserError(
                f"{found[0].path} and {other.path} name different splits. Keep the one to use as "
                f"{root / 'data.yaml'}."
            )
    return found[0] if found else None


def _read_all(files: list[Path], root: Path) -> list[Declaration]:
    return [found for path in files if (found := _read(path, root))]


def _kept_apart(entries: list[Path], root: Path) -> Iterator[Declaration]:
    """Yield those in subfolders, such as ``configs/``, that are about the data beside them."""
    for folder in entries:
        if folder.suffix or is_inner_folder(folder.name) or not is_subfolder(folder):
            continue
        # A project's folders also hold the files of other data sets.
        for path in filter(describes_data, sorted(folder.glob("*.y*ml"))):
            with contextlib.suppress(UserError):
                found = _read(path, root)
                places = [*itertools.chain(*found.places.values())] if found else []
                beside = (p.is_relative_to(root) and not p.is_relative_to(folder) for p in places)
                if found and places and all(beside):
                    yield found


def _read(path: Path, root: Path) -> Declaration | None:
    keys = keys_of(read_yaml(path), path)
    entries: dict[str, dict[str, int]] = {}
    for key, node in keys.items():
        if _SPLIT_KEY.fullmatch(key) and (texts := _texts(node)):
            entries.setdefault(str(split_word(key)), {}).update(texts)
    if not entries:
        return None
    base = next(iter(_texts(keys.get("path"))), "")
    written = {text for texts in entries.values() for text in texts}
    found = locate(written, [path.parent, root], base)
    declared = Declaration(path, {}, [])
    for role, texts in entries.items():
        for text, line in texts.items():
            if os.path.splitext(text)[1].lower() in IMAGE_SUFFIXES:
                raise UserError(
                    f"{path}, line {line}: the {role} split names an image. Name its folder, or a "
                    "text file with an image's path on each line."
                )
            if text in found:
                declared.places.setdefault(role, []).append(found[text])
            elif not _is_roboflows(text, "roboflow" in keys):
                where = f"under path {base[:200]!r} nor " if base else "as written nor "
                message = (
                    f"{path}, line {line}: the {role} split {text[:200]!r} is neither {where}in "
                    f"{root}. Correct it, or delete the line."
                )
                if role != "test":
                    raise UserError(message)
                declared.warnings.append(message)
    _drop_repeats(declared, entries)
    return declared


def _texts(node: yaml.Node | None) -> dict[str, int]:
    """Return a value, or those of a list, each with its line."""
    nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return {
        one.value.strip(): one.start_mark.line + 1
        for one in nodes
        if isinstance(one, yaml.ScalarNode) and one.value.strip().lower() not in _NOTHING
    }


def _is_roboflows(text: str, signed: bool) -> bool:
    parts = path_parts(text)
    return parts[-2:] in _ROBOFLOW and (signed or parts[:-2] == ("..",))


def _drop_repeats(declared: Declaration, entries: dict[str, dict[str, int]]) -> None:
    """Ultralytics insists on ``val``, so those who have none give the training images again."""
    for role in "val", "test":
        if role not in declared.places or declared.places[role] != declared.places.get("train"):
            continue
        train, other = (
            [os.path.normpath(text) for text in entries[key]] for key in ("train", role)
        )
        if train != other:
            raise UserError(
                f"{declared.path}: train and {role} differ, but here both lead to "
                f"{declared.places[role][0]}. Correct them."
            )
        del declared.places[role]
