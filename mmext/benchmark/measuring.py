"""Measuring one case: the results are checked, and then all contenders take turns."""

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
from .peers import NoTime, Peer
from .rows import REFERENCE, Row, Timing
from .selection import Case
from .worker.job import Job, Run, flatten, take_turn

# A slow peer gets fewer turns, so that they take about this long in all.
_SLOW_PEER_SECONDS, _FEWEST_TURNS = 5.0, 2
_QUIET_SECONDS, _QUIET_TRIES = 0.005, 60


class _Contender(NamedTuple):
    timing: Timing
    turn: Callable[[], float]
    turns: int


@dataclass
class Bench:
    """``seconds`` is the length of a turn, and ``limit`` how long a peer may take for a call."""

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
            with _threads(case.threads):
                self._fill(rows, case)
        except (RuntimeError, TypeError, ValueError) as error:
            # One type that an operator refuses, or one size too many, must not end a long run.
            for row in rows:
                row.mmext = Timing("failed", f"{type(error).__name__}: {error}".partition("\n")[0])
        self.rows += rows
        return rows

    def _fill(self, rows: list[Row], case: Case) -> None:
        workload = case.workload
        job = workload.job(case.passes, getattr(torch, case.dtype), case.layout, self.device)
        run = workload.prepare(job)
        right, contenders = [], []
        for row in rows:
            with self._variant(row):
                checked = _check(row, run)
            if row.mmext.status == "timed":
                results, calls = checked
                right.append(row)
                contenders.append(self._here(row.mmext, run, row))
        if not right:
            return

        peers, plain = {}, {}
        if workload.plain is not None:
            name, prepare = workload.plain
            plain[name], simple = Timing(), prepare(job)
            simple()
            contenders.append(self._here(plain[name], simple))
        for peer in self.peers:
            try:
                contenders.append(self._enter(peer, case, job, results, right[0]))
                peers[peer.name] = contenders[-1].timing
            except NoTime as error:
                peers[peer.name] = Timing(error.status, error.note)
        peers[REFERENCE] = _reference_timing(case, calls)
        if peers[REFERENCE].status == "timed":
            work = [functools.partial(call.spec.reference, *call.args) for call in calls]
            contenders.append(self._here(peers[REFERENCE], lambda: [one() for one in work]))
        del results, calls, checked
        self._take_turns(contenders)

        # A shared machine's speed drifts, so the peaks are those of the moment.
        if workload.size in ("standard", "large"):
            forget_peaks()
        for row in right:
            row.peers, row.plain = peers, plain
            with self._variant(row):
                row.peak_bytes, row.extra_bytes = peak_memory(run, self.device)
            seconds = (row.mmext.median_ms or 0) / 1e3
            place = str(self.device)
            row.io_efficiency = row.bytes / seconds / peak_bandwidth(place, row.bytes)
            row.compute_efficiency = row.flops / seconds / peak_flops(place, row.dtype)

    def _enter(
        self, peer: Peer, case: Case, job: Job, results: list[Tensor], row: Row
    ) -> _Contender:
        if case.workload.spec is not None:
            raise NoTime("lacks", "")
        for smaller in filter(row.grew_from, self.rows):
            if peer.name in smaller.peers and (ms := smaller.peers[peer.name].median_ms):
                expected = ms / 1e3 * row.work_over(smaller)
                if expected > self.limit:
                    raise NoTime("too slow", f"not run: it would take {expected:.0f} s or more")
        theirs, seconds = peer.load(job, case.threads, self.limit)
        agrees, note = agreement(results, theirs, case.dtype, case.workload.suppresses)
        if not agrees:
            raise NoTime("differs", note)

        def turn() -> float:
            _wait_until_quiet()
            return peer.turn(self.seconds, self.limit)

        turns = max(_FEWEST_TURNS, int(_SLOW_PEER_SECONDS / max(seconds, 1e-3)))
        return _Contender(Timing(note=note), turn, turns)

    def _here(self, timing: Timing, run: Run, row: Row | None = None) -> _Contender:
        def turn() -> float:
            with self._variant(row):
                self._wait()
                return take_turn(run, self._wait, self.seconds)

        return _Contender(timing, turn, self.rounds)

    def _take_turns(self, contenders: list[_Contender]) -> None:
        for number in range(self.rounds):
            for timing, turn, turns in contenders:
                # A slow peer's few turns are spread over the rounds.
                due = len(timing.turns_ms) * self.rounds <= number * turns
                if due and timing.status == "timed":
                    try:
                        timing.add(turn())
                    except NoTime as error:
                        vars(timing).update(vars(Timing(error.status, error.note)))

    def _variant(self, row: Row | None) -> AbstractContextManager[None]:
        if row is None or self.device.type != "cpu":
            return nullcontext()
        return ops.use_instruction_set(row.instruction_set)

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def _check(row: Row, run: Run) -> tuple[list[Tensor], list[OpCall]]:
    """Run once, note the cost, and hold a sample of each kernel's result to its reference."""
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
                row.mmext = Timing("differs", note)
        call.args = tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in call.args)
    return results, calls


def _reference_timing(case: Case, calls: list[OpCall]) -> Timing:
    if any(call.spec.reference is no_reference for call in calls):
        return Timing("lacks")
    size, cheap = case.workload.size, case.workload.cheap_reference
    affordable = size in ("small", "sample") or (size == "standard" and cheap)
    return Timing() if affordable else Timing("too slow")


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _wait_until_quiet() -> None:
    """Let this process's threads stop spinning, so that a peer has every core."""
    for _ in range(_QUIET_TRIES):
        before = time.process_time()
        time.sleep(_QUIET_SECONDS)
        if time.process_time() - before < _QUIET_SECONDS / 10:
            return
