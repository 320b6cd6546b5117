"""A data set in DOTA's layout: a folder of images and a folder of text files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from mmext.registry import DATASETS
from mmext.utils import UserError
from mmext.utils.arguments import Arguments

from .oriented import OrientedDataset


@DATASETS.register_module()
class DOTADataset(OrientedDataset):
    """An :class:`OrientedDataset` of DOTA text labels, with DOTA 1.0's classes by default.

    Args:
        diff_thr: Objects of a higher difficulty are ignored, as in :class:`OrientedDataset`.
        img_shape: As in MMRotate 1.0.0rc1: the ``(height, width)`` that every item states, for
            samplers that group by it. Images are loaded at their own size.
        img_suffix: As in MMRotate's dev-1.x: only images with this suffix, such as ``'png'``, are
            used. None takes all.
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

    def __init__(
        self,
        *,
        diff_thr: int | None = None,
        img_shape: Sequence[int] | None = None,
        img_suffix: str | None = None,
        **kwargs: Any,
    ) -> None:
        if img_shape is not None and not (isinstance(img_shape, Sequence) and len(img_shape) == 2):
            raise Arguments(self).error("img_shape", "(height, width)", img_shape)
        self.img_shape, self.img_suffix = img_shape, img_suffix
        super().__init__(format="dota", diff_thr=diff_thr, **kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        """Pair the files and read all labels.

        Returns:
            The items of :class:`OrientedDataset`, with any ``img_shape`` as ``height`` and
            ``width``.

        Raises:
            UserError: The labels have errors, or ``img_suffix`` would leave out objects.
        """
        items = super().load_data_list()
        if self.img_suffix:
            items = self._with_suffix(items, f".{self.img_suffix.lstrip('.').lower()}")
        size = dict(zip(("height", "width"), self.img_shape or (), strict=False))
        return [item | size for item in items]

    def _with_suffix(self, items: list[dict[str, Any]], suffix: str) -> list[dict[str, Any]]:
        others = [item for item in items if Path(item["file_name"]).suffix.lower() != suffix]
        needed = [item for item in others if item.get("instances") or len(others) == len(items)]
        if needed:
            raise UserError(
                f"{type(self).__name__}: img_suffix={self.img_suffix!r} would leave out "
                f"{needed[0]['img_path']}. Correct img_suffix, or remove it to use every image."
            )
        return [item for item in items if Path(item["file_name"]).suffix.lower() == suffix]
