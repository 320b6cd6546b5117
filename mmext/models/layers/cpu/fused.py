"""A convolution, its batch norm, a residual and an activation, in as few passes as a call allows.

Nothing is kept between calls: MMEngine's ``EMAHook`` swaps weights without a trace.
"""

from typing import Any

import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mmext.models.module_hooks import has_hooks, is_watching_fused, run_fused
from mmext.models.tracing import is_traced
from mmext.ops.runtime.layouts import is_channels_last

from .batch_norm import normalise
from .conv2d import FastConv2d, Plan, needs_grad, plan_of
from .gradients import scaled
from .methods import is_plain_cpu_call

# Exactly these, since a subclass may compute something else.
CONVS = (nn.Conv2d, FastConv2d)
ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "silu"}


def conv_norm_act(
    conv: Any, norm: Any, act: Any, x: Tensor, residual: Tensor | None = None
) -> Tensor:
    """Give ``act(norm(conv(x)) + residual)``. Any of the three after ``conv`` may be None.

    A layer with a hook is always called.
    """
    # Compilers and exporters do their own fusing. Under torch.fx, x is no tensor.
    if is_traced() or not isinstance(x, Tensor) or type(conv) not in CONVS:
        return _finish(norm, act, conv(x), residual)
    stored = norm is not None and _has_stored_statistics(norm, conv)
    if type(conv) is FastConv2d and (stored or norm is None) and not has_hooks(conv):
        plan = plan_of(conv, x, conv.weight, conv.bias)
        if plan is not None and plan.method:
            return _in_one_kernel(conv, norm, act, x, residual, plan)
    if stored and _worth_folding(conv, x):
        scale, shift = _affine(norm, conv.bias)
        weight = scaled(conv.weight, scale)
        x = run_fused((conv, norm), lambda x: conv._conv_forward(x, weight, shift), x)
        return _finish(None, act, x, residual)
    x = conv(x)
    if type(conv) is FastConv2d and _takes_batch_statistics(norm, x, residual):
        activation = _activation(act, silu=residual is None)
        return _finish(
            None, act if activation == "none" else None, normalise(norm, x, residual, activation)
        )
    return _finish(norm, act, x, residual)


def _finish(norm: Any, act: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    x = x if norm is None else norm(x)
    if residual is not None:
        x += residual
    return x if act is None else act(x)


def _in_one_kernel(
    conv: FastConv2d, norm: Any, act: Any, x: Tensor, residual: Tensor | None, plan: Plan
) -> Tensor:
    scale, shift = (None, conv.bias) if norm is None else _affine(norm, conv.bias)
    if is_watching_fused() or not (residual is None or _fits(residual, conv, x, plan)):

        def convolve(x: Tensor) -> Tensor:
            return conv.fused_forward(x, plan, scale, shift, None, "none")

        x = conv(x) if norm is None else run_fused((conv, norm), convolve, x)
        return _finish(None, act, x, residual)
    # SiLU's gradient needs its input, which the kernel does not write.
    activation = _activation(act, silu=not needs_grad(x, conv.weight, scale, shift, residual))
    x = conv.fused_forward(x, plan, scale, shift, residual, activation)
    return _finish(None, act if activation == "none" else None, x)


def _fits(residual: Tensor, conv: FastConv2d, x: Tensor, plan: Plan) -> bool:
    (stride, _), (padding, _), side = *plan.geometry[:2], conv.kernel_size[0]
    sides = ((size + 2 * padding - side) // stride + 1 for size in x.shape[2:])
    return residual.shape == (len(x), len(conv.weight), *sides) and is_plain_cpu_call(x, residual)


def _activation(act: Any, silu: bool) -> str:
    """The kernels' name for an activation that they may compute in its place, or ``'none'``."""
    name = ACTIVATIONS.get(type(act), "none")
    return "none" if name == "none" or (name == "silu" and not silu) or has_hooks(act) else name


def is_batch_norm(norm: Any) -> bool:
    """MMEngine turns a ``SyncBatchNorm`` into a class of its own, with the same ``forward``."""
    return getattr(type(norm), "forward", None) in (_BatchNorm.forward, nn.SyncBatchNorm.forward)


def _is_whole(norm: Any) -> bool:
    if not is_batch_norm(norm) or has_hooks(norm):
        return False
    return norm.weight is not None and norm.bias is not None and norm.running_var is not None


def _has_stored_statistics(norm: Any, conv: Any) -> bool:
    if norm.training or not _is_whole(norm) or has_hooks(conv):
        return False
    return norm.weight.dtype is conv.weight.dtype and norm.weight.shape == conv.weight.shape[:1]


def _takes_batch_statistics(norm: Any, x: Tensor, residual: Tensor | None) -> bool:
    if not (_is_whole(norm) and norm.training and norm.track_running_stats):
        return False
    if isinstance(norm, nn.SyncBatchNorm) or norm.momentum is None or is_watching_fused():
        return False
    if not is_plain_cpu_call(x, norm.weight, norm.running_var, residual) or x.dim() != 4:
        return False
    fits = x.size(1) == norm.num_features and (residual is None or residual.shape == x.shape)
    return fits and is_channels_last(x)


def _affine(self: Any, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The scale and the shift for a bias and the norm after it, named as in :func:`normalise`."""
    scale = self.weight * (self.running_var + self.eps).rsqrt_()
    mean = self.running_mean if bias is None else self.running_mean - bias
    return scale, torch.addcmul(self.bias, mean, scale, value=-1)


def _worth_folding(conv: Any, x: Tensor) -> bool:
    """Whether to scale the weight for torch's convolution. On a small map it is the larger."""
    # On a GPU the folding's own launches, ten a layer, are likely to cost more than it saves.
    cells = x.numel() // (conv.in_channels * conv.stride[0] * conv.stride[1])
    return x.is_cpu and cells * conv.out_channels > conv.weight.numel()


class FusedConvModule(ConvModule):
    """What a ``ConvModule`` is converted to."""

    def forward(self, x: Tensor, activate: bool = True, norm: bool = True) -> Tensor:
        usual = self.order == ("conv", "norm", "act") and not self.with_explicit_padding
        if not usual or getattr(self, "efficient_conv_bn_eval_forward", None) is not None:
            return super().forward(x, activate, norm)
        layers = self._modules
        act = layers["activate"] if activate and self.with_activation else None
        return conv_norm_act(
            layers["conv"], layers[self.norm_name] if norm and self.with_norm else None, act, x
        )


class FusedSequential(nn.Sequential):
    """What an ``nn.Sequential`` with a convolution and its norm or activation is converted to."""

    def forward(self, input: Any) -> Any:
        layers = list(self)[::-1]
        while layers:
            layer = layers.pop()
            if type(layer) not in CONVS:
                input = layer(input)
                continue
            norm = layers.pop() if layers and is_batch_norm(layers[-1]) else None
            act = layers.pop() if layers and type(layers[-1]) in ACTIVATIONS else None
            input = conv_norm_act(layer, norm, act, input)
        return input
