"""Checking the strides of any detector's heads, on an item of its data."""

import copy
from collections.abc import Mapping
from typing import Any

from mmengine.dataset import pseudo_collate

from mmext.engine.eval_context import inference
from mmext.models.heads.strides import find_wrong_strides, head_strides


def diagnose_strides(model: Any, item: Mapping[str, Any]) -> str | None:
    """A diagnosis if a head lays its anchors or points out of step with the maps of ``item``."""
    if not head_strides(model) or not hasattr(model, "extract_feat"):
        return None
    with inference(model):
        images = model.data_preprocessor(pseudo_collate([copy.deepcopy(item)]), False)["inputs"]
        maps = type(model).extract_feat(model, images)
    return find_wrong_strides(model, images, maps)
