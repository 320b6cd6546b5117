"""Print what mmext adds to importing torch, and to the start of any Python program.

Each figure is CPU time in fresh processes, after one run that warms the bytecode and the build.
Run it where mmext is installed, so that Python reads ``mmext-autoload.pth``.
"""

import os
import resource
import statistics
import subprocess
import sys

from mmext.utils import format_table

IMPORTS = 7
STARTS = 200

TIME_IMPORTS = """
import time
import torch
between = time.process_time()
import mmext.ops
print(between, time.process_time() - between)
"""


def python(code: str, *, autoload: bool = True) -> tuple[str, float]:
    """What a fresh interpreter prints, and the CPU seconds that it takes."""
    env = {**os.environ, "MMEXT_NO_AUTOLOAD": str(int(not autoload))}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    text = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return text, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def row(name: str, seconds: list[float]) -> list[str]:
    low, median, high = (1e3 * value for value in statistics.quantiles(seconds))
    return [name, f"{median:.1f}", f"{low:.1f} to {high:.1f}"]


def main() -> None:
    if python("import sys; print('_mmext_autoload' in sys.modules)")[0].strip() != "True":
        sys.exit("This Python does not read mmext-autoload.pth. Install mmext with pip first.")
    python(TIME_IMPORTS)
    imports = [[float(word) for word in python(TIME_IMPORTS)[0].split()] for _ in range(IMPORTS)]
    # Interleaved, so that a change in the machine's load falls on both.
    starts = [[python("pass", autoload=on)[1] for on in (False, True)] for _ in range(STARTS)]
    rows = [
        row("Python and import torch", [first for first, _ in imports]),
        row("then import mmext.ops", [second for _, second in imports]),
        row("an empty program, MMEXT_NO_AUTOLOAD=1", [off for off, _ in starts]),
        row("what the .pth file adds", [on - off for off, on in starts]),
    ]
    print(format_table(["CPU time", "median, ms", "quartiles"], rows, labels=1))


if __name__ == "__main__":
    main()
