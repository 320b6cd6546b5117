"""Pooling over the rotations that an oriented response convolution gives."""

from torch import Tensor, nn

from mmext.registry import MODELS


@MODELS.register_module()
class RotationInvariantPooling(nn.Module):
    """Keep each filter's strongest rotation: ``[B, C, H, W]`` to ``[B, C / nOrientation, H, W]``.

    The gradient goes to the first of equal maxima. The result keeps the input's memory layout.
    The arguments have MMRotate's names.

    Args:
        nInputPlane: C, if it is to be checked.
        nOrientation: The rotations of the ``ORConv2d`` before this layer.
    """

    def __init__(self, nInputPlane: int | None = None, nOrientation: int = 8) -> None:
        super().__init__()
        if nOrientation < 1 or (nInputPlane is not None and nInputPlane % nOrientation):
            raise ValueError(
                f"RotationInvariantPooling: nOrientation must be positive and divide nInputPlane, "
                f"got {nOrientation} and {nInputPlane}."
            )
        self.nInputPlane = nInputPlane
        self.nOrientation = nOrientation

    def forward(self, x: Tensor) -> Tensor:
        """Take the maximum over each filter's rotations.

        Args:
            x: ``[B, C, H, W]``.

        Returns:
            ``[B, C / nOrientation, H, W]``.
        """
        group = self.nOrientation
        if x.dim() != 4 or x.size(1) % group or self.nInputPlane not in (None, x.size(1)):
            channels = self.nInputPlane or f"a multiple of {group}"
            raise ValueError(
                f"RotationInvariantPooling: x must be [B, {channels}, H, W], got {list(x.shape)}."
            )
        if x.stride(1) == 1:
            pooled = x.permute(0, 2, 3, 1).unflatten(3, (x.size(1) // group, group)).max(dim=4)
            return pooled.values.permute(0, 3, 1, 2)
        return x.unflatten(1, (x.size(1) // group, group)).max(dim=2).values

    def extra_repr(self) -> str:
        return f"nInputPlane={self.nInputPlane}, nOrientation={self.nOrientation}"
