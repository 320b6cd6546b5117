"""``mmext convert``."""

import argparse

from mmext import apis

from .. import flags, paths

SUMMARY = "write a data set again, with its labels in another format"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="images, with labels of any format")
    parser.add_argument(
        "--to", required=True, metavar="FORMAT", help="dota, yolo, coco, x-anylabeling or geojson"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--format", help="the format in FOLDER (default: found from the files)")
    parser.add_argument(
        "--classes", nargs="+", metavar="NAME", help="class names (default: found from the files)"
    )
    parser.add_argument("--link", action="store_true", help="link to the images, and copy none")


def run(args: argparse.Namespace) -> None:
    paths.require_input(args.folder, "Name the folder that holds the images and labels.")
    paths.require_folder_output(args.out, "--out")
    print(apis.convert(**flags.keywords(args)))
