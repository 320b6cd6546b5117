"""``mmext detect``."""

import argparse

from mmext import apis
from mmext.utils import UserError
from mmext.utils.model_files import DEFAULT_SCORE_THR, is_config

from .. import flags, paths

SUMMARY = "find objects in images of any size, and in videos"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    images = parser.add_argument(
        "images", nargs="+", default=[], metavar="IMAGES", help="images, their folders, and videos"
    )
    images.required = False  # After a model, the first is taken for the checkpoint.
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="folder for pictures, labels and JSON"
    )
    parser.add_argument(
        "--score-thr",
        type=flags.score_thr,
        default=DEFAULT_SCORE_THR,
        metavar="SCORE",
        help="leave out detections with a lower score: a number, CLASS=SCORE,... or the "
        "errors.json of `mmext test`, for each class's best threshold (default: an exported "
        "file's, or %(default)s)",
    )
    for flag, kind, name, meaning in [
        ("--scale", float, "FACTOR", "resize images by this (default: as the config implies)"),
        ("--tile-size", int, "PIXELS", "side of a tile in the image (default: as it implies)"),
        ("--overlap", int, "PIXELS", "what neighbouring tiles share (default: 200 / scale)"),
        ("--batch-size", int, "N", "tiles or frames per pass (default: by their size and device)"),
    ]:
        parser.add_argument(flag, type=kind, metavar=name, help=meaning)
    parser.add_argument(
        "--whole", action="store_true", help="cut no tiles; resize each image as `mmext test` does"
    )
    parser.add_argument(
        "--picture-size",
        type=int,
        default=8192,
        metavar="PIXELS",
        help="longest side of a picture or video, or 0 for none (default: %(default)s)",
    )
    parser.add_argument(
        "--format",
        help="also write labels in this format, which is any that `mmext convert` writes",
    )
    flags.add_device(parser)
    flags.add_runtime(parser)
    flags.add_accelerate(parser)
    flags.add_cfg_options(parser)


def run(args: argparse.Namespace) -> None:
    if args.checkpoint is not None and not is_config(args.config):
        args.checkpoint, args.images = None, [args.checkpoint, *args.images]
    paths.require_trained_model(args.config, args.checkpoint)
    if not args.images:
        model = args.checkpoint or args.config
        raise UserError(f"There is no image. Name files or folders after the model, {model}.")
    paths.require_any_input(args.images, "Name image files or folders.")
    paths.require_folder_output(args.out, "--out")
    result = apis.detect(**flags.keywords(args))
    print(result)
    if result.skipped:
        from mmext.utils.progress import skipped_message

        raise UserError(skipped_message(result.skipped))
