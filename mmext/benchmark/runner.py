"""Measuring one case: the results are checked, and then all libraries are timed in rounds.

In each round every library has a turn, in which it repeats its call for a fixed time. Alternating
like this spreads a machine's drift over all of them.
"""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from mmext import ops
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import OpCall, observing
from mmext.ops.runtime.peaks import forget_peaks, peak_bandwidth, peak_flops
from mmext.ops.spec import no_reference

from .agreement import agreement
from .memory import peak_memory
from .peers import Peer, PeerError
from .rows import REFERENCE, Measurement, Row
from .selection import Case
from .worker.job import OpJob, Run, flatten, time_calls

# A slow peer gets fewer turns, so that they take about this long in all.
_SLOW_PEER_SECONDS, _MIN_TURNS = 5.0, 2
_IDLE_SECONDS, _IDLE_TRIES = 0.005, 60


class _TimedCall(NamedTuple):
    timing: Measurement
    turn: Callable[[], float]
    turns: int


@dataclass
class BenchmarkRunner:
    """Measures cases. ``seconds`` is the length of a turn, and ``limit`` a peer's timeout."""

    device: torch.device
    peers: Sequence[Peer]
    rounds: int
    seconds: float
    limit: float
    rows: list[Row] = field(default_factory=list)

    def measure(self, case: Case) -> list[Row]:
        """A row for each instruction set. They are added to ``rows`` too."""
        workload = case.workload
        about = (workload.operator, workload.name, workload.size, workload.grown_from)
        settings = (case.passes, case.dtype, case.layout, case.threads)
        rows = [Row(*about, *settings, name) for name in case.instruction_sets]
        try:
            with _num_threads(case.threads):
                self._measure_rows(rows, case)
        except (RuntimeError, TypeError, ValueError) as error:
            # An unsupported dtype, or a workload that exhausts memory, must not end a long run.
            for row in rows:
                row.mmext = Measurement(
                    "failed", f"{type(error).__name__}: {error}".partition("\n")[0]
                )
        self.rows += rows
        return rows

    def _measure_rows(self, rows: list[Row], case: Case) -> None:
        workload = case.workload
        job = workload.job(case.passes, getattr(torch, case.dtype), case.layout, self.device)
        run = workload.prepare(job)
        passed, timed = [], []
        for row in rows:
            with self._instruction_set(row):
                checked = _check(row, run)
            if row.mmext.status == "timed":
                results, calls = checked
                passed.append(row)
                timed.append(self._local(row.mmext, run, row))
        if not passed:
            return

        peers, plain = {}, {}
        if workload.plain is not None:
            name, prepare = workload.plain
            plain[name], run_plain = Measurement(), prepare(job)
            run_plain()
            timed.append(self._local(plain[name], run_plain))
        for peer in self.peers:
            try:
                timed.append(self._load_peer(peer, case, job, results, passed[0]))
                peers[peer.name] = timed[-1].timing
            except PeerError as error:
                peers[peer.name] = Measurement(error.status, error.note)
        peers[REFERENCE] = _reference_timing(case, calls)
        if peers[REFERENCE].status == "timed":
            work = [functools.partial(call.spec.reference, *call.args) for call in calls]
            timed.append(self._local(peers[REFERENCE], lambda: [one() for one in work]))
        del results, calls, checked
        self._run_rounds(timed)

        # A shared machine's speed drifts, so measure its peak rates again now.
        if workload.size in ("standard", "large"):
            forget_peaks()
        for row in passed:
            row.peers, row.plain = peers, plain
            with self._instruction_set(row):
                row.peak_bytes, row.extra_bytes = peak_memory(run, self.device)
            seconds = (row.mmext.median_ms or 0) / 1e3
            place = str(self.device)
            row.io_efficiency = row.bytes / seconds / peak_bandwidth(place, row.bytes)
            row.compute_efficiency = row.flops / seconds / peak_flops(place, row.dtype)

    def _load_peer(
        self, peer: Peer, case: Case, job: OpJob, results: list[Tensor], row: Row
    ) -> _TimedCall:
        if case.workload.spec is not None:
            raise PeerError("lacks", "")
        for smaller in filter(row.grew_from, self.rows):
            if peer.name in smaller.peers and (ms := smaller.peers[peer.name].median_ms):
                expected = ms / 1e3 * row.work_over(smaller)
                if expected > self.limit:
                    raise PeerError("too slow", f"not run: it would take {expected:.0f} s or more")
        theirs, seconds = peer.load(job, case.threads, self.limit)
        agrees, note = agreement(results, theirs, case.dtype, case.workload.is_nms)
        if not agrees:
            raise PeerError("differs", note)

        def turn() -> float:
            _wait_until_idle()
            return peer.turn(self.seconds, self.limit)

        turns = max(_MIN_TURNS, int(_SLOW_PEER_SECONDS / max(seconds, 1e-3)))
        return _TimedCall(Measurement(note=note), turn, turns)

    def _local(self, timing: Measurement, run: Run, row: Row | None = None) -> _TimedCall:
        def turn() -> float:
            with self._instruction_set(row):
                self._synchronize()
                return time_calls(run, self._synchronize, self.seconds)

        return _TimedCall(timing, turn, self.rounds)

    def _run_rounds(self, timed: list[_TimedCall]) -> None:
        for number in range(self.rounds):
            for timing, turn, turns in timed:
                # A slow peer's few turns are spread over the rounds.
                due = len(timing.turns_ms) * self.rounds <= number * turns
                if due and timing.status == "timed":
                    try:
                        timing.add(turn())
                    except PeerError as error:
                        vars(timing).update(vars(Measurement(error.status, error.note)))

    def _instruction_set(self, row: Row | None) -> AbstractContextManager[None]:
        if row is None or self.device.type != "cpu":
            return nullcontext()
        return ops.use_instruction_set(row.instruction_set)

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def _check(row: Row, run: Run) -> tuple[list[Tensor], list[OpCall]]:
    """Run once, record the cost, and compare a sample of each result with its reference."""
    calls: list[OpCall] = []
    with observing(calls.append):
        results = flatten(run())
    for call in calls:
        cost = call.spec.cost(*call.args)
        row.bytes, row.flops = row.bytes + cost.bytes, row.flops + cost.flops
        if call.spec.reference is not no_reference:
            found = check(call.spec, call.args, call.outputs)
            if not found.passed:
                note = f"{found.error:.2g} from the reference, where {found.threshold:g} is allowed"
                row.mmext = Measurement("differs", note)
        call.args = tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in call.args)
    return results, calls


def _reference_timing(case: Case, calls: list[OpCall]) -> Measurement:
    if any(call.spec.reference is no_reference for call in calls):
        return Measurement("lacks")
    size, cheap = case.workload.size, case.workload.cheap_reference
    affordable = size in ("small", "sample") or (size == "standard" and cheap)
    return Measurement() if affordable else Measurement("too slow")


@contextmanager
def _num_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _wait_until_idle() -> None:
    """Let this process's threads stop spinning, so that a peer has every core."""
    for _ in range(_IDLE_TRIES):
        before = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - before < _IDLE_SECONDS / 10:
            return
