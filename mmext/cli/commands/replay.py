"""``mmext replay``."""

import argparse

from mmext import apis
from mmext.utils import UserError

from .. import flags, paths

SUMMARY = "rerun an operator call that failed its check"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a file in a log folder's failed_calls")
    flags.add_device(parser, None, "where the call ran")
    flags.add_imports(parser)


def run(args: argparse.Namespace) -> None:
    paths.require_input(args.file, "Name a file in the log folder's failed_calls.")
    result = apis.replay(args.file, device=args.device, imports=args.imports)
    print(result)
    if not result.passed:
        raise UserError("The kernel still disagrees with its reference.")
