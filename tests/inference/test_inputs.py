"""What a Detector takes, and how it batches."""

import warnings

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from mmext.apis import Detector, detect
from mmext.utils import UserError
from tests.inference.bright_shapes import FIXED, scene
from tests.inference.test_rasters import loading

BGR = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)
RGB = Image.fromarray(BGR[..., ::-1])
TENSOR = torch.from_numpy(np.array(RGB)).permute(2, 0, 1)


@pytest.fixture
def served(setup, inputs):
    """Gives a function that returns what the model is served of an image."""

    def make(**options):
        detector = Detector(*setup(), **options)

        def serve(image):
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                detector(image)
            return inputs[-1]

        return serve

    return make


def test_every_kind_of_image_gives_the_same_pixels(served):
    serve, alpha = served(), np.dstack([BGR, BGR[..., 0]])
    floats = (TENSOR / 255).requires_grad_()
    for image in RGB, BGR, alpha, np.asarray(RGB)[..., ::-1], TENSOR, floats, floats.double():
        np.testing.assert_array_equal(serve(image), BGR)
    grey = BGR[..., 2]
    for image in grey, grey[..., None], TENSOR[0], TENSOR[:1] / 255, Image.fromarray(grey):
        np.testing.assert_array_equal(serve(image), np.dstack([grey] * 3))


@pytest.mark.parametrize(
    "settings", [{"value_range": "image"}, {"value_range": (9, 900), "bands": 1}]
)
def test_a_pil_image_is_read_as_its_file(served, settings):
    serve = served(cfg_options=loading(**settings))
    files = {f"{mode}.png": RGB.convert(mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")}
    deep = BGR[..., 0].astype(np.uint16) * 9 + 300
    files |= {"deep.png": Image.fromarray(deep), "big.tif": Image.fromarray(deep.astype(">u2"))}
    files |= {f"{mode}.tif": RGB.convert(mode) for mode in "IF"}
    for name, image in files.items():
        image.save(name, **({"transparency": bytes(range(9))} if name == "P.png" else {}))
        with Image.open(name) as opened:
            np.testing.assert_array_equal(serve(opened), serve(name), name)
    np.testing.assert_array_equal(serve(deep), serve("deep.png"))


def test_every_mode_of_pil(served):
    serve, grey = served(), np.dstack([RGB.convert("L")] * 3)
    for mode in "CMYK", "YCbCr", "HSV", "LAB", "RGBX":
        assert np.abs(serve(RGB.convert(mode)) - BGR.astype(int)).mean() < 3, mode
    np.testing.assert_array_equal(serve(RGB.convert("RGBA").convert("RGBa")), BGR)
    np.testing.assert_array_equal(serve(RGB.convert("LA").convert("La")), grey)
    np.testing.assert_array_equal(serve(RGB.convert("P").convert("PA")), serve(RGB.convert("P")))
    with pytest.raises(UserError, match="float32 pixels have no fixed range"):
        serve(RGB.convert("F"))


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_exif_turns_a_pil_image_once(served, suffix):
    serve = served()
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        RGB.save(name := f"a.{suffix}", exif=exif, lossless=True)
        with Image.open(name) as opened:
            np.testing.assert_array_equal(serve(opened), serve(name))
    np.testing.assert_array_equal(serve(name), np.rot90(BGR))


def test_further_bands(served):
    serve, bgra = served(cfg_options=loading(bands=(1, 2, 3, 4))), np.dstack([BGR, ~BGR[..., 0]])
    rgba = bgra[..., [2, 1, 0, 3]]
    for image in Image.fromarray(rgba), torch.from_numpy(rgba).permute(2, 0, 1):
        np.testing.assert_array_equal(serve(image), bgra)
    with pytest.raises(UserError, match="has no band 4"):
        serve(RGB)


def test_another_packages_loading_step(served):
    steps = [{"type": "LoadImageFromFile", "color_type": "grayscale"}, {"type": "PackDetInputs"}]
    serve = served(cfg_options={"test_dataloader.dataset.pipeline": steps})
    for image in RGB, TENSOR:
        np.testing.assert_array_equal(serve(image)[..., 0], cv2.cvtColor(BGR, cv2.COLOR_BGR2GRAY))


def test_a_wrong_input_is_told_what_is_accepted(setup, tmp_path):
    detector = Detector(*setup())
    arrays = BGR / 255, BGR.astype(np.uint16), BGR.T, BGR[:0], BGR[0, 0]
    tensors = TENSOR.float(), TENSOR / 64 - 2, TENSOR.permute(1, 2, 0), TENSOR.long()
    others = None, b"\x89PNG", {}, [[BGR]], Image.new("L", (0, 0)), TENSOR * torch.nan
    for wrong in *arrays, *tensors, *others:
        with pytest.raises(UserError, match=r"a PIL image; a uint8 BGR array .* an RGB tensor"):
            detector(wrong)
    with pytest.raises(UserError, match="Image 1 of the batch is of type NoneType"):
        detector([BGR, None])
    with pytest.raises(UserError, match="is a video"):
        detector("a.mp4")
    RGB.save("cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:200])
    with Image.open("cut.png") as cut, pytest.raises(UserError, match=r"cut\.png: cannot be read"):
        detector(cut)
    with Image.open("cut.png") as closed:
        pass
    with pytest.raises(UserError, match="closed before it was read"):
        detector(closed)
    with pytest.raises(UserError, match=r"is a folder\. Name each local file"):
        detector(tmp_path)
    for name in "absent.png", "*.png", "scheme://a.png", "", "a\0.png":
        with pytest.raises(UserError, match=r"does not exist\. Name each local file"):
            detector(name)
    for second in 0.5, "a.png":
        with pytest.raises(UserError, match="as a list, and a threshold as score_thr"):
            detector(BGR, second)
    for images in BGR, RGB, [RGB]:
        with pytest.raises(UserError, match="Give any other image to Detector"):
            detect(*setup(), images)


def test_a_path_may_begin_at_home(setup, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    scene((80, 60), path="a.png")
    assert Detector(*setup())("~/a.png").picture().size == (80, 60)


@pytest.mark.parametrize("steps", [(), FIXED])
def test_a_list_of_mixed_sizes_gives_what_each_gives_alone(setup, steps):
    sizes = [(80, 60), (600, 300), (80, 60), *((90 + more, 70) for more in range(12)), (80, 60)]
    images = [scene(size, [(30 + i, 30, 30, 10, i)]) for i, size in enumerate(sizes)]
    scene((80, 60), path="a.png")
    images += ["a.png", Image.fromarray(images[0])]
    alone = Detector(*setup(steps), tile_size=256, batch_size=1)
    together = Detector(*setup(steps), tile_size=256, batch_size=3)
    assert together(images) == [alone(image) for image in images]
    assert (max(alone.model.batches), max(together.model.batches)) == (1, 3)
    assert together([]) == []
    assert together(np.stack([images[0], images[2]])) == alone((images[0], images[2]))
    assert len(together(TENSOR[None])) == 1


def test_on_a_cpu_only_small_inputs_are_batched(setup):
    detector, steps = Detector(*setup()), []
    detector([scene((80, 60))] * 3 + [scene((1100, 600))], lambda *step: steps.append(step))
    assert sorted(detector.model.batches) == [1, 1, 3]
    assert sorted(steps) == [(1, 1)] * 3 + [(1, 2), (2, 2)]
