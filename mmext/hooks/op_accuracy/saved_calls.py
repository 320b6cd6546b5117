"""Files that hold one operator call, for ``mmext replay``.

A file is a safetensors file, so reading it runs no code. Its metadata has a JSON object under
``mmext_call``. Each tensor is stored as the run of memory that it spans, with its shape and
strides, since a fault may show in one layout only.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mmext.ops.spec import Args, Outputs
from mmext.utils import UserError
from mmext.utils.devices import usable_device
from mmext.utils.files import atomic_write

CALL_VERSION = 1
_KEY = "mmext_call"
# Strides let a few stored numbers claim any shape.
_MOST_ELEMENTS = 1 << 32


@dataclass
class SavedCall:
    """A call, and what the kernel gave.

    Attributes:
        place: Where and when it ran, in words.
        device: Where it ran.
        threshold: The error that the user allowed, or ``None`` for the operator's own.
        seed: What chose the sample that failed, or ``None`` if ``args`` are that sample.
    """

    op: str
    direction: str
    place: str
    device: str
    threshold: float | None
    seed: int | None
    args: Args
    outputs: Outputs

    def size(self) -> int:
        """An upper bound on the file's bytes."""
        header, tensors = self._encode()
        # The header is escaped once more, and the format adds an entry for each tensor.
        return 2 * len(header) + 64 + sum(t.nbytes + 160 for t in tensors.values())

    def save(self, path: Path) -> None:
        header, tensors = self._encode()
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        with atomic_write(path) as partial:
            save_file(copies, partial, metadata={_KEY: header})

    @classmethod
    def load(cls, path: Path, device: str | None = None) -> "SavedCall":
        """Read a file, with its tensors on ``device``, or else where they were."""
        try:
            with safe_open(path, "pt") as file:
                fields = json.loads((file.metadata() or {})[_KEY])
                if (version := fields.pop("version")) != CALL_VERSION:
                    raise UserError(
                        f"{path} is a saved call of version {version!r}, and this mmext reads "
                        f"version {CALL_VERSION}. Upgrade mmext."
                    )
                place = usable_device(device or fields["device"])
                for name in ("args", "outputs"):
                    fields[name] = tuple(_decode(value, file, place) for value in fields[name])
            return cls(**fields)
        except OSError as error:
            raise UserError(
                f"Cannot read {path}: {error}. Name a file in the log folder's failed_calls."
            ) from error
        except (
            SafetensorError,
            AttributeError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise UserError(
                f"{path} is damaged, or is not a call that OpAccuracyHook saved "
                f"({type(error).__name__}: {error}). Name a file in the log folder's failed_calls."
            ) from error

    def _encode(self) -> tuple[str, dict[str, Tensor]]:
        tensors: dict[str, Tensor] = {}
        fields = {"version": CALL_VERSION, **vars(self)}
        for name in ("args", "outputs"):
            fields[name] = [_encode(value, tensors) for value in getattr(self, name)]
        return json.dumps(fields), tensors


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        last = sum(
            (size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True)
        )
        name = str(len(tensors))
        tensors[name] = value.detach().as_strided([last + 1 if value.numel() else 0], [1])
        return {"tensor": name, "shape": list(value.shape), "strides": list(value.stride())}
    if isinstance(value, list):
        return [_encode(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_encode(item, tensors) for item in value]}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"an argument of type {type(value).__name__} cannot be saved")


def _decode(value: Any, file: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_decode(item, file, device) for item in value]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(_decode(value["tuple"], file, device))
    if "device" in value:
        return device
    if "dtype" in value:
        return {str(t): t for t in vars(torch).values() if isinstance(t, torch.dtype)}[
            f"torch.{value['dtype']}"
        ]
    if math.prod(map(int, value["shape"])) > _MOST_ELEMENTS:
        raise ValueError(f"a tensor has more than {_MOST_ELEMENTS} elements")
    memory = file.get_tensor(value["tensor"]).to(device, copy=True)
    return memory.as_strided(value["shape"], value["strides"])
