"""MMDetection's ResNet, with frozen batch norms folded into their convolutions.

MMEngine's ``efficient_conv_bn_eval`` will not do: it replaces ``forward`` by a ``torch.fx`` trace
in ``Runner.train`` alone, folds on every device and map size, and skips the folded layers' hooks.
"""

from collections.abc import Iterable
from typing import Any

from mmdet.models.backbones import resnet
from torch import Tensor, nn

from mmext.registry import MODELS

from ..layers.cpu.fused import conv_norm_act
from ..module_hooks import has_hooks
from ..multiband import widen_first_layer


@MODELS.register_module()
class ResNet(resnet.ResNet):
    """MMDetection's ``ResNet``, with the same arguments, tensors and results, up to rounding.

    A batch norm that uses its stored statistics, as in inference or with ``norm_eval``, is an
    affine map. On the CPU it is applied to the convolution's weight, or within mmext's kernel,
    which spares a pass over the features and a copy of them for the backward pass. Its own
    parameters still get their gradients.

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
        return super().make_res_layer(block=FUSED_BLOCKS.get(block, block), **kwargs)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Extract features.

        Args:
            x: ``[B, C, H, W]`` images.

        Returns:
            The ``[B, C', H', W']`` output of each stage in ``out_indices``.
        """
        x = self.stem(x) if self.deep_stem else conv_norm_act(self.conv1, self.norm1, self.relu, x)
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


FUSED_BLOCKS: dict[type, type] = {resnet.BasicBlock: _BasicBlock, resnet.Bottleneck: _Bottleneck}


def _residual(block: Any, pairs: Iterable[tuple[nn.Module, nn.Module]], x: Tensor) -> Tensor:
    *hidden, last = pairs
    out, shortcut = x, block.downsample
    for conv, norm in hidden:
        out = conv_norm_act(conv, norm, block.relu, out)
    if isinstance(shortcut, nn.Sequential) and len(shortcut) == 2 and not has_hooks(shortcut):
        x = conv_norm_act(shortcut[0], shortcut[1], None, x)
    elif shortcut is not None:
        x = shortcut(x)
    return conv_norm_act(*last, block.relu, out, x)
