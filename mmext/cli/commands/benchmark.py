"""``mmext benchmark``."""

import argparse

from mmext import apis
from mmext.utils import UserError

from .. import flags, paths

SUMMARY = "time every operator beside its peers"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", nargs="*", metavar="WORD", help="run the workloads with one of these in their name"
    )
    parser.add_argument(
        "--device", default="cpu", help="cpu, cuda or cuda:N (default: %(default)s)"
    )
    parser.add_argument(
        "--peer",
        dest="peers",
        action="append",
        default=[],
        metavar="NAME=PYTHON",
        help="mmcv, torchvision, paddle or release (another mmext), and a Python that has it",
    )
    parser.add_argument(
        "--no-local-peers",
        dest="find_peers",
        action="store_false",
        help="leave out the peers of this environment",
    )
    parser.add_argument(
        "--full", action="store_true", help="the next six flags default to all of their values"
    )
    for flag, dest, values in [
        ("--size", "sizes", "small, standard (default), large"),
        ("--passes", "passes", "forward, backward, both (default: all three)"),
        ("--dtype", "dtypes", "float32 (default), float64, float16, bfloat16"),
        ("--layout", "layouts", "contiguous (default), channels_last"),
        ("--threads", "threads", "numbers, all (default)"),
        ("--instruction-set", "instruction_sets", "baseline, avx2, avx512 (default: that in use)"),
    ]:
        parser.add_argument(
            flag, dest=dest, type=_list, action="extend", metavar="A,B", help=values
        )
    for flag, default, meaning in [
        ("--rounds", 5, "turns that each library takes"),
        ("--seconds", 0.1, "length of a turn"),
        ("--limit", 60.0, "seconds after which a peer's call is given up"),
    ]:
        parser.add_argument(
            flag, type=type(default), default=default, help=f"{meaning} (default: %(default)s)"
        )
    flags.add_imports(parser)
    parser.add_argument(
        "--out",
        metavar="DIR",
        default="work_dirs/benchmark",
        help="folder for the JSON, the tables and the chart (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    paths.require_folder_output(args.out, "--out")
    peers = {}
    for text in args.peers:
        name, _, peers[name] = text.partition("=")
        if not peers[name]:
            raise UserError(f"--peer takes NAME=PYTHON, as in mmcv=env/bin/python, got {text!r}.")
    result = apis.benchmark(**flags.keywords(args, peers=peers))
    print(result)
    if not result.passed:
        raise UserError("An operator failed or gave wrong results. The notes above say which.")


def _list(text: str) -> list[str]:
    return text.split(",")
