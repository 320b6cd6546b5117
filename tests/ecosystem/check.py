"""``make check-ecosystem``: try a stock config of each family, and write the table for the docs."""

import argparse
import fnmatch
import importlib.util
import multiprocessing
import os
import re
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from mmext.compat import mend
from mmext.utils import atomic_write

from .families import BY_NAME

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "reference" / "ecosystem.md"
_TABLE = re.compile(r"(<!-- table -->\n).*(<!-- end of table -->)", re.DOTALL)
_PACKAGES = {"mmdet": "MMDetection", "mmrotate": "MMRotate"}


class Outcome(NamedTuple):
    operators: list[str]
    failure: str | None = None


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="such as mmrotate/s2anet, or 'mmdet/*'")
    parser.add_argument("--hooks", action="store_true", help="add the profiler and accuracy hooks")
    parser.add_argument("--work-dir", type=Path, default=ROOT / "work_dirs" / "ecosystem")
    args = parser.parse_args(argv)
    for pattern in args.families:
        if not fnmatch.filter(BY_NAME, pattern):
            parser.error(f"no family matches {pattern}. Choose from {', '.join(BY_NAME)}.")
    patterns = args.families or ["*"]
    names = [name for name in BY_NAME if any(fnmatch.fnmatch(name, p) for p in patterns)]

    _prepare(args.work_dir.resolve())
    outcomes = {}
    for name in names:
        start = time.perf_counter()
        outcome = outcomes[name] = _in_own_process(name, args.hooks)
        print(f"{name:32}{time.perf_counter() - start:4.0f} s  {outcome.failure or 'runs'}")
        sys.stdout.flush()
    ran = sum(outcome.failure is None for outcome in outcomes.values())
    print(f"{ran} of {len(names)} families run. Their logs are in {Path.cwd()}.")
    if not args.families:
        write_table(PAGE, outcomes)
        print(f"Wrote the table in {PAGE}.")
    return int(ran < len(names))


def _prepare(folder):
    """Import once what every family needs, and write the data."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    mend()
    if importlib.util.find_spec("mmcv._ext").origin != "mmext":
        sys.exit("This check is of mmcv-lite, but MMCV here is compiled. Run make check-ecosystem.")
    import mmdet.utils
    import mmrotate.utils

    from . import data, trial  # noqa: F401

    mmdet.utils.register_all_modules(init_default_scope=False)
    mmrotate.utils.register_all_modules(init_default_scope=False)
    mmdet.utils.setup_cache_size_limit_of_dynamo()  # For its imports, which take seconds.
    data.write_data(folder)
    os.chdir(folder)


def _in_own_process(name, hooks):
    """A runner leaves global state behind, and a crash must not end the whole check."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(_try, name, hooks).result()
        except BrokenProcessPool:
            return Outcome([], "the process was killed")


def _try(name, hooks):
    from .trial import try_family

    Path(name).mkdir(parents=True, exist_ok=True)
    with Path(name, "output.txt").open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    try:
        return Outcome(try_family(BY_NAME[name], name, hooks=hooks))
    except Exception as error:
        traceback.print_exc()
        return Outcome([], " ".join(f"{type(error).__name__}: {error}".split())[:300])


def write_table(page, outcomes):
    """Replace what lies between the page's two marks."""
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "mmcv-lite", *_PACKAGES))
    lines = [f"Run on Python {sys.version_info.major}.{sys.version_info.minor}, {packages}."]
    for package, title in _PACKAGES.items():
        own = {name: got for name, got in outcomes.items() if BY_NAME[name].package == package}
        ran = sum(outcome.failure is None for outcome in own.values())
        lines += ["", f"### {title}: {ran} of {len(own)} run", ""]
        lines += ["| Config | Runs | Operators that it called |", "| --- | --- | --- |"]
        for name, (operators, failure) in own.items():
            verdict = "yes" if failure is None else "no: " + failure.replace("|", r"\|")
            called = ", ".join(f"`{operator}`" for operator in operators)
            lines.append(f"| `{BY_NAME[name].config}` | {verdict} | {called} |")
    table = "\n".join(lines)
    text, found = _TABLE.subn(lambda marks: f"{marks[1]}{table}\n{marks[2]}", page.read_text())
    if not found:
        sys.exit(f"{page} has lost the marks of its table: {_TABLE.pattern}")
    with atomic_write(page) as path:
        path.write_text(text)


if __name__ == "__main__":
    sys.exit(main())
