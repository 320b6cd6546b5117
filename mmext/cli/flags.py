"""Flags that several commands share."""

import argparse
import contextlib
import os
from typing import Any

from mmext.utils.model_files import RUNTIMES

_NOT_ARGUMENTS = ("command", "run", "local_rank", "show_hooks")


def add_device(
    parser: argparse.ArgumentParser, default: str | None = "cpu", meaning: str = "%(default)s"
) -> None:
    parser.add_argument(
        "--device",
        default=default,
        help=f"cpu, cuda, cuda:N, mps, xpu or another of torch's devices (default: {meaning})",
    )


def add_run_device(parser: argparse.ArgumentParser) -> None:
    add_device(parser, None, "MMEngine's choice, which is a GPU if it finds one")


def add_verbose(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--verbose",
        action="store_true",
        help="show all of MMEngine's output, in place of a few lines and a progress bar",
    )


def add_accelerate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--accelerate",
        action="store_true",
        help="apply the measures that make this model faster, after checking them on one batch",
    )


def add_imports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that registers an operator of your own",
    )


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config",
        metavar="MODEL",
        help="a work folder, a checkpoint, an exported file or hf://OWNER/NAME; or a config file",
    )
    checkpoint = parser.add_argument(
        "checkpoint", metavar="[CHECKPOINT]", help="after a config file, any such model"
    )
    checkpoint.required = False  # With nargs="?", it could not follow a flag.


def add_runtime(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runtime", choices=RUNTIMES, help=f"what runs an ONNX file (default: {RUNTIMES[0]})"
    )


def score_thr(text: str) -> float | str | dict[str, float]:
    """Read a number, ``CLASS=SCORE,...`` or the path of an error report."""
    with contextlib.suppress(ValueError):
        return float(text)
    if "=" not in text or os.path.exists(text):
        return text
    try:
        pairs = (pair.rsplit("=", 1) for pair in text.split(","))
        return {name.strip(): float(score) for name, score in pairs}
    except ValueError:
        message = f"{text!r} is no file, and not as in car=0.5,person=0.2"
        raise argparse.ArgumentTypeError(message) from None


def add_run_arguments(parser: argparse.ArgumentParser, *, config: bool = True) -> None:
    if config:
        parser.add_argument("config", metavar="CONFIG", help="config file")
    parser.add_argument(
        "--work-dir",
        metavar="DIR",
        help="folder for logs and checkpoints (default: the config's, or work_dirs/<its name>)",
    )
    add_cfg_options(parser)
    add_run_device(parser)
    add_accelerate(parser)
    add_verbose(parser)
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


def export_local_rank(args: argparse.Namespace) -> None:
    """torch.distributed.launch passes the rank as a flag, and MMEngine reads it as a variable."""
    if args.launcher != "none":
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))


def keywords(args: argparse.Namespace, **changes: Any) -> dict[str, Any]:
    """A command's flags as the keyword arguments of its function, which has the same names."""
    values = {name: value for name, value in vars(args).items() if name not in _NOT_ARGUMENTS}
    if "cfg_options" in values:
        values["cfg_options"] = cfg_options(args)
    return values | changes


def add_cfg_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help='override settings, as in train_cfg.max_iters=100 or key="[(1,2),(3,4)]"',
    )


def cfg_options(args: argparse.Namespace) -> dict[str, Any]:
    from mmext.engine.config_options import parse_cfg_options

    return parse_cfg_options(args.cfg_options)
