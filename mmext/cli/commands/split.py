"""``mmext split``."""

import argparse

from mmext import apis
from mmext.utils import UserError

from .. import flags, paths

SUMMARY = "cut large images and their labels into tiles"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", metavar="FOLDER", help="images, with labels of any format or none"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    for flag, kind, name, meaning in [
        ("--tile-size", int, "PIXELS", "side of a tile (default: 1024)"),
        ("--overlap", int, "PIXELS", "what neighbouring tiles share (default: 200)"),
        ("--iof-thr", float, "SHARE", "of an object that a tile must show (default: 0.7)"),
        ("--image-rate-thr", float, "SHARE", "of a tile that the image must fill (default: 0.6)"),
        ("--image-format", str, "SUFFIX", "png, jpg, tif or bmp (default: png)"),
    ]:
        parser.add_argument(flag, type=kind, metavar=name, help=meaning)
    parser.add_argument(
        "--rates",
        nargs="+",
        type=float,
        metavar="RATE",
        help="cut once for each, with the size and the overlap divided by it (default: 1)",
    )
    padding = parser.add_mutually_exclusive_group()
    padding.add_argument(
        "--padding",
        nargs=3,
        type=int,
        metavar=("B", "G", "R"),
        help="what fills a tile around a small image (default: 104 116 124)",
    )
    padding.add_argument("--no-padding", action="store_true", help="leave such a tile small")
    parser.add_argument("--format", help="the labels' format (default: found from the files)")
    parser.add_argument(
        "--classes", nargs="+", metavar="NAME", help="class names (default: found from the files)"
    )
    parser.add_argument(
        "--value-range",
        nargs="+",
        metavar="VALUE",
        help="LOW HIGH, such a pair for each band, or image: the values of a 16-bit or float image "
        "that become 0 and 255",
    )
    parser.add_argument(
        "--bands", nargs="+", type=int, metavar="BAND", help="as the config's LoadImage has them"
    )
    parser.add_argument(
        "--percentiles",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="stretch each band of each image between these, as the config's LoadImage does",
    )


def run(args: argparse.Namespace) -> None:
    from mmext.utils.progress import skipped_message

    for folder in args.folders:
        paths.require_input(folder, "Name the folder that holds the images and labels.")
    paths.require_folder_output(args.out, "--out")
    # A flag that is not given is left out, so that the function's default holds.
    options = {name: value for name, value in flags.keywords(args).items() if value is not None}
    if options.pop("no_padding"):
        options["padding"] = None
    if args.value_range:
        options["value_range"] = _value_range(args.value_range)
    result = apis.split(**options)
    print(result)
    if result.skipped:
        raise UserError(skipped_message(result.skipped))


def _value_range(words: list[str]) -> tuple[float, float] | list[tuple[float, float]] | str:
    if words == ["image"]:
        return "image"
    try:
        pairs = list(zip(map(float, words[::2]), map(float, words[1::2]), strict=True))
    except ValueError:
        raise UserError(
            f"--value-range must be pairs of numbers or the word image, got {' '.join(words)!r}."
        ) from None
    return pairs[0] if len(pairs) == 1 else pairs
