import json
import multiprocessing
import os
import tarfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
from PIL import Image, ImageOps
from rasterio.enums import ColorInterp

from mmext.datasets import LoadImage, image_size, read_image
from mmext.datasets.io import source
from mmext.datasets.io.raster import open_raster
from mmext.datasets.io.stretch import ReadOptions
from mmext.utils import UserError
from tests.datasets.tiffs import write_tiff

RGB = np.random.default_rng(0).integers(1, 255, (32, 48, 3), np.uint8)
RGB[20, 20], RGB[21, 21] = 0, 255
BGR = RGB[..., ::-1]
INSIDE = np.zeros((32, 48), bool)
INSIDE[8:, 10:] = True

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


def test_the_recorded_cases(tmp_path, capfd):
    with tarfile.open(Path(__file__).parents[2] / "data/tiff_cases.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    cases = list(tmp_path.iterdir())
    assert len(cases) == 8
    for case in cases:
        answer = json.loads((case / "expected.json").read_text())
        image = read_image(case / "data/tile.tif", answer["value_range"])
        errors = np.abs(image.astype(int) - cv2.imread(str(case / "expected.png")))
        if (case / "valid.png").exists():
            errors = errors[cv2.imread(str(case / "valid.png")) > 0]
        assert errors.max() <= answer["tolerance_levels"], case.name
    assert capfd.readouterr() == ("", "")


def random_options(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    dtype = np.dtype(pick("u1", "u1", "u2", "u2", "i1", "i2", "u4", "i4", "f4", "f8"))
    count, bits = pick(1, 2, 3, 3, 3, 4, 5, 9), 8 * dtype.itemsize
    options = dict(
        interleave=pick("pixel", "band"),
        compress=pick("none", "none", "lzw", "deflate", "zstd", "packbits", "lzma", "lerc"),
        bigtiff=pick("yes", "no"),
        endianness=pick("little", "big"),
        blockysize=pick(16, 32),
        **pick({}, dict(tiled=True, blockxsize=pick(16, 48))),
        **pick({}, dict(photometric="rgb" if count >= 3 else "minisblack")),
    )
    if options["compress"] == "lerc":
        options["endianness"] = "little"
    elif dtype in ("u1", "u2") and rng.random() < 0.3:
        bits = options["nbits"] = int(rng.integers(bits - 7, bits))
    elif dtype == "u1" and count == 3 and rng.random() < 0.4:
        options |= dict(compress="jpeg", interleave="pixel", photometric=pick("ycbcr", "rgb"))
    elif options["compress"] in ("lzw", "deflate", "zstd"):
        options["predictor"] = pick(1, 3 if dtype.kind == "f" else 2)
    return dtype, count, bits, options


@pytest.mark.parametrize("seed", range(10))
def test_our_pixels_are_gdals(tmp_path, capfd, caplog, monkeypatch, seed):
    monkeypatch.setattr(source, "CHUNK_PIXELS", 1000)
    rng = np.random.default_rng(seed)
    for _ in range(20):
        dtype, count, bits, options = random_options(rng)
        height, width = rng.integers(1, 80, 2)
        low = 0 if dtype.kind == "u" else -100
        high = low + (200 if dtype == "i1" else min(2**bits - 1, 5000))
        stored = rng.integers(low, high + 1, (height, width, count)).astype(dtype)
        path = write_tiff(tmp_path / "a.tif", stored, **options)
        with rasterio.open(path) as file:
            gdals = file.read().transpose(1, 2, 0)
        assert options["compress"] == "jpeg" or np.array_equal(gdals, stored)
        bands = rng.integers(1, count + 1, rng.choice([3, 4, 6])) if rng.random() < 0.5 else None
        order = [1, 2, 3] if count >= 3 else [1, 1, 1]
        order = order if bands is None else bands.tolist()
        expected = (gdals[..., np.array(order[2::-1] + order[3:]) - 1] - float(low)) / (high - low)
        capfd.readouterr(), caplog.clear()
        chosen = ReadOptions.of((low, high), None if bands is None else order)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with open_raster(path, chosen) as raster:
                whole, part = raster.read(), raster.read((width // 3, height // 2, width, height))
        assert np.abs(whole - 255 * expected).max() <= 0.501, (dtype, count, options)
        assert np.array_equal(part, whole[height // 2 :, width // 3 :])
        assert image_size(path) == (width, height)
        assert (*capfd.readouterr(), caplog.text, caught) == ("", "", "", [])


def test_twelve_bits_fill_the_range_by_default(tmp_path):
    stored = (RGB / 255 * 4095).round().astype(np.uint16)
    assert np.array_equal(read_image(write_tiff(tmp_path / "a.tif", stored, nbits=12)), BGR)


@pytest.mark.parametrize(("dtype", "bits"), [("u1", 1), ("u1", 4), ("u1", 8), ("u2", 16)])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_grey(tmp_path, dtype, bits, photometric):
    stored = (INSIDE * (2**bits - 1)).astype(dtype)
    path = write_tiff(tmp_path / "a.tif", stored, nbits=bits, photometric=photometric)
    white = INSIDE if photometric == "minisblack" else ~INSIDE
    assert np.array_equal(read_image(path), np.dstack([white * 255] * 3))


@pytest.mark.parametrize("mode", ["P", "1", "LA", "CMYK", "YCbCr"])
def test_other_colour_models_give_the_colours(tmp_path, mode):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / "a.tif")
    expected = np.array(image.convert("RGB"), int)[..., ::-1]
    assert np.abs(read_image(tmp_path / "a.tif") - expected).max() <= 2 * (mode == "YCbCr")


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_every_orientation_of_a_file_of_many_strips(tmp_path, mode):
    for orientation in range(1, 9):
        image = Image.fromarray(RGB).convert(mode)
        image.getexif()[274] = orientation
        options = dict(exif=image.getexif(), compression="tiff_lzw", strip_size=1000)
        image.save(tmp_path / "a.tif", **options)
        expected = np.array(ImageOps.exif_transpose(image).convert("RGB"))[..., ::-1]
        assert np.array_equal(read_image(tmp_path / "a.tif"), expected)


def test_bands_that_are_tagged_with_their_colours(tmp_path):
    path = write_tiff(tmp_path / "a.tif", np.dstack([BGR, RGB[..., :1]]), photometric="minisblack")
    with rasterio.open(path, "r+") as file:
        roles = rasterio.enums.ColorInterp
        file.colorinterp = [roles.blue, roles.green, roles.red, roles.undefined]
    assert np.array_equal(read_image(path), BGR)


def test_two_bands_and_alpha_are_no_colours(tmp_path):
    place = {"transform": rasterio.Affine.scale(2)}
    path = write_tiff(
        tmp_path / "a.tif", np.uint8([[[7, 9, 255]]]), photometric="minisblack", **place
    )
    with rasterio.open(path, "r+") as file:
        file.colorinterp = [ColorInterp.gray, ColorInterp.undefined, ColorInterp.alpha]
    assert read_image(path).tolist() == [[[7, 7, 7]]]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.float64])
def test_a_narrow_range_of_large_values(tmp_path, dtype):
    path = write_tiff(tmp_path / "a.tif", np.array([[0, 1, 5]], dtype) + 10**9)
    assert read_image(path, "image")[0, :, 0].tolist() == [0, 51, 255]


def test_complex_values_give_their_magnitude(tmp_path):
    path = write_tiff(tmp_path / "a.tif", (RGB * (0.6 + 0.8j)).astype(np.complex64))
    assert np.array_equal(read_image(path, "image"), BGR)


@pytest.mark.parametrize(
    "kind", ["-9999", "65535", "nan", "lowest", "aux.xml", "mask", "msk", "alpha"]
)
def test_no_data_is_left_out_of_the_stretch(tmp_path, kind):
    path, options = tmp_path / "a.tif", {}
    dtype, fill = {
        "-9999": ("i2", -9999),
        "nan": ("f4", np.nan),
        "lowest": ("f4", np.finfo("f4").min),
    }.get(kind, ("u2", 65535))
    stored = np.where(INSIDE[..., None], RGB + 1000.0, fill).astype(dtype)
    if kind == "alpha":
        stored = np.dstack([stored, INSIDE * np.uint16(65535)])
        options = dict(photometric="rgb", alpha="yes")
    elif kind in ("mask", "msk"):
        options = dict(mask=INSIDE)
    elif kind not in ("nan", "aux.xml"):
        options = dict(nodata=fill)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=kind == "mask"):
        write_tiff(path, stored, **options)
    if kind == "aux.xml":
        band = '<PAMRasterBand band="1"><NoDataValue>65535</NoDataValue></PAMRasterBand>'
        (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert (tmp_path / "a.tif.msk").exists() == (kind == "msk")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with open_raster(path, ReadOptions.of("image")) as raster:
            assert np.array_equal(raster.valid(), INSIDE)
            assert np.array_equal(raster.read(), BGR * INSIDE[..., None])


@pytest.mark.parametrize(
    ("fourth", "bands", "is_mask"),
    [(255, None, True), (255, (4, 1, 2), False), (RGB[..., 0], None, False), (0, None, False)],
)
def test_a_fourth_band_is_a_mask_only_if_it_is_true_alpha(tmp_path, fourth, bands, is_mask):
    path = write_tiff(tmp_path / "a.tif", np.dstack([RGB, (INSIDE * fourth).astype(np.uint8)]))
    with open_raster(path, ReadOptions.of(bands=bands)) as raster:
        assert np.array_equal(raster.valid(), INSIDE | (not is_mask))
    assert np.array_equal(read_image(path), BGR)


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_chosen_bands(tmp_path, name):
    stored = np.dstack([RGB, RGB[::-1, :, 0]])
    Image.fromarray(stored).save(path := tmp_path / name)
    for bands, channels in {
        (4, 1, 2): [1, 0, 3],
        (2,): [1] * 3,
        (1, 2, 3, 4): [2, 1, 0, 3],
    }.items():
        image = LoadImage(bands=bands)({"img_path": path})["img"]
        assert np.array_equal(image, stored[..., channels])
    with pytest.raises(UserError, match=f"{name}: has no band 5"):
        read_image(path, bands=(5, 1, 2))


def test_ranges_by_band_and_by_percentile(tmp_path):
    ramp = np.arange(10_000).reshape(100, 100)
    stored = np.dstack([ramp, ramp + 20_000, np.full_like(ramp, 7)]).astype(np.uint16)
    stored[-1, -1] = 65535
    path = write_tiff(tmp_path / "a.tif", stored)
    with open_raster(path, ReadOptions.of(percentiles=(0, 98))) as raster:
        ranges = raster.ranges
    assert np.allclose(ranges, [(0, 9799.02), (20_000, 29_799.02), (7, 65535)])
    image = read_image(path, percentiles=(0, 98))
    assert np.array_equal(image, read_image(path, ranges))
    assert image[49, 0].tolist() == [0, 128, 128]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(bands=(0, 1, 2)), "each of bands must be a whole number of 1 or more"),
        (dict(bands=(1, 2)), "three or more"),
        (dict(bands="rgb"), "bands must be"),
        (dict(percentiles=(2, 101)), "from 0 to 100"),
        (dict(percentiles=(2, 98), value_range=(0, 9)), "'image' or None with percentiles"),
        (dict(value_range=[(0, 1), (0, 2)]), "a pair for each of bands"),
        (dict(value_range="auto"), "unless 'image'"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(UserError, match=f"LoadImage: .*{message}"):
        LoadImage(**arguments)


@pytest.mark.parametrize(
    "options", [{}, dict(tiled=True), dict(compress="lzw"), dict(interleave="band")]
)
def test_a_cut_file_is_refused_in_silence(tmp_path, capfd, options):
    path = write_tiff(tmp_path / "a.tif", np.tile(RGB, (8, 6, 1)), **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match=r"a\.tif: damaged"):
        read_image(path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "name",
    ["zip://a.tif", "file://a.tif", "GTIFF_DIR:2:a.tif", "a?b#c!.tif", "港\n.tif", "\udce9.tif"],
)
def test_a_name_is_only_a_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    os.renames(write_tiff(tmp_path / "a.tif", RGB), name)
    assert np.array_equal(read_image(name), BGR)


def test_a_vrt_is_opened_neither_as_an_image_nor_as_a_mask(tmp_path):
    real = write_tiff(tmp_path / "real.tif", RGB)
    vrt = (
        '<VRTDataset rasterXSize="48" rasterYSize="32"><VRTRasterBand dataType="Byte" band="1">'
        f"<SimpleSource><SourceFilename>{real}</SourceFilename></SimpleSource>"
        "</VRTRasterBand></VRTDataset>"
    )
    for name in ("a.tif", "real.tif.msk"):
        (tmp_path / name).write_text(vrt)
    with rasterio.open(tmp_path / "a.tif") as file:
        assert file.driver == "VRT"
    with pytest.raises(UserError, match=r"a\.tif: damaged, or not an image"):
        read_image(tmp_path / "a.tif")
    with open_raster(real) as raster, pytest.raises(UserError, match=r"\.msk: damaged"):
        raster.valid()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_workers(tmp_path):
    path = write_tiff(tmp_path / "a.tif", RGB.astype(np.uint16) * 257, compress="lzw", blockysize=4)
    with open_raster(path) as raster:
        with ThreadPoolExecutor(4) as threads:
            rows = threads.map(raster.read, [(0, top, 48, top + 1) for top in range(32)])
            assert np.array_equal(np.vstack(list(rows)), BGR)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            images = pool.map_async(read_image, [path] * 8).get(60)
    assert all(np.array_equal(image, BGR) for image in images)
