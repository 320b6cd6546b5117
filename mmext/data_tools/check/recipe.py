"""The model and the schedule of a written config: mmext's own recipe, in three sizes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from mmext.engine.bands import multiband_model

from .config_source import Code, assignment
from .train_settings import TrainSettings


class _Size(NamedTuple):
    depth: int
    channels: int
    stacked_convs: int
    lr: float


SIZES = {
    "small": _Size(18, 64, 1, 2e-3),
    "medium": _Size(34, 96, 2, 1e-3),
    "large": _Size(50, 128, 2, 5e-4),
}
CLASS_COUNT = Code("len(classes)")


@dataclass(frozen=True)
class Recipe:
    """What a config inherits, and how it changes that. This one starts from ``_base_/recipe.py``.

    Attributes:
        size: A key of ``SIZES``.
    """

    size: str = "small"

    # The box type that the model trains on, and the further steps that its labels need.
    box_type = "mmext_rbox"
    label_steps = ()
    # What MMDetection's own types need before their names.
    scope = ""

    @property
    def base(self) -> str:
        """The config's ``_base_``."""
        return "mmext::_base_/recipe.py"

    def text(self, settings: TrainSettings, channels: int) -> str:
        """The source of the model and the schedule, for images of so many channels."""
        model = self._model(settings)
        for name, part in (multiband_model(channels) if channels > 3 else {}).items():
            model[name] = model.get(name, {}) | part
        steps = {"max_iters": settings.iterations, "val_interval": settings.iterations}
        return (
            assignment("model", model)
            + assignment("train_cfg", steps)
            + assignment("optim_wrapper", {"optimizer": {"lr": SIZES[self.size].lr}})
        )

    def loader(self, role: str) -> dict[str, Any]:
        """The settings that a data loader does not inherit, but for its data set."""
        return {}

    def pad_size_divisor(self, settings: TrainSettings) -> int:
        """The stride of the backbone's last stage. The model pads its input to a multiple."""
        return settings.strides[1] if self.size == "small" else 32

    def _model(self, settings: TrainSettings) -> dict[str, Any]:
        size, finest = SIZES[self.size], settings.strides[0]
        coarsest = self.pad_size_divisor(settings)
        stages = 3 if coarsest == 16 else 4
        used = range(finest // 8, stages)
        backbone: dict[str, Any] = {}
        if self.size != "small":
            weights = {"checkpoint": f"hf://timm/resnet{size.depth}.a1_in1k"}
            backbone |= {"depth": size.depth, "init_cfg": weights}
        if stages == 4:
            backbone |= {"num_stages": 4, "strides": (1, 2, 2, 2), "dilations": (1, 1, 1, 1)}
        first = 64 if size.depth < 50 else 256
        return {
            "data_preprocessor": {"pad_size_divisor": coarsest},
            "backbone": {**backbone, "out_indices": tuple(used)},
            "neck": {"in_channels": [first << n for n in used], "out_channels": size.channels},
            "bbox_head": {
                "num_classes": CLASS_COUNT,
                "in_channels": size.channels,
                "stacked_convs": size.stacked_convs,
                "strides": [4 << n for n in used],
            },
            "train_cfg": {"assigner": {"min_size": 2.5 * finest}},
            "test_cfg": {
                "nms_pre": max(3 * settings.detections, 1000),
                "nms": {"iou_threshold": settings.nms},
                "max_per_img": settings.detections,
            },
        }
