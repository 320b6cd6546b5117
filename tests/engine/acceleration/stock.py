"""Stock models, made narrow, and a batch for them."""

import importlib.util
from pathlib import Path

import pytest
import torch
from mmengine import Config, DefaultScope
from mmengine.structures import InstanceData

from mmext.compat import mend

needs_mmrotate = pytest.mark.skipif(
    importlib.util.find_spec("mmrotate") is None, reason="MMRotate is not installed"
)

_WIDTH = 32
_CHANNELS = ("in_channels", "feat_channels", "out_channels", "fc_out_channels")
_FEW = {"nms_pre": 50, "max_per_img": 20, "score_thr": 0.0, "num": 32}
CONFIGS = {
    "s2anet": "mmrotate/s2anet/s2anet-le135_r50_fpn_1x_dota.py",
    "oriented_rcnn": "mmrotate/oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py",
    "cascade_rcnn": "mmdet/cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py",
}


def _shrink(settings):
    for one in settings if isinstance(settings, list) else [settings]:
        if isinstance(one, dict):
            one.update({key: _WIDTH for key in _CHANNELS if key in one})
            one.update({key: value for key, value in _FEW.items() if key in one})
            _shrink(list(one.values()))
        elif isinstance(one, list):
            _shrink(one)


def stock_model(name):
    mend()
    package, path = CONFIGS[name].split("/", 1)
    folder = Path(importlib.util.find_spec(package).origin).parent / ".mim/configs"
    settings = Config.fromfile(folder / path).model
    _shrink(settings)
    settings.backbone.update(depth=18, stem_channels=16, base_channels=16, init_cfg=None)
    settings.neck.in_channels = [16, 32, 64, 128]
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(package):
        return importlib.import_module(f"{package}.registry").MODELS.build(settings)


def batch_for(name):
    from mmdet.structures import DetDataSample
    from mmrotate.structures import RotatedBoxes

    boxes = RotatedBoxes([[40.0, 50, 44, 21, 0.4], [90, 80, 30, 62, -0.9], [70, 30, 9, 5, 0.1]])
    boxes = boxes if CONFIGS[name].startswith("mmrotate") else boxes.convert_to("hbox")
    samples = [
        DetDataSample(
            gt_instances=InstanceData(bboxes=boxes[:count], labels=torch.arange(count)),
            metainfo={"img_shape": (128, 128), "ori_shape": (128, 128), "scale_factor": (1, 1)},
        )
        for count in (3, 0)
    ]
    pixels = torch.randint(256, (2, 3, 128, 128), generator=torch.Generator().manual_seed(0))
    return {"inputs": list(pixels.byte()), "data_samples": samples}
