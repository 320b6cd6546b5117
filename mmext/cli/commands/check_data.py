"""``mmext check-data``."""

import argparse
import shlex

from mmext import apis
from mmext.utils import UserError
from mmext.utils.config_files import named_path

from .. import flags, paths

SUMMARY = "check images and labels, draw samples, and write a config that trains on them"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="CONFIG_OR_FOLDER", help="a config file, or a folder of images and labels"
    )
    parser.add_argument(
        "--write-config", metavar="FILE", help="write a short config that trains on the folder"
    )
    parser.add_argument(
        "--minutes",
        type=float,
        metavar="N",
        help="time some steps, and make the written config's run take that long here",
    )
    parser.add_argument(
        "--size",
        choices=["small", "medium", "large"],
        help="the written config's model (default: small for a CPU, medium for a GPU)",
    )
    parser.add_argument(
        "--base", metavar="CONFIG", help="adapt this config to the folder, with its own model"
    )
    flags.add_run_device(parser)
    parser.add_argument(
        "--heading",
        nargs="*",
        metavar="CLASS",
        help="also learn which way these classes point (default: all), from the order of corners",
    )
    parser.add_argument(
        "--front-side",
        type=int,
        metavar="N",
        help="the side that is an object's front, from corner N to the next (default: 1)",
    )
    parser.add_argument("--overwrite", action="store_true", help="let --write-config replace FILE")
    parser.add_argument(
        "--sheet",
        metavar="FILE",
        help="the picture of samples (default: work_dirs/check-data/<name>.jpg)",
    )
    parser.add_argument(
        "--format", help="the format of the folder's labels (default: found from the files)"
    )
    parser.add_argument(
        "--bands",
        nargs="+",
        type=int,
        metavar="BAND",
        help="a folder's bands for red, green, blue and any more, from 1 (default: the colours)",
    )
    parser.add_argument(
        "--headers-only",
        action="store_true",
        help="do not decode every image: faster, but a damaged one may pass",
    )
    parser.add_argument(
        "--all", action="store_true", help="list every problem, not only ten of each kind"
    )
    flags.add_cfg_options(parser)


def run(args: argparse.Namespace) -> None:
    remedy = "Give a config file, or a folder of images and labels."
    paths.require_input(named_path(args.source), remedy)
    paths.require_file_output(args.write_config, "--write-config")
    paths.require_file_output(args.sheet, "--sheet")
    report = apis.check_data(
        args.source,
        sheet=args.sheet,
        write_config=args.write_config,
        overwrite=args.overwrite,
        format=args.format,
        bands=args.bands,
        heading=args.heading or args.heading is not None,
        front_side=args.front_side,
        minutes=args.minutes,
        size=args.size,
        base=args.base,
        device=args.device,
        decode=not args.headers_only,
        cfg_options=flags.cfg_options(args),
    )
    print(report.text(all_problems=args.all), flush=True)
    if not report.passed:
        raise UserError(f"The data has {len(report.errors)} error(s), which are listed above.")
    if report.config is not None:
        config, folder = shlex.quote(str(report.config)), shlex.quote(args.source)
        work_dir = shlex.quote(f"work_dirs/{report.config.stem}")
        device = f" --device {shlex.quote(args.device)}" if args.device else ""
        print(f"Next:\n  mmext train {config}{device}")
        print(f"  mmext detect {config} {work_dir} {folder} --out found")
