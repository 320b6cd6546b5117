"""Where an image lies on the Earth: pixels to and from the map, and sizes on the ground.

A pixel coordinate counts from the image's top left corner, as a box's does and as GDAL's does.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from rasterio import Affine, warp
from rasterio._err import CPLE_BaseError  # GDAL's errors have no public name.
from rasterio.crs import CRS

LON_LAT = "EPSG:4326"
"""WGS 84 in degrees. rasterio puts the longitude first, as GeoJSON does."""
_GEOCENTRIC = "EPSG:4978"


@dataclass(frozen=True)
class Georeference:
    """An image's place on the Earth.

    Attributes:
        transform: From pixels to ``crs``. It may rotate, shear and flip.
        crs: A geographic or a projected system, in any unit.
        size: The image's ``(width, height)``.
    """

    transform: Affine
    crs: CRS
    size: tuple[int, int]

    def to_lon_lat(self, pixels: np.ndarray) -> np.ndarray:
        """Return ``[..., 2]`` pixels as degrees east, from -180 to 180, and north.

        A pixel that shows no place on the Earth gives NaN.
        """
        points = _reproject(_apply(self.transform, pixels), self.crs, LON_LAT)
        points[..., 0] = _nearest(points[..., 0], 0, 360)
        points[np.abs(points[..., 1]) > 90] = np.nan
        return points

    def to_pixels(self, points: np.ndarray, crs: CRS | str = LON_LAT) -> np.ndarray:
        """Return ``[..., 2]`` points of ``crs`` as pixels; NaN where the image's system ends."""
        points = _reproject(points, crs, self.crs)
        if self._period:
            centre = _apply(self.transform, np.array(self.size) / 2)
            points[..., 0] = _nearest(points[..., 0], centre[0], self._period)
        return _apply(~self.transform, points)

    @cached_property
    def _period(self) -> float:
        """The world's width in the image's system if the image runs past its edge, or else 0."""
        pixels = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * self.size
        back = _reproject(self.to_lon_lat(pixels), LON_LAT, self.crs)
        eastings = _apply(self.transform, pixels)[:, 0]
        jump = np.nan_to_num(np.abs(back[:, 0] - eastings)).max()
        return float(jump) if jump > np.ptp(eastings) / 2 else 0.0


def measure(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Measure boxes on the WGS 84 ellipsoid, where no projection's scale or north can mislead.

    Where pixels are not square on the ground, a box is a parallelogram there. Its axis is the
    longer of the lines that join the middles of opposite sides, and its width is taken across that.

    Args:
        corners: ``[N, 4, 2]`` longitudes and latitudes.

    Returns:
        The lengths and the widths in metres, and the bearings of the axes, in degrees clockwise
        from true north, from 0 up to 180. Each is ``[N]``.
    """
    lon, lat = corners.reshape(-1, 2).T
    in_space = warp.transform(LON_LAT, _GEOCENTRIC, lon, lat, np.zeros_like(lon))
    a, b, c, d = np.transpose(in_space).reshape(-1, 4, 3).swapaxes(0, 1)
    first, second = (b + c - a - d) / 2, (c + d - a - b) / 2
    lengths = np.linalg.norm([first, second], axis=2)
    axis, length = np.where((lengths[0] >= lengths[1])[:, None], first, second), lengths.max(axis=0)
    width = np.linalg.norm(np.cross(first, second), axis=1) / np.where(length > 0, length, 1)

    centre = a + b + c + d
    lon, lat = np.arctan2(centre[:, 1], centre[:, 0]), np.radians(corners[..., 1].mean(axis=1))
    x, y, z = axis.T
    east = y * np.cos(lon) - x * np.sin(lon)
    north = z * np.cos(lat) - (x * np.cos(lon) + y * np.sin(lon)) * np.sin(lat)
    return length, width, np.degrees(np.arctan2(east, north)) % 180


def _apply(transform: Affine, points: np.ndarray) -> np.ndarray:
    matrix = np.array(transform[:6]).reshape(2, 3)
    return points @ matrix[:, :2].T + matrix[:, 2]


def _nearest(values: np.ndarray, centre: float, period: float) -> np.ndarray:
    """Move each value by whole periods to within half a period of ``centre``."""
    return values - period * np.round((values - centre) / period)


def _reproject(points: np.ndarray, source: CRS | str, target: CRS | str) -> np.ndarray:
    flat = points.reshape(-1, 2)
    try:
        moved = np.transpose(warp.transform(source, target, *flat.T))
    except CPLE_BaseError:
        # One point outside a system's domain fails the whole call.
        halves = np.array_split(flat, 2) if len(flat) > 1 else []
        moved = np.vstack([_reproject(half, source, target) for half in halves] or [flat * np.nan])
    return np.where(np.isfinite(moved), moved, np.nan).reshape(points.shape)
