"""All that adapts other packages. Python's start-up imports this, so it imports nothing heavy."""

from .autoload import install_mmcv_ext, uninstall_mmcv_ext

__all__ = ["install_mmcv_ext", "uninstall_mmcv_ext"]
