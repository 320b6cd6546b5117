"""Running a compiled MMCV's operators on mmext's kernels."""

import functools
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from mmext.utils import UserError

from ..patching import patch
from .wrappers import (
    Function,
    add_wrapper,
    compiled_extension,
    operator_names,
    operator_of,
    remove_wrapper,
)

# Where MMCV's CUDA kernels are expected to be the faster, from reading both sides. Those of
# box_iou_quadri, nms_quadri and chamfer_distance may be too, but their answers can be wrong.
_SLOWER_ON_CUDA = (
    "active_rotated_filter",  # One small launch on either side, and ours adds a copy.
    "diff_iou_rotated_2d",  # Our sort of the corners is composed of torch's operators.
    "ms_deform_attn",  # Much the same loops, and ours adds copies of the three gradients.
    "points_in_polygons",  # Ours is in float64.
    "roi_pool",  # The same loop, and ours adds copies of the result and its indices.
)

_active: list["Acceleration"] = []


class Acceleration:
    """One call of :func:`accelerate`. As a context manager, it is undone when the block ends.

    Attributes:
        operators: The names of the operators that it routes.
        left_on_cuda: Those of them that stay with MMCV on CUDA, where its kernels suit the call.
    """

    def __init__(
        self,
        routes: dict[str, Function],
        devices: tuple[str, ...],
        left_on_cuda: Iterable[str] = (),
    ) -> None:
        self.operators = sorted({operator_of(name) for name in routes})
        self.left_on_cuda = sorted(set(left_on_cuda) & set(self.operators))
        self._routes, self._devices = routes, devices
        # The same function each time, so that a compiled model does not see a change.
        self._wrapper = functools.cache(self._routed)
        self._patches = ExitStack()

    def undo(self) -> None:
        """Give MMCV back the operators that no other call routes. Safe to call twice."""
        if self in _active:
            _active.remove(self)
            remove_wrapper(self._wrapper)
            self._patches.close()

    def __enter__(self) -> "Acceleration":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def _routed(self, name: str, theirs: Function) -> Function:
        ours = self._routes.get(name)
        if ours is None:
            return theirs
        devices, left = self._devices, operator_of(name) in self.left_on_cuda

        @functools.wraps(theirs)
        def routed(*args: Any, **keywords: Any) -> Any:
            # mmcv.ops passes tensors first, and by position.
            use_ours = bool(args) and args[0].device.type in devices
            if use_ours and left and args[0].is_cuda:
                use_ours = not _suits_mmcv(args)
            return (ours if use_ours else theirs)(*args, **keywords)

        return routed


def _suits_mmcv(args: tuple[Any, ...]) -> bool:
    """MMCV's CUDA kernels ignore strides, lack bfloat16, and may sum in any order."""
    import torch

    return not torch.are_deterministic_algorithms_enabled() and all(
        arg.is_contiguous() and arg.dtype != torch.bfloat16
        for arg in args
        if isinstance(arg, torch.Tensor)
    )


def accelerate(operators: Iterable[str] | None = None) -> Acceleration:
    """Run a compiled MMCV's operators on mmext's kernels from now on, and log which.

    It reaches models that are already built, and lasts for this process only. An operator's forward
    and backward passes change together, and either side reads what the other saved. Tensors on a
    device for which mmext has no kernels stay with MMCV. With mmcv-lite there is nothing to do.

    Args:
        operators: Names such as ``'roi_align'``. By default, all that mmext has, except that on
            CUDA those stay with MMCV whose kernels there are expected to be the faster.

    Returns:
        A handle, whose ``undo()`` or ``with`` block ends this. :func:`undo_accelerate` does too.

    Example:
        >>> with accelerate(["roi_align", "nms"]):  # doctest: +SKIP
        ...     runner.test()
    """
    from mmengine.logging import print_log

    from ..deformable_attention import attention_patch
    from ..mmcv_ext.supply import FUNCTIONS, NOT_ROUTED, kernels

    names = [name for name in FUNCTIONS if name not in NOT_ROUTED]
    chosen = _valid_operators(operators, sorted({operator_of(name) for name in names}))
    module = compiled_extension(load=True)
    if module is None:
        print_log(
            "mmext.compat.accelerate() has nothing to do: this MMCV has no compiled operators, and "
            "mmext supplies them in any case.",
            "current",
        )
        return Acceleration({}, ())

    routes = {
        name: FUNCTIONS[name]
        for name in operator_names(module)
        if name in names and operator_of(name) in chosen
    }
    devices = ("cpu", "cuda") if kernels().has_cuda_kernels() else ("cpu",)
    left = _SLOWER_ON_CUDA if operators is None and "cuda" in devices else ()
    acceleration = Acceleration(routes, devices, left)
    if "ms_deform_attn" in acceleration.operators:
        owner, attributes = attention_patch()
        acceleration._patches.push(patch("mmcv_attention", owner, **attributes))
    add_wrapper("mmcv_operators", acceleration._wrapper, outermost=True)
    _active.append(acceleration)
    print_log(
        f"mmext now runs these of MMCV's operators on {' and '.join(devices)} tensors: "
        f"{', '.join(acceleration.operators) or 'none'}. On other devices they stay with MMCV.",
        "current",
    )
    if acceleration.left_on_cuda:
        print_log(
            "On cuda these stay with MMCV, whose kernels are expected to be faster, in every call "
            f"that those suit: {', '.join(acceleration.left_on_cuda)}. Name one in `operators` to "
            "run it on mmext's.",
            "current",
        )
    return acceleration


def undo_accelerate() -> None:
    """Undo every call of :func:`accelerate`, and so give MMCV its operators back."""
    for acceleration in _active[:]:
        acceleration.undo()


def _valid_operators(operators: Iterable[str] | None, known: list[str]) -> list[str]:
    if operators is None:
        return known
    if isinstance(operators, str) or not isinstance(operators, Iterable):
        raise UserError(
            f"accelerate: operators must be a list of names like ['roi_align'], got {operators!r}."
        )
    chosen = list(operators)
    for name in chosen:
        if name not in known:
            raise UserError(
                f"accelerate: mmext has no operator of MMCV's named {name!r}. "
                f"It has {', '.join(known)}."
            )
    return chosen
