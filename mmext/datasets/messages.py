"""Helpers for the warnings and errors about a user's data."""

import logging

from mmengine.logging import print_log


def warn(message: str) -> None:
    """Write a warning to the run's log."""
    print_log(message, logger="current", level=logging.WARNING)


def quote(text: str) -> str:
    """Quote a piece of a user's file for a message, cut short if it is long."""
    return repr(text if len(text) <= 80 else text[:77] + "...")
