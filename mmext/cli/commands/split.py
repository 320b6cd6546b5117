"""``mmext split``."""

import argparse

from mmext.utils import UserError

SUMMARY = "cut large images and their labels into tiles"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", metavar="FOLDER", help="images, with labels of any format or none"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    for flag, default, name, meaning in [
        ("--tile-size", 1024, "PIXELS", "side of a tile"),
        ("--overlap", 200, "PIXELS", "what neighbouring tiles share"),
        ("--iof-thr", 0.7, "SHARE", "a tile gets an object if it shows this much of it"),
        ("--image-rate-thr", 0.6, "SHARE", "leave out tiles that the image fills no better"),
        ("--image-format", "png", "SUFFIX", "png, jpg, tif or bmp"),
    ]:
        parser.add_argument(
            flag,
            type=type(default),
            default=default,
            metavar=name,
            help=f"{meaning} (default: %(default)s)",
        )
    parser.add_argument(
        "--rates",
        nargs="+",
        type=float,
        default=[1.0],
        metavar="RATE",
        help="cut once for each, with the size and the overlap divided by it (default: 1)",
    )
    padding = parser.add_mutually_exclusive_group()
    padding.add_argument(
        "--padding",
        nargs=3,
        type=int,
        metavar=("B", "G", "R"),
        help="what fills a tile round a small image (default: 104 116 124)",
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
        help="LOW HIGH, or image: the values of a 16-bit or float image that become 0 and 255",
    )


def run(args: argparse.Namespace) -> None:
    from mmext.data_tools.split.splitter import split
    from mmext.datasets.tiling import PADDING
    from mmext.utils.progress import skipped_message

    result = split(
        args.folders,
        args.out,
        tile_size=args.tile_size,
        overlap=args.overlap,
        rates=args.rates,
        iof_thr=args.iof_thr,
        image_rate_thr=args.image_rate_thr,
        padding=None if args.no_padding else args.padding or PADDING,
        image_format=args.image_format,
        format=args.format,
        classes=args.classes,
        value_range=args.value_range and _value_range(args.value_range),
    )
    print(result)
    if result.skipped:
        raise UserError(skipped_message(result.skipped))


def _value_range(words: list[str]) -> tuple[float, float] | str:
    if words == ["image"]:
        return "image"
    try:
        low, high = map(float, words)
    except ValueError:
        raise UserError(
            f"--value-range must be two numbers or the word image, got {' '.join(words)!r}."
        ) from None
    return low, high
