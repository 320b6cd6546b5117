"""``mmext demo``."""

import argparse

from mmext import apis

from .. import flags, paths

SUMMARY = "train a small S2ANet on generated scenes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work-dir",
        metavar="DIR",
        default="work_dirs/demo",
        help="folder for the scenes, logs, weights and pictures (default: %(default)s)",
    )
    flags.add_cfg_options(parser)
    flags.add_run_device(parser)
    flags.add_verbose(parser)


def run(args: argparse.Namespace) -> None:
    paths.require_work_dir(args.work_dir)
    result = apis.demo(**flags.keywords(args))
    print(f"\n{result}")
