"""Dividing an iteration into parts that sum to the whole, and naming the bottleneck."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

DATA, OPERATORS, OPTIMISER = "data loading", "operators", "optimiser"
# The remainder of a step: PYTHON if torch's own operators were profiled, and else REST.
PYTHON, REST = "Python and waiting", "rest of the step"

_ADVICE = {
    DATA: "Lighten the pipeline, or raise the loader's num_workers if a core is free.",
    OPTIMISER: "Try the optimiser's fused=True.",
    PYTHON: "A larger batch or torch.compile would spread or remove it.",
}


class Breakdown:
    """Means over the lines of ``step_profile.jsonl`` that it is given.

    torch's operators are timed on a few iterations only. Their shares of what the operators and the
    optimiser leave of those steps are applied to all.

    Attributes:
        steps: The number of lines so far.
    """

    def __init__(self) -> None:
        self.steps = 0
        self._ms: defaultdict[str, float] = defaultdict(float)
        self._torch_ms: defaultdict[str, float] = defaultdict(float)

    def add(self, record: Mapping[str, Any]) -> None:
        data, step, operators, optimiser = (
            record.get(f"{name}_ms") or 0.0 for name in ("data", "step", "operators", "optimizer")
        )
        rest = max(step - operators - optimiser, 0.0)
        self.steps += 1
        for part, ms in (DATA, data), (OPERATORS, operators), (OPTIMISER, optimiser), (REST, rest):
            self._ms[part] += ms
        if kinds := record.get("torch_ms"):
            for kind, ms in kinds.items():
                self._torch_ms[f"torch {kind}"] += ms
            self._torch_ms[PYTHON] += max(rest - sum(kinds.values()), 0.0)

    def parts(self) -> dict[str, float]:
        """Each part's mean milliseconds per iteration. Parts that took no time are left out."""
        sums = dict(self._ms)
        if (timed := sum(self._torch_ms.values())) > 0:
            rest = sums.pop(REST)
            for kind in sorted(self._torch_ms, key=lambda kind: -self._torch_ms[kind]):
                sums[kind] = rest * self._torch_ms[kind] / timed
        return {part: ms / self.steps for part, ms in sums.items() if ms > 0}

    def sentence(self, operators: Mapping[str, float]) -> str:
        """Name the largest part, and what faster kernels could gain.

        Args:
            operators: Each operator's mean milliseconds per iteration.
        """
        parts = self.parts()
        whole = sum(parts.values())
        if not whole:
            return "No iteration was timed."
        in_operators = parts.pop(OPERATORS, 0.0)
        name, ms = max([*parts.items(), *operators.items()], key=lambda item: item[1])
        the = "the " if name in (OPTIMISER, REST) else ""
        words = [
            f"The bottleneck is {the}{name}, with {ms / whole:.0%} of the {whole:.1f} ms iteration."
        ]
        if name in _ADVICE:
            words.append(_ADVICE[name])
        if operators:
            slowest = max(operators, key=operators.__getitem__)
            words.append(
                f"Faster operator kernels could save {in_operators / whole:.1%} at most. "
                f"The slowest, {slowest}, takes {operators[slowest] / whole:.1%}."
            )
        return " ".join(words)
