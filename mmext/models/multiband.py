"""Images of more than three bands: normalising them, and widening a pretrained first layer."""

from collections.abc import MutableMapping, Sequence
from typing import Any

import torch
from mmdet.models import DetDataPreprocessor
from mmengine.logging import print_log
from torch import Tensor, nn

from mmext.registry import MODELS
from mmext.utils import UserError
from mmext.utils.arguments import Arguments, are_numbers


@MODELS.register_module()
class MultibandDataPreprocessor(DetDataPreprocessor):
    """MMDetection's ``DetDataPreprocessor`` for three channels or more.

    That one takes three means at most, and its ``bgr_to_rgb`` drops any further channel.

    Args:
        mean: A value for each channel. With ``bgr_to_rgb``, in the order of ``LoadImage``'s bands.
        std: Likewise.
        bgr_to_rgb: Swap the first and the third channel, and leave the rest in place.
        **kwargs: The other arguments of ``DetDataPreprocessor``, such as ``pad_size_divisor``.

    Example:
        >>> preprocessor = MultibandDataPreprocessor([0, 0, 0, 4], [1, 1, 1, 2], bgr_to_rgb=True)
        >>> pixel = torch.tensor([10, 20, 30, 40]).view(4, 1, 1)
        >>> preprocessor({"inputs": [pixel]})["inputs"].flatten().tolist()
        [30.0, 20.0, 10.0, 18.0]
    """

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], bgr_to_rgb: bool = False, **kwargs: Any
    ) -> None:
        if not (are_numbers(mean) and len(mean) >= 3):
            raise Arguments(self).error("mean", "a number for each of three or more bands", mean)
        if not (are_numbers(std) and len(std) == len(mean) and min(std) > 0):
            raise Arguments(self).error("std", f"{len(mean)} positive numbers, as mean has", std)
        super().__init__(mean=[0.0], std=[1.0], rgb_to_bgr=False, **kwargs)
        self.mean, self.std = (torch.tensor(one).float().view(-1, 1, 1) for one in (mean, std))
        self._bgr_to_rgb = bgr_to_rgb

    def forward(self, data: dict, training: bool = False) -> dict:
        """Normalise, pad and stack a batch.

        Args:
            data: Its ``inputs`` are ``[C, H, W]`` images, or one ``[B, C, H, W]`` tensor.
            training: Whether batch augmentations apply.

        Returns:
            A dict with float ``inputs`` of ``[B, C, H', W']``, and the ``data_samples``.
        """
        inputs = data["inputs"]
        stacked = isinstance(inputs, Tensor)
        inputs = self._ordered(inputs) if stacked else [self._ordered(image) for image in inputs]
        return super().forward({**data, "inputs": inputs}, training)

    def _ordered(self, images: Tensor) -> Tensor:
        if (channels := images.shape[-3]) != len(self.mean):
            raise UserError(
                f"An image has {channels} channels, but model.data_preprocessor.mean has "
                f"{len(self.mean)} values. Give each mmext.LoadImage as many bands, and use no "
                "step that drops some."
            )
        return swap_first_and_third(images) if self._bgr_to_rgb else images


def swap_first_and_third(images: Tensor) -> Tensor:
    """Turn ``[..., C, H, W]`` BGR into RGB, or back. Further channels stay in place."""
    first, second, third, *rest = images.split(1, dim=-3)
    return torch.cat([third, second, first, *rest], dim=-3)


def widen_first_layer(
    module: nn.Module, weights: MutableMapping[str, Tensor], prefix: str = ""
) -> None:
    """Fit the RGB filters in ``weights`` to a module whose first convolution takes more channels.

    Each further channel gets the mean of the three filters, and all are scaled by 3 / C. So an
    image with the same values in all channels gives the features that it gave before.
    """
    convs = ((name, one) for name, one in module.named_modules() if isinstance(one, nn.Conv2d))
    name, conv = next(convs, ("", None))
    key = prefix + f"{name}.weight".lstrip(".")
    if conv is None or key not in weights:
        return
    filters, (count, channels, *size) = weights[key], conv.weight.shape
    if channels > 3 and filters.shape == (count, 3, *size):
        further = filters.mean(dim=1, keepdim=True).expand(-1, channels - 3, -1, -1)
        weights[key] = torch.cat([filters, further], dim=1) * (3 / channels)
        print_log(f"The pretrained {key} is widened from 3 to {channels} channels.", "current")
