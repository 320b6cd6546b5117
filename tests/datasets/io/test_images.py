import io
import struct

import cv2
import numpy as np
import pytest
from PIL import Image

from mmext.datasets import image_size, read_image
from mmext.datasets.io import decoded, source, tiff
from mmext.utils import UserError

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)


@pytest.fixture(params=["small", "large"])
def either_route(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(decoded, "_LARGE_PIXELS", 0)
        monkeypatch.setattr(source, "CHUNK_PIXELS", 200)


def saved(format, **options):
    file = io.BytesIO()
    Image.fromarray(PIXELS).save(file, format, **options)
    return file.getvalue()


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("name", ["é.png", "a.tif"])
@pytest.mark.parametrize("channels", [[0], [0, 1, 2], [0, 1, 2, 0]])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_any_depth_and_channels_give_bgr_bytes(tmp_path, name, channels, dtype):
    stored = PIXELS[..., channels].astype(dtype) * dtype(np.iinfo(dtype).max // 255)
    stored[..., 3:] = np.iinfo(dtype).max
    (tmp_path / name).write_bytes(cv2.imencode(name[-4:], stored)[1])
    image = read_image(tmp_path / name)
    assert (image.dtype, image.flags.c_contiguous, image.flags.writeable) == (np.uint8, True, True)
    assert np.array_equal(image, PIXELS[..., (channels * 3)[:3]])
    assert np.array_equal(read_image(tmp_path / name, "image"), image)
    assert image_size(tmp_path / name) == (40, 24)


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_the_size_is_that_of_the_turned_image(tmp_path, format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        (tmp_path / "a").write_bytes(saved(format, exif=exif))
        size = image_size(tmp_path / "a")
        assert size == read_image(tmp_path / "a").shape[1::-1]
        assert size == ((24, 40) if orientation > 4 else (40, 24))
        if format != "WEBP":  # Whether OpenCV turns it depends on its version.
            by_opencv = cv2.imdecode(np.fromfile(tmp_path / "a", np.uint8), cv2.IMREAD_COLOR)
            assert np.array_equal(read_image(tmp_path / "a"), by_opencv)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000"])
def test_the_size_and_its_limit_come_from_the_header(tmp_path, monkeypatch, format):
    (tmp_path / "a").write_bytes(saved(format))
    monkeypatch.delattr(decoded.DecodedSource, "_pixels")
    monkeypatch.delattr(tiff.TiffSource, "read")
    assert image_size(tmp_path / "a") == (40, 24)
    monkeypatch.setattr(source, "MAX_IMAGE_PIXELS", 40 * 24 - 1)
    with pytest.raises(UserError, match="40 x 24 pixels is past the limit"):
        read_image(tmp_path / "a")


def test_sizes_past_pillows_own_limit(tmp_path):
    def claim(side):
        data = bytearray(saved("BMP"))
        struct.pack_into("<ii", data, 18, side, side)
        (tmp_path / "a.bmp").write_bytes(data)
        return tmp_path / "a.bmp"

    assert image_size(claim(20_000)) == (20_000, 20_000)
    with pytest.raises(UserError, match=r"a\.bmp: 40,000 x 40,000 pixels is past the limit"):
        read_image(claim(40_000))


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "BMP"])
def test_a_cut_file_is_refused(tmp_path, format):
    (tmp_path / "a").write_bytes(saved(format)[:-200])
    with pytest.raises(UserError, match="damaged"):
        read_image(tmp_path / "a")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "BMP"])
def test_fuzzed_headers_give_an_image_or_a_message(tmp_path, monkeypatch, format):
    monkeypatch.setattr(source, "MAX_IMAGE_PIXELS", 10**6)
    rng, accepted, refused = np.random.default_rng(0), 0, []
    for _ in range(60):
        data = np.frombuffer(saved(format), np.uint8).copy()
        # A PNG file has checksums on all but its last four bytes, so the end is damaged too.
        data[rng.integers(200, size=2) if rng.random() < 0.8 else -1] = rng.integers(256)
        data.tofile(tmp_path / "a")
        try:
            image = read_image(tmp_path / "a", "image")
        except UserError as error:
            refused.append(str(error))
            continue
        accepted += 1
        assert image.shape == (*image_size(tmp_path / "a")[::-1], 3)
    assert all(message.startswith(str(tmp_path / "a")) for message in refused)
    assert min(accepted, len(refused)) >= 3, (accepted, len(refused))


def test_a_png_whose_orientation_follows_its_pixels(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    data = saved("PNG", exif=exif)
    start, stop = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
    (tmp_path / "a.png").write_bytes(data[:start] + data[stop:-12] + data[start:stop] + data[-12:])
    assert image_size(tmp_path / "a.png") == (24, 40)
    assert np.array_equal(read_image(tmp_path / "a.png"), np.rot90(PIXELS, -1)[..., ::-1])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_damage_inside_a_jpeg_is_told_from_a_cameras_habits(tmp_path, options):
    def check(data):
        (tmp_path / "a.jpg").write_bytes(data)
        return decoded.check_jpeg(tmp_path / "a.jpg")

    data = saved("JPEG", quality=95, **options)
    assert check(data)
    assert check(data + b"a trailer")
    for spare in (b"abc", bytes(300)):
        check(data[:-2] + spare + data[-2:])
    check(data[:20] + b"0123456789ab" + data[20:])
    for damaged in (data[:-300] + data[-100:], data[:-100] + data[-300:-200] * 3 + data[-100:]):
        with pytest.raises(UserError, match=r"a\.jpg: damaged"):
            check(damaged)
