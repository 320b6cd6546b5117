"""Small forms of the one-stage detectors that export, with weights under which results vary."""

import math

import torch
from mmengine.model import revert_sync_batchnorm

from mmext.apis import find_config, load_config
from mmext.engine.checkpoint.class_rows import build_without_downloads
from mmext.engine.config import scope_of
from tests.ecosystem.families import BY_NAME

_FPN = {
    "model.backbone": dict(depth=18, stem_channels=8, base_channels=8, init_cfg=None),
    "model.neck": dict(in_channels=[8, 16, 32, 64], out_channels=32),
    "model.bbox_head": dict(in_channels=32, feat_channels=64, stacked_convs=1, num_classes=3),
}
_CSP = {
    "model.backbone": dict(widen_factor=0.125, init_cfg=None),
    "model.neck": dict(in_channels=[32, 64, 128], out_channels=16),
    "model.bbox_head": dict(in_channels=16, feat_channels=16, num_classes=3),
}
# A shipped config or a stock family, its overrides, and the convention of its file.
FAMILIES = {
    "obbnet/obbnet_tiny_scenes.py": ({}, "le135"),
    "s2anet/s2anet_tiny_scenes.py": ({}, "le135"),
    "ssd/ssd_tiny_scenes.py": ({}, "horizontal"),
    "mmrotate/rotated_rtmdet": (_CSP, "le90"),
    "mmrotate/rotated_retinanet": (_FPN, "le90"),
    "mmrotate/rotated_fcos": (_FPN, "le90"),
    "mmrotate/rotated_atss": (_FPN, "le90"),
    "mmdet/rtmdet": (_CSP, "horizontal"),
    "mmdet/retinanet": (_FPN, "horizontal"),
    "mmdet/fcos": (_FPN, "horizontal"),
    "mmdet/atss": (_FPN, "horizontal"),
}


def config_of(name):
    return BY_NAME[name].path if name in BY_NAME else find_config(name)


def lively_model(cfg):
    """A model whose boxes turn, stretch and leave the image, and whose scores vary."""
    with torch.random.fork_rng(), scope_of(cfg):
        torch.manual_seed(0)
        model = revert_sync_batchnorm(build_without_downloads(cfg.model)).eval()
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.dim() > 1:
                gain = 0.3 if "retina_reg" in name else 1
                tensor.normal_(0, gain / math.sqrt(tensor[0].numel()))
            elif tensor.is_floating_point():
                tensor += 0.2 * torch.rand_like(tensor)
    return model


def small(name, options=None):
    """A family's config and model."""
    default = FAMILIES[name][0] if name in FAMILIES else _FPN
    cfg = load_config(config_of(name), cfg_options={**default, **(options or {})})
    return cfg, lively_model(cfg)
