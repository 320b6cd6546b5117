"""A released name for :mod:`mmext.ops.peaks`."""

from mmext.ops.peaks import peak_bandwidth, peak_flops

__all__ = ["peak_bandwidth", "peak_flops"]
