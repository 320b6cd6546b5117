"""Generated aerial-like scenes in DOTA's layout, for the demo and for tests."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from mmext.utils import UserError, atomic_write

SCENE_CLASSES = ("ship", "truck", "container")

_MIN_SIZE = 96
_LENGTHS = (28.0, 80.0)
# Scenes are drawn this much larger and then shrunk: OpenCV's own smooth edges fatten a shape.
_OVERSAMPLE = 2
_SUBPIXEL_BITS = 4
_SQUARE = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])
_PORT_SIDE = np.array([(-0.5, -0.38), (-0.42, -0.5), (0.15, -0.5), (0.36, -0.33)])
_HULL = np.vstack([_PORT_SIDE, (0.5, 0), _PORT_SIDE[::-1] * (1, -1)])
# BGR. All classes share the paints, so that colour alone tells a model nothing.
_PAINTS = np.array(
    [(235, 235, 235), (90, 110, 235), (235, 170, 90), (80, 205, 240), (150, 215, 130)], float
)
_GROUNDS = np.array(
    [(60, 100, 75), (75, 105, 120), (110, 85, 50), (95, 95, 95), (55, 85, 90)], float
)


def generate_scenes(
    root: str | os.PathLike[str], count: int, *, seed: int, size: int = 192, heading: bool = False
) -> None:
    """Write ``count`` scenes as ``root/images/scene_N.png`` and ``root/labelTxt/scene_N.txt``.

    A scene shows objects of ``SCENE_CLASSES``, 28 to 80 px long and 3 to 5 times as long as wide,
    at all angles, alone or parked in rows, among fields, roads, buildings and trees. A scene of
    192 px has about 5 to 10. Scene N depends only on ``seed``, ``size`` and N, and global random
    state is untouched. Scenes of an earlier call in ``root`` are replaced.

    Args:
        root: The split's folder, which is made if it is missing.
        count: The number of scenes.
        seed: 0 or more. Give each split its own.
        size: The side of the square images, in pixels.
        heading: List each object's corners from its front left, so that the labels hold the
            heading of ships and trucks. A container's two ends look alike. The images are the same.

    Raises:
        UserError: ``count`` is below 1, ``seed`` below 0, or ``size`` below 96.

    Example:
        >>> from pathlib import Path
        >>> generate_scenes("scenes/train", 2, seed=0)
        >>> sorted(path.name for path in Path("scenes/train/labelTxt").iterdir())
        ['scene_00000.txt', 'scene_00001.txt']
    """
    if count < 1 or seed < 0 or size < _MIN_SIZE:
        raise UserError(
            f"generate_scenes needs count >= 1, seed >= 0 and size >= {_MIN_SIZE}, got "
            f"count={count}, seed={seed} and size={size}."
        )
    images, labels = Path(root, "images"), Path(root, "labelTxt")
    # Labels go first and come last, so that a killed run leaves no label without its image.
    for path in [*labels.glob("scene_*.txt"), *images.glob("scene_*.png")]:
        if re.fullmatch(r"scene_\d{5,}", path.stem):
            path.unlink()
    for index in range(count):
        image, lines = _scene(np.random.default_rng([seed, index]), size, heading)
        with atomic_write(images / f"scene_{index:05d}.png") as path:
            path.write_bytes(cv2.imencode(".png", image)[1].tobytes())
        with atomic_write(labels / f"scene_{index:05d}.txt") as path:
            path.write_text("".join(lines), encoding="utf-8")


def _scene(rng: Generator, size: int, heading: bool) -> tuple[np.ndarray, list[str]]:
    canvas = np.empty((size * _OVERSAMPLE, size * _OVERSAMPLE, 3), np.uint8)
    _draw_ground(canvas, rng, size)
    objects = list(_place_objects(rng, size))
    sun = rng.uniform(-1.5, 1.5, 2)
    for name, box in objects:
        shadow = np.concatenate([box[:2] + sun, box[2:]])
        _fill(canvas, shadow, _HULL if name == "ship" else _SQUARE, (35, 35, 35))
    lines = []
    # An object is drawn with its front to the right of its own frame.
    outline = np.roll(_SQUARE, -1, axis=0) if heading else _SQUARE
    for name, box in objects:
        _PAINTERS[name](canvas, box, rng)
        corners = " ".join(f"{value:.1f}" for value in _to_image(box, outline).flat)
        lines.append(f"{corners} {name} 0\n")

    image = cv2.resize(canvas, (size, size), interpolation=cv2.INTER_AREA)
    haze = cv2.resize(rng.uniform(0.85, 1.1, (5, 5)).astype(np.float32), (size, size))
    noise = 5 * rng.standard_normal((size, size), dtype=np.float32)
    return (image * haze[..., None] + noise[..., None]).clip(0, 255).astype(np.uint8), lines


def _place_objects(rng: Generator, size: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield classes and boxes that lie wholly on the image and do not touch."""
    wanted = max(round(rng.integers(5, 11) * (size / 192) ** 2), 1)
    taken = np.zeros((size, size), np.uint8)
    placed = 0
    for _ in range(20 * wanted):
        name = SCENE_CLASSES[rng.integers(len(SCENE_CLASSES))]
        length = np.exp(rng.uniform(*np.log(_LENGTHS)))
        # Short objects are kept stout, so that their pattern still shows.
        width = length / rng.uniform(3, min(5, length / 8))
        angle = rng.uniform(-np.pi, np.pi)
        start = rng.uniform(length / 4, size - length / 4, 2)
        step = (width + rng.uniform(4, 7)) * np.array([-np.sin(angle), np.cos(angle)])
        for place in range(rng.integers(2, 5) if rng.random() < 0.3 else 1):
            box = np.array([*(start + place * step), length, width, angle + rng.normal(0, 0.02)])
            if not _claim(taken, box):
                break
            yield name, box
            placed += 1
            if placed == wanted:
                return


