"""``mmext export``."""

import argparse

from mmext import apis

from .. import flags, paths

SUMMARY = "write a trained OBBNet or S2ANet in standard ONNX operators, and check the file"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="config file")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="checkpoint file or work folder")
    parser.add_argument(
        "--out",
        default="model.onnx",
        metavar="FILE",
        help="an .onnx file, or a .pt2 file for torch.export (default: %(default)s)",
    )
    parser.add_argument(
        "--size",
        type=_size,
        metavar="WIDTHxHEIGHT",
        help="of the input images; one number for a square (default: as the test pipeline gives)",
    )
    flags.add_cfg_options(parser)


def run(args: argparse.Namespace) -> None:
    paths.require_model(args.config, args.checkpoint)
    paths.require_file_output(args.out, "--out")
    print(apis.export(**flags.keywords(args)))


def _size(text: str) -> tuple[int, int]:
    sides = text.lower().replace(",", "x").split("x")
    if len(sides) > 2 or not all(side.strip().isdecimal() for side in sides):
        raise argparse.ArgumentTypeError(f"write it as 640x512 or 1024, not {text!r}")
    return int(sides[0]), int(sides[-1])
