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

    def point_sets(self, count: int, points: int = 9) -> Tensor:
        """Clouds that lie as close as the boxes. Four points make every kind of quadrilateral."""
        centres = self.uniform(0, max(100, count), count, 1, 2)
        return (centres + self.uniform(-40, 40, count, points, 2)).flatten(1)

    def quadrilaterals(self, count: int) -> Tensor:
        """Those with a corner in each quadrant: mostly convex, and never crossing themselves."""
        centres = self.uniform(0, max(100, count), count, 1, 2)
        signs = centres.new_tensor([[-1, -1], [1, -1], [1, 1], [-1, 1]])
        return (centres + signs * self.uniform(2, 30, count, 4, 2)).flatten(1)

    def horizontal_boxes(self, count: int) -> Tensor:
        corners = self.uniform(0, max(100, count), count, 2)
        return torch.cat([corners, corners + self.uniform(4, 60, count, 2)], 1)
