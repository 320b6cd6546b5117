"""Seeded inputs for the specs' samples, drawn without touching torch's shared generator."""

import math

import torch
from torch import Tensor


class Draw:
    """Makes tensors of one type on one device. The numbers are the same on every device."""

    def __init__(self, dtype: torch.dtype, device: torch.device, seed: int = 0) -> None:
        self.dtype, self.device = dtype, device
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device="cpu", dtype=torch.float64)
        return values.to(self.device, self.dtype)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        values = torch.rand(shape, generator=self._generator, device="cpu", dtype=torch.float64)
        return (low + (high - low) * values).to(self.device, self.dtype)

    def integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator, device="cpu").to(self.device)

    def rotated_boxes(self, count: int) -> Tensor:
        """Boxes close enough that many overlap and many do not."""
        centres, sides = self.uniform(0, max(100, count), count, 2), self.uniform(4, 60, count, 2)
        return torch.cat([centres, sides, self.uniform(-math.pi, math.pi, count, 1)], 1)

    def horizontal_boxes(self, count: int) -> Tensor:
        corners = self.uniform(0, max(100, count), count, 2)
        return torch.cat([corners, corners + self.uniform(4, 60, count, 2)], 1)
