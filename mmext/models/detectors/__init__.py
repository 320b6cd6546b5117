"""Detectors."""

from .s2anet import S2ANet

__all__ = ["S2ANet"]
