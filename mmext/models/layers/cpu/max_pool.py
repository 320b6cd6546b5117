"""Max pooling without the indices that only a backward pass needs."""

from torch import Tensor, nn

from mmext.ops.runtime import observers
from mmext.ops.runtime.layouts import is_channels_last

from . import specs
from .conv2d import needs_grad
from .methods import is_plain_cpu_call, same_on_both_axes


class FastMaxPool2d(nn.MaxPool2d):
    """What an ``nn.MaxPool2d`` is converted to. Its results are the same."""

    def forward(self, input: Tensor) -> Tensor:
        if is_plain_cpu_call(input) and input.dim() == 4 and not needs_grad(input):
            window = _window_of(self, input)
            if window is not None and is_channels_last(input):
                return observers.call(specs.MAX_POOL, (input, *window))
        return super().forward(input)


def _window_of(pool: nn.MaxPool2d, input: Tensor) -> tuple[int, int, int] | None:
    side, stride, padding = map(same_on_both_axes, (pool.kernel_size, pool.stride, pool.padding))
    if not side or not stride or padding is None or pool.ceil_mode or pool.return_indices:
        return None
    fits = 2 * padding <= side <= min(input.shape[2:]) + 2 * padding
    return (side, stride, padding) if fits and same_on_both_axes(pool.dilation) == 1 else None
