"""``mmext benchmark``."""

import argparse

from mmext import apis
from mmext.utils import UserError

from .. import flags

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
        action="append",
        default=[],
        metavar="NAME=PYTHON",
        help="mmcv, torchvision, paddle or release (another mmext), and a Python that has it",
    )
    parser.add_argument(
        "--no-local-peers", action="store_true", help="leave out the peers of this environment"
    )
    parser.add_argument(
        "--full", action="store_true", help="the next six flags default to all of their values"
    )
    for flag, values in [
        ("--size", "small, standard (default), large"),
        ("--passes", "forward, backward, both (default: all three)"),
        ("--dtype", "float32 (default), float64, float16, bfloat16"),
        ("--layout", "contiguous (default), channels_last"),
        ("--threads", "numbers, all (default)"),
        ("--instruction-set", "baseline, avx2, avx512 (default: the one in use)"),
    ]:
        parser.add_argument(
            flag, type=lambda text: text.split(","), action="extend", metavar="A,B", help=values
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
    peers = {}
    for text in args.peer:
        name, _, peers[name] = text.partition("=")
        if not peers[name]:
            raise UserError(f"--peer takes NAME=PYTHON, as in mmcv=env/bin/python, got {text!r}.")
    result = apis.benchmark(
        args.words,
        device=args.device,
        peers=peers,
        find_peers=not args.no_local_peers,
        full=args.full,
        sizes=args.size,
        passes=args.passes,
        dtypes=args.dtype,
        layouts=args.layout,
        threads=args.threads,
        instruction_sets=args.instruction_set,
        rounds=args.rounds,
        seconds=args.seconds,
        limit=args.limit,
        imports=args.imports,
        out=args.out,
    )
    print(result)
    if not result.passed:
        raise UserError("An operator failed or gave wrong results. The notes above say which.")
