"""The top of the page: its headline and its few large figures."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mmext.visualization.html.cells import ABSENT, TIMES, figure, mebibytes, number, share

from ..breakdown import DATA
from ..layer_tree import bottleneck
from .noise import LEAST_SAMPLES, Mean, differ
from .run import Run
from .timing import STEP

PHASES = {"train": "training", "val": "validation", "test": "test"}


class KeyFigure(NamedTuple):
    """A headline figure, with a value for each run."""

    label: str
    values: list[str]
    alarms: Sequence[bool] = ()


def phases_of(runs: Sequence[Run]) -> list[str]:
    """The timed phases. Those that all the runs have come first, and training before the rest."""
    found = dict.fromkeys([*PHASES, *(phase for run in runs for phase in run.timings)])
    counts = {phase: sum(phase in run.timings for run in runs) for phase in found}
    return sorted(filter(counts.get, found), key=lambda phase: -counts[phase])


def headline(runs: Sequence[Run]) -> str:
    phases = phases_of(runs)
    if not phases:
        return "No iteration was timed. mmext.OpProfilerHook shows where the time goes."
    timings = [run.timings[phases[0]] for run in runs if phases[0] in run.timings]
    if len(runs) == 1:
        if layers := runs[0].layers.get(phases[0]):
            return bottleneck(
                layers.model(), timings[0].other_parts(timings[0].detail).get(DATA, 0)
            )
        return timings[0].sentence()
    if len(timings) == 1 or not timings[0].step_ms:
        return "The two runs have no timed phase in common."
    first, second = (timing.step_ms for timing in timings)
    text = (
        f"A {PHASES.get(phases[0], phases[0])} step of run B takes {figure(second / first)}{TIMES} "
        f"the time of run A's: {figure(second)} ms against {figure(first)} ms."
    )
    means = [Mean(timing.step_ms, timing.error(STEP)) for timing in timings]
    if any(mean.error == math.inf for mean in means):
        return f"{text} With under {LEAST_SAMPLES} timed iterations in a run, that may be noise."
    if not differ(*means):
        return f"{text} That is within the noise."
    kind = "layers" if all(phases[0] in run.layers for run in runs) else "operators"
    before, after = (_times_of(run, phases[0], kind) for run in runs)
    changes = {
        name: after[name].value - before[name].value
        for name in before
        if name in after and differ(before[name], after[name])
    }
    if changes:
        name = max(changes, key=lambda name: abs(changes[name]))
        word = "more" if changes[name] > 0 else "less"
        text += f" Of the {kind}, {name} changed most, with {figure(abs(changes[name]))} ms {word}."
    return text


def _times_of(run: Run, phase: str, kind: str) -> dict[str, Mean]:
    if kind == "layers":
        layers = run.layers[phase]
        return {one.label: layers.mean(one) for one in layers.model().walk() if not one.children}
    timing = run.timings[phase]
    kernels = timing.means(lambda place: (place.op, place.direction))
    return {" ".join(key): Mean(work.ms, timing.error(key)) for key, work in kernels.items()}


def key_figures(runs: Sequence[Run]) -> list[KeyFigure]:
    result = []
    for phase in phases_of(runs)[:1]:
        timings = [run.timings.get(phase) for run in runs]
        # The headline of a comparison is about steps, which all records have.
        unit = "iteration" if len(runs) == 1 and runs[0].timings[phase].detail else "step"
        times, shares = [ABSENT] * len(runs), [ABSENT] * len(runs)
        for index, timing in enumerate(timings):
            if timing is not None:
                ms = timing.step_ms if unit == "step" else timing.iteration_ms
                times[index] = f"{figure(ms)} ms"
                shares[index] = share(sum(timing.operators().values()), ms).text
        result.append(KeyFigure(f"Mean {PHASES.get(phase, phase)} {unit}", times))
        result.append(KeyFigure("Operators' share of it", shares))
    memory = [
        run.latest.get(("memory_profile", "train"), [{}])[-1].get("peak_bytes") for run in runs
    ]
    if any(memory):
        peaks = [f"{mebibytes(peak).text} MiB" if peak else ABSENT for peak in memory]
        result.append(KeyFigure("Peak memory in training", peaks))
    if any(run.checks.count for run in runs):
        checks = [run.checks for run in runs]
        passed = [f"{c.count - c.failures:,} of {c.count:,}" if c.count else ABSENT for c in checks]
        result.append(KeyFigure("Operator checks passed", passed, [c.failures > 0 for c in checks]))
    if any("mAP" in run.scores.latest for run in runs):
        scores = [number(run.scores.latest.get("mAP")).text for run in runs]
        result.append(KeyFigure("Latest mAP on the sample", scores))
    return result
