"""The host's copies of labels that are on a GPU, so that reading them does not wait for it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from mmdet.models import DetDataPreprocessor
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .multiband import MultibandDataPreprocessor
from .task_modules.precision import to_float32

# For a tensor on a device, the version of it that equals a tensor on the host, and that tensor.
_copies = WeakIdKeyDictionary()


def keep_host_labels(preprocessor: nn.Module) -> None:
    """Have a data preprocessor keep, for :func:`on_host`, the labels that it moves to a device."""
    # Another class may change the labels on the way.
    if type(preprocessor) in (DetDataPreprocessor, MultibandDataPreprocessor):
        preprocessor.register_forward_hook(_after_moving)


def on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Give the tensors' values on the CPU. Those that have no copy there share one wait."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    found = [tensor if tensor.is_cpu else _stored_copy(tensor) for tensor in tensors]
    missing = [tensor for tensor, copy in zip(tensors, found, strict=True) if copy is None]
    fetched = iter(_fetch(missing) if missing else ())
    return [next(fetched) if copy is None else copy for copy in found]


def _fetch(tensors: Sequence[Tensor]) -> list[Tensor]:
    joined = torch.cat([to_float32(tensor.detach()).flatten() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    copies = [part.view(t.shape).to(t.dtype) for part, t in zip(parts, tensors, strict=True)]
    for tensor, copy in zip(tensors, copies, strict=True):
        _store_copy(tensor, copy)
    return copies


def _store_copy(tensor: Tensor, copy: Tensor) -> None:
    # A tensor of inference mode has no version, so a change to it would not show.
    if copy.is_cpu and not (tensor.is_cpu or tensor.is_inference()):
        _copies[tensor] = tensor._version, copy


def _stored_copy(tensor: Tensor) -> Tensor | None:
    version, copy = _copies.get(tensor, (None, None))
    return copy if copy is not None and version == tensor._version else None


def _after_moving(preprocessor: Any, args: tuple[Any, ...], result: Mapping[str, Any]) -> None:
    if not args or preprocessor.batch_augments or preprocessor.device.type == "cpu":
        return
    samples = (batch.get("data_samples") or () for batch in (result, args[0]))
    for moved, given in zip(*samples, strict=True):
        for tensor, copy in zip(_labels(moved), _labels(given), strict=True):
            _store_copy(tensor, copy)


def _labels(sample: DetDataSample) -> Iterator[Tensor]:
    for instances in (sample.get("gt_instances"), sample.get("ignored_instances")):
        for name in ("bboxes", "labels"):
            values = None if instances is None else instances.get(name)
            if isinstance(getattr(values, "tensor", values), Tensor):
                yield get_box_tensor(values)
