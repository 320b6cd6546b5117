"""A feature pyramid with its 3x3 convolutions inside the top-down path."""

from collections.abc import Sequence

from mmcv.cnn import ConvModule
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn import functional as F

from mmext.registry import MODELS
from mmext.utils import UserError
from mmext.utils.arguments import Arguments

_BATCH_NORM = {"type": "BN"}


@MODELS.register_module()
class TopDownNeck(BaseModule):
    """Mixes each level with the one above it, from the coarsest to the finest.

    MMDetection's ``FPN`` passes plain sums down, and convolves each output apart. Here every
    convolution also serves the finer levels, so they get depth at a coarse level's price.

    Args:
        in_channels: Channels of each input level, the finest first.
        out_channels: Channels of each output level.
        num_outs: How many levels it gives, from the finest. By default all.
        norm_cfg: The normalisation after each convolution.
        init_cfg: MMEngine's initialisation config.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int,
        num_outs: int | None = None,
        norm_cfg: dict | None = _BATCH_NORM,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        levels = len(in_channels)
        self.num_outs = Arguments(self).integer(
            "num_outs", levels if num_outs is None else num_outs, 1, levels
        )
        self.lateral_convs = nn.ModuleList(
            ConvModule(channels, out_channels, 1, norm_cfg=norm_cfg) for channels in in_channels
        )
        self.mix_convs = nn.ModuleList(
            ConvModule(out_channels, out_channels, 3, padding=1, norm_cfg=norm_cfg)
            for _ in in_channels
        )

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Mix the levels.

        Args:
            inputs: ``[B, C, H, W]`` for each level, the finest first.

        Returns:
            ``[B, out_channels, H, W]`` for each of the ``num_outs`` finest levels.
        """
        given, wanted = [x.size(1) for x in inputs], [c.in_channels for c in self.lateral_convs]
        if given != wanted:
            raise UserError(
                f"TopDownNeck has in_channels={wanted}, but the backbone gives {given}. Set "
                "model.neck.in_channels to that."
            )
        outputs: list[Tensor] = []
        for level in reversed(range(len(inputs))):
            x = self.lateral_convs[level](inputs[level])
            if outputs:
                x = x + F.interpolate(outputs[0], x.shape[2:])
            outputs.insert(0, self.mix_convs[level](x))
        return tuple(outputs[: self.num_outs])
