"""Train a tiny model on objects that show only in a fourth band: with that band, and without."""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from mmext import apis
from mmext.datasets import generate_scenes
from mmext.datasets.io.gdal import encode_tiff
from mmext.engine.bands import load_steps, multiband_model

SIDE = 128


def write_scenes(folder: Path, count: int, seed: int) -> None:
    """Write 12-bit TIFFs: smooth noise in three bands, and a scene's brightness in the fourth."""
    generate_scenes(folder, count, seed=seed, size=SIDE)
    rng = np.random.default_rng(seed)
    for path in sorted((folder / "images").iterdir()):
        scene = np.asarray(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE))
        noise = cv2.resize(rng.integers(0, 256, (8, 8, 3), np.uint8), (SIDE, SIDE))
        path.unlink()
        path.with_suffix(".tif").write_bytes(encode_tiff(np.dstack([noise, scene]) * np.uint16(16)))


def score(root: Path, bands: tuple[int, ...], iterations: int) -> float:
    cfg = apis.load_config("mmext::s2anet/s2anet_tiny_scenes.py", work_dir=root / str(len(bands)))
    for name in ("train_dataloader", "val_dataloader", "test_dataloader"):
        cfg[name].dataset.data_root = str(root)
        for step in load_steps(cfg[name]):
            step.update(bands=bands, value_range=(0, 4095))
    if len(bands) > 3:
        cfg.merge_from_dict({"model": multiband_model(len(bands))})
    cfg.custom_hooks, cfg.log_level = [], "WARNING"
    cfg.train_cfg.update(max_iters=iterations, val_interval=iterations)
    cfg.dump(config := str(root / "config.py"))
    apis.train(config)
    return apis.test(config, cfg.work_dir, errors=False)["dota/mAP"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=500)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_scenes(Path(folder, "train"), 300, seed=0)
        write_scenes(Path(folder, "val"), 60, seed=1)
        for bands in ((1, 2, 3, 4), (1, 2, 3)):
            start = time.process_time()
            result = score(Path(folder), bands, args.iterations)
            print(f"bands={bands}: mAP {result:.3f}, in {time.process_time() - start:.0f} s of CPU")


if __name__ == "__main__":
    main()
