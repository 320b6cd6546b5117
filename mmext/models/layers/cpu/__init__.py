"""Layers that are faster on a CPU, on channels-last maps. Elsewhere they are torch's own."""

from . import flops  # noqa: F401
