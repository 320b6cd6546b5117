"""``make check-ecosystem``: try a stock config of each family, and write the table for the docs."""

import argparse
import fnmatch
import gc
import importlib.util
import multiprocessing
import os
import pickle
import re
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from mmext.compat import mend
from mmext.utils import atomic_write

from .families import BY_NAME, PACKAGES, configs_of

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "reference" / "ecosystem.md"
_TABLE = re.compile(r"(<!-- table -->\n).*(<!-- end of table -->)", re.DOTALL)
# What a runner and its optimiser import as they are built.
_SLOW_IMPORTS = (
    *("torch._dynamo", "torch.utils.cpp_extension", "matplotlib.backends.backend_agg"),
    *("mmext.hooks", "mmext.models"),
)


class Outcome(NamedTuple):
    operators: list[str]
    speed: tuple | None = None
    failure: str | None = None
    # Whether the failure is the want of a further package, as the family's entry foresees.
    excused: bool = False

    @property
    def passes(self):
        return self.excused or not (self.failure or (self.speed and self.speed.slower))

    def __str__(self):
        if self.failure or not self.speed:
            return self.failure or "runs"
        training, prediction, left_out = self.speed
        times = f"accelerated, {training:.2f} of the time to train and {prediction:.2f} to predict"
        notes = [f"{name} left out: {reason:.200}" for name, reason in left_out.items()]
        return "; ".join(["runs", times, *notes, *["SLOWER"] * self.speed.slower])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="such as mmrotate/s2anet, or 'mmdet/*'")
    parser.add_argument("--hooks", action="store_true", help="add mmext's three watching hooks")
    parser.add_argument(
        "--no-accelerate", dest="accelerate", action="store_false", help="skip accelerate_model"
    )
    parser.add_argument("--quick", action="store_true", help="shallow models, and smaller images")
    parser.add_argument("--resume", action="store_true", help="keep the outcomes that passed")
    parser.add_argument("--write-table", action="store_true", help="if no family is named")
    parser.add_argument("--work-dir", type=Path, default=ROOT / "work_dirs" / "ecosystem")
    args = parser.parse_args(argv)
    for pattern in args.families:
        if not fnmatch.filter(BY_NAME, pattern):
            parser.error(f"no family matches {pattern}. Choose from {', '.join(BY_NAME)}.")
    patterns = args.families or ["*"]
    names = [name for name in BY_NAME if any(fnmatch.fnmatch(name, p) for p in patterns)]

    _prepare(args.work_dir.resolve(), sorted({BY_NAME[name].package for name in names}))
    options = {name: getattr(args, name) for name in ("hooks", "accelerate", "quick")}
    outcomes = dict(_outcomes(names, args.resume, options))
    ran = sum(outcome.failure is None for outcome in outcomes.values())
    print(f"{ran} of {len(names)} families run. Their logs are in {Path.cwd()}.")
    if args.write_table and args.accelerate and not args.families:
        write_table(PAGE, outcomes, args.quick)
        print(f"Wrote the table in {PAGE}.")
    return int(not all(outcome.passes for outcome in outcomes.values()))


def _prepare(folder, packages):
    """Import once what every family needs, and write the data."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    mend()
    if importlib.util.find_spec("mmcv._ext").origin != "mmext":
        sys.exit("This check is of mmcv-lite, but MMCV here is compiled. Run make check-ecosystem.")
    for module in _SLOW_IMPORTS:
        import_module(module)
    sys.modules["torch"].set_num_threads(1)  # A waiting thread would count as CPU time.
    from . import data, trial  # noqa: F401

    for package in packages:
        import_module(f"{package}.utils").register_all_modules(init_default_scope=False)
    data.write_data(folder)
    os.chdir(folder)
    Path("configs").unlink(missing_ok=True)
    Path("configs").symlink_to(configs_of("mmdet"))  # Distillation names its teacher's config so.
    gc.freeze()  # A collection in a fork would copy every page that the imports filled.


def _outcomes(names, resume, options):
    """Try each family, unless the check is being resumed and it has passed with these options."""
    worker = _new_worker()
    for name in names:
        file = Path(name, "outcome.pkl")
        if resume and file.exists():
            earlier_options, fields = pickle.loads(file.read_bytes())
            if earlier_options == options and Outcome(*fields).passes:
                yield name, Outcome(*fields)
                continue
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            outcome = worker.submit(_try, name, **options).result()
        except BrokenProcessPool:
            outcome = Outcome([], failure="the process was killed")
        print(f"{name:32}{outcome}", flush=True)
        with atomic_write(file) as path:
            path.write_bytes(pickle.dumps((options, tuple(outcome))))
        yield name, outcome
        if outcome.failure and not outcome.excused:  # It may have left global state behind.
            worker.shutdown()
            worker = _new_worker()
    worker.shutdown()


def _new_worker():
    """A crash must not end the check. One serves many families, so its memory stays warm."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def _try(name, **options):
    from .trial import try_family

    family = BY_NAME[name]
    with Path(name, "output.txt").open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    try:
        return Outcome(*try_family(family, name, **options))
    except Exception as error:
        traceback.print_exc()
        return outcome_of_error(family, error)


def outcome_of_error(family, error):
    """Tell the want of a further package from a fault."""
    message = " ".join(f"{type(error).__name__}: {error}".split())
    missing = [name for name in family.needs.split() if importlib.util.find_spec(name) is None]
    if any(name in message.lower() for name in missing):
        return Outcome([], failure=f"needs `{'`, `'.join(missing)}`", excused=True)
    return Outcome([], failure=message[:300])


def write_table(page, outcomes, quick=False):
    """Replace what lies between the page's two marks."""
    packages = sorted({BY_NAME[name].package for name in outcomes})
    versions = (
        f"{name} {import_module(name).__version__}" for name in ("torch", "mmcv", *packages)
    )
    lines = [
        f"Run on Python {sys.version_info.major}.{sys.version_info.minor}, {', '.join(versions)}."
    ]
    if quick:
        lines[0] += " The check was `--quick`."
    if any(not (outcome.speed or outcome.failure) for outcome in outcomes.values()):
        lines[0] += " A family that runs and has no times was tried without `accelerate_model`."
    for package in packages:
        own = {name: got for name, got in outcomes.items() if BY_NAME[name].package == package}
        ran = sum(outcome.failure is None for outcome in own.values())
        lines += ["", f"### {PACKAGES[package]}: {ran} of {len(own)} run", ""]
        lines += ["| Config | Runs | Training | Prediction | Operators that it called |"]
        lines += ["| --- | --- | ---: | ---: | --- |"]
        for name, (operators, speed, failure, _) in own.items():
            verdict = "yes" if failure is None else "no: " + failure.replace("|", r"\|")
            if speed and speed.left_out:
                verdict += f", without `{'`, `'.join(speed.left_out)}`"
            shares = [f"{share:.1f}" for share in speed[:2]] if speed else ["", ""]
            called = ", ".join(f"`{operator}`" for operator in operators)
            lines.append(
                f"| {' | '.join([f'`{BY_NAME[name].config}`', verdict, *shares, called])} |"
            )
    table = "\n".join(lines)
    text, found = _TABLE.subn(lambda marks: f"{marks[1]}{table}\n{marks[2]}", page.read_text())
    if not found:
        sys.exit(f"{page} has lost the marks of its table: {_TABLE.pattern}")
    with atomic_write(page) as path:
        path.write_text(text)


if __name__ == "__main__":
    sys.exit(main())
