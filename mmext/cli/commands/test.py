"""``mmext test``."""

import argparse
import os

from mmext import apis

from .. import flags, paths

SUMMARY = "score a model on a test set, and show where it goes wrong"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_run_arguments(parser, config=False)
    flags.add_runtime(parser)
    parser.add_argument(
        "--out",
        metavar="PATH",
        help="folder for DOTA's Task1_<class>.txt files, or a .pkl file for the raw predictions",
    )
    parser.add_argument(
        "--show-dir",
        metavar="DIR",
        help="save pictures of the detections; a relative path starts at the run's log folder",
    )
    parser.add_argument("--show", action="store_true", help="show the pictures in a window")
    parser.add_argument(
        "--wait-time",
        type=float,
        default=2.0,
        metavar="SECONDS",
        help="how long each picture is shown (default: %(default)s)",
    )
    parser.add_argument(
        "--errors-dir",
        metavar="DIR",
        help="folder for the report on where the model goes wrong (default: errors, in the run's "
        "log folder)",
    )
    parser.add_argument(
        "--errors-score-thr",
        type=float,
        metavar="SCORE",
        help="the least score at which that report counts a detection (default: the best F1's)",
    )
    parser.add_argument(
        "--no-errors", dest="errors", action="store_false", help="write no such report"
    )


def run(args: argparse.Namespace) -> None:
    paths.require_trained_model(args.config, args.checkpoint, sharded=True)
    paths.require_work_dir(args.work_dir)
    paths.require_file_output(args.out, "--out")
    paths.require_folder_output(args.errors_dir, "--errors-dir", "the error report's folder")
    if args.show_dir is not None and os.path.isabs(args.show_dir):
        paths.require_folder_output(args.show_dir, "--show-dir", "the picture folder")
    flags.export_local_rank(args)
    apis.test(**flags.keywords(args))
