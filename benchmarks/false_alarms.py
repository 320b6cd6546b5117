"""Whether sound training makes OpAccuracyHook raise an alarm, and how near it comes to one.

    python benchmarks/false_alarms.py benchmarks/smallest_s2anet.py --iterations 500
    python benchmarks/false_alarms.py benchmarks/smallest_s2anet.py --iterations 500 --amp
    python -m benchmarks.false_alarms --stock mmdet dino/dino-4scale_r50_8xb2-12e_coco.py

A stock config runs on generated scenes, as in tests/ecosystem. The exit status is 1 after an alarm.
"""

import argparse
import contextlib
import hashlib
import json
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from mmengine import Config

from mmext.apis import load_config
from mmext.engine.config_options import parse_cfg_options
from mmext.engine.runner import open_runner
from mmext.utils import format_table


def load(args: argparse.Namespace, folder: Path) -> Config:
    options = {
        "log_level": "WARNING",
        "default_hooks.checkpoint": None,
        "train_dataloader.num_workers": 0,
    }
    if args.amp:
        options["optim_wrapper.type"] = "AmpOptimWrapper"
    settings: dict[str, Any] = {
        "work_dir": folder,
        "cfg_options": {**options, **parse_cfg_options(args.cfg_options)},
    }
    if not args.stock:
        return load_config(args.config, **settings)
    from tests.ecosystem.data import fit_to_data, write_data
    from tests.ecosystem.families import Family

    family = Family(args.stock, args.config, "", args.scale)
    write_data(folder)
    os.chdir(folder)
    cfg = load_config(family.path, **settings)
    fit_to_data(cfg, family)
    return cfg


def records(folder: Path, name: str) -> list[dict[str, Any]]:
    paths = folder.glob(f"*/{name}.jsonl")
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def summary(checks: list[dict[str, Any]]) -> str:
    by_kernel = defaultdict(list)
    for check in checks:
        if check["threshold"]:
            by_kernel[check["op"], check["direction"], check["dtype"]].append(check)
    rows = []
    for kernel, own in sorted(by_kernel.items()):
        nearest = max((1 if c["error"] is None else c["error"] / c["threshold"]) for c in own)
        median = sorted(check["threshold"] for check in own)[len(own) // 2]
        rows.append([*kernel, str(len(own)), f"{median:.1e}", f"{nearest:.3f}"])
    header = ["operator", "direction", "type", "checks", "median threshold", "worst/threshold"]
    return format_table(header, rows, labels=3)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("config")
    parser.add_argument("--stock", metavar="PACKAGE", help="the package whose config it is")
    parser.add_argument("--scale", type=float, default=0.2, help="of a stock config's images")
    parser.add_argument("--iterations", type=int, default=3)
    parser.add_argument("--interval", type=int, default=1, help="of all checks; 0 for no hook")
    parser.add_argument("--amp", action="store_true")
    parser.add_argument("--cfg-options", nargs="+", default=[])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        cfg = load(args, folder := Path(name))
        intervals = dict.fromkeys(("interval", "torch_interval", "update_interval"), args.interval)
        cfg.custom_hooks = [{"type": "mmext.OpAccuracyHook", "report": False, **intervals}]
        cfg.custom_hooks *= bool(args.interval)
        cfg.train_cfg = {"by_epoch": False, "max_iters": args.iterations}
        cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
        cfg.log_processor = {"by_epoch": False}
        with open_runner(cfg) as runner:
            runner.train()
        checks, events = records(folder, "op_accuracy"), records(folder, "events")
        looks = len(records(folder, "layer_updates"))
    weights = b"".join(w.detach().cpu().numpy().tobytes() for w in runner.model.parameters())
    print(summary(checks))
    print(f"The weights' digest is {hashlib.sha256(weights).hexdigest()[:16]}.")
    print(f"{len(checks)} checks, {looks} layer updates, {len(events)} alarms.")
    return 1 if events else 0


if __name__ == "__main__":
    sys.exit(main())
