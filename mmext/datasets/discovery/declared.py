"""The images that Ultralytics' ``data.yaml`` assigns to each split."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from mmext.utils import UserError

from ..io.folders import list_folder
from .data_yaml import describes_data, keys_of, read_yaml
from .image_lists import path_parts
from .splits import split_word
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
    files = list(filter(describes_data, list_folder(root, "data")))
    usual = [path for path in files if path.stem.lower() == "data"]
    found = list(filter(None, map(_read, usual))) or list(filter(None, map(_read, files)))
    for other in found[1:]:
        if other.places != found[0].places:
            raise UserError(
                f"{found[0].path} and {other.path.name} name different splits. Rename the one to "
                "use to data.yaml."
            )
    return found[0] if found else None


def _read(path: Path) -> Declaration | None:
    keys = keys_of(read_yaml(path), path)
    entries: dict[str, dict[str, int]] = {}
    for key, node in keys.items():
        if _SPLIT_KEY.fullmatch(key) and (texts := _texts(node)):
            entries.setdefault(str(split_word(key)), {}).update(texts)
    if not entries:
        return None
    base = next(iter(_texts(keys.get("path"))), "")
    found = locate({text for texts in entries.values() for text in texts}, [path.parent], base)
    declared = Declaration(path, {}, [])
    for role, texts in entries.items():
        for text, line in texts.items():
            if text in found:
                declared.places.setdefault(role, []).append(found[text])
            elif not _is_roboflows(text, "roboflow" in keys):
                where = f"under path {base[:200]!r} nor " if base else "as written nor "
                message = (
                    f"{path}, line {line}: the {role} split {text[:200]!r} is neither {where}in "
                    f"{path.parent}. Correct it, or delete the line."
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
