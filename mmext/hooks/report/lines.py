"""Reading a file of records a line at a time, and telling a valid line from a damaged one."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any, BinaryIO

from mmext.utils import UserError

from ..records import RECORD_VERSION

Record = dict[str, Any]

_NUMBER = (int, float)
_MEASURE = (int, float, NoneType)
_TEXT = (str, NoneType)
_POSITION = {"version": (int,), "iter": (int,), "phase": (str,), "train_iter": (int, NoneType)}
_SITE = {"op": (str,), "direction": (str,), "layer": _TEXT, "dtype": _TEXT}

# The fields that the page reads, by file. Those that may be null may also be absent.
FIELDS: dict[str, dict[str, tuple[type, ...]]] = {
    "step_profile": {
        **dict.fromkeys(["data_ms", "step_ms", "operators_ms", "optimizer_ms"], _NUMBER),
        "torch_ms": (dict, NoneType),
    },
    "op_profile": {
        **_SITE,
        **dict.fromkeys(["calls", "ms", "bytes", "flops", "step_ms"], _NUMBER),
        **dict.fromkeys(["io_efficiency", "compute_efficiency"], _MEASURE),
    },
    "op_accuracy": {
        **_SITE,
        **dict.fromkeys(["diff1", "diff2", "diff3", "error"], _MEASURE),
        "threshold": _NUMBER,
        "passed": (bool,),
    },
    "layer_profile": {
        **dict.fromkeys(["layer", "direction"], (str,)),
        "type": _TEXT,
        **dict.fromkeys(["ms", "step_ms"], _NUMBER),
        **dict.fromkeys(["calls", "bytes", "flops", "saved_bytes"], _MEASURE),
        **dict.fromkeys(["io_efficiency", "compute_efficiency"], _MEASURE),
    },
    "memory_profile": {
        f"{name}_bytes": _MEASURE
        for name in ("peak", "resident", "saved", "weight", "gradient", "optimizer")
    },
    "transform_profile": {
        "transform": (str,),
        **dict.fromkeys(["position", "calls", "ms"], _NUMBER),
    },
    "advice": {**dict.fromkeys(["setting", "config", "reason"], (str,)), "gain": _NUMBER},
    "layer_updates": {
        "layer": (str,),
        **dict.fromkeys(["grad_norm", "weight_norm", "update_ratio"], _MEASURE),
    },
    "model_accuracy": {"metrics": (dict,), **dict.fromkeys(["classes", "sizes"], (dict, NoneType))},
    "settings": dict.fromkeys(["config", "versions", "data"], (dict,)),
    "first_step": {"stage": (str,), "layer": (str,), "call": (int,), "digest": (int,)},
    "losses": {"loss": _MEASURE, "batch": (int,)},
    "validation": {"metrics": (dict,)},
    "events": {
        **dict.fromkeys(["kind", "message"], (str,)),
        **dict.fromkeys(["op", "direction", "layer", "replay", "cause"], _TEXT),
        "images": (list, NoneType),
    },
}
# The fields that map names to numbers.
_TABLES = {
    "step_profile": ("torch_ms", _NUMBER),
    **dict.fromkeys(["model_accuracy", "validation"], ("metrics", _MEASURE)),
}
_BATCH_BYTES = 1 << 15
_NOT_JSON = object()
_decode = json.JSONDecoder(parse_constant=lambda word: None).decode


def record_files(folder: Path, name: str) -> dict[int, Path]:
    """The files of one kind in ``folder``, by rank."""
    pattern = re.compile(rf"{name}(?:\.rank(\d+))?\.jsonl")
    matches = [pattern.fullmatch(path.name) for path in folder.glob(f"{name}*.jsonl")]
    return dict(sorted((int(match[1] or 0), folder / match[0]) for match in matches if match))


def train_iteration(record: Record) -> int:
    """Where a record lies on a chart: its training iteration, or its batch if nothing trained."""
    trained = record.get("train_iter")
    return record["iter"] if trained is None else trained


@dataclass
class Bookmark:
    """How much of a file has been read."""

    lines: int = 0
    bytes: int = 0


def read_lines(path: Path, name: str, notes: list[str], read: Bookmark) -> Iterator[Record]:
    """The valid records after ``read``, in a file of the kind ``name``.

    ``read`` moves on, and ``notes`` gets what was left out.
    """
    schema = _Schema(path, name)
    place = f"{path.absolute().parent.name}/{path.name}"
    damaged, first = 0, ""
    with path.open("rb") as file:
        file.seek(read.bytes)
        for line, value in _decoded(file):
            try:
                record = schema.check(value)
            except ValueError as error:
                if not line.endswith(b"\n"):
                    notes.append(
                        f"The last line of {place} is cut short and was left out: the run was "
                        "killed, or is still writing."
                    )
                    # A live run's next bytes would be the rest of that line.
                    break
                damaged += 1
                first = first or f"line {read.lines + 1:,}: {error}"
            else:
                yield record
            read.lines += 1
            read.bytes += len(line)
    if damaged:
        notes.append(f"Left out {damaged:,} damaged line(s) of {place}. The first is {first}.")


def _decoded(file: BinaryIO) -> Iterator[tuple[bytes, Any]]:
    # Decoding many lines as one array takes about half the time.
    while lines := file.readlines(_BATCH_BYTES):
        values = _value_of(b"[" + b",".join(lines) + b"]")
        if values is _NOT_JSON or len(values) != len(lines):
            values = map(_value_of, lines)
        yield from zip(lines, values, strict=True)


def _value_of(text: bytes) -> Any:
    try:
        return _decode(text.decode())
    except ValueError:
        return _NOT_JSON


class _Schema:
    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        self._fields = {**_POSITION, **FIELDS[name]}
        self._table = _TABLES.get(name)
        # Millions of lines have a few combinations of types, and each is examined only once.
        self._sound: set[tuple[type, ...]] = set()

    def check(self, record: Any) -> Record:
        if record is _NOT_JSON:
            raise ValueError("it is not JSON")
        if not isinstance(record, dict):
            raise ValueError("it is not a JSON object")
        version = record.get("version")
        if isinstance(version, int) and version > RECORD_VERSION:
            raise UserError(
                f"{self._path} has records of version {version}, and this mmext reads version "
                f"{RECORD_VERSION}. Upgrade mmext to the release that wrote them."
            )
        types = (*map(type, map(record.get, self._fields)),)
        if types not in self._sound:
            for (field, allowed), found in zip(self._fields.items(), types, strict=True):
                if found not in allowed:
                    fault = "missing" if found is NoneType else f"of type {found.__name__}"
                    raise ValueError(f"its field {field} is {fault}")
            self._sound.add(types)
        if self._table is not None:
            field, allowed = self._table
            if any(type(value) not in allowed for value in (record.get(field) or {}).values()):
                raise ValueError(f"its field {field} holds something other than numbers")
        return record
