"""Print what the error report costs on generated detections of DOTA's size."""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from long_report import peak_megabytes
from whole_model import CLASSES, detected_scenes

from mmext.datasets import LoadImage
from mmext.evaluation import DOTAMetric
from mmext.evaluation.dota_metric import EvalImage
from mmext.evaluation.error_report.writer import write_error_report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--detections", type=int, default=1_000_000)
    args = parser.parse_args()
    metric = DOTAMetric()
    metric.dataset_meta = {"classes": [f"class {label}" for label in range(CLASSES)]}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/tile.png"
        cv2.imwrite(path, np.random.default_rng(0).integers(64, 96, (1024, 1024, 3), np.uint8))
        scenes = detected_scenes(args.detections)
        metric.scored = [EvalImage("", path, False, *scene) for scene in scenes]
        before, start = peak_megabytes(), time.process_time()
        write_error_report(metric, Path(folder), None, LoadImage(), "generated")
        print(
            f"{args.detections} detections in {len(scenes)} images: "
            f"{time.process_time() - start:.1f} s of CPU time, a peak "
            f"{peak_megabytes() - before:.0f} MB higher, and a page of "
            f"{Path(folder, 'errors.html').stat().st_size / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    main()
