import numpy as np
import pytest
from rasterio import Affine
from rasterio.crs import CRS

from mmext.datasets.io.georeference import Georeference, measure
from tests.datasets.places import PLACES, SIZE, on_the_ground, placement

UPRIGHT = np.array([[[195.0, 100], [205, 100], [205, 200], [195, 200]]])


def place(name):
    return Georeference(*placement(name), SIZE)


@pytest.mark.parametrize("name", PLACES)
@pytest.mark.parametrize("bearing", [0.5, 33, 90, 151])
def test_an_object_keeps_its_place_size_and_bearing(name, bearing):
    where, truth = place(name), on_the_ground(name, 60, 14, bearing)
    pixels = where.to_pixels(truth)
    assert pixels.mean(axis=0) == pytest.approx(np.divide(SIZE, 2), abs=0.02)
    assert ((pixels > 0) & (pixels < SIZE)).all()
    corners = where.to_lon_lat(pixels)
    np.testing.assert_allclose(corners, truth, atol=1e-7, rtol=0)
    for order in corners, corners[::-1], np.roll(corners, 1, axis=0):
        assert np.ravel(measure(order[None])) == pytest.approx([60, 14, bearing], abs=1e-3)


def test_a_published_geodesic():
    # Flinders Peak to Buninyong, Geoscience Australia's worked example of Vincenty's formulae:
    # 54,972.271 m, at azimuths of 306.868 and 127.174 degrees. The chord is 0.17 m shorter.
    start, end = (144.42486789, -37.95103342), (143.92649553, -37.65282114)
    length, width, bearing = np.ravel(measure(np.array([[start, end, end, start]])))
    assert (length, width) == pytest.approx((54972.271 - 0.17, 0), abs=0.01)
    assert bearing == pytest.approx((126.868 + 127.174) / 2, abs=0.002)


def test_sizes_and_north_are_the_grounds_and_not_the_grids():
    def measured(name):
        return np.ravel(measure(place(name).to_lon_lat(UPRIGHT)))

    # A metre of Web Mercator is cos(60) m there, on a sphere.
    assert measured("web mercator")[:2] == pytest.approx([50, 5], rel=0.003)
    assert measured("us survey feet")[:2] == pytest.approx([45.72, 4.572], rel=1e-4)
    convergence = np.degrees(np.arctan(np.tan(np.radians(20.5 - 15)) * np.sin(np.radians(69))))
    assert measured("utm, far from its meridian")[2] == pytest.approx(convergence, abs=0.002)
    assert measured("geographic")[:2] == pytest.approx([55.71, 2.756], abs=0.01)


def test_pixels_count_from_the_images_corner():
    where = Georeference(Affine(0.5, 0, 10, 0, -0.25, 50), CRS.from_epsg(4326), (4, 8))
    assert where.to_lon_lat(np.array([[0, 0], [4, 8]])).tolist() == [[10, 50], [12, 48]]


def test_a_point_off_the_map_is_nan_and_spoils_no_other():
    disc = CRS.from_proj4("+proj=ortho +lon_0=0 +lat_0=0 +datum=WGS84")
    where = Georeference(Affine(1e5, 0, -7e6, 0, -1e5, 7e6), disc, (140, 140))
    found = where.to_lon_lat(np.array([[0, 0], [70, 70], [140, 0]]))
    np.testing.assert_array_equal(found, [[np.nan] * 2, [0, 0], [np.nan] * 2])
    found = where.to_pixels(np.array([[170.0, 0], [0, 0]]))
    np.testing.assert_array_equal(found, [[np.nan] * 2, [70, 70]])


def test_no_boxes():
    corners = place("rotated").to_lon_lat(np.zeros((0, 4, 2)))
    assert [values.shape for values in measure(corners)] == [(0,)] * 3
