"""Cutting very large images into tiles, for a written config to train on."""

import itertools
from dataclasses import replace
from pathlib import Path

from mmext.datasets import Split
from mmext.utils import UserError

from ..split.splitter import split
from .starter_config import StarterConfig


def cut_tiles(starter: StarterConfig, config: Path) -> StarterConfig:
    """Cut each split into a new folder beside ``config``, and return a config that reads it."""
    assert starter.settings.tiles is not None
    side, overlap = starter.settings.tiles
    # An earlier config may still read the tiles that were cut for it.
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    names = (config.absolute().with_name(f"{config.stem}_tiles{suffix}") for suffix in suffixes)
    root = next(name for name in names if not name.exists())
    tiled: dict[Split, Split] = {}
    for role, source in starter.splits.items():
        if source in tiled:
            continue
        result = split(
            source,
            root / role,
            tile_size=side,
            overlap=overlap,
            padding=None,
            format=starter.format,
            classes=starter.classes,
            **starter.reading.stated(),
        )
        if result.skipped:
            raise UserError(f"{config} is not written. {next(iter(result.skipped.values()))}")
        tiled[source] = Split(root / role / "images", root / role / "labelTxt")
    splits = {role: tiled[source] for role, source in starter.splits.items()}
    return replace(starter, root=root, splits=splits, format="dota", skip_empty=True)
