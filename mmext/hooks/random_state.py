"""The random generators that a model or a data pipeline may draw from."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


class RandomState:
    """The present state of Python's, NumPy's and torch's generators, with the current GPU's."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._gpu is not None:
            torch.cuda.set_rng_state(self._gpu)

    def state_dict(self) -> dict[str, Any]:
        """The state in types that ``torch.load`` reads with ``weights_only`` on."""
        name, words, *rest = self._numpy
        numpy = (name, words.tolist(), *rest)
        return {"python": self._python, "numpy": numpy, "cpu": self._cpu, "gpu": self._gpu}

    @classmethod
    def from_state_dict(cls, saved: Mapping[str, Any]) -> "RandomState":
        """Undo :meth:`state_dict`. A GPU's state is dropped where there is no GPU."""
        state = cls()
        state._python, state._numpy, state._cpu = saved["python"], saved["numpy"], saved["cpu"]
        state._gpu = saved["gpu"] if torch.cuda.is_available() else None
        return state
