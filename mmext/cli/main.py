"""The ``mmext`` command. Nothing heavy is imported until the arguments have been read."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

from mmext import __version__
from mmext.engine.errors import user_message
from mmext.utils.files import full_disk
from mmext.utils.signals import Terminated, interruption, on_sigterm, raise_terminated

from . import commands


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. A :class:`UserError` is printed as one message, with no traceback.

    Args:
        argv: The words after ``mmext``. The default is this process's.

    Returns:
        The exit status: 0, 1 after a :class:`UserError`, 130 after Ctrl-C, or 143 after SIGTERM.
    """
    args = _parser().parse_args(argv)
    try:
        with on_sigterm(raise_terminated):
            args.run(args)
    except (Exception, KeyboardInterrupt) as error:
        stop, message = interruption(error), user_message(error)
        # After a signal, only a failure to save the work is news.
        if message is not None and (stop is None or full_disk(error)):
            print(f"mmext {args.command}: error: {message}", file=sys.stderr)
        if stop is not None:
            note = f". {stop}" if stop.args else ""
            print(f"mmext {args.command}: interrupted{note}", file=sys.stderr)
            return 143 if isinstance(stop, Terminated) else 130
        if message is None:
            raise
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mmext", description="Oriented detection on fast, checked operators."
    )
    parser.add_argument("--version", action="version", version=f"mmext {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        module = import_module(f"{commands.__name__}.{found.name}")
        command = subparsers.add_parser(
            found.name.replace("_", "-"),
            help=module.SUMMARY,
            description=f"{module.SUMMARY[0].upper()}{module.SUMMARY[1:]}.",
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
