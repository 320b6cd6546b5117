"""Users' names and text, made fit for a message."""

from collections.abc import Sequence


def format_names(names: Sequence[str], limit: int = 5) -> str:
    """List the first few names, and count the rest."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def printable(text: str) -> str:
    """Escape what a file's name may hold and a terminal must not get."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
