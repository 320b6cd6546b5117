"""The ``mmext`` command. Nothing heavy is imported until the arguments have been read."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from mmext import __version__, apis
from mmext.apis.failures import user_message
from mmext.utils import UserError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except KeyboardInterrupt:
        print(f"mmext {args.command}: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        message = user_message(error)
        if message is None:
            raise
        print(f"mmext {args.command}: error: {message}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mmext", description="Oriented detection on fast, checked operators."
    )
    parser.add_argument("--version", action="version", version=f"mmext {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments, run in [
        ("demo", "train a small S2ANet on generated scenes", _demo_arguments, _demo),
        ("train", "train the model that a config describes", _train_arguments, _train),
        ("test", "score a checkpoint on a config's test set", _test_arguments, _test),
        ("report", "draw the hooks' records as one page", _report_arguments, _report),
        ("selfcheck", "check every operator against its reference", _check_arguments, _check),
        ("benchmark", "time every operator beside its peers", _bench_arguments, _bench),
        ("replay", "rerun an operator call that failed its check", _replay_arguments, _replay),
    ]:
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        add_arguments(command)
        command.set_defaults(run=run)
    return parser


def _demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work-dir",
        metavar="DIR",
        default="work_dirs/demo",
        help="folder for the scenes, logs, weights and pictures (default: %(default)s)",
    )
    _add_cfg_options(parser)


def _demo(args: argparse.Namespace) -> None:
    print(f"\n{apis.demo(args.work_dir, cfg_options=_cfg_options(args))}")


def _train_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser)
    parser.add_argument(
        "--resume",
        nargs="?",
        const="auto",
        metavar="CHECKPOINT",
        help="go on from this checkpoint, or from the work folder's latest",
    )
    parser.add_argument(
        "--amp", action="store_true", help="mixed precision: float16 on a GPU, bfloat16 on a CPU"
    )
    parser.add_argument(
        "--auto-scale-lr",
        action="store_true",
        help="scale the learning rate by the total batch size over auto_scale_lr.base_batch_size",
    )
    parser.add_argument(
        "--show-hooks",
        action="store_true",
        help="list each stage's hooks in order, with their priorities, and exit",
    )


def _train(args: argparse.Namespace) -> None:
    if args.show_hooks:
        print(apis.show_hooks(args.config, cfg_options=_cfg_options(args)))
        return
    apis.train(
        args.config,
        resume=True if args.resume == "auto" else args.resume or False,
        amp=args.amp,
        auto_scale_lr=args.auto_scale_lr,
        **_run_settings(args),
    )


def _test_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser)
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="checkpoint file")
    parser.add_argument(
        "--out",
        metavar="PATH",
        help="folder for DOTA's Task1_<class>.txt files, or a .pkl file for the raw predictions",
    )
    parser.add_argument(
        "--show-dir",
        metavar="DIR",
        help="save pictures of the detections; a relative path starts at the run's log folder",
    )
    parser.add_argument("--show", action="store_true", help="show the pictures in a window")
    parser.add_argument(
        "--wait-time",
        type=float,
        default=2.0,
        metavar="SECONDS",
        help="how long each picture is shown (default: %(default)s)",
    )


def _test(args: argparse.Namespace) -> None:
    apis.test(
        args.config,
        args.checkpoint,
        out=args.out,
        show=args.show,
        show_dir=args.show_dir,
        wait_time=args.wait_time,
        **_run_settings(args),
    )


def _report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", help="a log folder, or a work folder for its newest run"
    )
    parser.add_argument("other", nargs="?", metavar="DIR2", help="a second run, to compare with")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="the page (default: op_report.html in the log folder; op_comparison.html for two)",
    )


def _report(args: argparse.Namespace) -> None:
    print(apis.report(args.folder, args.other, out=args.out))


def _check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="cpu", help="cpu, cuda or cuda:N (default: %(default)s)"
    )


def _check(args: argparse.Namespace) -> None:
    result = apis.selfcheck(args.device)
    print(result)
    if not result.passed:
        raise UserError("An operator gave wrong results. Please report it with the table above.")


def _bench_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", nargs="*", metavar="WORD", help="run the workloads with one of these in their name"
    )
    _check_arguments(parser)
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=PYTHON",
        help="mmcv, torchvision or paddle, and a Python that has it",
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
    _add_imports(parser)
    parser.add_argument(
        "--out",
        metavar="DIR",
        default="work_dirs/benchmark",
        help="folder for the JSON, the tables and the chart (default: %(default)s)",
    )


def _bench(args: argparse.Namespace) -> None:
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


def _replay_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a file in a log folder's failed_calls")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: where the call ran)")
    _add_imports(parser)


def _add_imports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that registers an operator of your own",
    )


def _replay(args: argparse.Namespace) -> None:
    result = apis.replay(args.file, device=args.device, imports=args.imports)
    print(result)
    if not result.passed:
        raise UserError("The kernel still disagrees with its reference.")


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="config file")
    parser.add_argument(
        "--work-dir",
        metavar="DIR",
        help="folder for logs and checkpoints (default: the config's, or work_dirs/<its name>)",
    )
    _add_cfg_options(parser)
    parser.add_argument(
        "--launcher",
        choices=["none", "pytorch", "slurm", "mpi"],
        default="none",
        help="what started the processes; on CPUs, pytorch (torchrun) uses gloo",
    )
    parser.add_argument(
        "--local-rank",
        "--local_rank",
        type=int,
        default=0,
        metavar="N",
        help="set by torch.distributed.launch",
    )


def _run_settings(args: argparse.Namespace) -> dict[str, Any]:
    if args.launcher != "none":
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    return {"work_dir": args.work_dir, "cfg_options": _cfg_options(args), "launcher": args.launcher}


def _add_cfg_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help='override settings, as in train_cfg.max_iters=100 or key="[(1,2),(3,4)]"',
    )


def _cfg_options(args: argparse.Namespace) -> dict[str, Any]:
    from mmext.apis.config import parse_cfg_options

    return parse_cfg_options(args.cfg_options)


if __name__ == "__main__":
    sys.exit(main())
