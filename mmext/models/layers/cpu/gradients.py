"""A convolution's gradients by one of the methods, with torch's where that is as fast."""

from collections.abc import Sequence

from torch import Tensor

from mmext.ops.kernels import layers
from mmext.ops.runtime.tensors import CHANNELS_LAST, new_map
from mmext.ops.spec import Outputs
from mmext.ops.specs import convolution
from mmext.ops.specs.convolution import Geometry


def scaled(weight: Tensor, scale: Tensor | None) -> Tensor:
    return weight if scale is None else weight * scale.view(-1, 1, 1, 1)


def gradients(
    method: str,
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    geometry: Geometry,
    wanted: Sequence[bool],
    scale: Tensor | None = None,
) -> Outputs:
    """The gradients of the input, of ``scaled(weight, scale)`` and of a bias, or empty tensors."""
    stride, padding = geometry[0][0], geometry[1][0]
    of_input = of_weight = of_bias = grad.new_empty(0)
    if wanted[0] and stride == 1:
        of_input = layers.convolution_backward_input(grad, weight, method, padding, scale)
    elif wanted[0] and weight.size(2) == 1:
        of_input = new_map(input, input.shape, CHANNELS_LAST).zero_()
        read = layers.convolution_backward_input(grad, weight, method, 0, scale)
        of_input[:, :, ::stride, ::stride] = read
    elif wanted[0]:
        only = [True, False, False]
        of_input = convolution.gradients(grad, input, scaled(weight, scale), geometry, only)[0]
    if wanted[1]:
        of_weight = layers.convolution_backward_weight(grad, input, weight, method, stride, padding)
    if wanted[2]:
        of_bias = layers.relu_backward(grad, None)[1]
    return of_input, of_weight, of_bias
