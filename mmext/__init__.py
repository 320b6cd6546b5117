"""Operators, layers and hooks for oriented detection with MMEngine and MMDetection."""

# Python's start-up may import this file (see mmext.compat.autoload), so it imports nothing.
__version__ = "0.1.0"
