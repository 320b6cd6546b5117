"""A data set in DOTA's layout: a folder of images and a folder of text files."""

from typing import Any, ClassVar

from mmext.registry import DATASETS

from .oriented import OrientedDataset


@DATASETS.register_module()
class DOTADataset(OrientedDataset):
    """An :class:`OrientedDataset` of DOTA text labels, with DOTA 1.0's classes by default.

    Args:
        diff_thr: Objects of a higher difficulty are ignored, as in :class:`OrientedDataset`.
        **kwargs: The other arguments of :class:`OrientedDataset`, except ``format``.
            ``metainfo=dict(classes=...)`` replaces the classes.
    """

    METAINFO: ClassVar[dict[str, Any]] = {
        "classes": (
            "plane",
            "baseball-diamond",
            "bridge",
            "ground-track-field",
            "small-vehicle",
            "large-vehicle",
            "ship",
            "tennis-court",
            "basketball-court",
            "storage-tank",
            "soccer-ball-field",
            "roundabout",
            "harbor",
            "swimming-pool",
            "helicopter",
        )
    }

    def __init__(self, *, diff_thr: int | None = None, **kwargs: Any) -> None:
        super().__init__(format="dota", diff_thr=diff_thr, **kwargs)
