"""SSD's default boxes from the ``prior_box`` operator."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.task_modules import AnchorGenerator
from mmdet.structures.bbox import HorizontalBoxes
from torch import Tensor
from torch.nn.modules.utils import _pair

from mmext import ops
from mmext.registry import TASK_UTILS

from .ssd_sizes import ssd_sizes


@TASK_UTILS.register_module()
class PriorBoxGenerator(AnchorGenerator):
    """An ``anchor_generator`` for MMDetection's heads, on :func:`mmext.ops.prior_box`.

    Anchors are ``(x1, y1, x2, y2)`` in pixels, float32 or better. With the default options they
    are those of MMDetection's ``SSDAnchorGenerator(scale_major=False)``, in its order.

    Args:
        strides: Pixels per cell for each level, as a number or ``(x, y)``.
        ratios: Widths over heights: a list for each level, or one list for all. 1 is implied.
        min_sizes: For each level, the side of its square in pixels, or a list of sides.
        max_sizes: If given, a larger size for each of ``min_sizes``. It adds a square whose side
            is the geometric mean of the two.
        variance: Four numbers, to be given to the box coder as its ``target_stds``.
        flip: Whether each ratio also brings its inverse.
        offset: Where in its cell an anchor's centre lies, in strides.
        min_max_aspect_ratios_order: Whether the larger square comes second instead of last.
        clip: Whether to cut anchors to the image, which needs ``input_size``.
        input_size: The image's side, or its ``(height, width)``.
        use_box_type: Whether :meth:`grid_priors` gives ``HorizontalBoxes`` instead of tensors.
        basesize_ratio_range: Without ``min_sizes``, the sizes follow from this and ``input_size``
            by ``SSDAnchorGenerator``'s rule, and with its defaults: ``(0.15, 0.9)`` and 300.
        scale_major: Must be false, as in all of MMDetection's SSD configs.
    """

    def __init__(
        self,
        strides: Sequence[int | tuple[int, int]],
        ratios: Sequence[float] | Sequence[Sequence[float]],
        min_sizes: Sequence[float | Sequence[float]] | None = None,
        max_sizes: Sequence[float | Sequence[float]] | None = None,
        *,
        variance: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
        flip: bool = True,
        offset: float = 0.5,
        min_max_aspect_ratios_order: bool = True,
        clip: bool = False,
        input_size: int | tuple[int, int] | None = None,
        use_box_type: bool = False,
        basesize_ratio_range: Sequence[float] | None = None,
        scale_major: bool = False,
    ) -> None:
        # AnchorGenerator.__init__ describes anchors by scales, so it is not called, as in
        # SSDAnchorGenerator. The inherited methods need only `strides` and `base_anchors`.
        if clip and input_size is None:
            raise ValueError("PriorBoxGenerator: clip=True needs the input_size to cut anchors to.")
        if scale_major:
            raise ValueError(
                "PriorBoxGenerator: with scale_major=True, SSDAnchorGenerator picks other boxes "
                "than SSD's, which prior_box cannot give. Set scale_major=False."
            )
        if min_sizes is None:
            if max_sizes is not None:
                raise ValueError("PriorBoxGenerator: max_sizes needs min_sizes. Give both.")
            min_sizes, max_sizes = ssd_sizes(
                len(strides), basesize_ratio_range or (0.15, 0.9), input_size or 300
            )
        elif basesize_ratio_range is not None:
            raise ValueError(
                "PriorBoxGenerator: min_sizes and basesize_ratio_range both give the sizes. "
                "Set one of them to None."
            )
        self.strides = [_pair(stride) for stride in strides]
        shared = not any(isinstance(level, Sequence) for level in ratios)
        self.ratios = self._per_level([ratios] * len(strides) if shared else ratios, "ratios")
        self.min_sizes = self._per_level(min_sizes, "min_sizes")
        self.max_sizes = self._per_level(max_sizes or [()] * len(strides), "max_sizes")
        self.variance = tuple(variance)
        self.flip = flip
        self.offset = offset
        self.min_max_aspect_ratios_order = min_max_aspect_ratios_order
        self.clip = clip
        self.input_size = input_size
        self.use_box_type = use_box_type
        self.base_anchors = self.gen_base_anchors()

    def gen_base_anchors(self) -> list[Tensor]:
        """Generate the anchors of each level's first cell.

        Returns:
            ``[A, 4]`` for each level, not clipped.
        """
        return [self._priors((1, 1), level, "cpu")[0] for level in range(self.num_levels)]

    def single_level_grid_priors(
        self,
        featmap_size: tuple[int, int],
        level_idx: int,
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cuda",
    ) -> Tensor | HorizontalBoxes:
        """Generate all anchors of one level.

        Args:
            featmap_size: The level's ``(H, W)``, in cells.
            level_idx: The index of the level.
            dtype: The result's type. It is raised to at least float32.
            device: The result's device.

        Returns:
            ``[H * W * A, 4]``, by row, column and anchor.
        """
        anchors = self._finish(self._priors(featmap_size, level_idx, device)[0], dtype)
        return HorizontalBoxes(anchors, clone=False) if self.use_box_type else anchors

    def sparse_priors(
        self,
        prior_idxs: Tensor,
        featmap_size: tuple[int, int],
        level_idx: int,
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cuda",
    ) -> Tensor:
        """Generate some of the anchors of one level.

        Args:
            prior_idxs: ``[K]`` indices into the level's anchors.
            featmap_size: The level's ``(H, W)``, in cells.
            level_idx: The index of the level.
            dtype: The result's type. It is raised to at least float32.
            device: The result's device.

        Returns:
            ``[K, 4]``.
        """
        return self._finish(self._priors(featmap_size, level_idx, device)[0][prior_idxs], dtype)

    def grid_variances(
        self, featmap_sizes: Sequence[tuple[int, int]], device: str | torch.device = "cuda"
    ) -> list[Tensor]:
        """Repeat ``variance`` for each anchor.

        Args:
            featmap_sizes: Each level's ``(H, W)``, in cells.
            device: The result's device.

        Returns:
            ``[H * W * A, 4]`` for each level.
        """
        sizes = self._per_level(featmap_sizes, "featmap_sizes")
        return [self._priors(size, level, device)[1] for level, size in enumerate(sizes)]

    def __repr__(self) -> str:
        settings = (f"{k}={v}" for k, v in vars(self).items() if k != "base_anchors")
        return f"{type(self).__name__}({', '.join(settings)})"

    def _per_level(self, values: Sequence[Any], name: str) -> list[tuple]:
        if not isinstance(values, Sequence) or len(values) != self.num_levels:
            raise ValueError(
                f"PriorBoxGenerator: {name} must have an entry for each of the "
                f"{self.num_levels} strides, got {values}."
            )
        return [tuple(value) if isinstance(value, Sequence) else (value,) for value in values]

    def _priors(
        self, featmap_size: tuple[int, ...], level: int, device: str | torch.device
    ) -> tuple[Tensor, Tensor]:
        step_w, step_h = self.strides[level]
        # The operator divides by the image's size, so an image of one pixel leaves pixels.
        boxes, variances = ops.prior_box(
            (featmap_size[0], featmap_size[1]),
            (1, 1),
            self.min_sizes[level],
            self.max_sizes[level],
            self.ratios[level] or (1.0,),
            self.variance,
            flip=self.flip,
            step_w=step_w,
            step_h=step_h,
            offset=self.offset,
            min_max_aspect_ratios_order=self.min_max_aspect_ratios_order,
            device=device,
        )
        return boxes.flatten(0, 2), variances.flatten(0, 2)

    def _finish(self, anchors: Tensor, dtype: torch.dtype) -> Tensor:
        if self.clip:
            height, width = _pair(self.input_size)
            anchors = anchors.clamp(min=0).minimum(anchors.new_tensor([width, height] * 2))
        return anchors.to(torch.promote_types(dtype, torch.float32))
