"""The random generators that a model or a data pipeline may draw from."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device

from mmext.compat.mmengine_patches.devices import active_accelerator


class RandomState:
    """The present state of Python's, NumPy's and torch's generators, with the run's device's."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._device = get_device()
        accelerator = active_accelerator()
        self._gpu = accelerator.get_rng_state() if accelerator else None

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._gpu is not None:
            torch.get_device_module(self._device).set_rng_state(self._gpu)

    def state_dict(self) -> dict[str, Any]:
        """The state in types that ``torch.load`` reads with ``weights_only`` on."""
        name, words, *rest = self._numpy
        numpy = (name, words.tolist(), *rest)
        return {
            "python": self._python,
            "numpy": numpy,
            "cpu": self._cpu,
            "gpu": self._gpu,
            "device": self._device,
        }

    @classmethod
    def from_state_dict(cls, saved: Mapping[str, Any]) -> "RandomState":
        """Undo :meth:`state_dict`. The state of another kind of device is dropped."""
        state = cls()
        # A runner maps a checkpoint's tensors to its device, and generators take CPU tensors.
        state._python, state._numpy = saved["python"], saved["numpy"]
        state._cpu, gpu = saved["cpu"].cpu(), saved["gpu"]
        usable = gpu is not None and saved.get("device", "cuda") == state._device
        state._gpu = gpu.cpu() if usable else None
        return state
