"""``mmext report``."""

import argparse

from mmext import apis
from mmext.utils import UserError

from .. import paths

SUMMARY = "draw the hooks' records as one page"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", help="a log folder, or a work folder for its newest run"
    )
    parser.add_argument("other", nargs="?", metavar="DIR2", help="a second run, to compare with")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="the page (default: op_report.html in the log folder; op_comparison.html for two)",
    )
    parser.add_argument(
        "--fail-if-slower",
        type=float,
        metavar="PERCENT",
        help="exit with 1 if DIR2 is slower than DIR by more than this, beyond the noise",
    )


def run(args: argparse.Namespace) -> None:
    for folder in filter(None, (args.folder, args.other)):
        paths.require_input(folder, "Name a log folder or a work folder.")
    paths.require_file_output(args.out, "--out")
    result = apis.report(args.folder, args.other, out=args.out, fail_if_slower=args.fail_if_slower)
    print(result)
    if not result.passed:
        raise UserError(f"The second run is more than {args.fail_if_slower:g}% slower.")
