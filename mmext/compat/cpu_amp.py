"""The path by which saved configs name :class:`mmext.engine.amp.BFloat16OptimWrapper`."""

from typing import TYPE_CHECKING

from mmext.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from mmext.engine.amp import BFloat16OptimWrapper

__all__ = ["BFloat16OptimWrapper"]
__getattr__ = lazy_exports(__name__, {"mmext.engine.amp": __all__})
