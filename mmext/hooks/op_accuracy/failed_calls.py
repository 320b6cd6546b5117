"""Keeping failed calls in a run's log folder, within a limit on disk use."""

import random
import re
import shlex
from dataclasses import replace
from pathlib import Path

from mmext.ops.runtime.accuracy import isolated_check
from mmext.ops.runtime.observers import OpCall, device_of

from ..records import Site
from .saved_calls import SavedCall

FOLDER = "failed_calls"


class FailedCalls:
    """Saves the first failure of each operator, direction, layer and type.

    The ranks share ``limit_mb`` equally.
    """

    def __init__(self, log_dir: str, limit_mb: float, rank: int, world_size: int) -> None:
        self._log_dir, self._rank = Path(log_dir), rank
        self._room = limit_mb * 2**20 / world_size
        self._saved: set[tuple[str | None, ...]] = set()

    def save(
        self, call: OpCall, site: Site, place: str, *, seed: int, threshold: float | None
    ) -> tuple[str | None, str]:
        """Return the file's path from the log folder, if there is one, and a sentence on it."""
        key = site.op, site.direction, site.layer, site.dtype
        if key in self._saved:
            return None, ""
        saved = SavedCall(
            site.op, site.direction, place, site.device, threshold, seed, call.args, call.outputs
        )
        stem = re.sub(r"[^A-Za-z0-9_]", "_", site.op)[:60]
        name = f"{FOLDER}/{stem}_{site.direction}_rank{self._rank}_{len(self._saved)}.safetensors"
        try:
            with isolated_check(device_of(call.args)):
                # The whole call is the better evidence, but one must not crowd out the others.
                if saved.size() > self._room / 2 and call.spec.shrink is not None:
                    args, outputs = call.spec.shrink(call.args, call.outputs, random.Random(seed))
                    saved = replace(saved, seed=None, args=args, outputs=outputs)
                if saved.size() > self._room:
                    return None, " The call was not saved, since it would exceed max_saved_mb."
                saved.save(self._log_dir / name)
        except Exception as error:  # A full disk must not hide the failure itself.
            return None, f" The call could not be saved: {error}."
        self._saved.add(key)
        self._room -= (self._log_dir / name).stat().st_size
        return name, f" To see where, run: mmext replay {shlex.quote(str(self._log_dir / name))}"
