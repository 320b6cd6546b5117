"""From a path, a PIL image, an array or a tensor to the pixels that a config's pipeline loads."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from mmext.datasets import LoadImage
from mmext.datasets.io.decoded import MemorySource
from mmext.datasets.io.orientation import ORIENTATION_TAG
from mmext.datasets.io.raster import Raster
from mmext.datasets.io.source import unreadable
from mmext.datasets.io.stretch import ReadOptions, swap_red_and_blue
from mmext.datasets.io.tile_reader import (
    TileReader,
    UnreadableImage,
    open_for_tiles,
    reading_image,
)
from mmext.utils import UserError
from mmext.utils.files import PathLike

from .video import is_video

ImageLike = PathLike | Image.Image | np.ndarray | torch.Tensor | TileReader

# Resizing a float image can take it a little out of its range. Normalising takes it far out.
_OVERSHOOT = 0.25


def is_stack(images: Any) -> bool:
    """Whether this is one array or tensor of several images."""
    return isinstance(images, np.ndarray | torch.Tensor) and images.ndim == 4


def as_batch(images: Any) -> list[Any] | None:
    """Return the images of a list, a tuple or a stack, or None for a single one."""
    return list(images) if is_stack(images) or isinstance(images, list | tuple) else None


class ImageOpener:
    """Gives an image of any kind as ``load``, the first step of a test pipeline, gives a file."""

    def __init__(self, load: Any) -> None:
        self._load, self._is_ours = load, type(load) is LoadImage
        self._options = load.options if self._is_ours else ReadOptions()

    @contextlib.contextmanager
    def open(self, image: ImageLike, name: str = "The image") -> Iterator[TileReader]:
        """Open an image to be read by tile. Only a file under ``LoadImage`` is not held whole.

        Raises:
            UnreadableImage: The file cannot be read.
            UserError: It is no image. The message calls it ``name``.
        """
        if isinstance(image, TileReader):
            yield image
        elif not isinstance(image, str | os.PathLike):
            yield TileReader(self._pixels(image, name))
        elif is_video(image):
            raise UserError(f"{image} is a video. Give it to detect, or give its frames as arrays.")
        elif self._is_ours:
            with open_for_tiles(_local_file(image), self._options) as raster:
                yield TileReader(raster)
        else:
            with reading_image():
                pixels = self.read(os.path.expanduser(image))
            yield TileReader(self._from_array(pixels, os.fspath(image)))

    def read(self, path: PathLike) -> np.ndarray:
        """Return a file's image as the step loads it, or raise :class:`UserError`."""
        try:
            return self._load({"img_path": str(path)})["img"]
        except UserError:
            raise
        except Exception as error:  # Another package's step can fail with any type.
            raise unreadable(path, repr(error)) from error

    def as_loaded(
        self, pixels: np.ndarray, name: PathLike, orientation: object = None
    ) -> np.ndarray:
        """Give a file's decoded BGR pixels the step's bands and stretch, and turn them upright."""
        loaded = Raster(name, MemorySource(pixels, orientation), self._options).read()
        is_grey = getattr(self._load, "color_type", None) == "grayscale"
        return cv2.cvtColor(loaded, cv2.COLOR_BGR2GRAY) if is_grey else loaded

    def _pixels(self, image: object, name: str) -> np.ndarray:
        if isinstance(image, np.ndarray):
            return self._from_array(image, name)
        if isinstance(image, torch.Tensor):
            return self._from_tensor(image, name)
        if not isinstance(image, Image.Image):
            raise self._refusal(name, f"of type {type(image).__name__}")
        if not (image.width and image.height):
            raise self._refusal(name, "empty")
        try:
            pixels = _decode(image, with_alpha=max(self._options.bands or [1]) > 3)
        except (OSError, ValueError) as error:
            raise unreadable(getattr(image, "filename", "") or name, error) from None
        except (AssertionError, AttributeError):  # Which one depends on Pillow's release.
            raise self._refusal(name, "a PIL image that was closed before it was read") from None
        return self.as_loaded(pixels, name, _orientation(image))

    def _from_array(self, image: np.ndarray, name: str) -> np.ndarray:
        if image.size and image.ndim in (2, 3):
            # torch warns of memory that it may not write, such as np.asarray gives of a PIL image.
            image = image if image.flags.writeable else image.copy()
            if not self._is_ours:  # Another package's step may give any depth and any channels.
                return image
            options, channels = self._options, np.atleast_3d(image).shape[2]
            if image.dtype == np.uint8 and channels == options.channels:
                return image
            if image.dtype == np.uint8 and options.channels == 3 and channels in (1, 4):
                return cv2.cvtColor(
                    image, cv2.COLOR_GRAY2BGR if channels == 1 else cv2.COLOR_BGRA2BGR
                )
            if image.dtype == np.uint16 and options.value_range and channels in (1, 3):
                return self.as_loaded(image, name)
        raise self._refusal(name, f"a {image.dtype} array of {list(image.shape)}")

    def _from_tensor(self, image: torch.Tensor, name: str) -> np.ndarray:
        what = f"a {image.dtype} tensor of {list(image.shape)}"
        image = image.detach().cpu()
        image = image[None] if image.ndim == 2 else image
        channels = self._options.channels
        fits = image.ndim == 3 and len(image) in ((1, 3) if channels == 3 else (channels,))
        if not (
            fits and image.numel() and (image.dtype == torch.uint8 or image.is_floating_point())
        ):
            raise self._refusal(name, what)
        if image.is_floating_point():
            image = image.float()
            low, high = image.min().item(), image.max().item()
            if not (low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT):
                raise self._refusal(name, f"{what} with values from {low:.3g} to {high:.3g}")
            image = (image * 255).round_().clamp_(0, 255).byte()
        pixels = image[swap_red_and_blue(range(len(image)))].permute(1, 2, 0).contiguous().numpy()
        return self._from_array(pixels, name) if self._is_ours else self.as_loaded(pixels, name)

    def _refusal(self, name: str, what: str) -> UserError:
        channels = self._options.channels
        grey = ", or grey" if channels == 3 else ""
        return UserError(
            f"{name} is {what}. Give a file's path; a PIL image; a uint8 BGR array of [height, "
            f"width, {channels}]{grey}; an RGB tensor of [{channels}, height, width]{grey}, in "
            "uint8 or from 0 to 1 and not normalised; or a list of these."
        )


