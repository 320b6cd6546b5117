"""Rerunning a call that OpAccuracyHook saved, to show where its results differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from mmext.compat.mmcv_watch import mmcv_specs
from mmext.models.layers.cpu import specs  # noqa: F401 - It registers them.
from mmext.ops.runtime.accuracy import measure, pair_with_reference, severity, underflow_tolerance
from mmext.ops.runtime.observers import as_tuple
from mmext.ops.runtime.registry import known_specs
from mmext.ops.runtime.user_operators import import_operators
from mmext.ops.spec import Args, OpSpec, Outputs, Pair
from mmext.ops.specs import aten  # noqa: F401 - It registers them.
from mmext.utils import UserError, format_table
from mmext.utils.files import PathLike

from .saved_calls import SavedCall

_SHOWN = 8
# The references of larger calls could exhaust the memory, so the sample that failed is compared.
_WHOLE_UP_TO = 1 << 21


@dataclass(frozen=True)
class ReplayResult:
    """The outcome of :func:`replay`. ``str()`` gives the account.

    Attributes:
        passed: Whether the kernel agrees with its reference now.
        account: The errors as saved and as rerun, and where the results differ.
    """

    passed: bool
    account: str

    def __str__(self) -> str:
        return self.account


def replay(
    file: PathLike, *, device: str | None = None, imports: Sequence[str] = ()
) -> ReplayResult:
    """Run a saved call through its kernel and its reference.

    Args:
        file: A file in a log folder's ``failed_calls``.
        device: Where to run it. By default, where it ran.
        imports: Modules that register operators. Nothing that the file names is imported.

    Returns:
        Whether the call passes now, and where its results differ.
    """
    import_operators(imports)
    saved = SavedCall.load(Path(file), device)
    spec = _spec_of(saved)
    try:
        with torch.no_grad():
            outputs = as_tuple(spec.kernel(*saved.args))
        passed_then, then = _compare(spec, saved, saved.outputs)
        passed, now = _compare(spec, saved, outputs)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"{saved.op} {saved.direction} does not take the call in {file}: {error}. Replay it "
            "with the version of the operator that saved it."
        ) from error
    lines = [f"{saved.place}", "", "As saved:", then, "", "Run again:"]
    lines.append("The same." if now == then else now)
    if passed:
        lines.append("\nThe kernel agrees with its reference now.")
        if not passed_then:
            lines.append("It has been mended, or its fault depends on the device, size or timing.")
    return ReplayResult(passed, "\n".join(lines))


def _spec_of(saved: SavedCall) -> OpSpec:
    for spec in (*known_specs(), *mmcv_specs().values()):
        if (spec.name, spec.direction) == (saved.op, saved.direction):
            return spec
    raise UserError(
        f"The operator {saved.op!r} has no {saved.direction} spec here. If it is your own, name "
        "the module that registers it with --import MODULE. One of MMCV's needs a compiled MMCV."
    )


def _compare(spec: OpSpec, saved: SavedCall, outputs: Outputs) -> tuple[bool, str]:
    """Whether ``outputs`` pass, and an account of the worst of them."""
    size = sum(t.numel() for t in (*saved.args, *outputs) if isinstance(t, Tensor))
    # The sample is tried too, since a few wrong elements can be lost in the whole call's sums.
    seeds = [saved.seed] if saved.seed is None or size > _WHOLE_UP_TO else [None, saved.seed]
    for seed in seeds:
        pairs = pair_with_reference(spec, saved.args, outputs, seed=seed)
        results = [measure(pair, saved.threshold, saved.args) for pair in pairs]
        index = max(range(len(pairs)), key=lambda i: severity(results[i]))
        worst, pair = results[index], pairs[index]
        if not worst.passed:
            break
    part = "" if seed is None else ", cut to the sample that was checked,"
    verdict = "passes" if worst.passed else "FAILS"
    lines = [
        f"Result {index}{part} of shape {list(pair.actual.shape)} {verdict}: diff1 "
        f"{worst.diff1:.1e}, diff2 {worst.diff2:.1e}, diff3 {worst.diff3:.1e}, diff4 "
        f"{worst.diff4:.2f}, against a threshold of {worst.threshold:g}."
    ]
    if not worst.passed:
        lines.append(_where(pair, worst.threshold, saved.args))
    elif pair.rule == "relative" and max(worst.diff1, worst.diff2) > worst.threshold:
        lines.append(f"Underflow in float16 explains all but {worst.error:.1e} of that.")
    return worst.passed, "\n".join(lines)


def _where(pair: Pair, threshold: float, inputs: Args) -> str:
    if pair.actual.shape != pair.expected.shape:
        return f"The reference's shape is {list(pair.expected.shape)}."
    actual = torch.atleast_1d(pair.actual).cpu().double()
    expected = torch.atleast_1d(pair.expected).cpu().to(pair.actual.dtype).double()
    alike = (actual == expected) | (actual.isnan() & expected.isnan())
    error = (actual - expected).abs().nan_to_num(torch.inf, torch.inf).masked_fill(alike, 0)
    typical = expected.nan_to_num(0, 0, 0).abs().mean() if pair.rule == "relative" else 1
    wrong = (error > threshold * typical + underflow_tolerance(pair, inputs).cpu()).nonzero()
    if not len(wrong):
        wrong = (~alike).nonzero()
    extents = ", ".join(f"{int(axis.min())}:{int(axis.max()) + 1}" for axis in wrong.T)
    rows = []
    for flat in error.flatten().argsort(descending=True, stable=True)[: min(_SHOWN, len(wrong))]:
        at = tuple(int(i) for i in torch.unravel_index(flat, error.shape))
        rows.append([str(list(at)), *(f"{float(t[at]):.8g}" for t in (actual, expected, error))])
    table = format_table(["index", "kernel", "reference", "error"], rows, labels=1)
    return f"{len(wrong)} of {error.numel()} elements differ, all within [{extents}]:\n{table}"
