"""The schedule of a resumed run: it follows a new length, and other changed settings are named.

A checkpoint holds the settings of the optimiser and the schedulers along with their state, and
MMEngine lets all of it replace the config's.
"""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmengine.optim import BaseOptimWrapper, OptimWrapperDict
from mmengine.runner import IterBasedTrainLoop, Runner

from mmext.utils.progress import NOTICE

# In the message hub: the epochs and iterations that the run was to have, before each change.
_EARLIER_LENGTHS = "mmext_earlier_lengths"
# Compared even if the config leaves them out. Some optimisers keep state under other keys.
_USUAL_SETTINGS = ("lr", "weight_decay", "momentum", "betas", "eps", "decoupled_weight_decay")
_PLATEAU_STATE = ("best", "num_bad_epochs", "cooldown_counter", "last_step")

Group = dict[str, Any]
Length = Sequence[int]  # Epochs and iterations.


class ResumedSchedule:
    """Made before a checkpoint's state replaces the config's, to compare them afterwards."""

    def __init__(self, runner: Runner, checkpoint: Mapping[str, Any]) -> None:
        self._runner = runner
        self._asked = [_unscheduled(group) for group in _groups(runner)]
        info = checkpoint.get("message_hub", {}).get("runtime_info", {})
        self._old: Length = (info.get("max_epochs", 0), info.get("max_iters", 0))
        self._earlier: list[Length] = list(info.get(_EARLIER_LENGTHS, ()))
        # Without a length or the schedulers' state, there is nothing to compare them with.
        self._comparable = all(self._old) and "param_schedulers" in checkpoint
        built = (one for ones in _lists(runner.param_schedulers or []) for one in ones)
        self._keys = [set(one.state_dict()) for one in built] if self._asked else None
        saved = _lists(checkpoint.get("param_schedulers", []))
        self._saved_keys = [{*state, "anneal_func"} for states in saved for state in states]

    def reconcile(self) -> None:
        """Follow the config's length, and warn of its settings that the run does not follow."""
        runner = self._runner
        ignored = dict(self._ignored_by_optimizer())
        if self._comparable and runner.cfg.get("param_scheduler"):
            new = (runner.max_epochs, runner.max_iters)
            unit = int(isinstance(runner.train_loop, IterBasedTrainLoop))
            change = f"from {self._old[unit]} to {new[unit]} {('epochs', 'iterations')[unit]}"
            if new[unit] == self._old[unit] and self._same_schedulers():
                ignored.update(self._ignored_by_schedulers(new))
            elif new[unit] == self._old[unit]:
                self._follow(
                    new, "param_scheduler has other entries, and the schedule follows them"
                )
            elif (done := (runner.epoch, runner.iter)[unit]) < new[unit]:
                self._follow(new, f"The run's length went {change}, and the schedule follows it")
            else:
                runner.logger.warning(f"The run's length went {change}, but {done} are done.")
        if ignored:
            listed = "; ".join(f"{key}={a} (kept: {b})" for key, (a, b) in ignored.items())
            runner.logger.warning(
                f"A resumed run keeps its checkpoint's settings, and ignores {listed}. "
                "To train these weights with new settings, pass --cfg-options "
                "load_from=CHECKPOINT in place of --resume."
            )

    def _same_schedulers(self) -> bool:
        """MMEngine gives out the saved states by place, whatever the schedulers' types."""
        if self._keys is None:  # A script has called resume() before the schedulers were built.
            return True
        pairs = zip(self._keys, self._saved_keys, strict=False)
        return len(self._keys) == len(self._saved_keys) and all(
            own <= saved for own, saved in pairs
        )

    def _ignored_by_optimizer(self) -> Iterator[tuple[str, tuple[Any, Any]]]:
        named = (self._runner.cfg.get("optim_wrapper") or {}).get("optimizer") or ()
        for asked, group in zip(self._asked, _groups(self._runner), strict=False):
            kept = _unscheduled(group)
            for key in (*_USUAL_SETTINGS, *(named if isinstance(named, Mapping) else ())):
                if key in asked and key in kept and _differ(asked[key], kept[key]):
                    yield f"optim_wrapper.optimizer.{key}", (asked[key], kept[key])

    def _ignored_by_schedulers(self, length: Length) -> Iterator[tuple[str, tuple[Any, Any]]]:
        settings = _fitted(self._runner.cfg.param_scheduler, self._earlier, length)
        built, _ = _replay(self._runner, settings, steps=False)
        pairs = zip(_lists(built), _lists(self._runner.param_schedulers), strict=True)
        names = {key for entry in _entries(settings) for key in entry} | {"begin", "by_epoch"}
        for wanted, running in pairs:
            for place, (one, other) in enumerate(zip(wanted, running, strict=True)):
                asked, kept = one.state_dict(), other.state_dict()
                for key in sorted(names & asked.keys() - {"last_step"}):
                    if _differ(asked[key], kept[key]):
                        yield f"param_scheduler.{place}.{key}", (asked[key], kept[key])

    def _follow(self, new: Length, reason: str) -> None:
        runner, config = self._runner, self._runner.cfg.param_scheduler
        lengths = [*self._earlier, self._old]
        built, values = _replay(runner, _fitted(config, lengths, new))
        if _keep_plateaus(built, runner.param_schedulers):
            # What they have taken off depends on the metrics, so no replay can tell it.
            _, plain = _replay(runner, _fitted(config, self._earlier, self._old))
            for group, before, after in zip(_groups(runner), plain, values, strict=True):
                for key in _scheduled(group):
                    after[key] = group[key] * (after[key] / before[key] if before[key] else 1)
        rate = _groups(runner)[-1]["lr"]
        for group, replayed in zip(_groups(runner), values, strict=True):
            group.update(replayed)
        for running, wanted in zip(_lists(runner.param_schedulers), _lists(built), strict=True):
            running[:] = wanted
        runner.message_hub.update_info(_EARLIER_LENGTHS, [list(length) for length in lengths])
        now = _groups(runner)[-1]["lr"]
        note = f"{reason}: the learning rate goes on at {now:.3g}, where it was {rate:.3g}."
        if any("milestones" in entry for entry in _entries(config)):
            note += " The milestones are the config's, and were not moved."
        runner.logger.info(note, extra=NOTICE)


