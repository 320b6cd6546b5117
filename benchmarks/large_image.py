"""Print the peak resident memory of ``mmext detect`` on one very large image. It needs Linux.

The image is a mosaic of a folder's images, so that a trained model has objects to find and draw.
The exit status is 1 if the peak is more than 2 GB above the decoded image's size.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

ALLOWANCE = 2e9


def write_mosaic(folder: Path, side: int, path: Path) -> None:
    import cv2
    import numpy as np

    from mmext.datasets import read_image
    from mmext.datasets.io.image_files import find_images, write_image

    files = find_images([folder])[0]
    height, width = read_image(files[0]).shape[:2]
    mosaic = np.empty((side, side, 3), np.uint8)
    places = itertools.product(range(0, side, height), range(0, side, width))
    for (top, left), file in zip(places, itertools.cycle(files)):
        cell = mosaic[top : top + height, left : left + width]
        cell[:] = cv2.resize(read_image(file), (width, height))[: cell.shape[0], : cell.shape[1]]
    write_image(path, mosaic)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("checkpoint")
    parser.add_argument("images", type=Path, help="the folder that the mosaic is made from")
    parser.add_argument("--side", type=int, default=20000)
    parser.add_argument("--suffix", default="png", help="the mosaic's format")
    parser.add_argument("--out", default="work_dirs/large_image")
    parser.add_argument("--score-thr", default="0.3")
    args = parser.parse_args()
    flags = ["--out", args.out, "--score-thr", args.score_thr]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"mosaic.{args.suffix}")
        # In a process of its own, since a child's peak starts at its parent's.
        maker = multiprocessing.Process(target=write_mosaic, args=(args.images, args.side, path))
        maker.start()
        maker.join()
        stored = path.stat().st_size
        command = [sys.executable, "-m", "mmext.apis.cli", "detect", args.config, args.checkpoint]
        start = time.perf_counter()
        child = os.posix_spawn(command[0], [*command, str(path), *flags], os.environ)
        _, status, usage = os.wait4(child, 0)
    if status:
        return 1
    decoded, peak = 3 * args.side**2, 1024 * usage.ru_maxrss
    print(
        f"file {stored / 1e9:.2f} GB, decoded {decoded / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB "
        f"({(peak - decoded) / 1e9:.2f} GB more); {time.perf_counter() - start:.0f} s, "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU"
    )
    return int(peak > decoded + ALLOWANCE)


if __name__ == "__main__":
    sys.exit(main())
