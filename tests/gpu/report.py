"""What the parts of ``make check-gpu`` found: a file for each, and one report of them all."""

import json
import time
import traceback
from dataclasses import asdict, dataclass, field

from mmext.utils import atomic_write

PASSED, FAILED, NOT_RUN, NOT_APPLICABLE = "passed", "FAILED", "NOT RUN", "not applicable"
# A part has the first of these that any of its checks has.
_WORST_FIRST = (FAILED, NOT_RUN, NOT_APPLICABLE, PASSED)
REPORT = "report.md"


class Failure(Exception):
    """A check found a fault."""


class CannotRun(Exception):
    """A check lacks something that it needs, so the proof is incomplete."""


class NotApplicable(Exception):
    """A check is only for another kind of machine, such as one with a compiled MMCV."""


@dataclass
class Result:
    """One part's. ``checks`` has the status, name and finding of each of its checks."""

    part: str
    setting: list[str]
    checks: list[tuple[str, str, str]] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def status(self):
        statuses = [status for status, _, _ in self.checks]
        return min(statuses, key=_WORST_FIRST.index, default=NOT_RUN)


def _attempt(function):
    try:
        return PASSED, function()
    except Failure as error:
        return FAILED, str(error)
    except CannotRun as error:
        return NOT_RUN, str(error)
    except NotApplicable as error:
        return NOT_APPLICABLE, str(error)
    except Exception:
        return FAILED, traceback.format_exc(limit=-1).strip()


class Report:
    """The results in a folder. Only those count that were found in this ``setting``.

    Args:
        folder: Where the results and the report are.
        parts: The names of all parts, in order.
        setting: Lines that describe the code and the machine.
        rehearsal: Whether the CPU stood in for a GPU.
    """

    def __init__(self, folder, parts, setting, rehearsal):
        self.folder, self.parts, self.setting, self.rehearsal = folder, parts, setting, rehearsal

    def run(self, part, checks):
        """Run pairs of a name and a function that returns its finding. A failure stops no other."""
        result, start = Result(part, self.setting), time.monotonic()
        # If this process is killed, no earlier pass is left standing.
        unfinished = (FAILED, "the rest", "the run ended before this part did")
        for name, function in checks:
            self._save(Result(part, self.setting, [*result.checks, unfinished]))
            print(f"{part}: {name}: ", end="", flush=True)
            status, finding = _attempt(function)
            print(status, flush=True)
            result.checks.append((status, name, finding))
        result.seconds = time.monotonic() - start
        self._save(result)
        return result

    def _save(self, result):
        with atomic_write(self.folder / f"{result.part}.json") as partial:
            partial.write_text(json.dumps(asdict(result)))
        with atomic_write(self.folder / REPORT) as partial:
            partial.write_text(f"{self}\n", encoding="utf-8")

    def _load(self, part):
        path = self.folder / f"{part}.json"
        why = f"run `make check-gpu PARTS={part}`"
        if path.exists():
            result = Result(**json.loads(path.read_text()))
            if result.setting == self.setting:
                return result
            why = f"the code or the machine has changed since it ran, so {why}"
        return Result(part, self.setting, [(NOT_RUN, "all checks", why)])

    def __str__(self):
        results = [self._load(part) for part in self.parts]
        statuses = {result.status for result in results}
        verdict = FAILED if FAILED in statuses else "INCOMPLETE" if NOT_RUN in statuses else PASSED
        title = "REHEARSAL on the CPU, which says nothing of a GPU" if self.rehearsal else "GPU"
        lines = [f"mmext check-gpu, {title}: {verdict}", *self.setting]
        for result in results:
            took = f" in {result.seconds:.0f} s" * (result.seconds >= 1)
            lines += ["", f"{result.part}: {result.status}{took}"]
            for status, name, finding in result.checks:
                mark = "" if status == PASSED else f"{status}: "
                lines.append(f"  {name}: {mark}{finding}".replace("\n", "\n      "))
        return "\n".join(["```text", *lines, "```"])


def succeeded(results):
    """Whether some of these parts passed, and the others do not apply."""
    return {result.status for result in results} - {NOT_APPLICABLE} == {PASSED}
