"""Where an image's tiles lie, and which of its objects each tile gets."""

from collections.abc import Sequence

import numpy as np
import torch

from mmext import ops

TILE_SIZE = 1024
"""The side of a tile in the DOTA recipe, in pixels."""

OVERLAP = 200
"""The pixels that neighbouring tiles share in the DOTA recipe."""

PADDING = (104, 116, 124)
"""The recipe's BGR colour for the part of a tile that is off the image: ImageNet's mean."""

CUT_DIFFICULTY = 2
"""The difficulty that the recipe gives an object of which a tile shows only a part."""

LEAST_TILE_SIDE = 32
"""In a tile's name, a number below this is not its side but the DOTA devkit's resize rate."""


def tile_windows(size: tuple[int, int], tile: tuple[int, int], overlap: int) -> np.ndarray:
    """Return int64 ``[T, 4]`` windows ``(left, top, right, bottom)`` that cover an image.

    ``size`` and ``tile`` are ``(width, height)``. The last tile of a row or a column moves back to
    end with the image, so a window passes the image's edge only if the image is the smaller.
    """
    lefts, tops = (
        [*range(0, length - side, side - overlap), max(length - side, 0)]
        for length, side in zip(size, tile, strict=True)
    )
    starts = np.stack(np.meshgrid(lefts, tops), axis=-1).reshape(-1, 2)
    return np.hstack([starts, starts + tile]).astype(np.int64)


def recipe_windows(
    size: tuple[int, int], cuts: Sequence[tuple[int, int]], image_rate_thr: float
) -> np.ndarray:
    """Return the square windows for each ``(side, overlap)`` that the image fills well enough.

    It must fill more than ``image_rate_thr`` of a window. If it fills none so, the fullest stay.
    """
    windows = np.vstack([tile_windows(size, (side, side), overlap) for side, overlap in cuts])
    sides = windows[:, 2:] - windows[:, :2]
    filled = (np.minimum(sides, size) / sides).prod(axis=1)
    wanted = filled > image_rate_thr
    return windows[wanted if wanted.any() else filled > filled.max() - 0.01]


def shares_inside(corners: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Return the share of each of ``[N, 4, 2]`` objects that is in a window: its IoF.

    The share is exactly 1 for an object with no corner outside, and below 1 for any other.
    """
    moved, sides = corners - window[:2], window[2:] - window[:2]
    inside = ((moved >= 0) & (moved <= sides)).all(axis=(1, 2))
    crossing = (
        ~inside & (moved.max(axis=1) > 0).all(axis=1) & (moved.min(axis=1) < sides).all(axis=1)
    )
    frame = torch.from_numpy(sides * np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])).reshape(1, 8)
    parts = ops.box_iou_quadri(torch.from_numpy(moved[crossing]).reshape(-1, 8), frame, mode="iof")
    shares = inside.astype(np.float64)
    shares[crossing] = np.minimum(parts[:, 0].numpy(), np.nextafter(1, 0))
    return shares


def tile_name(image: str, window: np.ndarray) -> str:
    """Return ``IMAGE__SIDE__LEFT___TOP``, which ``merge_patches`` reads."""
    return f"{image}__{window[2] - window[0]}__{window[0]}___{window[1]}"
