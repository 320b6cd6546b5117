"""``mmext report``."""

import argparse

from mmext import apis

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


def run(args: argparse.Namespace) -> None:
    print(apis.report(args.folder, args.other, out=args.out))
