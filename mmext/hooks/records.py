"""The JSON Lines files that the hooks write to a run's log folder."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from mmext.ops.runtime.observers import OpCall, device_of

RECORD_VERSION = 1


class Site(NamedTuple):
    """The fields that say which call a record is about."""

    op: str
    direction: str
    layer: str | None
    shapes: tuple[tuple[int, ...], ...]
    dtype: str | None
    device: str

    @property
    def label(self) -> str:
        """As in ``roi_align backward in roi_head.bbox_roi_extractor``."""
        return f"{self.op} {self.direction}" + (f" in {self.layer}" if self.layer else "")

    @classmethod
    def of(cls, call: OpCall, layer: str | None) -> "Site":
        inputs = [arg for arg in call.args if isinstance(arg, Tensor)]
        tensors = [*inputs, *call.outputs]
        typical = next((t for t in tensors if t.is_floating_point()), next(iter(tensors), None))
        return cls(
            call.spec.name,
            call.spec.direction,
            layer,
            tuple(tuple(tensor.shape) for tensor in inputs),
            None if typical is None else str(typical.dtype).removeprefix("torch."),
            str(device_of(call.args)),
        )


def append_records(folder: str, name: str, rank: int, records: Iterable[Mapping[str, Any]]) -> None:
    """Add lines to ``<name>.jsonl``, or to ``<name>.rank<N>.jsonl`` for a rank above 0.

    JSON has no NaN or infinity, so those become ``null``. The file is closed again at once: a run
    that is killed keeps its records.
    """
    text = "".join(_line({"version": RECORD_VERSION, "rank": rank, **r}) for r in records)
    if text:
        path = Path(folder, f"{name}.rank{rank}.jsonl" if rank else f"{name}.jsonl")
        with path.open("a", encoding="utf-8") as file:
            file.write(text)


def _line(record: dict[str, Any]) -> str:
    for key, value in record.items():
        if isinstance(value, float) and not math.isfinite(value):
            record[key] = None
    return json.dumps(record, allow_nan=False, separators=(",", ":")) + "\n"
