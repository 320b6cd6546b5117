"""OBBNet, the light one-stage detector that ``mmext check-data --write-config`` starts users on."""

from typing import Any

from mmdet.models.detectors import SingleStageDetector
from mmengine import ConfigDict
from torch import Tensor

from mmext.registry import MODELS
from mmext.utils.state_dicts import require_related_tensors

from ..heads.strides import warn_of_wrong_strides
from ..host_copies import keep_host_labels
from ..layers.cpu.conv3x3 import speed_up_all
from ..layers.cpu.winograd import is_fast_on_this_cpu


@MODELS.register_module()
class OBBNet(SingleStageDetector):
    """MMDetection's one-stage detector for an :class:`OBBHead`, with faster convolutions on a CPU.

    However it is loaded, it refuses a checkpoint that has little in common with it.

    Args:
        backbone: Config of the backbone.
        neck: Config of the neck, if any.
        bbox_head: Config of an ``OBBHead``.
        train_cfg: The head's ``train_cfg``.
        test_cfg: The head's ``test_cfg``.
        data_preprocessor: Config of the data preprocessor.
        init_cfg: MMEngine's initialisation config.
        winograd: Whether a CPU computes wide 3x3 convolutions of channels-last maps by Winograd's
            method. By default it does where that is known to be faster.
    """

    def __init__(
        self,
        backbone: dict,
        neck: dict | None = None,
        *,
        bbox_head: dict,
        train_cfg: dict | None = None,
        test_cfg: dict | None = None,
        data_preprocessor: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
        winograd: bool | None = None,
    ) -> None:
        head = ConfigDict(bbox_head)  # A copy, since MMDetection writes into it.
        super().__init__(backbone, neck, head, train_cfg, test_cfg, data_preprocessor, init_cfg)
        keep_host_labels(self.data_preprocessor)
        self.winograd = is_fast_on_this_cpu() if winograd is None else winograd
        if self.winograd:
            speed_up_all(self, winograd=True)

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        """Run the backbone and the neck.

        Args:
            batch_inputs: ``[B, C, H, W]`` preprocessed images.

        Returns:
            ``[B, C, H, W]`` for each level.
        """
        x = super().extract_feat(batch_inputs)
        warn_of_wrong_strides(self, batch_inputs, x)
        return x

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        require_related_tensors(self.state_dict(), state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
