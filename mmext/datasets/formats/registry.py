"""Finding a registered format: by its name, or from the contents of files."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from mmengine.utils import get_object_from_string

from mmext.registry import LABEL_FORMATS
from mmext.utils import UserError

from ..io.folders import is_sidecar
from .label_format import LabelFormat
from .sample import FileSample

_ENOUGH_LEAD = 100


_Entries = tuple[tuple[str, Any], ...]


def _entries() -> _Entries:
    """Return the registry's contents, as the key of caches that a new format must renew."""
    return tuple(LABEL_FORMATS.module_dict.items())


def _registered() -> dict[str, LabelFormat]:
    return _instances(_entries())


@functools.cache
def _instances(entries: _Entries) -> dict[str, LabelFormat]:
    formats = {key: kind() for key, kind in entries}
    for key, one in formats.items():
        one.name = vars(type(one)).get("name") or key
    return formats


def all_formats() -> list[LabelFormat]:
    """Return the registered formats, without the variants of another."""
    return [one for key, one in _registered().items() if one.name == key]


def get_format(name: str, *, to_write: bool = False) -> LabelFormat:
    """Return the format of a registered name, or of a class's import path, which registers it.

    Raises:
        UserError: There is none, or it is wanted ``to_write`` and can only be read.
    """
    spellings = {_plain(key): one for key, one in _registered().items()}
    found = _registered().get(name) or spellings.get(_plain(name)) or _imported(name)
    if to_write and not (found and found.can_write):
        known = ", ".join(one.name for one in all_formats() if one.can_write)
        raise UserError(f"Cannot write labels as {name!r}. Use one of: {known}.")
    if found is None:
        raise UserError(
            f"Unknown label format {name!r}. Leave it out to have it found, or use one of: "
            f"{', '.join(_registered())}. For a format of your own, give its class as "
            "module.Class, with the module on PYTHONPATH."
        )
    return found


def load_format(name: str | None) -> None:
    """Import a user's format, if ``name`` is one, so that a search of folders knows its files."""
    if name is not None:
        get_format(name)


def _plain(name: object) -> str:
    return re.sub(r"[ _-]", "", str(name)).lower()


def _imported(name: str) -> LabelFormat | None:
    is_path = isinstance(name, str) and "." in name and all(map(str.isidentifier, name.split(".")))
    kind = get_object_from_string(name) if is_path else None
    if not (isinstance(kind, type) and issubclass(kind, LabelFormat)):
        return None
    if kind not in LABEL_FORMATS.module_dict.values():
        LABEL_FORMATS.register_module(name, module=kind)
    return next(one for one in _registered().values() if type(one) is kind)


def label_suffixes() -> frozenset[str]:
    """Return the suffixes of the formats that have a file per image."""
    return frozenset(suffix for one in all_formats() if one.per_image for suffix in one.suffixes)


def image_stems(stems: Collection[str]) -> set[str]:
    """Return the stems of label files, and those of the images that a format takes them for."""
    own = (one for one in all_formats() if type(one).image_stem is not LabelFormat.image_stem)
    return set(stems).union(*(map(one.image_stem, stems) for one in own))


def fallback_format(suffix: str, per_image: bool = True) -> LabelFormat | None:
    """Return the format of a file with this suffix that no format recognises, as a blank one."""
    formats = (one for one in all_formats() if one.fallback and one.per_image == per_image)
    return next((one for one in formats if suffix in one.suffixes), None)


def format_of(path: Path) -> LabelFormat | None:
    """Tell cheaply whether a file holds labels, and by ``per_image`` of which kind.

    Where any file with the suffix counts, as with ``.txt``, the result is only that suffix's
    fallback: :func:`sniff_format` tells those apart.
    """
    candidates, blank = _candidates(_entries(), path.suffix.lower())
    if not (candidates or blank):
        return None
    sample, is_listing = FileSample(path), is_sidecar(path.name)
    for one in candidates:
        if not (is_listing and one.per_image) and one.recognise(sample):
            return one
    return None if is_listing else blank


@functools.cache
def _candidates(entries: _Entries, suffix: str) -> tuple[list[LabelFormat], LabelFormat | None]:
    """Return the formats to ask of a file, in turn, and the one that takes it otherwise."""
    blank = fallback_format(suffix)
    formats = [one for one in all_formats() if suffix in one.suffixes]
    asked = (one for one in formats if not (blank and one.per_image))
    return sorted(asked, key=lambda one: one.fallback), blank


def holds_objects(path: Path) -> bool:
    """Tell one image's labels by their contents, for a file that is named like a list."""
    return bool(_votes(path, [one for one in all_formats() if one.per_image]))


def sniff_format(paths: Iterable[Path], per_image: bool = True) -> LabelFormat | None:
    """Return the format with the most votes from these files; None if there is no vote.

    Raises:
        UserError: Every file reads equally well as two formats.
    """
    formats = [one for one in all_formats() if one.per_image == per_image]
    totals: Counter[LabelFormat] = Counter()
    ballots: dict[LabelFormat, dict[Path, int]] = defaultdict(dict)
    for path in paths:
        for one, votes in _votes(path, formats).items():
            totals[one] += votes
            ballots[one][path] = votes
        first, second, *_ = *sorted(totals.values(), reverse=True), 0, 0
        if first - second >= _ENOUGH_LEAD:
            break
    ranked = [one for one, _ in totals.most_common(2)]
    if len(ranked) == 2 and ballots[ranked[0]] == ballots[ranked[1]]:
        other, name = (one.name for one in ranked)
        raise UserError(
            f"{next(iter(ballots[ranked[0]])).parent}: the labels read equally well as {name} and "
            f"as {other}. Say which, with format={name!r} or format={other!r} in a config, or "
            "with a command's --format."
        )
    return ranked[0] if ranked else None


def _votes(path: Path, formats: list[LabelFormat]) -> dict[LabelFormat, int]:
    sample, suffix = FileSample(path), path.suffix.lower()
    for fallback in False, True:
        asked = [one for one in formats if one.fallback == fallback and suffix in one.suffixes]
        if votes := {one: count for one in asked if (count := one.recognise(sample))}:
            return votes
    return {}
