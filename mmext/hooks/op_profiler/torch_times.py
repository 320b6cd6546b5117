"""One step under torch.profiler: the time of torch's own operators by kind, and a Chrome trace."""

import functools
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from mmext.ops.runtime.observers import KERNEL_RANGE
from mmext.utils.files import atomic_write

from ..base.overhead import OVERHEAD_RANGE
from ..records import Site
from .step_times import OPTIMIZER_RANGE

# The first pattern that is found in an operator's name gives its kind.
_KINDS = {
    "convolution": r"conv(olution|\dd|_)",
    "matrix product": r"^(addmm|addbmm|baddbmm|b?mm|matmul|linear|einsum)$|attention",
    "normalisation": r"(batch|group|layer|instance|rms)_norm",
    "pooling and resizing": r"pool|upsample|grid_sampler",
    "copy and index": (
        r"copy|clone|contiguous|^(to|cat|stack|reshape|flatten|repeat|flip|roll|tile)$|index"
        r"|gather|scatter|select|slice|nonzero|masked|pad|zero|ones|full|fill|empty"
    ),
    "reduction and sorting": (
        r"^(sum|mean|max|min|amax|amin|argmax|argmin|any|all|prod|std|var|cumsum|topk)$"
        r"|sort|unique|norm"
    ),
}
_COMPILED = ("## Call CompiledFxGraph", "CompiledFunction")
_TIMED_ELSEWHERE = (KERNEL_RANGE, OPTIMIZER_RANGE, OVERHEAD_RANGE)


class TorchTimes:
    """A context that runs torch.profiler. On a GPU it counts kernels, and not their launches."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._on_gpu else [])]
        self._profile = torch.profiler.profile(activities=activities)
        self._profile.acc_events = True  # Spares a warning. torch 2.4 has no such argument.

    def __enter__(self) -> None:
        self._profile.start()

    def __exit__(self, *exception: object) -> None:
        self._profile.stop()

    def by_kind(self) -> dict[str, float]:
        """Milliseconds, without what the observed operators, the optimiser and the hooks ran."""
        events = self._profile.events()
        on_host = (e for e in events if e.device_type == torch.autograd.DeviceType.CPU)
        microseconds: defaultdict[str, float] = defaultdict(float)
        self._add((event for event in on_host if event.cpu_parent is None), microseconds)
        return {kind: round(us / 1e3, 4) for kind, us in microseconds.items() if us > 0}

    def save_trace(self, path: Path, sites: Sequence[Site]) -> None:
        """Write the step as a Chrome trace. ``sites`` are its observed calls, in order."""
        with atomic_write(path) as partial:
            self._profile.export_chrome_trace(str(partial))
            trace = json.loads(partial.read_text("utf-8", "replace"))
            kernels = [e for e in trace["traceEvents"] if e.get("name") == KERNEL_RANGE]
            on_host = [e for e in kernels if e.get("cat") == "user_annotation"]
            on_host.sort(key=lambda event: event["ts"])
            by_id = {_id(event): site for event, site in zip(on_host, sites, strict=False)}
            for event in kernels:  # A GPU's track repeats the host's ranges.
                if site := by_id.get(_id(event)):
                    event["name"] = site.label
                    event["args"].update(site._asdict())
            trace["traceName"] = path.name
            partial.write_text(json.dumps(trace), "utf-8")

    def close(self) -> None:
        """Free the events now. They refer to each other, and full collections are rare."""
        for event in self._profile.events():
            event.cpu_parent = None
        vars(self._profile).clear()  # It holds its own bound methods.

    def _add(self, events: Iterable[Any], microseconds: defaultdict[str, float]) -> None:
        for event in events:
            if event.name.startswith("aten::"):
                total = event.device_time_total if self._on_gpu else event.cpu_time_total
                microseconds[kind_of(event.name)] += total
            elif event.name not in _TIMED_ELSEWHERE:
                if event.name.startswith(_COMPILED):
                    own = (
                        event.self_device_time_total if self._on_gpu else event.self_cpu_time_total
                    )
                    microseconds["compiled code"] += own
                self._add(event.cpu_children, microseconds)


def frames_compiled() -> int:
    """A count that changes whenever torch.compile compiles, in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["frames"]["total"] if utils else 0


@functools.cache
def kind_of(operator: str) -> str:
    """The kind of an operator such as ``aten::conv2d``."""
    name = operator.removeprefix("aten::").strip("_")
    found = (kind for kind, pattern in _KINDS.items() if re.search(pattern, name))
    return next(found, "elementwise and other")


def _id(event: dict[str, Any]) -> Any:
    return event["args"]["External id"]
