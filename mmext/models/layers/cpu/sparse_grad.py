"""The backward pass of a 3x3 convolution, over only the cells that have a gradient."""

import torch
from torch import Tensor

# With a greater share of the cells, a pass over all is as fast.
_GREATEST_SHARE = 0.25
# Bounds the gathered inputs to 8 MB.
_BLOCK_ELEMENTS = 2**21


def nonzero_cells(grad: Tensor) -> Tensor | None:
    """Give the ``[P, 3]`` (image, y, x) at which a map is not all zero, unless they are many."""
    cells = grad.abs().sum(dim=1).nonzero()
    return cells if len(cells) <= _GREATEST_SHARE * grad[:, 0].numel() else None


def sparse_backward(
    cells: Tensor, grad: Tensor, input: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Give the gradients of input, weight and bias from these cells. Stride and padding are 1."""
    images, channels, height, width = input.shape
    image, y, x = cells.unbind(1)
    cell_grads = grad[image, :, y, x]
    steps = torch.arange(-1, 2, device=cells.device)
    rows, columns = y[:, None, None] + steps[:, None], x[:, None, None] + steps
    outside = ((rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)).flatten(1)
    taps = ((image[:, None, None] * height + rows) * width + columns).flatten(1)
    taps.masked_fill_(outside, 0)

    pixels = input.permute(0, 2, 3, 1).reshape(-1, channels)
    matrix = weight.permute(0, 2, 3, 1).flatten(1)
    grad_pixels, grad_matrix = pixels.new_zeros(pixels.shape), matrix.new_zeros(matrix.shape)
    step = max(_BLOCK_ELEMENTS // matrix.size(1), 1)
    for start in range(0, len(cells), step):
        block = slice(start, start + step)
        places, padding = taps[block].flatten(), outside[block].flatten().nonzero().squeeze(1)
        patches = pixels.index_select(0, places).index_fill_(0, padding, 0)
        grad_matrix.addmm_(cell_grads[block].T, patches.view(-1, matrix.size(1)))
        grad_patches = (cell_grads[block] @ matrix).view(-1, channels)
        grad_pixels.index_add_(0, places, grad_patches.index_fill_(0, padding, 0))
    grad_input = grad_pixels.view(images, height, width, channels).permute(0, 3, 1, 2)
    return (
        grad_input.contiguous() if input.is_contiguous() else grad_input,
        grad_matrix.view(-1, 3, 3, channels).permute(0, 3, 1, 2),
        cell_grads.sum(dim=0),
    )
