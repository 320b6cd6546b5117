"""3x3 convolution with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

A tile of 6x6 input cells and each filter are evaluated at 6x6 points, multiplied there, and turned
into 4x4 output cells. Each step is a matrix product over a strip of tiles, with channels innermost.
Stride and padding are 1. Maps may have any layout, and results are channels-last.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmext.ops.layouts import empty_map

# With infinity as the sixth. Their powers stay small, and so does the rounding.
_POINTS = (0, 1, -1, 0.5, -2)
_OUT, _IN = 4, 6
# Enough for a fast product, and few enough for the strip to stay in cache.
_STRIP_TILES = 128
# Below these the transforms take as long as the products save.
_LEAST_CHANNELS = 256
_LEAST_CELLS_PER_CHANNEL = 4

Strip = tuple[int, int, int]


def suits_this_machine() -> bool:
    """Whether torch's matrix product is known to be as fast as its convolution: MKL's on Intel."""
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return torch.backends.mkl.is_available() and "Intel" in capabilities.get("cpu_name", "")


def pays(input: Tensor, weight: Tensor) -> bool:
    """Whether a convolution is large enough to gain, and its products are in full precision."""
    narrow, wide = sorted(weight.shape[:2])
    if narrow < _LEAST_CHANNELS or input.shape[2:].numel() < _LEAST_CELLS_PER_CHANNEL * wide:
        return False
    if hasattr(torch.backends.mkldnn, "matmul"):
        return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")
    return torch.get_float32_matmul_precision() == "highest"


def convolve(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Give ``conv2d(input, weight, bias, padding=1)``, without a gradient."""
    to_output, from_filter, from_input = _transforms(input.dtype)
    filters, channels = weight.shape[:2]
    spectra = (from_filter @ weight.reshape(-1, 9).T).view(-1, filters, channels).mT
    pixels = input.permute(0, 2, 3, 1)
    output = empty_map(input, (len(input), filters, *input.shape[2:]), channels_last=True)
    for strip in _strips(pixels):
        tiles = _tiles(pixels, strip, margin=1)
        products = (from_input @ tiles).view(_IN**2, -1, channels) @ spectra
        if bias is not None:
            # What lies at the point (1, 1) goes unchanged to all cells of the tile.
            products[_IN + 1] += bias
        _write(to_output @ products.flatten(1), output.permute(0, 2, 3, 1), strip)
    return output


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """Give the gradient of :func:`convolve`'s input from that of its result."""
    return convolve(grad, weight.transpose(0, 1).flip(2, 3), None)


def weight_gradient(grad: Tensor, input: Tensor) -> Tensor:
    """Give the gradient of :func:`convolve`'s weight from that of its result."""
    to_output, from_filter, from_input = _transforms(input.dtype)
    filters, channels = grad.size(1), input.size(1)
    pixels, grads = input.permute(0, 2, 3, 1), grad.permute(0, 2, 3, 1)
    sums = input.new_zeros(_IN**2, filters, channels)
    for strip in _strips(pixels):
        inputs = (from_input @ _tiles(pixels, strip, margin=1)).view(_IN**2, -1, channels)
        outputs = (to_output.T @ _tiles(grads, strip, margin=0)).view(_IN**2, -1, filters)
        sums.baddbmm_(outputs.mT, inputs)
    return (sums.flatten(1).T @ from_filter).view(filters, channels, 3, 3)


@functools.cache
def _matrices() -> tuple[np.ndarray, ...]:
    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    along_an_axis = evaluation(_OUT).T, evaluation(3), np.linalg.inv(evaluation(_IN)).T
    return tuple(np.kron(matrix, matrix) for matrix in along_an_axis)


def _transforms(dtype: torch.dtype) -> list[Tensor]:
    """Give the ``[16, 36]``, ``[36, 9]`` and ``[36, 36]`` maps of outputs, filters and inputs."""
    return [torch.from_numpy(matrix).to(dtype) for matrix in _matrices()]


def _strips(pixels: Tensor) -> Iterator[Strip]:
    """Yield the image, the first row and the number of rows, a multiple of 4, of each strip."""
    images, height, width, _ = pixels.shape
    down, across = -(-height // _OUT), -(-width // _OUT)
    count = max(round(down * across / _STRIP_TILES), 1)
    step = -(-down // count)
    for image in range(images):
        for top in range(0, down, step):
            yield image, top * _OUT, min(step, down - top) * _OUT


def _tiles(pixels: Tensor, strip: Strip, margin: int) -> Tensor:
    """Give a strip's tiles as ``[cells of a tile, tiles * C]``, with zeros off the map."""
    image, top, rows = strip
    height, width = pixels.shape[1:3]
    first, end = top - margin, top + rows + margin
    part = pixels[image, max(first, 0) : end]
    padding = (margin, -width % _OUT + margin, max(-first, 0), max(end - height, 0))
    if any(padding):
        part = torch.nn.functional.pad(part, (0, 0, *padding))
    side = _OUT + 2 * margin
    tiles = part.unfold(0, side, _OUT).unfold(1, side, _OUT)
    return tiles.permute(3, 4, 0, 1, 2).reshape(side**2, -1)


def _write(tiles: Tensor, output: Tensor, strip: Strip) -> None:
    image, top, rows = strip
    part = output[image, top : top + rows]
    cells = tiles.view(_OUT, _OUT, rows // _OUT, -1, part.size(2)).permute(2, 0, 3, 1, 4)
    if cells.numel() == part.numel():
        part.view(cells.shape).copy_(cells)
    else:
        part.copy_(cells.reshape(rows, -1, part.size(2))[: part.size(0), : part.size(1)])
