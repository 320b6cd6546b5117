"""Places on the Earth for test images, and objects of a known size on the ground."""

import warnings
from pathlib import Path

import numpy as np
import rasterio
from rasterio import Affine, warp
from rasterio.crs import CRS

SIZE = (400, 300)
NORTH_UP = Affine.scale(0.5, -0.5)
DEGREES = Affine.scale(5e-6, -5e-6)

# The system, the longitude and latitude of the image's centre, and a pixel in the system's units.
PLACES = {
    "utm, far from its meridian": ("EPSG:32633", (20.5, 69.0), NORTH_UP),
    "rotated": ("EPSG:32756", (151.2, -33.9), Affine.rotation(37) @ NORTH_UP),
    "sheared": ("EPSG:32633", (15.0, 45.0), Affine.shear(20, 5) @ Affine.scale(0.4, -0.7)),
    "south up": ("EPSG:32633", (13.0, 52.0), Affine.scale(0.5, 0.5)),
    "us survey feet": ("EPSG:2263", (-74.0, 40.7), Affine.scale(1.5, -1.5)),
    "web mercator": ("EPSG:3857", (10.7, 60.0), Affine.scale(1, -1)),
    "another datum": ("EPSG:27700", (-1.4, 50.9), NORTH_UP),
    "northing first": ("EPSG:3035", (24.9, 60.2), NORTH_UP),
    "polar": ("EPSG:3031", (120.0, -80.0), NORTH_UP),
    "geographic": ("EPSG:4326", (5.3, 60.4), DEGREES),
    "geographic, in grads": ("EPSG:4807", (2.0, 48.0), DEGREES),
    "geographic, from 0 to 360": (
        "EPSG:4326",
        (-150.0, 20.0),
        Affine.translation(360, 0) @ DEGREES,
    ),
    "antimeridian, geographic": ("EPSG:4326", (179.99999, -16.8), DEGREES),
    "antimeridian, utm": ("EPSG:32760", (179.99999, -16.8), NORTH_UP),
    "antimeridian, web mercator": ("EPSG:3857", (179.99999, -16.8), NORTH_UP),
}


def placement(name, size=SIZE):
    """The transform and the system of an image at that place."""
    crs, (lon, lat), pixel = PLACES[name]
    (x,), (y,) = warp.transform("EPSG:4326", crs, [lon], [lat])
    centred = Affine.translation(-size[0] / 2, -size[1] / 2)
    return Affine.translation(x, y) @ pixel @ centred, CRS.from_user_input(crs)


def on_the_ground(name, length, width, bearing):
    """The longitudes and latitudes of a rectangle in the middle of that place, clockwise.

    PROJ's azimuthal equidistant projection keeps the length and the azimuth of each geodesic from
    its centre, by Karney's method, which shares nothing with the chords that mmext measures.
    """
    lon, lat = PLACES[name][1]
    sin, cos = np.sin(np.radians(bearing)), np.cos(np.radians(bearing))
    local = np.array([[1, -1], [1, 1], [-1, 1], [-1, -1]]) * (length / 2, width / 2)
    east, north = (local @ [[sin, cos], [cos, -sin]]).T
    around = f"+proj=aeqd +lon_0={lon} +lat_0={lat} +datum=WGS84"
    return np.transpose(warp.transform(around, "EPSG:4326", east, north))


def write_raster(path, pixels, name="rotated", **profile):
    """Write ``[H, W, bands]`` pixels as an image at that place; with None, at no place."""
    height, width, count = pixels.shape
    if name is not None:
        transform, crs = placement(name, (width, height))
        profile = {"transform": transform, "crs": crs, **profile}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    shape = {"width": width, "height": height, "count": count, "dtype": pixels.dtype}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path, "w", **shape, **profile) as file:
            file.write(pixels.transpose(2, 0, 1))
