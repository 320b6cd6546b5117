"""Going back from a run's latest checkpoint, if that is damaged or has diverged."""

from typing import Any

from mmext.utils.state_dicts import nan_tensors
from mmext.utils.text import format_names

from .files import DamagedCheckpointError, load_checkpoint
from .location import earlier_checkpoints, is_local


def read_latest_sound(latest: str) -> tuple[str, dict[str, Any], list[str]]:
    """Read ``latest``, or the nearest one before it that is whole and has no NaN, for resuming.

    Returns:
        Its location, its contents, and warnings on those passed over. If all have a NaN, which a
        model's own constants can cause, it is the latest whole one.

    Raises:
        UserError: If all are damaged, or one is refused for another reason.
    """
    faults: list[str] = []
    whole = None
    for location in [latest, *(earlier_checkpoints(latest) if is_local(latest) else ())]:
        try:
            checkpoint = load_checkpoint(location, resuming=True)
        except DamagedCheckpointError as error:
            faults.append(str(error))
            continue
        passed_over = [*faults, f"Falling back to the earlier {location}."] if faults else []
        found = location, checkpoint, passed_over
        if not (names := nan_tensors(checkpoint.get("state_dict", {}))):
            return found
        whole = whole or found
        faults.append(f"{location} has NaN in {format_names(names)}.")
    if whole is None:
        raise DamagedCheckpointError(f"{faults[0]} Its folder has no earlier one that can be read.")
    return whole
