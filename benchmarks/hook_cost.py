"""What the hooks cost a training run.

    python benchmarks/hook_cost.py time CONFIG --iterations 300
    python benchmarks/hook_cost.py agreement CONFIG --iterations 20
    python benchmarks/hook_cost.py memory CONFIG --iterations 10000

Each contestant is a real training run in a process of its own, with the same seed. They take turns,
one iteration at a time, so that they see the same batches, weights and machine load. A second run
without hooks shows how far two equal processes differ.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.apis import load_config
from mmext.engine.config_options import parse_cfg_options
from mmext.engine.runner import open_runner
from mmext.hooks import ModelAccuracyHook, OpAccuracyHook, OpProfilerHook
from mmext.hooks.base.overhead import overhead_seconds
from mmext.utils import format_table

PROFILER = {"type": "mmext.OpProfilerHook"}
ALL = [PROFILER, {"type": "mmext.OpAccuracyHook"}, {"type": "mmext.ModelAccuracyHook"}]
EVERY_ITERATION = [{**PROFILER, "interval": 1}]


class Turns(Hook):
    """Waits for its turn before an iteration, and reports on the iteration afterwards.

    The time runs from the first hook to the last, so data loading does not dilute the ratios.
    """

    priority = "HIGHEST"

    def __init__(self, pipe: Connection, under_torch_profiler: bool) -> None:
        self.pipe, self.under_torch_profiler = pipe, under_torch_profiler
        self.in_stages = 0.0

    def before_run(self, runner: Runner) -> None:
        for hook in runner.hooks:
            if type(hook).__module__.startswith("mmext."):
                for stage in ("before_train_iter", "after_train_iter"):
                    setattr(hook, stage, self._timed(getattr(hook, stage)))
        loop = runner.train_loop
        run_iter = loop.run_iter
        loop.run_iter = lambda *args: self._take_turn(lambda: run_iter(*args))

    def after_train(self, runner: Runner) -> None:
        self._wait()  # Drawing the report would slow another's last iteration.

    def _wait(self) -> None:
        self.pipe.send("ready")
        self.pipe.recv()

    def _timed(self, stage: Any) -> Any:
        def timed(*args: Any, **kwargs: Any) -> None:
            start = time.perf_counter() - overhead_seconds()
            stage(*args, **kwargs)
            self.in_stages += time.perf_counter() - overhead_seconds() - start

        return timed

    def _take_turn(self, iteration: Any) -> None:
        self._wait()
        operators: Counter[str] = Counter()
        in_hooks, start = self.in_stages + overhead_seconds(), time.perf_counter()
        if self.under_torch_profiler:
            with torch.profiler.profile() as profile:
                iteration()
            for event in profile.events():
                # An operator appears again inside itself, beneath autograd.
                if event.name.startswith("mmext::") and not _holds_its_like(event):
                    operators[event.name.removeprefix("mmext::")] += event.cpu_time_total / 1e3
        else:
            iteration()
        seconds = time.perf_counter() - start
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        self.pipe.send(
            {
                "seconds": seconds,
                "in_hooks": self.in_stages + overhead_seconds() - in_hooks,
                "megabytes": pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
                "operators": operators,
            }
        )


def _holds_its_like(event: Any) -> bool:
    return any(child.name == event.name or _holds_its_like(child) for child in event.cpu_children)


def _train(args: argparse.Namespace, hooks: Any, folder: Path, pipe: Connection) -> None:
    options = {
        **parse_cfg_options(args.cfg_options),
        "custom_hooks": hooks or [],
        "default_hooks.checkpoint": None,
        "log_level": "WARNING",
        "randomness.seed": 0,
        "train_dataloader.num_workers": 0,
    }
    cfg = load_config(args.config, work_dir=folder, cfg_options=options)
    cfg.train_cfg = {"by_epoch": False, "max_iters": args.iterations, "val_begin": 10**9}
    with open_runner(cfg) as runner:
        runner.register_hook(Turns(pipe, under_torch_profiler=hooks is None))
        runner.train()


def race(args: argparse.Namespace, folder: Path, contestants: dict[str, Any]) -> dict[str, Any]:
    """Each contestant's reports. Its hooks are ``None`` for a run under torch.profiler."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    for name, hooks in contestants.items():
        pipes[name], far_end = context.Pipe()
        processes.append(context.Process(target=_train, args=(args, hooks, folder / name, far_end)))
        processes[-1].start()
        far_end.close()
    reports: dict[str, Any] = {name: [] for name in contestants}
    names = list(contestants)
    for iteration in range(args.iterations):
        for pipe in pipes.values():
            pipe.recv()  # Each has loaded its batch.
        first = iteration % len(names)
        for name in names[first:] + names[:first]:
            pipes[name].send("go")
            reports[name].append(pipes[name].recv())
            pipes[name].poll(None)  # It is idle again before another's turn.
    for pipe in pipes.values():
        pipe.send("end")
    for process in processes:
        process.join()
    return reports


def records(folder: Path, name: str) -> list[dict[str, Any]]:
    lines = (line for path in folder.glob(f"*/{name}.jsonl") for line in path.open())
    return [json.loads(line) for line in lines]