def _fitted(config: Any, lengths: Sequence[Length], new: Length) -> Any:
    """The schedulers' settings, where those that ended with the run now end at its new length."""
    fitted = copy.deepcopy(config)
    entries = _entries(fitted)
    for entry in entries:
        unit = 0 if entry.get("by_epoch", True) else 1
        begin, end = entry.get("begin", 0), new[unit]
        entry.setdefault("end", end)
        starts = [e.get("begin", 0) for e in entries if e.get("by_epoch", True) == (unit == 0)]
        # Where another scheduler starts at an old length, the config has been extended by hand.
        olds = {length[unit] for length in lengths if length[unit] > max(starts)}
        if _is_warm_up(entry) or end <= begin:
            continue
        if entry["end"] in olds:
            entry["end"] = end
        spans = {old - begin: end - begin for old in olds}
        for key in ("T_max", "total_steps"):
            if key in entry:
                entry[key] = (dict.fromkeys(olds, end) | spans).get(entry[key], entry[key])
        if (total := sum(entry.get("periods", ()))) in spans:
            *first, last = entry["periods"]
            entry["periods"] = [*first, max(1, last + spans[total] - total)]
    return fitted


def _is_warm_up(entry: Mapping[str, Any]) -> bool:
    """A warm-up keeps its length, even if the first run was no longer."""
    kind = str(entry["type"])
    rises = "Linear" in kind and entry.get("start_factor", 1 / 3) < entry.get("end_factor", 1)
    return not entry.get("begin") and (rises or "Constant" in kind or "Warmup" in kind)


def _replay(runner: Any, settings: Any, *, steps: bool = True) -> tuple[Any, list[Group]]:
    """New schedulers at the run's place, and the values that they give the optimiser's groups.

    Most schedulers work out a value from the one before, so they must take every step.
    """
    groups = _groups(runner)
    kept = [dict(group) for group in groups]
    for group in groups:
        group.update(_unscheduled(group))
    if hasattr(runner, "strategy"):
        built = runner.strategy.build_param_scheduler(settings, runner.optim_wrapper)
    else:
        built = runner.build_param_scheduler(settings)
    if steps:
        _step(runner, [scheduler for schedulers in _lists(built) for scheduler in schedulers])
    values = [dict(group) for group in groups]
    for group, before in zip(groups, kept, strict=True):
        group.clear()
        group.update(before)
    return built, values


def _step(runner: Runner, schedulers: Sequence[Any]) -> None:
    """Step as ``ParamSchedulerHook`` has done so far."""
    by_iteration = [scheduler for scheduler in schedulers if not scheduler.by_epoch]
    by_epoch = [scheduler for scheduler in schedulers if scheduler.by_epoch]
    left = runner.iter
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `scheduler.step")
        for epoch in range(runner.epoch + 1):
            whole = epoch < runner.epoch
            count = min(left, len(runner.train_dataloader)) if whole else left
            left -= count
            for scheduler in by_iteration * count + (by_epoch if whole else []):
                scheduler.step()


def _keep_plateaus(built: Any, running: Any) -> bool:
    """Carry over what each ``ReduceOnPlateauLR`` has seen, and tell whether there is one."""
    found = False
    for wanted, loaded in zip(_lists(built), _lists(running), strict=True):
        for new, old in zip(wanted, loaded, strict=True):
            if hasattr(new, "num_bad_epochs"):
                new.load_state_dict({key: getattr(old, key) for key in _PLATEAU_STATE})
                found = True
    return found


def _groups(runner: Runner) -> list[Group]:
    wrapper: Any = runner.optim_wrapper
    wrappers = wrapper.values() if isinstance(wrapper, OptimWrapperDict) else [wrapper]
    return [g for one in wrappers if isinstance(one, BaseOptimWrapper) for g in one.param_groups]


def _scheduled(group: Group) -> list[str]:
    return [key for key in group if f"initial_{key}" in group]


def _unscheduled(group: Group) -> Group:
    """A parameter group as it was before any scheduler changed it."""
    plain = group | {key: group[f"initial_{key}"] for key in _scheduled(group)}
    if "betas" in group and "initial_momentum" in group:
        plain["betas"] = (group["initial_momentum"], *group["betas"][1:])
    return plain


def _lists(schedulers: Any) -> list[list[Any]]:
    """Each optimiser's schedulers."""
    return list(schedulers.values()) if isinstance(schedulers, dict) else [schedulers]


def _entries(config: Any) -> list[Any]:
    """Each scheduler's settings. A config has one, a list, or either for each optimiser."""
    if isinstance(config, Mapping) and "type" in config:
        return [config]
    parts = config.values() if isinstance(config, Mapping) else config
    return [entry for part in parts for entry in _entries(part)]


def _differ(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return list(one) != list(other)
    return isinstance(one, int | float | str | Mapping | None) and one != other
