"""``mmext compare``."""

import argparse

from mmext import apis
from mmext.utils import UserError
from mmext.utils.config_files import named_path

from .. import flags, paths

SUMMARY = "run the same batches in two set-ups, and name the layer at which they part"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="config file")
    parser.add_argument(
        "checkpoint",
        nargs="?",
        metavar="CHECKPOINT",
        help="weights for both set-ups (default: those that training would begin with)",
    )
    parser.add_argument(
        "--against",
        required=True,
        metavar="SETUP",
        help="amp, compile, cuda, float64, or another config file",
    )
    parser.add_argument(
        "--batches", type=int, default=2, metavar="N", help="training batches (default: 2)"
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="ERROR",
        help="the greatest relative error that passes (default: by the coarser precision)",
    )
    parser.add_argument(
        "--all-layers", action="store_true", help="list every layer, not only the worst"
    )
    flags.add_cfg_options(parser)
    flags.add_device(parser, None, "cpu; with --against cuda, this stands for cuda")


def run(args: argparse.Namespace) -> None:
    paths.require_model(args.config, args.checkpoint)
    if not args.against.isidentifier():  # The other set-ups are single words.
        paths.require_input(named_path(args.against), "--against takes a set-up or a config file.")
    options = flags.keywords(args)
    all_layers = options.pop("all_layers")
    result = apis.compare(**options)
    print(result.describe(all_layers=all_layers))
    if not result.passed:
        raise UserError("The two set-ups disagree.")
