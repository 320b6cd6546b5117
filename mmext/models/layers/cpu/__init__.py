"""Faster algorithms for 3x3 convolutions on a CPU."""
