"""OBBNet, the light one-stage detector that ``mmext check-data --write-config`` starts users on."""

from mmdet.models.detectors import SingleStageDetector
from mmengine import ConfigDict

from mmext.registry import MODELS

from .base import BaseOrientedDetector


@MODELS.register_module()
class OBBNet(BaseOrientedDetector, SingleStageDetector):
    """MMDetection's one-stage detector for an :class:`OBBHead`, with faster layers on a CPU.

    However it is loaded, it refuses a checkpoint that has little in common with it.

    Args:
        backbone: Config of the backbone.
        neck: Config of the neck, if any.
        bbox_head: Config of an ``OBBHead``.
        train_cfg: The head's ``train_cfg``.
        test_cfg: The head's ``test_cfg``.
        data_preprocessor: Config of the data preprocessor.
        init_cfg: MMEngine's initialisation config.
        winograd: Whether a CPU takes channels-last maps through mmext's layer kernels, of which
            Winograd's method is the chief. By default it does where they are known to be faster.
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
        self._finish_building(winograd)
