"""``mmext demo``."""

import argparse

from mmext import apis

from .. import flags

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


def run(args: argparse.Namespace) -> None:
    result = apis.demo(args.work_dir, cfg_options=flags.cfg_options(args), device=args.device)
    print(f"\n{result}")
