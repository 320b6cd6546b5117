"""Formatting users' names and text for messages."""

from collections.abc import Sequence


def format_names(names: Sequence[str], limit: int = 5) -> str:
    """List the first few names, and count the rest."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def printable(text: str) -> str:
    """Escape control characters and surrogates, which a file's name may hold, for a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
