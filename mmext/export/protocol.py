"""From any one-stage detector to its :class:`DensePrediction`, and its ``test_cfg``."""

import dataclasses
from typing import Any

import torch
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from mmext.models.dense_prediction import DensePrediction
from mmext.models.heads.anchors import flatten_levels, map_sizes
from mmext.models.heads.postprocess import Postprocess
from mmext.utils import UserError

GIVE_A_METHOD = (
    "Give the detector or its bbox_head a method predict_dense that returns an "
    "mmext.models.DensePrediction, or run it in torch."
)
# What MMDetection's dense heads take a missing key of `test_cfg` to mean.
_MMDET_DEFAULTS = {"score_thr": 0, "nms_pre": -1, "min_bbox_size": -1}


def two_stage_error(name: str) -> UserError:
    """The refusal of a detector that has a ``roi_head``."""
    return UserError(
        f"Only one-stage detectors can be exported, and {name} has a second stage, its roi_head. "
        "Run it in torch, or train a one-stage detector."
    )


def dense_module(model: Any) -> Any:
    """Find the detector or head that gives the dense prediction, or raise :class:`UserError`."""
    if hasattr(model, "predict_dense"):
        return model
    name, head = type(model).__name__, getattr(model, "bbox_head", None)
    if getattr(model, "roi_head", None) is not None:
        raise two_stage_error(name)
    if hasattr(head, "predict_dense") or (
        hasattr(head, "prior_generator") and hasattr(head, "bbox_coder")
    ):
        return head
    raise UserError(
        f"Cannot export {name}, which has no bbox_head with a prior_generator and a bbox_coder. "
        + GIVE_A_METHOD
    )


def predict_dense(model: Any, inputs: Tensor, img_shape: tuple[int, int]) -> DensePrediction:
    """Run a detector on preprocessed images, whose ``(H, W)`` before padding was ``img_shape``."""
    module = dense_module(model)
    if module is model:
        return model.predict_dense(inputs, img_shape)
    x = model.extract_feat(inputs)
    if hasattr(module, "predict_dense"):
        return module.predict_dense(x, img_shape)
    maps = module(x)
    try:
        return _decode(module, img_shape, *maps)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot decode the outputs of {type(module).__name__} with its prior_generator and "
            f"bbox_coder ({error!r}). {GIVE_A_METHOD}"
        ) from error


def _decode(
    head: Any, img_shape: tuple[int, int], logits: Any, deltas: Any, *more: Any
) -> DensePrediction:
    """Decode as MMDetection's ``BaseDenseHead`` does. ``more`` are angles, then score factors."""
    generator, coder = head.prior_generator, head.bbox_coder
    levels = generator.grid_priors(map_sizes(logits), device=logits[0].device)
    levels = [get_box_tensor(level) for level in levels]
    priors, batch = torch.cat(levels), logits[0].size(0)
    codes = flatten_levels(deltas, deltas[0].size(1) // generator.num_base_priors[0]).flatten(0, 1)
    if hasattr(head, "angle_coder"):
        angles = flatten_levels(more[0], head.angle_coder.encode_size).flatten(0, 1)
        codes = torch.cat([codes, head.angle_coder.decode(angles, keepdim=True)], dim=1)
        more = more[1:]
    boxes = get_box_tensor(coder.decode(priors.repeat(batch, 1), codes, max_shape=img_shape))
    scores = flatten_levels(logits, head.cls_out_channels)
    return DensePrediction(
        boxes.reshape(batch, -1, boxes.size(-1)),
        scores.sigmoid() if head.use_sigmoid_cls else scores.softmax(dim=-1)[..., :-1],
        [level.size(0) for level in levels],
        [stride for stride, _ in generator.strides],
        getattr(coder, "angle_version", "le90"),
        score_factors=flatten_levels(more[0], 1).sigmoid() if more else None,
    )


def require_fitting_shapes(model: Any, dense: Any, batch: int) -> None:
    """Raise :class:`UserError` unless a model's prediction is as :class:`DensePrediction` says."""
    name = type(dense_module(model)).__name__
    if not isinstance(dense, DensePrediction):
        raise UserError(f"{name}.predict_dense returns a {type(dense).__name__}. {GIVE_A_METHOD}")
    rows, factors = (batch, sum(dense.level_sizes)), dense.score_factors
    if (
        dense.boxes.shape not in ((*rows, 4), (*rows, 5))
        or dense.scores.shape[:-1] != rows
        or (factors is not None and factors.shape != (*rows, 1))
        or len(dense.strides) != len(dense.level_sizes)
    ):
        parts = (dense.boxes, dense.scores, factors)
        raise UserError(
            f"{name} gives boxes, scores and any score factors of the shapes "
            f"{[list(part.shape) for part in parts if part is not None]}, which do not fit a batch "
            f"of {batch} with level_sizes={dense.level_sizes} and strides={dense.strides}. "
            + GIVE_A_METHOD
        )


def postprocess_of(model: Any) -> Postprocess:
    """Read the ``test_cfg`` of what gives the dense prediction, with upright or rotated NMS."""
    module = dense_module(model)
    settings = dict(getattr(module, "test_cfg", None) or {})
    if not hasattr(module, "predict_dense"):
        settings = _MMDET_DEFAULTS | settings
    nms = dict(settings.get("nms") or {})
    if (kind := nms.pop("type", "nms")) not in ("nms", "nms_rotated"):
        raise UserError(
            f"An exported file cannot describe test_cfg.nms.type={kind!r}. Set it to 'nms' or "
            "'nms_rotated' with --cfg-options."
        )
    nms.pop("split_thr", None)  # It does not change the result.
    known = {field.name for field in dataclasses.fields(Postprocess)}
    return Postprocess.from_config(
        {key: settings[key] for key in known & {*settings}} | {"nms": nms}
    )
