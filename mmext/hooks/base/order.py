"""The order in which a runner calls its hooks, and the places where mmext's cannot work."""

from collections.abc import Sequence

from mmengine.hooks import CheckpointHook, Hook, LoggerHook
from mmengine.runner import Priority, Runner, get_priority


def warn_if_misplaced(hook: Hook, runner: Runner) -> None:
    """Log a warning for each of :func:`misplacements`."""
    for message in misplacements(hook, runner.hooks):
        runner.logger.warning(message)


def misplacements(hook: Hook, hooks: Sequence[Hook]) -> list[str]:
    """Say what goes wrong for one of mmext's hooks at its place in ``hooks``, with the remedy."""
    name = type(hook).__name__
    place = max(index for index, other in enumerate(hooks) if other is hook)
    messages = []
    if any(type(other) is type(hook) for other in hooks[:place]):
        messages.append(
            f"{name} is registered more than once, so its work is repeated and the copies' records "
            "and scalars mix. Keep one: look in custom_hooks and in default_hooks."
        )
    for other in hooks[:place]:
        if harm := _harm(hook, other):
            messages.append(
                f"{name} (priority {_priority(hook)}) runs after {type(other).__name__} "
                f"({_priority(other)}), so {harm}. {_remedy(hook, other)}"
            )
    return messages


def describe_order(hooks: Sequence[Hook]) -> str:
    """List the hooks of each stage as they are called, with their priorities."""
    stages = [hook.get_triggered_stages() for hook in hooks]
    blocks = []
    for stage in Hook.stages:
        rows = [
            f"  {get_priority(hook.priority):>3}  {_level(hook):<12}  {type(hook).__name__}"
            for hook, its_stages in zip(hooks, stages, strict=True)
            if stage in its_stages
        ]
        if rows:
            blocks.append("\n".join([stage, *rows]))
    return "\n\n".join(blocks)


def _harm(hook: Hook, earlier: Hook) -> str | None:
    if isinstance(earlier, LoggerHook):
        return "the log and TensorBoard get its scalars late, and never the last ones"
    # Saving by epoch happens at a later stage than any check, whatever the priorities.
    saves_first = isinstance(earlier, CheckpointHook) and not earlier.by_epoch
    if saves_first and getattr(hook, "on_failure", None) == "raise":
        return "spoilt weights are saved before it can stop the run"
    # By name, since this module must not import MMDetection, nor the hooks that import it.
    if _is_a(earlier, "CheckInvalidLossHook") and _is_a(hook, "OpAccuracyHook"):
        return "a loss that is not finite can end the run before its origin is named"
    return None


def _remedy(hook: Hook, earlier: Hook) -> str:
    limit, default = get_priority(earlier.priority), type(hook).priority
    if get_priority(default) < limit:
        return f"Give it a priority under {limit}, such as its default, {default!r}."
    return (
        f"Give {type(earlier).__name__} a priority above {get_priority(hook.priority)}, or "
        f"{type(hook).__name__} one under that of {type(earlier).__name__}."
    )


def _is_a(hook: Hook, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(hook).__mro__)


def _level(hook: Hook) -> str:
    """The name of a hook's priority, or nothing for a number that has none."""
    number = get_priority(hook.priority)
    return next((level.name for level in Priority if level.value == number), "")


def _priority(hook: Hook) -> str:
    return f"{_level(hook)} {get_priority(hook.priority)}".lstrip()
