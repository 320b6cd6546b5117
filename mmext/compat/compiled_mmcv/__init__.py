"""Wrapping the functions of a compiled MMCV, and routing them to mmext's kernels."""
