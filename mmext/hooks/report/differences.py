"""Why two runs differ: their settings, the point at which they part, and their speed."""

import math
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from mmext.utils import UserError

from .lines import Record
from .noise import LEAST_SAMPLES, Mean, differ
from .run import Run
from .timing import ITERATION, STEP

_KINDS = {"data": "Data", "versions": "Versions", "config": "Config"}
_STAGES = {
    "weights": "Before iteration {iter:,}, the weights already differ, first in {layer}.",
    "output": "In iteration {iter:,}, the first layer whose output differs is {layer}.",
    "gradient": "In iteration {iter:,}, the first gradient to differ, going back, is {layer}'s.",
}


class Difference(NamedTuple):
    """A setting, and its values in two runs."""

    kind: str
    name: str
    first: str
    second: str


def differences(first: Run, second: Run) -> list[Difference]:
    """What differs in data, versions and config, if both runs recorded those."""
    lines = [run.latest.get(("settings", "train")) for run in (first, second)]
    if not (lines[0] and lines[1]):
        return []
    found = []
    for field, kind in _KINDS.items():
        a, b = lines[0][-1][field], lines[1][-1][field]
        found += [
            Difference(kind, name, str(a.get(name, "not set")), str(b.get(name, "not set")))
            for name in sorted(a | b)
            if a.get(name) != b.get(name) and name != "work_dir"
        ]
    return found


def parting(first: Run, second: Run) -> list[str]:
    """Sentences on the first iteration and layer at which two training runs differ."""
    ranks = sorted(first.ranks("losses") & second.ranks("losses"))
    if not ranks:
        return ["A run has no record of its settings and losses, so those are not compared."]
    found = {rank: _parting_on(first, second, rank) for rank in ranks}
    rank = min(ranks, key=lambda rank: found[rank][0])
    iteration, sentences = found[rank]
    if iteration == math.inf:
        return sentences
    where = f" on rank {rank}" if len(ranks) > 1 else ""
    return [f"The runs part at iteration {iteration:,}{where}.", *sentences]


def slowdown(first: Run, second: Run, percent: float) -> tuple[bool, str]:
    """Whether the second run is over ``percent`` slower beyond the noise, and that in words."""
    phase = next((p for p in ("train", "test", "val") if p in first.timings), None)
    if phase is None or phase not in second.timings:
        raise UserError(
            "--fail-if-slower needs both runs to have timed the same phase. Give both "
            "mmext.OpProfilerHook."
        )
    timings = first.timings[phase], second.timings[phase]
    unit = ITERATION if all(timing.detail for timing in timings) else STEP
    a, b = (
        Mean(t.iteration_ms if unit == ITERATION else t.step_ms, t.error(unit)) for t in timings
    )
    if math.inf in (a.error, b.error):
        raise UserError(
            f"--fail-if-slower needs {LEAST_SAMPLES} timed {phase} iterations or more in each run, "
            "to tell a difference from noise. Run for longer, or lower OpProfilerHook's interval."
        )
    limit = a.times(1 + percent / 100)
    slower = b.value > limit.value and differ(limit, b)
    verdict = "over" if slower else "within" if b.value <= limit.value else "within the noise of"
    return slower, (
        f"A {phase} {unit} takes {b.value:.1f} ± {b.error:.1f} ms in B and {a.value:.1f} ± "
        f"{a.error:.1f} ms in A, which is {verdict} the limit of {percent:g}% more."
    )


def _parting_on(first: Run, second: Run, rank: int) -> tuple[float, list[str]]:
    """The first iteration that differs on one rank, or infinity, and what is known of it."""

    def pairs(name: str) -> Iterator[tuple[list[Record], list[Record]]]:
        return _by_iteration(first.lines(name, rank), second.lines(name, rank))

    # In the order of an iteration's work, so that of one iteration's findings the cause is first.
    findings: list[tuple[int, int, str]] = []
    compared = 0
    for (a, *_), (b, *_) in pairs("losses"):
        compared += 1
        if a["batch"] != b["batch"]:
            findings.append((a["iter"], 0, f"The batches of iteration {a['iter']:,} differ."))
        if a.get("loss") != b.get("loss"):
            losses = " and ".join(_loss(line) for line in (a, b))
            findings.append((a["iter"], 2, f"The losses of iteration {a['iter']:,} are {losses}."))
        if findings:
            break
    searches: list[tuple[str, int, Callable[[list[Record], list[Record]], str | None]]] = [
        ("first_step", 1, _first_digest),
        ("layer_updates", 3, _largest_update),
    ]
    # Other data changes every layer, and none of them is at fault.
    other_data = findings[0][0] if findings and findings[0][1] == 0 else math.inf
    for name, order, search in searches:
        found = ((a[0]["iter"], text) for a, b in pairs(name) if (text := search(a, b)))
        iteration, text = next(found, (None, ""))
        if iteration is not None and iteration < other_data:
            findings.append((iteration, order, text))
            break
    if findings:
        return min(findings)[0], [text for _, _, text in sorted(findings)]
    if not compared:
        return math.inf, ["The runs have no training iteration in common."]
    return math.inf, [f"Batches and losses are equal in all {compared:,} iterations in common."]


def _loss(line: Record) -> str:
    return "not finite" if line.get("loss") is None else f"{line['loss']:.9g}"


def _by_iteration(
    first: Iterator[Record], second: Iterator[Record]
) -> Iterator[tuple[list[Record], list[Record]]]:
    """The lines of each iteration that both have."""
    others = groupby(second, lambda line: line["iter"])
    other = next(others, None)
    for iteration, lines in groupby(first, lambda line: line["iter"]):
        while other is not None and other[0] < iteration:
            other = next(others, None)
        if other is not None and other[0] == iteration:
            yield list(lines), list(other[1])
            other = next(others, None)


def _first_digest(first: list[Record], second: list[Record]) -> str | None:
    digests = {(line["stage"], line["layer"], line["call"]): line["digest"] for line in second}
    for line in first:
        other = digests.get((line["stage"], line["layer"], line["call"]), line["digest"])
        if other != line["digest"] and line["stage"] in _STAGES:
            return _STAGES[line["stage"]].format(
                iter=line["iter"], layer=line["layer"] or "the model"
            )
    return None


def _largest_update(first: list[Record], second: list[Record]) -> str | None:
    others = {line["layer"]: line for line in second}
    # A changed weight is nearer to the cause than the gradients, all of which it changes.
    for field, words in ("weight_norm", "weights"), ("grad_norm", "gradient"):
        gaps = {
            line["layer"]: abs(a - b) / max(abs(a), abs(b))
            for line in first
            if (a := line.get(field)) is not None
            and (b := others.get(line["layer"], {}).get(field)) is not None
            and a != b
        }
        if gaps:
            layer = max(gaps, key=gaps.__getitem__)
            return (
                f"At iteration {first[0]['iter']:,}, the first check of the layers that differs, "
                f"{layer or 'the model'} is furthest apart: by {gaps[layer]:.1e} in the norm of "
                f"its {words}."
            )
    return None
