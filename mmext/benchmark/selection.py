"""Which workloads are run, and in which settings."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mmext import ops
from mmext.utils import UserError

from .workloads import SIZES, Workload, workloads

PASSES = ("forward", "backward", "both")
DTYPES = ("float32", "float64", "float16", "bfloat16")
LAYOUTS = ("contiguous", "channels_last")


class Case(NamedTuple):
    """One set of inputs. Its instruction sets take turns with the peers, and give a row each."""

    workload: Workload
    passes: str
    dtype: str
    layout: str
    threads: int
    instruction_sets: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"{self.workload.operator}, {self.workload.name}, {self.passes}, {self.dtype}, "
            f"{self.layout}, threads: {self.threads}"
        )


def _parse_choices(
    flag: str, given: Any, known: Sequence[str], default: Sequence[str]
) -> list[str]:
    values = [given] if isinstance(given, str) else given or default
    if wrong := [value for value in values if value not in known]:
        raise UserError(f"{flag} takes {', '.join(known)}, got {wrong[0]!r}.")
    return [value for value in known if value in values]


def _thread_counts(given: Any) -> list[int]:
    values = [given] if isinstance(given, int | str) else given
    counts = [str(torch.get_num_threads() if value == "all" else value) for value in values]
    if wrong := [count for count in counts if not count.isdecimal() or not int(count)]:
        raise UserError(f"--threads takes positive numbers and 'all', got {wrong[0]!r}.")
    return sorted(set(map(int, counts)), reverse=True)


def select(
    words: Sequence[str],
    device: torch.device,
    full: bool = False,
    *,
    sizes: Any = None,
    passes: Any = None,
    dtypes: Any = None,
    layouts: Any = None,
    threads: Any = None,
    instruction_sets: Any = None,
) -> list[Case]:
    """The cases in the order to run them. ``None`` is a setting's default, or with ``full`` all."""
    on_cpu = device.type == "cpu"
    sizes = _parse_choices("--size", sizes, SIZES, SIZES if full else ["standard"])
    passes = _parse_choices("--passes", passes, PASSES, PASSES)
    dtypes = _parse_choices("--dtype", dtypes, DTYPES, DTYPES if full else DTYPES[:1])
    layouts = _parse_choices("--layout", layouts, LAYOUTS, LAYOUTS if full else LAYOUTS[:1])
    default_threads = ["all", 1] if full and on_cpu else ["all"]
    counts = _thread_counts(default_threads if threads is None else threads)
    known = ops.instruction_sets()[::-1] if on_cpu else ["cuda"]
    default = [ops.instruction_set()] if on_cpu and not full else known
    sets = tuple(_parse_choices("--instruction-set", instruction_sets, known, default))

    everything = workloads()
    for word in words:
        if not any(_matches(workload, word) for workload in everything):
            operators = ", ".join(dict.fromkeys(workload.operator for workload in everything))
            raise UserError(f"No workload has {word!r} in its name. The operators: {operators}.")
    wanted = {*sizes, "sample"} if sizes != ["large"] else {"large"}
    cases = [
        Case(workload, one_pass, dtype, layout, count, sets)
        for dtype, layout, count, workload in itertools.product(dtypes, layouts, counts, everything)
        if workload.size in wanted and (layout == "contiguous" or workload.maps)
        if not words or any(_matches(workload, word) for word in words)
        # Priors are float32 whatever the model's type.
        if dtype == "float32" or workload.operator != "prior_box"
        for one_pass in workload.passes
        if one_pass in passes
    ]
    if not cases:
        raise UserError(
            "No workload fits all of these settings. Only operators on feature maps have "
            "channels_last, and only those with gradients have passes other than forward."
        )
    return cases


def _matches(workload: Workload, word: str) -> bool:
    return word.lower() in f"{workload.operator} {workload.name}".lower()
