"""Checksums of batches and of a first step, by which a comparison finds where two runs part."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.structures import BaseDataElement
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from mmext.ops.runtime.dispatch import untraced

from .compiled import has_compiled_part
from .overhead import hook_overhead

# Of a batch's large tensors, about this many rows and columns are read.
_GRID = 16


def batch_digest(batch: Any) -> int:
    """A checksum of a batch's labels and of a grid of its pixels. It reads nothing from a GPU."""
    on_host = (tensor for tensor in _tensors(batch) if tensor.is_cpu)
    return _digest(_thinned(_array(tensor)) for tensor in on_host)


@contextmanager
def step_digests(model: nn.Module, *, compiled: bool) -> Iterator[list[dict[str, Any]]]:
    """Yield the lines of ``first_step.jsonl``, which grow while the block runs a training step.

    They are in the order of the work: weights, outputs as they are made, and then gradients. A
    compiled model gives no outputs, since a module hook would enter its graph.
    """
    lines: list[dict[str, Any]] = []
    calls: Counter[tuple[str, str]] = Counter()
    names = {id(module): name for name, module in model.named_modules()}

    @untraced  # A compiled step calls it in its backward pass.
    def add(stage: str, layer: str, value: Any) -> None:
        with hook_overhead(waits_for_gpu=True):
            calls[stage, layer] += 1
            place = {"stage": stage, "layer": layer, "call": calls[stage, layer]}
            lines.append({**place, "digest": _digest(map(_array, _tensors(value)))})

    def after_forward(module: nn.Module, inputs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and id(module) in names:
            add("output", names[id(module)], output)

    with ExitStack() as hooks:
        for layer, module in model.named_modules():
            if own := [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
                add("weights", layer, own)
        for name, weight in model.named_parameters():
            if weight.requires_grad and type(weight) is nn.Parameter:
                hook = partial(add, "gradient", name)
                hooks.callback(weight.register_hook(hook).remove)
        if not compiled and not has_compiled_part(model):
            # A hook on a module itself would turn batch-norm folding off.
            hooks.enter_context(register_module_forward_hook(after_forward))
        yield lines


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        # The others, such as sparse and sharded ones and those inside vmap, have no plain bytes.
        dense = type(value) in (Tensor, nn.Parameter) and torch._C._has_storage(value)
        if dense and not (value.is_nested or value.is_quantized or value.is_meta):
            yield value
    elif isinstance(value, BaseDataElement):
        # Its fields are a set, whose order changes from one process to the next.
        for key in sorted(value.keys()):
            yield from _tensors(getattr(value, key))
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
    elif hasattr(value, "tensor"):  # A box type.
        yield from _tensors(value.tensor)


def _array(tensor: Tensor) -> np.ndarray:
    if tensor.is_floating_point() and tensor.itemsize < 4:  # NumPy lacks most of these types.
        tensor = tensor.detach().view(torch.int16 if tensor.itemsize == 2 else torch.uint8)
    return tensor.numpy(force=True)


def _thinned(array: np.ndarray) -> np.ndarray:
    if array.ndim < 3:
        return array
    rows, columns = array.shape[-2:]
    return array[..., :: rows // _GRID or 1, :: columns // _GRID or 1]


def _digest(arrays: Iterator[np.ndarray]) -> int:
    value = 0
    for array in arrays:
        value = zlib.crc32(array.tobytes(), value)  # In C order, whatever the layout.
    return value
