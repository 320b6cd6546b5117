"""Running the benchmark, and writing what it found."""

import dataclasses
import json
import math
import os
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from mmext import __version__
from mmext.ops.runtime.kernel_check import describe_device
from mmext.ops.runtime.user_operators import import_operators
from mmext.utils import UserError, atomic_write
from mmext.utils.arguments import Arguments
from mmext.utils.devices import usable_device
from mmext.utils.files import PathLike

from .peers import start_peers
from .rows import FORMAT_VERSION, Row
from .runner import BenchmarkRunner
from .selection import select
from .tables import describe_machine, format_timing, render

# The variables that change how fast an operator runs.
_VARIABLES = re.compile(r"(G?OMP|KMP|MKL|ONEDNN|DNNL|MALLOC)_\w+|ATEN_CPU_CAPABILITY|LD_PRELOAD")


@dataclasses.dataclass(frozen=True)
class BenchmarkResult:
    """What :func:`benchmark` measured. ``str()`` gives the tables that the command prints.

    Attributes:
        machine: The hardware, the versions of mmext and its peers, and the variables that matter.
        rows: One for each workload and setting, with the fields of ``benchmark.json``.
        files: The files that were written.
    """

    machine: dict[str, Any]
    rows: list[Row]
    files: list[Path]

    @property
    def passed(self) -> bool:
        """Whether all of mmext's calls ran and were right. Speed has no part in it."""
        return all(row.mmext.status == "timed" for row in self.rows)

    def __str__(self) -> str:
        return f"{render(self.machine, self.rows)}\n\nWritten: {', '.join(map(str, self.files))}"


def benchmark(
    words: str | Sequence[str] = (),
    *,
    device: str | torch.device = "cpu",
    peers: Mapping[str, PathLike] | None = None,
    find_peers: bool = True,
    full: bool = False,
    sizes: Sequence[str] | None = None,
    passes: Sequence[str] | None = None,
    dtypes: Sequence[str] | None = None,
    layouts: Sequence[str] | None = None,
    threads: Sequence[int | str] | None = None,
    instruction_sets: Sequence[str] | None = None,
    rounds: int = 5,
    seconds: float = 0.1,
    limit: float = 60.0,
    imports: Sequence[str] = (),
    out: PathLike = "work_dirs/benchmark",
) -> BenchmarkResult:
    """Time the registered operators beside their peers, the same operators of other libraries.

    Progress goes to standard error.

    Args:
        words: Only workloads with one of these in their operator's name or their own are run.
        device: ``'cpu'``, ``'cuda'`` or ``'cuda:N'``.
        peers: For ``'mmcv'``, ``'torchvision'``, ``'paddle'`` or ``'release'``, which is another
            installation of mmext, a Python that has it.
        find_peers: Also use those that this environment has.
        full: The settings from ``sizes`` to ``instruction_sets`` default to all of their values.
            Otherwise they default to the standard workloads in float32 and contiguous, with all
            threads and the instruction set in use.
        sizes: Of ``'small'``, ``'standard'`` and ``'large'``.
        passes: Of ``'forward'``, ``'backward'`` and ``'both'``. The default is all three.
        dtypes: Of ``'float32'``, ``'float64'``, ``'float16'`` and ``'bfloat16'``.
        layouts: Of ``'contiguous'`` and ``'channels_last'``.
        threads: Thread counts, where ``'all'`` is torch's present one.
        instruction_sets: Of :func:`mmext.ops.instruction_sets`, on a CPU.
        rounds: How often each library is timed. The libraries alternate.
        seconds: For how long a library's calls are repeated in one round.
        limit: The seconds after which a peer's call is given up.
        imports: Modules that register operators of your own.
        out: The folder for ``benchmark.json``, ``benchmark.md`` and ``benchmark.svg``.

    Returns:
        A row of times for each workload and setting, and the files that were written.

    Example:
        >>> result = benchmark("prior_box", sizes=["small"], find_peers=False, seconds=0.001)
        >>> result.passed, [row.workload for row in result.rows]
        (True, ['SSD300, last level'])
    """
    for flag, value in (("--rounds", rounds), ("--seconds", seconds), ("--limit", limit)):
        if not 0 < value < math.inf:
            raise Arguments().error(flag, "a positive number", value)
    place = usable_device(device)
    if place.type not in ("cpu", "cuda"):
        raise UserError(
            f"mmext has no kernels to time on {place}, where it runs the CPU's on copies. "
            "Pass --device cpu or --device cuda."
        )
    import_operators(imports)
    cases = select(
        [words] if isinstance(words, str) else words,
        place,
        full,
        sizes=sizes,
        passes=passes,
        dtypes=dtypes,
        layouts=layouts,
        threads=threads,
        instruction_sets=instruction_sets,
    )
    data, text, chart = (Path(out) / f"benchmark.{suffix}" for suffix in ("json", "md", "svg"))
    with ExitStack() as stack:
        started, versions = start_peers(peers or {}, find_peers, place, stack)
        machine = _machine(place, versions)
        bench = BenchmarkRunner(place, started, rounds, seconds, limit)
        _save(data, machine, bench, complete=False)
        for stale in (text, chart):
            stale.unlink(missing_ok=True)
        _log(describe_machine(machine))
        for count, case in enumerate(cases, 1):
            _log(f"[{count}/{len(cases)}] {case}", end="")
            rows = bench.measure(case)
            times = {f"mmext {row.instruction_set}": row.mmext for row in rows} | rows[0].peers
            shown = (f"{n} {format_timing(t)}" for n, t in times.items() if t.status != "lacks")
            _log(f" | ms: {', '.join(shown)}")
            _save(data, machine, bench, complete=count == len(cases))

    with atomic_write(text) as partial:
        partial.write_text(render(machine, bench.rows, markdown=True) + "\n", encoding="utf-8")
    drawn = _draw(bench.rows, machine["device"], chart)
    return BenchmarkResult(machine, bench.rows, [data, text, chart] if drawn else [data, text])


def _log(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def _machine(device: torch.device, peers: dict[str, str]) -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)[0]
    return {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "device": cpu if device.type == "cpu" else describe_device(device),
        "cpu": cpu,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "mmext": __version__,
        "torch": str(torch.__version__),
        "compiler": torch.ops.mmext.compiler_version(),
        "variables": {k: v for k, v in sorted(os.environ.items()) if _VARIABLES.fullmatch(k)},
        "peers": peers,
    }


def _save(path: Path, machine: dict[str, Any], bench: BenchmarkRunner, *, complete: bool) -> None:
    document = {
        "version": FORMAT_VERSION,
        "complete": complete,
        "machine": machine,
        "method": {"rounds": bench.rounds, "seconds": bench.seconds, "limit": bench.limit},
        "rows": bench.rows,
    }
    try:
        with atomic_write(path) as partial:
            partial.write_text(json.dumps(document, default=vars) + "\n")
    except OSError as error:
        raise UserError(f"Cannot write {path} ({error.strerror}). Choose another --out.") from None


def _draw(rows: list[Row], device: str, path: Path) -> bool:
    timed = [row for row in rows if row.mmext.median_ms]
    if not timed:
        _log("There is no chart, because nothing was timed.")
        return False
    try:
        from .chart import draw
    except ImportError as error:
        _log(f"There is no chart: it needs Matplotlib ({error}). Run `pip install matplotlib`.")
        return False
    with atomic_write(path) as partial:
        draw(timed, device, partial)
    return True
