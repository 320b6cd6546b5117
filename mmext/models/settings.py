"""Checks on the free-form dicts in a model's config."""

from collections.abc import Mapping, Sequence

from mmext.utils import UserError


def check_keys(
    settings: Mapping[str, object], known: Sequence[str], name: str, required: Sequence[str] = ()
) -> None:
    """Refuse a key that would be ignored, which is most often a misspelt one, or a missing key."""
    for key in settings:
        if key not in known:
            raise UserError(f"{name} has no setting {key!r}. It takes: {', '.join(known)}.")
    for key in required:
        if key not in settings:
            raise UserError(f"{name} needs the setting {key!r}.")
