"""What makes a trial cheap, beyond its small images."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from mmdet.registry import MODELS

from .data import dicts_in

# A head's work on its RoIs or queries does not shrink with the image.
_ROIS = 8
_KEPT = ("num", "max_per_img", "max_per_image", "max_num_grid")
_LEARNED = {"num_queries": 16, "num_dn_queries": 16, "num_proposals": _ROIS}
# How often a shallow model repeats a block. Some differ from their first, or come in pairs.
_REPEATS = {
    **dict.fromkeys(("num_layers", "num_cp", "depths", "num_convs"), 2),
    **dict.fromkeys(("stacked_convs", "num_blocks", "num_modules", "stage_blocks"), 1),
}
# A prime, so that no two filters of a layer are the same.
_DRAWN = 65521


def shorten(cfg):
    """Test one image, and have few RoIs, queries and detections."""
    for node in dicts_in(cfg.test_dataloader):
        # That metric needs every image of the file.
        if "ann_file" in node and "proposal_fast" not in str(cfg.test_evaluator):
            node["indices"] = 1
    for part in dicts_in(cfg.model):
        _cap(part, _LEARNED)
        for node in dicts_in([part.get("train_cfg"), part.get("test_cfg")]):
            _cap(node, dict.fromkeys(_KEPT, _ROIS))
            if "distance_threshold" in node:  # An untrained CornerNet would pair no corners.
                node["distance_threshold"] = float("inf")


def _cap(node, limits):
    for key in limits.keys() & node.keys():
        if isinstance(node[key], list | tuple):
            node[key] = [min(count, limits[key]) for count in node[key]]
        elif node[key] is not None:
            node[key] = min(node[key], limits[key])


@contextmanager
def made_shallow(cfg):
    """Build the model with every kind of block, but few repeats of it."""
    for node in dicts_in(cfg.model):
        _cap(node, _REPEATS)
        if node.get("type") in ("GridHead", "FCNMaskHead"):  # These leave it to their default.
            node.setdefault("num_convs", 1)
    with ExitStack() as stack:
        # A ResNet's config gives only a key of this table.
        for kind in MODELS.module_dict.values():
            if isinstance(table := getattr(kind, "arch_settings", None), dict) and 50 in table:
                single = {depth: (block, (1,) * 4) for depth, (block, _) in table.items()}
                stack.enter_context(mock.patch.dict(table, single))
        yield


@contextmanager
def quick_initialisation():
    """Drawing a model's weights, and logging them, would take as long as its two iterations."""
    draws = {name: _repeating(getattr(torch.Tensor, name)) for name in ("uniform_", "normal_")}
    with (
        mock.patch.multiple(torch.Tensor, **draws),
        mock.patch("mmengine.model.base_module.update_init_info", _nothing),
        mock.patch("mmengine.model.weight_init.update_init_info", _nothing),
    ):
        yield


def _repeating(draw):
    def fill(tensor, *args, **kwargs):
        if not tensor.is_contiguous():
            return draw(tensor, *args, **kwargs)
        first, *rest = tensor.detach().view(-1).split(_DRAWN)
        draw(first, *args, **kwargs)
        for part in rest:
            part.copy_(first[: len(part)])
        return tensor

    return fill


def _nothing(*args, **kwargs):
    pass
