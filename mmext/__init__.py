"""Operators, layers and hooks for oriented detection with MMEngine and MMDetection."""

# Any program that uses MMCV imports this file (see mmext.compat.mending), so it imports nothing.
__version__ = "0.1.0"
