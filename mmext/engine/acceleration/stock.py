"""Recognising the classes of MMCV, MMDetection and MMRotate, without importing them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mmext.compat.releases import mmcv_is_lite
from mmext.models.tracing import is_traced, is_transformed

from .measure import Edits


def stock_name(instance: object) -> str:
    """A name such as ``'mmrotate.ORConv2d'``. A subclass, which may do anything, has its own."""
    kind = type(instance)
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def modules_named(model: nn.Module, *names: str) -> list[Any]:
    """The modules with one of these :func:`stock_name`."""
    return [module for module in model.modules() if stock_name(module) in names]


def children_named(module: nn.Module, *names: str) -> list[nn.Module | None]:
    """The child under each of these attributes, or None. The module may be TorchScript's."""
    return list(map(dict(module._modules.items()).get, names))


def attributes_named(model: nn.Module, *names: str) -> Iterator[Any]:
    """Likewise, the modules' helpers, such as assigners and coders, alone or in lists."""
    seen = set()
    for module in model.modules():
        for value in list(vars(module).values()):
            for item in value if isinstance(value, list) else [value]:
                if stock_name(item) in names and id(item) not in seen:
                    seen.add(id(item))
                    yield item


def keep_mmcv_contiguous(model: nn.Module, edits: Edits) -> None:
    """A compiled MMCV's kernels misread maps in any other layout, and raise no error.

    A check would miss those that its batch does not reach, as a mask head's without a positive.
    """
    for module in [] if mmcv_is_lite() else model.modules():
        if any(kind.__module__.startswith("mmcv.ops.") for kind in type(module).__mro__):
            edits.wrap(module, "forward", on_contiguous)


def on_contiguous(module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Call ``forward`` with its tensors in torch's default layout."""
    args, kwargs = tree_map_only(Tensor, Tensor.contiguous, (args, kwargs))
    return forward(*args, **kwargs)


def is_eager_on_cpu(tensor: Any) -> bool:
    """Whether a call on this tensor is of the kind that the measures were timed on."""
    return not (is_traced() or is_transformed()) and isinstance(tensor, Tensor) and tensor.is_cpu
