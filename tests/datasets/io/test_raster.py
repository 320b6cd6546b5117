import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import rasterio
from affine import Affine
from PIL import Image
from rasterio.crs import CRS

from mmext.datasets import read_image
from mmext.datasets.io import raster as raster_module
from mmext.datasets.io import source
from mmext.datasets.io.image_files import write_image
from mmext.datasets.io.raster import open_raster
from mmext.datasets.io.stretch import ReadOptions
from mmext.utils import UserError
from tests.datasets.tiffs import write_tiff

PIXELS = np.random.default_rng(0).integers(1, 256, (48, 80, 5), np.uint8)
TRANSFORM = Affine(0.5, 0.1, 500_000, 0.1, -0.5, 4_000_000)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(source, "CHUNK_PIXELS", 600)
    monkeypatch.setattr(raster_module, "_RESIZE_SIDE", 32)


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_window_is_a_part_of_the_upright_whole(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 7).save(tmp_path / name, exif=exif)
    whole = read_image(tmp_path / name, "image")
    with open_raster(tmp_path / name, ReadOptions.of("image")) as raster:
        assert raster.size == whole.shape[1::-1]
        assert np.array_equal(raster.read((3, 5, 40, 21)), whole[5:21, 3:40])
        assert raster.valid((3, 5, 40, 21)).sum() == 16 * 37
        with pytest.raises(ValueError, match="not inside"):
            raster.read((0, 0, 81, 10))


@pytest.mark.parametrize("bands", [(2,), (4, 1, 2), (1, 2, 3, 4, 5)])
def test_a_smaller_size_is_the_average(tmp_path, bands):
    path = write_tiff(tmp_path / "a.tif", PIXELS)
    with open_raster(path, ReadOptions.of(bands=bands)) as raster:
        whole, small = raster.read(), raster.read(out_size=(20, 12))
        assert raster.read((0, 0, 7, 9), (5, 4)).shape == (4, 5, raster.channels)
    assert np.abs(small - whole.reshape(12, 4, 20, 4, -1).mean((1, 3))).max() <= 0.5


def test_a_tiff_of_any_size_is_read_by_window(tmp_path):
    size = dict(width=2**21, height=2**12, count=1, dtype="uint8", transform=TRANSFORM)
    with rasterio.open(
        tmp_path / "a.tif", "w", tiled=True, sparse_ok=True, nodata=0, **size
    ) as file:
        file.write(PIXELS[..., 0], 1, window=((4000, 4048), (2_000_000, 2_000_080)))
    with open_raster(tmp_path / "a.tif") as raster:
        window = (2_000_000, 4000, 2_000_080, 4048)
        assert np.array_equal(raster.read(window)[..., 1], PIXELS[..., 0])
        assert raster.valid(window).all()
        assert not raster.valid((0, 0, 99, 99)).any()


def test_georeferencing(tmp_path):
    def place(path):
        with open_raster(path) as raster:
            return raster.transform, raster.crs

    path = write_tiff(tmp_path / "a.tif", PIXELS, transform=TRANSFORM, crs="EPSG:32633")
    assert place(path) == (TRANSFORM, "EPSG:32633")
    for name in ("b.tif", "c.png", "d.jpg", os.fsdecode(b"\xe9.tif")):
        exif = Image.Exif()
        exif[274] = 6
        Image.fromarray(PIXELS[..., :3]).save(path := tmp_path / name, exif=exif)
        assert place(path) == (None, None)
        path.with_suffix(f".{name[-3]}{name[-1]}w").write_text("2\n0\n0\n-2\n101\n899\n")
        transform, crs = place(path)
        # The stored image's first pixel is the upright one's top right.
        assert (transform, crs) == (Affine(0, 2, 100, 2, 0, 804), None)
        path.with_suffix(".prj").write_text(CRS.from_epsg(32633).to_wkt(version="WKT1_ESRI"))
        assert place(path) == (transform, "EPSG:32633")
        Path(f"{path}.aux.xml").write_text("<PAMDataset><SRS>EPSG:3857</SRS></PAMDataset>")
        assert place(path) == (transform, "EPSG:3857")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [4, 5])
def test_further_bands_are_written_and_read_back(tmp_path, count):
    write_image(tmp_path / "a.tif", pixels := PIXELS[..., :count])
    assert np.array_equal(read_image(tmp_path / "a.tif", bands=range(1, count + 1)), pixels)
    assert np.array_equal(read_image(tmp_path / "a.tif"), pixels[..., :3])
    with pytest.raises(UserError, match=f"only TIFF holds {count} bands"):
        write_image(tmp_path / "a.jpg", pixels)


def test_flat_images_are_warned_of_once(tmp_path):
    paths = [write_tiff(tmp_path / f"{n}.tif", PIXELS.astype(np.uint16)) for n in range(3)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for path in paths:
            read_image(path)
    assert ["under 17 grey levels" in str(one.message) for one in caught] == [True]
