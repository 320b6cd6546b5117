"""The steps of MMCV's ``SyncBatchNorm``, composed of torch's operators.

MMCV's Python sums over the ranks between them. Maps are ``[N, C, cells]``, and statistics float32.
"""

from torch import Tensor

from .supply import supplied_if_missing

_BUT_CHANNELS = (0, 2)


@supplied_if_missing
def sync_bn_forward_mean(input: Tensor, mean: Tensor) -> None:
    mean.copy_(input.mean(_BUT_CHANNELS, dtype=mean.dtype))


@supplied_if_missing
def sync_bn_forward_var(input: Tensor, mean: Tensor, var: Tensor) -> None:
    var.copy_((input - mean[:, None]).square().mean(_BUT_CHANNELS))


@supplied_if_missing
def sync_bn_forward_output(
    input: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    norm: Tensor,
    std: Tensor,
    output: Tensor,
    *,
    eps: float,
    momentum: Tensor,
    group_size: int,
) -> None:
    std.copy_((var + eps).sqrt())
    norm.copy_((input - mean[:, None]) / std[:, None])
    output.copy_(bias[:, None].addcmul(norm, weight[:, None]))
    if running_mean is not None and running_var is not None:
        # MMCV takes every rank's batch to be as large as this one.
        count = len(input) * input.shape[2] * group_size
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(var * (count / (count - 1) if count > 1 else 1), momentum)


@supplied_if_missing
def sync_bn_backward_param(
    grad_output: Tensor, norm: Tensor, grad_weight: Tensor, grad_bias: Tensor
) -> None:
    grad_weight.copy_((grad_output * norm).sum(_BUT_CHANNELS))
    grad_bias.copy_(grad_output.sum(_BUT_CHANNELS, dtype=norm.dtype))


@supplied_if_missing
def sync_bn_backward_data(
    grad_output: Tensor,
    weight: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    norm: Tensor,
    std: Tensor,
    grad_input: Tensor,
) -> None:
    through_statistics = grad_bias[:, None].addcmul(norm, grad_weight[:, None])
    count = len(norm) * norm.shape[2]
    grad_input.copy_((grad_output - through_statistics / count) * (weight / std)[:, None])
