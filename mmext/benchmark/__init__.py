"""``mmext benchmark``. It needs torch alone: NumPy for peers, and Matplotlib for the chart."""

from .command import BenchmarkResult, benchmark

__all__ = ["BenchmarkResult", "benchmark"]
