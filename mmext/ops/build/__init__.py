"""Building the kernels' library from ``csrc``. Nothing here imports torch, so ``setup.py`` can."""
