"""Faster ways through 3x3 convolutions on a CPU."""
