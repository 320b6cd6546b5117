"""The writer of DOTA label files."""

import os
from collections.abc import Iterable

import numpy as np

from mmext.utils import write_whole

from .labels import plain_name


def write_dota_labels(
    path: str | os.PathLike[str],
    corners: np.ndarray,
    names: Iterable[str],
    difficulty: Iterable[int],
    classes: Iterable[str] = (),
) -> None:
    """Write a line for each of ``[N, 4, 2]`` corners, with its class name and its difficulty.

    Other tools split a line at spaces, so those in a name become ``-``, which mmext reads alike.
    Where a name and its difficulty would spell another of ``classes``, as ``car 2`` spells
    ``car_2``, the difficulty gets a leading zero.
    """
    taken = set(map(plain_name, classes))
    rows = zip(corners.reshape(-1, 8).tolist(), names, difficulty, strict=True)
    with write_whole(path) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        for numbers, name, level in rows:
            mark = "0" * (plain_name(f"{name} {level}") in taken) + str(level)
            print(*(f"{x:.2f}" for x in numbers), "-".join(name.split()), mark, file=file)
