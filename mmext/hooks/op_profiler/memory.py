"""Where a step's memory goes, and what to say when it runs out."""

import itertools
import mmap
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ..base.optimizers import each_wrapper
from ..nan.batches import image_files, object_count

_STATM = Path("/proc/self/statm")
_SAMPLE_SECONDS = 2e-3

# Storages, which these references do not keep alive, each with a layer and its bytes.
Storages = dict[StorageWeakRef, tuple[str, int]]


class StepMemory:
    """The memory of one step. A storage that several layers use counts once, for the first.

    Attributes:
        kept: By layer, the bytes kept for the backward pass, without weights and buffers.
        outputs: What the layers returned.
        peak: The most bytes in use.
        resident: The bytes in use afterwards.
        failed_in: The innermost layer in which memory ran out.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.kept: Counter[str] = Counter()
        self.outputs: Storages = {}
        self.peak = self.resident = 0
        self.failed_in: str | None = None
        self._model, self._device = model, device
        self._saved: Storages = {}
        self._weights: Storages = {}
        for weight in itertools.chain(model.parameters(), model.buffers()):
            note(self._weights, weight, "")
        self._next_sample = float("-inf")
        self._high_water = _high_water()

    def note_kept(self, tensor: Tensor, layer: str) -> None:
        note(self._saved, tensor, layer)

    def note_output(self, tensor: Tensor, layer: str) -> None:
        note(self.outputs, tensor, layer)

    def note_failure(self, error: Exception, layer: str) -> None:
        if self.failed_in is None and is_out_of_memory(error):
            self.failed_in = layer

    def count_kept(self, *, freed_too: bool = False) -> None:
        """Call this as a backward pass begins. What was saved for a dropped graph is gone then."""
        saved, self._saved = self._saved, {}
        for storage, (layer, size) in saved.items():
            if storage not in self._weights and (freed_too or not storage.expired()):
                self.kept[layer] += size

    def sample(self, seconds: float) -> None:
        if self._device.type != "cuda" and seconds >= self._next_sample:
            self._next_sample = seconds + _SAMPLE_SECONDS
            self.peak = max(self.peak, _resident())

    def finish(self) -> None:
        if self._device.type == "cuda":
            # MMEngine's logger resets this peak at each line, and would be misled by another reset.
            self.peak = torch.cuda.max_memory_allocated(self._device)
            self.resident = torch.cuda.memory_allocated(self._device)
            return
        self.resident, high_water = _resident(), _high_water()
        self.peak = max(self.peak, self.resident, high_water * (high_water > self._high_water))

    def record(self, optim_wrapper: Any) -> dict[str, Any]:
        """The line of ``memory_profile.jsonl``. Outside training, ``optim_wrapper`` is ``None``."""
        wrappers = [] if optim_wrapper is None else each_wrapper(optim_wrapper)
        states = [state for one in wrappers for state in one.optimizer.state.values()]
        trained = [weight for weight in self._model.parameters() if weight.requires_grad]
        return {
            "peak_bytes": self.peak,
            "resident_bytes": self.resident,
            "saved_bytes": self.kept.total(),
            "weight_bytes": sum(size for _, size in self._weights.values()),
            "gradient_bytes": _bytes(trained) if wrappers else 0,
            "optimizer_bytes": _bytes(value for state in states for value in state.values()),
            "device": str(self._device),
        }


def note(storages: Storages, tensor: Tensor, layer: str) -> None:
    """Add a tensor's storage, unless it is there."""
    # Sparse tensors, those inside vmap and a lazy module's have none to show.
    if torch._C._has_storage(tensor) and not nn.parameter.is_lazy(tensor):
        storage = tensor.untyped_storage()
        storages.setdefault(StorageWeakRef(storage), (layer, storage.nbytes()))


def describe(record: Mapping[str, Any]) -> str:
    """A line of ``memory_profile.jsonl`` in words."""
    whose = "allocated on" if record["device"].startswith("cuda") else "in this process on"
    return (
        f"Memory peaks at {mib(record['peak_bytes'])} {whose} {record['device']}: "
        f"{mib(record['saved_bytes'])} kept for the backward pass, "
        f"{mib(record['weight_bytes'])} of weights, {mib(record['gradient_bytes'])} of gradients "
        f"and {mib(record['optimizer_bytes'])} of optimiser state."
    )


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator, cuDNN and cuBLAS raise a plain RuntimeError.
    signs = ("DefaultCPUAllocator", "out of memory", "ALLOC_FAILED", "std::bad_alloc")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def out_of_memory(
    when: str, layer: str | None, kept: Counter[str], kept_when: str, batch: Any
) -> tuple[str, dict[str, Any]]:
    """The message and the fields of the event. ``kept`` was counted at ``kept_when``."""
    images, objects, largest = image_files(batch), object_count(batch), kept.most_common(5)
    words = [f"Memory ran out at {when}" + (f", in {layer}." if layer else ".")]
    if largest:
        parts: Counter[str] = Counter()
        for name, size in kept.items():
            parts[name.partition(".")[0]] += size
        words.append(
            f"At {kept_when}, {mib(kept.total())} were kept for the backward pass: "
            f"{_listed(parts.most_common(3))}. The largest layers: {_listed(largest)}."
        )
    if objects is not None:
        words.append(f"The batch has {objects} objects.")
    if images:
        words.append(f"Its images: {', '.join(images)}.")
    words.append("Try a smaller batch or image, --amp, or checkpointing of the largest part.")
    fields = {"layer": layer, "layers": dict(largest), "images": images, "objects": objects}
    return " ".join(words), fields


def mib(size: float) -> str:
    return f"{size / 2**20:.1f} MiB"


def _listed(sizes: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{name or 'the model itself'} {mib(size)}" for name, size in sizes)


def _bytes(values: Iterable[Any]) -> int:
    return sum(v.numel() * v.element_size() for v in values if isinstance(v, Tensor))


def _resident() -> int:
    """0 on a system that has no such file."""
    return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE if _STATM.exists() else 0


def _high_water() -> int:
    if not _STATM.exists():
        return 0
    import resource  # Windows lacks it.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
