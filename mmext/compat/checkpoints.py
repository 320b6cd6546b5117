"""Released import paths. The code is in :mod:`mmext.engine.checkpoint`."""

from typing import TYPE_CHECKING

from mmext.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from mmext.engine import load_weights, safe_checkpoints

__all__ = ["load_weights", "safe_checkpoints"]
__getattr__ = lazy_exports(__name__, {"mmext.engine": __all__})
