"""The writer of DOTA label files."""

import os
from collections.abc import Iterable

import numpy as np

from mmext.utils import write_whole


def write_dota_labels(
    path: str | os.PathLike[str],
    corners: np.ndarray,
    names: Iterable[str],
    difficulty: Iterable[int],
) -> None:
    """Write a line for each of ``[N, 4, 2]`` corners, with its class name and its difficulty.

    Other tools split a line at spaces, so those in a name become ``-``, which mmext reads alike.
    """
    rows = zip(corners.reshape(-1, 8).tolist(), names, difficulty, strict=True)
    with write_whole(path) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        for numbers, name, level in rows:
            print(*(f"{x:.2f}" for x in numbers), "-".join(name.split()), level, file=file)
