"""``mmext train``."""

import argparse

from mmext import apis
from mmext.engine.launcher import end_with_torchrun

from .. import flags, paths

SUMMARY = "train the model that a config describes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_run_arguments(parser)
    parser.add_argument(
        "--resume",
        nargs="?",
        const="auto",
        metavar="CHECKPOINT",
        help="go on from this checkpoint, or from the work folder's latest",
    )
    parser.add_argument(
        "--amp", action="store_true", help="mixed precision: float16 on CUDA, bfloat16 on a CPU"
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


def run(args: argparse.Namespace) -> None:
    resume = True if args.resume == "auto" else args.resume or False
    paths.require_model(args.config, resume if isinstance(resume, str) else None, sharded=True)
    if args.show_hooks:
        print(apis.show_hooks(args.config, cfg_options=flags.cfg_options(args)))
        return
    paths.require_work_dir(args.work_dir)
    end_with_torchrun()  # Before the seconds that importing torch takes.
    flags.export_local_rank(args)
    runner = apis.train(**flags.keywords(args, resume=resume))
    if runner.rank == 0:
        from mmext.workflows.summaries import describe_training

        # Only the work folder's copy of the config has the overrides.
        print(describe_training(runner, None if args.cfg_options else args.config))
