"""Where an image lies on the Earth: pixels to and from the map, and sizes on the ground.

A pixel coordinate counts from the image's top left corner, as a box's does and as GDAL's does.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mmext.utils import UserError
from mmext.utils.files import PathLike

from .decoded import DecodedSource
from .raster import open_raster

# Functions import rasterio themselves, so that those without maps need not wait for GDAL to load.
if TYPE_CHECKING:
    from affine import Affine
    from rasterio.crs import CRS

LON_LAT = "EPSG:4326"
"""WGS 84 in degrees. rasterio puts the longitude first, as GeoJSON does."""
_GEOCENTRIC = "EPSG:4978"


class NotGeoreferenced(UserError):
    """An image says nothing of where it lies, as most photographs do."""


@dataclass(frozen=True)
class Georeference:
    """An image's place on the Earth.

    Attributes:
        transform: From pixels to ``crs``. It may rotate, shear and flip.
        crs: A geographic or a projected system, in any unit.
        size: The image's ``(width, height)``.
    """

    transform: "Affine"
    crs: "CRS"
    size: tuple[int, int]

    def to_lon_lat(self, pixels: np.ndarray) -> np.ndarray:
        """Return ``[..., 2]`` pixels as degrees east, from -180 to 180, and north.

        A pixel that shows no place on the Earth gives NaN.
        """
        points = _reproject(_apply(self.transform, pixels), self.crs, LON_LAT)
        points[..., 0] = _nearest(points[..., 0], 0, 360)
        points[np.abs(points[..., 1]) > 90] = np.nan
        return points

    def to_pixels(self, points: np.ndarray, crs: str = LON_LAT) -> np.ndarray:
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


def read_georeference(path: PathLike) -> Georeference:
    """Return an image's place, from its file, or from a world file and ``.aux.xml`` beside it.

    Raises:
        NotGeoreferenced: It has none.
        UserError: It cannot be read, or is placed in a way that gives no longitude and latitude.
    """
    with open_raster(path) as raster:
        transform, crs, size = raster.transform, raster.crs, raster.size
        is_tiff = not isinstance(raster.source, DecodedSource)
    if transform is None and is_tiff and _has_control_points(path):
        raise UserError(f"{path} is placed only by control points or RPCs. Run gdalwarp on it.")
    if transform is None:
        raise NotGeoreferenced(
            f"{path} is not georeferenced, which GeoJSON needs. Use another format of labels."
        )
    place = crs and Georeference(transform, crs, size)
    if not place or np.isnan(place.to_lon_lat(np.linspace(0, size, 5))).all():
        raise UserError(
            f"{path} has no coordinate system of the Earth. Assign one, as gdal_edit -a_srs does."
        )
    return place


def _has_control_points(path: PathLike) -> bool:
    from .gdal import gdal_calls, open_dataset

    with gdal_calls(path, sidecars=True), open_dataset(path) as dataset:
        return bool(dataset.gcps[0] or dataset.tags(ns="RPC"))


def is_known_crs(name: str) -> bool:
    """Tell whether PROJ knows a system such as ``'EPSG:32633'``."""
    import rasterio

    try:
        with rasterio.Env():
            return bool(rasterio.CRS.from_string(name))
    except ValueError:
        return False


def measure(
    corners: np.ndarray, headed: np.ndarray | bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Measure boxes on the WGS 84 ellipsoid, where no projection's scale or north can mislead.

    Where pixels are not square on the ground, a box is a parallelogram there. Its axis is the
    longer of the lines that join the middles of opposite sides, and its width is taken across that.

    Args:
        corners: ``[N, 4, 2]`` longitudes and latitudes.
        headed: ``[N]``, the boxes whose axis instead points to their first side, which is a front.

    Returns:
        The lengths and the widths in metres, and the bearings of the axes, in degrees clockwise
        from true north, from 0 up to 180, or to 360 with a front. Each is ``[N]``.
    """
    from rasterio import warp

    lon, lat = corners.reshape(-1, 2).T
    in_space = warp.transform(LON_LAT, _GEOCENTRIC, lon, lat, np.zeros_like(lon))
    a, b, c, d = np.transpose(in_space).reshape(-1, 4, 3).swapaxes(0, 1)
    first, second = (b + c - a - d) / 2, (a + b - c - d) / 2
    lengths = np.linalg.norm([first, second], axis=2)
    sideways = (lengths[0] >= lengths[1]) & np.logical_not(headed)
    axis, length = np.where(sideways[:, None], first, second), np.where(sideways, *lengths)
    width = np.linalg.norm(np.cross(first, second), axis=1) / np.where(length > 0, length, 1)

    centre = a + b + c + d
    lon, lat = np.arctan2(centre[:, 1], centre[:, 0]), np.radians(corners[..., 1].mean(axis=1))
    x, y, z = axis.T
    east = y * np.cos(lon) - x * np.sin(lon)
    north = z * np.cos(lat) - (x * np.cos(lon) + y * np.sin(lon)) * np.sin(lat)
    return length, width, np.degrees(np.arctan2(east, north)) % np.where(headed, 360, 180)


def _apply(transform: "Affine", points: np.ndarray) -> np.ndarray:
    matrix = np.array(transform[:6]).reshape(2, 3)
    return points @ matrix[:, :2].T + matrix[:, 2]


def _nearest(values: np.ndarray, centre: float, period: float) -> np.ndarray:
    """Move each value by whole periods to within half a period of ``centre``."""
    return values - period * np.round((values - centre) / period)


def _reproject(points: np.ndarray, source: Any, target: Any) -> np.ndarray:
    from rasterio import warp
    from rasterio._err import CPLE_BaseError  # GDAL's errors have no public name.

    flat = points.reshape(-1, 2)
    try:
        moved = np.transpose(warp.transform(source, target, *flat.T))
    except CPLE_BaseError:
        # One point outside a system's domain fails the whole call.
        halves = np.array_split(flat, 2) if len(flat) > 1 else []
        moved = np.vstack([_reproject(half, source, target) for half in halves] or [flat * np.nan])
    return np.where(np.isfinite(moved), moved, np.nan).reshape(points.shape)
