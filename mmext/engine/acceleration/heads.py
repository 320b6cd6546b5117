"""The measures that spare a stock head work that is zero, never read, or done box by box."""

from collections.abc import Callable
from contextvars import ContextVar
from inspect import signature
from typing import Any

from mmdet.structures.bbox import BaseBoxes
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmext.models.cpu_layers import for_sparse_grad
from mmext.models.module_hooks import has_hooks
from mmext.models.tracing import is_traced

from .layers import convert_in_place
from .measure import Edits, Measure
from .stock import children_named, is_eager_on_cpu, modules_named, stock_name

# The layers of a dense head whose loss reads only the positive anchors, or a sample of all.
_SPARSE_BRANCHES = ("reg_convs", "retina_reg", "rpn_conv", "conv_reg", "atss_reg", "gfl_reg")
_predicting = ContextVar("predicting", default=False)


def _sparse_backward(model: nn.Module, edits: Edits) -> int:
    heads = [module for module in model.modules() if hasattr(module, "loss_by_feat")]
    branches = [branch for head in heads for branch in children_named(head, *_SPARSE_BRANCHES)]
    layers = []
    for branch in branches:
        inside = [] if branch is None else list(branch.modules())
        # A norm that takes statistics over the map spreads the gradient to every cell.
        if not any("Norm" in type(layer).__name__ for layer in inside):
            layers += inside
    return sum(convert_in_place(layer, for_sparse_grad, edits) for layer in layers)


def _skip_unread_scores(model: nn.Module, edits: Edits) -> int:
    detectors = [
        detector
        for detector in modules_named(model, "mmrotate.RefineSingleStageDetector")
        if stock_name(detector.bbox_head_init) == "mmrotate.S2AHead"
    ]
    for detector in detectors:
        edits.wrap(detector, "predict", _predict)
        edits.wrap(detector.bbox_head_init, "forward_single", _regress)
    return len(detectors)


def _predict(detector: Any, predict: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In predicting, S2ANet reads only the shapes of its first head's scores."""
    if is_traced():
        return predict(*args, **kwargs)
    token = _predicting.set(True)
    try:
        return predict(*args, **kwargs)
    finally:
        _predicting.reset(token)


def _regress(head: Any, forward: Callable[..., Any], x: Tensor) -> Any:
    unread = is_eager_on_cpu(x) and _predicting.get() and not head.training
    if not unread or any(map(has_hooks, [head, head.retina_cls, *head.cls_convs.modules()])):
        return forward(x)
    for layer in head.reg_convs:
        x = layer(x)
    deltas = head.retina_reg(x)
    return deltas[:, :0], deltas


def _index_boxes_at_once(model: nn.Module, edits: Edits) -> int:
    heads: list[Any] = [head for head in model.modules() if hasattr(head, "_bbox_post_process")]
    heads = [head for head in heads if not stock_name(head).startswith("mmext.")]
    # YOLACT's method of that name takes bare tensors.
    heads = [head for head in heads if "results" in signature(head._bbox_post_process).parameters]
    for head in heads:
        edits.wrap(head, "_bbox_post_process", _post_process)
    return len(heads)


def _post_process(head: Any, process: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
    boxes = results.get("bboxes") if type(results) is InstanceData else None
    if not (isinstance(boxes, BaseBoxes) and is_eager_on_cpu(boxes.tensor)):
        return process(results, *args, **kwargs)
    kept = process(_as(_BoxInstances, results), *args, **kwargs)
    return _as(InstanceData, kept) if isinstance(kept, _BoxInstances) else kept


class _BoxInstances(InstanceData):
    """``InstanceData`` takes a box type for a list, and so picks its rows one by one in Python."""

    def __getitem__(self, item: Any) -> Any:
        boxes = self.get("bboxes")
        if not (isinstance(item, Tensor) and isinstance(boxes, BaseBoxes)):
            return super().__getitem__(item)
        plain = _as(InstanceData, self)
        plain.bboxes = boxes.tensor
        picked = _as(_BoxInstances, plain[item])
        picked.bboxes = type(boxes)(picked.bboxes, clone=False)
        return picked


def _as(kind: type[InstanceData], instances: InstanceData) -> Any:
    return kind(metainfo=instances.metainfo, **dict(instances.items()))


HEAD_MEASURES = (
    Measure("sparse_backward", _sparse_backward),
    Measure("unread_scores", _skip_unread_scores),
    Measure("box_indexing", _index_boxes_at_once),
)