def _claim(taken: np.ndarray, box: np.ndarray) -> bool:
    """Mark the box, with a margin, in the mask ``taken`` if it is on the image and free."""
    corners = _to_image(np.add(box, (0, 0, 2, 2, 0)), _SQUARE).round().astype(np.int32)
    if corners.min() < 0 or corners.max() >= len(taken):
        return False
    low, high = corners.min(axis=0), corners.max(axis=0) + 1
    region = taken[low[1] : high[1], low[0] : high[0]]
    shape = cv2.fillConvexPoly(np.zeros_like(region), corners - low, (1,))
    if (region & shape).any():
        return False
    region |= shape
    return True


def _to_image(box: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Map ``[N, 2]`` points from a box's own frame, where it spans -0.5 to 0.5, to pixels."""
    cos, sin = np.cos(box[4]), np.sin(box[4])
    return (points * box[2:4]) @ np.array([[cos, sin], [-sin, cos]]) + box[:2]


def _fill(canvas: np.ndarray, box: np.ndarray, outline: np.ndarray, colour: ArrayLike) -> None:
    points = (_to_image(box, outline) * _OVERSAMPLE - 0.5) * 2**_SUBPIXEL_BITS
    cv2.fillConvexPoly(
        canvas, points.round().astype(np.int32), np.asarray(colour).tolist(), shift=_SUBPIXEL_BITS
    )


def _band(back: float, front: float, width: float = 1.0) -> np.ndarray:
    """Return the outline of a rectangle on a box's long axis, in the box's own frame."""
    return _SQUARE * (front - back, width) + ((back + front) / 2, 0)


def _paint(rng: Generator) -> np.ndarray:
    return _PAINTS[rng.integers(len(_PAINTS))] * rng.uniform(0.85, 1.05)


def _draw_ship(canvas: np.ndarray, box: np.ndarray, rng: Generator) -> None:
    """A pointed hull with a bright rim round a dark deck, and a cabin."""
    paint = _paint(rng)
    _fill(canvas, box, _HULL, paint)
    _fill(canvas, box, _HULL * (0.82, 0.5), paint * 0.3)
    cabin = rng.uniform(-0.35, -0.15)
    _fill(canvas, box, _band(cabin, cabin + 0.14, 0.5), (240, 240, 240))


def _draw_truck(canvas: np.ndarray, box: np.ndarray, rng: Generator) -> None:
    """A plain trailer, a dark gap and a cab of its own colour."""
    _fill(canvas, box, _band(0.1, 0.4, 0.7), (20, 20, 20))
    _fill(canvas, box, _band(-0.5, 0.2), _paint(rng))
    _fill(canvas, box, _band(0.3, 0.5, 0.92), _paint(rng))
    _fill(canvas, box, _band(0.42, 0.45, 0.75), (60, 45, 35))


def _draw_container(canvas: np.ndarray, box: np.ndarray, rng: Generator) -> None:
    """A block with ribs across it."""
    paint = _paint(rng)
    _fill(canvas, box, _SQUARE, paint)
    ribs = round(box[2] / rng.uniform(5.5, 7))
    for middle in (np.arange(1, ribs) / ribs) - 0.5:
        _fill(canvas, box, _band(middle - 0.17 / ribs, middle + 0.17 / ribs, 0.85), paint * 0.4)


_PAINTERS: dict[str, Callable[[np.ndarray, np.ndarray, Generator], None]] = {
    "ship": _draw_ship,
    "truck": _draw_truck,
    "container": _draw_container,
}


def _draw_ground(canvas: np.ndarray, rng: Generator, size: int) -> None:
    """Draw the clutter: fields, roads, buildings and trees."""

    def anywhere(length: float, width: float) -> np.ndarray:
        return np.array([*rng.uniform(0, size, 2), length, width, rng.uniform(0, np.pi)])

    def ground() -> np.ndarray:
        return _GROUNDS[rng.integers(len(_GROUNDS))] * rng.uniform(0.8, 1.2)

    def how_many(low: int, high: int) -> range:
        return range(round(rng.integers(low, high + 1) * (size / 192) ** 2))

    cv2.rectangle(canvas, (0, 0), canvas.shape[:2], ground().tolist(), cv2.FILLED)
    for _ in how_many(3, 5):
        field, colour = anywhere(*rng.uniform(60, 160, 2)), ground()
        _fill(canvas, field, _SQUARE, colour)
        if rng.random() < 0.4:
            for furrow in np.linspace(-0.45, 0.45, 10):
                _fill(canvas, field, _band(furrow, furrow + 0.025), colour * 0.85)
    for _ in range(rng.integers(1, 3)):
        road = anywhere(3 * size, rng.uniform(9, 18))
        _fill(canvas, road, _SQUARE, np.full(3, rng.uniform(65, 125)))
        _fill(canvas, road, _SQUARE * (1, 0.03), (165, 165, 165))
    for _ in how_many(1, 4):
        side = rng.uniform(11, 24)
        house, roof = anywhere(side, side * rng.uniform(0.8, 1.3)), _paint(rng) * 0.75
        _fill(canvas, house, _SQUARE, roof)
        _fill(canvas, house, _band(0, 0.5), roof * 0.75)
    for _ in how_many(2, 4):
        for spot in rng.uniform(0, size, 2) + rng.normal(0, 8, (rng.integers(2, 6), 2)):
            x, y = (int(value * _OVERSAMPLE) for value in spot)
            radius = int(rng.uniform(3, 7) * _OVERSAMPLE)
            cv2.circle(canvas, (x, y), radius, (30, 60, 35), cv2.FILLED)
            cv2.circle(canvas, (x - 1, y - 1), radius * 2 // 3, (45, 95, 55), cv2.FILLED)
