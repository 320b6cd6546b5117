"""The written recipe beside the S2ANet that check-data wrote before it, on large objects.

    OMP_NUM_THREADS=1 python benchmarks/large_objects.py RELEASE WORK [--minutes 3]

RELEASE is a checkout of the release a740b08, which writes the S2ANet's config. Each config's steps
are timed, so that both train for as long. WORK gets the scenes, the configs and the runs.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import torch

from mmext.apis import check_data, load_config, train
from mmext.data_tools.check.run_length import time_run
from mmext.datasets import generate_scenes, read_image

SIDE = 768
# A scene's side before it is enlarged, and the scenes to train on. Objects are 28 to 80 px long.
SETS = {"x4": (192, 150), "x8": (96, 400)}


def write_scenes(root: Path, side: int, count: int) -> None:
    for seed, (split, scenes) in enumerate([("train", count), ("val", count // 4)]):
        generate_scenes(root / split, scenes, seed=seed, size=side)
        for path in sorted((root / split / "images").iterdir()):
            image = cv2.resize(read_image(path), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
            cv2.imwrite(str(path.with_suffix(".jpg")), image)
            path.unlink()
        for path in (root / split / "labelTxt").iterdir():
            rows = [line.split() for line in path.read_text().splitlines()]
            rows = [[*(np.array(row[:8], float) * SIDE / side).round(1), *row[8:]] for row in rows]
            path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))


def write_as_released(release: Path, data: Path, config: Path) -> None:
    command = [sys.executable, f"{release}/tools/check_data.py", str(data), "--write-config"]
    environment = {**os.environ, "PYTHONPATH": str(release)}
    subprocess.run(
        [*command, config], check=True, cwd=config.parent, env=environment, capture_output=True
    )


def score(config: Path, minutes: float) -> str:
    steps = int(60 * minutes / time_run(load_config(config), torch.device("cpu")).step)
    options: dict[str, object] = {"train_cfg.max_iters": steps, "train_cfg.val_interval": steps}
    options |= {"val_evaluator.iou_thrs": [0.5, 0.75], "custom_hooks": []}
    start = time.process_time()
    runner = train(config, work_dir=config.with_suffix(""), cfg_options=options, device="cpu")
    spent = (time.process_time() - start) / 60
    found = dict(re.findall(r"dota/(AP\d\d): (\S+)", Path(runner.logger.log_file).read_text()))
    return f"| {config.stem} | {steps} | {spent:.1f} | {found['AP50']} | {found['AP75']} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("release", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--minutes", type=float, default=3, help="of training, for each run")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    args = parser.parse_args()
    rows = ["| Run | Steps | CPU minutes | AP50 | AP75 |", "| --- | ---: | ---: | ---: | ---: |"]
    for name in args.sets:
        data = args.work.resolve() / name
        old, new = (data.with_name(f"{name}_{model}.py") for model in ("s2anet", "obbnet"))
        if not old.exists():
            write_scenes(data, *SETS[name])
            write_as_released(args.release.resolve(), data, old)
        sheet = data.with_suffix(".jpg")
        check_data(data, write_config=new, overwrite=True, sheet=sheet, device="cpu")
        rows += [score(config, args.minutes) for config in (old, new)]
    print("\n".join(rows))


if __name__ == "__main__":
    main()
