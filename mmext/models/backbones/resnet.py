"""MMDetection's ResNet, with frozen batch norms folded into their convolutions.

MMEngine's ``efficient_conv_bn_eval`` will not do: it replaces ``forward`` by a ``torch.fx`` trace
in ``Runner.train`` alone, folds on every device and map size, and skips the folded layers' hooks.
"""

from collections.abc import Iterable
from typing import Any

import torch
from mmdet.models.backbones import resnet
from torch import Tensor, nn

from mmext.registry import MODELS

from ..layers.cpu.conv3x3 import Conv3x3
from ..module_hooks import has_hooks, run_fused
from ..multiband import widen_first_layer
from ..tracing import is_traced

# Exactly these, since a subclass may compute something else.
_CONVS = (nn.Conv2d, Conv3x3)
_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm)


@MODELS.register_module()
class ResNet(resnet.ResNet):
    """MMDetection's ``ResNet``, with the same arguments, tensors and results, up to rounding.

    A batch norm that uses its stored statistics, as in inference or with ``norm_eval``, is an
    affine map. On the CPU it is applied to the convolution's weight, which spares a pass over the
    features and a copy of them for the backward pass. Its own parameters still get their gradients.

    Args:
        *args: Those of MMDetection's ``ResNet``, beginning with ``depth``.
        **kwargs: Likewise.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The released signature, whichever MMDetection is installed.
        super().__init__(*args, **kwargs)

    def init_weights(self) -> None:
        """Initialise by ``init_cfg``. RGB weights are widened for ``in_channels`` above 3."""

        def widen(weights: dict[str, Tensor], prefix: str, *rest: Any) -> None:
            widen_first_layer(self, weights, prefix)

        with self._register_load_state_dict_pre_hook(widen):
            super().init_weights()

    def make_res_layer(self, block: type[nn.Module], **kwargs: Any) -> nn.Module:
        """Build a stage of blocks that fold their batch norms.

        Args:
            block: MMDetection's ``BasicBlock`` or ``Bottleneck``. Any other class is used as it is.
            **kwargs: The other arguments of MMDetection's ``ResLayer``.

        Returns:
            The stage, a ``ResLayer``.
        """
        # Not through arch_settings: MMDetection zeroes the residuals of its own classes only.
        folding = {resnet.BasicBlock: _BasicBlock, resnet.Bottleneck: _Bottleneck}
        return super().make_res_layer(block=folding.get(block, block), **kwargs)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Extract features.

        Args:
            x: ``[B, C, H, W]`` images.

        Returns:
            The ``[B, C', H', W']`` output of each stage in ``out_indices``.
        """
        x = self.stem(x) if self.deep_stem else self.relu(_normed(self.conv1, self.norm1, x))
        x = self.maxpool(x)
        stages = []
        for name in self.res_layers:
            x = getattr(self, name)(x)
            stages.append(x)
        return tuple(stage for index, stage in enumerate(stages) if index in self.out_indices)


class _BasicBlock(resnet.BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        if self.with_cp:
            return super().forward(x)
        return _residual(self, [(self.conv1, self.norm1), (self.conv2, self.norm2)], x)


class _Bottleneck(resnet.Bottleneck):
    def forward(self, x: Tensor) -> Tensor:
        if self.with_cp or self.with_plugins:
            return super().forward(x)
        convs, norms = (self.conv1, self.conv2, self.conv3), (self.norm1, self.norm2, self.norm3)
        return _residual(self, zip(convs, norms, strict=True), x)


def _residual(block: Any, pairs: Iterable[tuple[nn.Module, nn.Module]], x: Tensor) -> Tensor:
    *hidden, last = pairs
    out = x
    for conv, norm in hidden:
        out = block.relu(_normed(conv, norm, out))
    out = _normed(*last, out)
    if block.downsample is not None:
        if len(block.downsample) == 2 and not has_hooks(block.downsample):
            x = _normed(block.downsample[0], block.downsample[1], x)
        else:
            x = block.downsample(x)
    out += x
    return block.relu(out)


def _normed(conv: Any, norm: Any, x: Tensor) -> Tensor:
    """Give ``norm(conv(x))``."""
    if not _worth_folding(conv, norm, x):
        return norm(conv(x))
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    shift = norm.bias - norm.running_mean * scale
    # Never cached: MMEngine's EMAHook swaps weights without changing their version counters.
    weight = conv.weight * scale.view(-1, 1, 1, 1)
    return run_fused((conv, norm), lambda x: conv._conv_forward(x, weight, shift), x)


def _worth_folding(conv: Any, norm: Any, x: Tensor) -> bool:
    # Compilers and exporters do their own folding. Under torch.fx, x is no tensor.
    if is_traced() or not isinstance(x, Tensor):
        return False
    # On a GPU the folding's own launches, ten a layer, are likely to cost more than it saves.
    if not x.is_cpu:
        return False
    if type(conv) not in _CONVS or type(norm) not in _NORMS:
        return False
    if norm.training or not norm.affine or norm.running_var is None or conv.bias is not None:
        return False
    if norm.weight.dtype != conv.weight.dtype or has_hooks(conv) or has_hooks(norm):
        return False
    # On a small map, the weight is the larger tensor.
    cells = x.numel() // (conv.in_channels * conv.stride[0] * conv.stride[1])
    return cells * conv.out_channels > conv.weight.numel()
