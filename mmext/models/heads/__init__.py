"""Detection heads."""

from .s2a_head import S2AHead
from .s2a_refine_head import S2ARefineHead

__all__ = ["S2AHead", "S2ARefineHead"]