def _rare_iterations(folder: Path) -> dict[str, tuple[set[int], float]]:
    """Each kind's iterations, counted from 0, and its share of a long run at the defaults.

    The first iteration does everything at once, and stands for the check of torch's operators.
    """
    profiler, accuracy = OpProfilerHook(), OpAccuracyHook()
    timed = [r for r in records(folder, "step_profile") if "torch_ms" in r]
    checks = records(folder, "op_accuracy")
    rare = {
        "torch's operators": ([r for r in checks if "aten." in r["op"]], accuracy.torch_interval),
        "under torch.profiler": (timed, profiler.torch_interval),
        "by layer": (records(folder, "layer_profile"), profiler.layer_interval),
        "model check": (records(folder, "model_accuracy"), ModelAccuracyHook().interval),
        "operator check": (checks, accuracy.interval),
        "layers' updates": (records(folder, "layer_updates"), accuracy.update_interval),
    }
    kinds: dict[str, tuple[set[int], float]] = {}
    for kind, (lines, interval) in rare.items():
        found = {line["iter"] - 1 for line in lines}
        if found := found.difference(*(taken for taken, _ in kinds.values())) or found:
            kinds[kind] = found, 1 / interval
    return kinds


def time_table(args: argparse.Namespace, folder: Path) -> str:
    """Each kind of iteration counts as often as it comes in a long run at the defaults."""
    # Updates are looked at more often, so that a short run has some, and weighted as by default.
    three = [PROFILER, {**ALL[1], "update_interval": 14}, ALL[2]]
    contestants: dict[str, Any] = {"no hooks": [], "no hooks, again": [], "all three": three}
    if args.every_iteration:
        contestants["profiler, every iteration"] = EVERY_ITERATION
    reports = race(args, folder, contestants)
    base = [report["seconds"] for report in reports.pop("no hooks")]
    step = statistics.mean(base)
    rows = []
    for name, own in reports.items():
        kinds = _rare_iterations(folder / name)
        others = set(range(args.iterations)).difference(*(found for found, _ in kinds.values()))
        kinds["any other"] = others, 1 - sum(often for _, often in kinds.values())
        longer = inside = 0.0
        for kind, (found, often) in kinds.items():
            extra = [own[i]["seconds"] - base[i] for i in found]
            in_hooks = statistics.mean(own[i]["in_hooks"] for i in found)
            error = statistics.stdev(extra) / len(extra) ** 0.5 if extra[1:] else None
            spread = "" if error is None else f" ± {error * 1e3:.0f}"
            cells = [f"{statistics.mean(extra) * 1e3:+.0f}{spread} ms", f"{in_hooks * 1e3:.1f} ms"]
            rows.append([name, kind, str(len(found)), *cells])
            longer, inside = longer + often * statistics.mean(extra), inside + often * in_hooks
        rows.append([name, "a long run", "", f"{longer / step:+.2%}", f"{inside / step:.2%}"])
    header = ["hooks", "iteration", "count", "longer by", "in the hooks' code"]
    return f"Without hooks: {step * 1e3:.0f} ms\n{format_table(header, rows, labels=2)}"


def agreement_table(args: argparse.Namespace, folder: Path) -> str:
    ours = [{**PROFILER, "interval": 1, "torch_interval": 0}]
    reports = race(args, folder, {"torch": None, "hook": ours})
    theirs = sum((report["operators"] for report in reports["torch"][1:]), Counter[str]())
    times: Counter[str] = Counter()
    for record in records(folder / "hook", "op_profile"):
        times[record["op"] + "_backward" * (record["direction"] == "backward")] += record["ms"]
    times["all"], theirs["all"] = times.total(), theirs.total()
    rows = [
        [op, f"{ms:.1f}", f"{theirs[op]:.1f}", f"{ms / theirs[op]:.3f}"] for op, ms in times.items()
    ]
    return format_table(["operator", "hook, ms", "torch.profiler, ms", "ratio"], rows, labels=1)


def memory_table(args: argparse.Namespace, folder: Path) -> str:
    megabytes = [report["megabytes"] for report in race(args, folder, {"all": ALL})["all"]]
    tenth = args.iterations // 10
    rows = [
        [str(end), f"{statistics.median(megabytes[end - tenth : end]):.1f}"]
        for end in range(tenth, args.iterations + 1, tenth)
    ]
    return format_table(["iterations", "resident MB, with all three"], rows, labels=0)


def main() -> None:
    tables = {"time": time_table, "agreement": agreement_table, "memory": memory_table}
    parser = argparse.ArgumentParser(description="What the hooks cost a training run.")
    parser.add_argument("what", choices=tables)
    parser.add_argument("config")
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument(
        "--every-iteration", action="store_true", help="also time the profiler with interval=1"
    )
    parser.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    if args.iterations < 10:
        parser.error("--iterations must be 10 or more")
    with tempfile.TemporaryDirectory() as folder:
        print(tables[args.what](args, Path(folder)))


if __name__ == "__main__":
    main()
