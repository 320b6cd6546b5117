"""Translating between the calls of ``mmcv._ext`` and those of mmext's operators.

MMCV's functions write into tensors that the caller passes. mmext's return their results. The
stand-in for ``mmcv._ext`` uses an adapter to run a call, and :mod:`..mmcv_watch` to check one.
``mmdet.models`` imports the stand-in, so nothing here imports :mod:`mmext.ops`.
"""

from . import convolution, detection, polygons, sampling  # noqa: F401 - They fill base.ADAPTERS.
