"""``mmext export``."""

import argparse

from mmext import apis

from .. import flags, paths

SUMMARY = "write a trained detector as one file: checked ONNX, or weights and settings"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "--out",
        default="model.onnx",
        metavar="FILE",
        help="an .onnx file, a .safetensors file of weights and settings, or a .pt2 file for "
        "torch.export (default: %(default)s)",
    )
    parser.add_argument(
        "--size",
        type=_size,
        metavar="WIDTHxHEIGHT",
        help="of the input images; one number for a square (default: as the test pipeline gives)",
    )
    parser.add_argument(
        "--dynamic", action="store_true", help="let the file take any height and width"
    )
    parser.add_argument(
        "--nms",
        action="store_true",
        help="put the score threshold and rotated NMS into the file, which then gives final boxes",
    )
    parser.add_argument(
        "--opset",
        type=int,
        metavar="N",
        help="ONNX's opset, from 17 to 20; 17 for TensorRT 8 (default: 18)",
    )
    parser.add_argument(
        "--int8",
        action="store_true",
        help="quantise the hidden layers on training images, and print the AP before and after",
    )
    parser.add_argument(
        "--score-thr",
        type=flags.score_thr,
        metavar="SCORE",
        help="thresholds to store for `mmext detect`, in any form that it takes",
    )
    flags.add_cfg_options(parser)


def run(args: argparse.Namespace) -> None:
    paths.require_trained_model(args.config, args.checkpoint)
    paths.require_file_output(args.out, "--out")
    print(apis.export(**flags.keywords(args)))


def _size(text: str) -> tuple[int, int]:
    sides = text.lower().replace(",", "x").split("x")
    if len(sides) > 2 or not all(side.strip().isdecimal() for side in sides):
        raise argparse.ArgumentTypeError(f"write it as 640x512 or 1024, not {text!r}")
    return int(sides[0]), int(sides[-1])
