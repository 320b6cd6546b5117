"""A wide linear layer as a 1x1 convolution, as in the box head of a two-stage detector."""

from torch import Tensor, nn

from .conv2d import Plan, run
from .methods import is_plain_cpu_call

_POINTWISE = Plan(([1, 1], [0, 0], [1, 1], False, [0, 0], 1), "direct")
# With fewer, the call's own cost outweighs what the kernel saves.
_LEAST_PRODUCTS = 2**25


class FastLinear(nn.Linear):
    """What an ``nn.Linear`` is converted to. Its results differ only by rounding."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not is_plain_cpu_call(input, weight, bias) or input.shape[-1:] != weight.shape[1:]:
            return super().forward(input)
        if input.numel() * len(weight) < _LEAST_PRODUCTS:
            return super().forward(input)
        column = input.reshape(1, -1, 1, weight.size(1)).permute(0, 3, 1, 2)
        output = run(column, weight[:, :, None, None], _POINTWISE, None, bias)
        return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], len(weight))
