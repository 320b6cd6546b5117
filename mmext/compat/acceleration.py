"""Running a compiled MMCV's operators on mmext's kernels."""

import functools
from collections.abc import Iterable
from typing import Any

from mmext.utils import UserError

from .compiled_mmcv import (
    Function,
    add_cover,
    compiled_extension,
    operator_names,
    operator_of,
    remove_cover,
)

# Composed of torch's operators: on a GPU, where MMCV has a kernel, they would only slow it down.
_CPU_ONLY = ("diff_iou_rotated_2d",)

_in_force: list["Acceleration"] = []


class Acceleration:
    """One call of :func:`accelerate`. As a context manager, it is undone when the block ends.

    Attributes:
        operators: The names of the operators that it routes.
    """

    def __init__(self, routes: dict[str, Function], devices: tuple[str, ...]) -> None:
        self.operators = sorted({operator_of(name) for name in routes})
        self._routes, self._devices = routes, devices
        # The same function each time, so that a compiled model does not see a change.
        self._cover = functools.cache(self._routed)

    def undo(self) -> None:
        """Give MMCV back the operators that no other call routes. Safe to call twice."""
        if self in _in_force:
            _in_force.remove(self)
            remove_cover(self._cover)

    def __enter__(self) -> "Acceleration":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def _routed(self, name: str, theirs: Function) -> Function:
        ours = self._routes.get(name)
        if ours is None:
            return theirs
        devices = ("cpu",) if operator_of(name) in _CPU_ONLY else self._devices

        @functools.wraps(theirs)
        def routed(*args: Any, **keywords: Any) -> Any:
            # mmcv.ops passes tensors first, and by position.
            mine = bool(args) and args[0].device.type in devices
            return (ours if mine else theirs)(*args, **keywords)

        return routed


def accelerate(operators: Iterable[str] | None = None) -> Acceleration:
    """Run a compiled MMCV's operators on mmext's kernels from now on, and log which.

    It reaches models that are already built, and lasts for this process only. An operator's forward
    and backward passes change together, and either side reads what the other saved. Tensors on a
    device for which mmext has no kernels stay with MMCV. With mmcv-lite there is nothing to do.

    Args:
        operators: Names such as ``'roi_align'``. By default, all that mmext has.

    Returns:
        A handle, whose ``undo()`` or ``with`` block ends this. :func:`undo_accelerate` does too.
    """
    from mmengine.logging import print_log

    from .mmcv_ext.supply import FUNCTIONS, NOT_ROUTED, kernels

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
    acceleration = Acceleration(routes, devices)
    add_cover(acceleration._cover, on_top=True)
    _in_force.append(acceleration)
    listed = (
        f"{name} (cpu only)" if name in _CPU_ONLY else name for name in acceleration.operators
    )
    print_log(
        f"mmext now runs these of MMCV's operators on {' and '.join(devices)} tensors: "
        f"{', '.join(listed) or 'none'}. On other devices they stay with MMCV.",
        "current",
    )
    return acceleration


def undo_accelerate() -> None:
    """Undo every call of :func:`accelerate`."""
    for acceleration in _in_force[:]:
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