class ImageSource:
    """Where a result finds its image again.

    An image in memory is held weakly, so that the results of a long loop do not keep every frame.
    ``latest`` is its detector's list of the last call's images, which keeps those for a picture.
    ``index`` is the image's place, if ``image`` is a stack.
    """

    def __init__(
        self, opener: ImageOpener, image: Any, latest: list[Any] | None = None, index: int = 0
    ) -> None:
        self.opener, self._latest, self._index = opener, latest, index
        is_file = isinstance(image, str | os.PathLike)
        self._path = Path(os.path.expanduser(image)).absolute() if is_file else None
        self._held = None if is_file or image is None else weakref.ref(image)

    def get(self) -> ImageLike | None:
        """Return the path or the image, or None if that is gone."""
        image: Any = self._held() if self._held else self._path
        return image[self._index] if is_stack(image) else image

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageSource, (self.opener, self._path)


def _local_file(path: PathLike) -> str:
    name = os.path.expanduser(path)
    if os.path.isdir(name) or not os.path.exists(name):
        fault = "is a folder" if os.path.isdir(name) else "does not exist"
        raise UnreadableImage(
            f"{path}: cannot be read, as it {fault}. Name each local file itself, and no address "
            "or pattern. A folder is for detect."
        )
    return name


def _decode(image: Image.Image, with_alpha: bool) -> np.ndarray:
    """The pixels as OpenCV would decode them from the image's file."""
    if image.mode == "F" or image.mode.startswith("I"):
        pixels = np.array(image)
        # Pillow widens the 16 bits of these formats.
        is_widened = image.mode == "I" and image.format in ("PNG", "PPM")
        return pixels.astype(np.uint16 if is_widened else pixels.dtype.newbyteorder("="))
    if image.mode == "La":
        image = image.convert("LA")
    if image.mode in ("1", "L") or (image.mode == "LA" and not with_alpha):
        return np.array(image.convert("L"))
    if image.mode in ("LA", "PA", "RGBA", "RGBa") or "transparency" in image.info:
        order = cv2.COLOR_RGBA2BGRA if with_alpha else cv2.COLOR_RGBA2BGR
        return cv2.cvtColor(np.asarray(image.convert("RGBA")), order)
    return cv2.cvtColor(np.asarray(image.convert("RGB")), cv2.COLOR_RGB2BGR)


def _orientation(image: Image.Image) -> object:
    """EXIF's, once the image is loaded. ``getexif`` would add XMP's, which files do not get."""
    exif = Image.Exif()
    # A damaged block raises errors of many types, and leaves a file as it is stored too.
    with contextlib.suppress(Exception):
        exif.load(image.info.get("exif") or b"")
        return exif.get(ORIENTATION_TAG)
    return None
