"""Makes any config of the manual run in a moment, with its structure and its types as they are."""

from contextlib import contextmanager
from unittest.mock import patch

from mmengine.config import Config
from mmengine.runner import Runner

from tests.ecosystem.data import SIDE, dicts_in

_STAGES = [8, 16, 32, 64]
_WIDTH = 16


@contextmanager
def shrunk_configs():
    """Configs are narrowed as they are read, and schedules cut after ``--cfg-options``."""
    read, build = Config.fromfile, Runner.from_cfg.__func__

    def fromfile(path, **options):
        # Laying a config out for the log takes longer than its training here.
        cfg = read(path, **{**options, "format_python_code": False})
        _narrow(cfg.get("model"))
        _feed_less(cfg)
        return cfg

    @classmethod
    def from_cfg(cls, cfg):
        _shorten(cfg)
        return build(cls, cfg)

    with patch.object(Config, "fromfile", fromfile), patch.object(Runner, "from_cfg", from_cfg):
        yield


def _narrow(model):
    if not model or "ResNet" not in model.get("backbone", {}).get("type", ""):
        return
    model.backbone.update(depth=18, stem_channels=8, base_channels=8, init_cfg=None)
    for node in dicts_in([part for name, part in model.items() if name != "backbone"]):
        for key, value in node.items():
            if key.endswith("_channels"):
                is_list = isinstance(value, list | tuple)
                stages = model.backbone.get("out_indices", range(4))
                node[key] = [_STAGES[i] for i in stages] if is_list else min(value, _WIDTH)
            elif key == "num_groups":
                node[key] = 2


def _feed_less(cfg):
    loaders = [cfg[name] for name in cfg if name.endswith("_dataloader") and cfg[name]]
    for loader in loaders:
        loader.update(batch_size=2, num_workers=0)
    for node in dicts_in(loaders):
        for key in ("scale", "img_shape", "crop_size"):
            if isinstance(node.get(key), tuple):
                node[key] = (SIDE, SIDE)


def _shorten(cfg):
    for key in ("max_iters", "max_epochs"):
        if length := (cfg.get("train_cfg") or {}).get(key):
            # A longer run than my_config.py's stays longer, so that resuming it has work to do.
            cfg.train_cfg[key] = min(length, 2)
    # These parts of the hooks take seconds, and have tests of their own.
    for hook in cfg.get("custom_hooks") or ():
        name = hook["type"].removeprefix("mmext.")
        if name in ("OpProfilerHook", "OpAccuracyHook", "ModelAccuracyHook"):
            hook["report"] = False
        if name == "OpProfilerHook":
            hook["torch_interval"] = 0
