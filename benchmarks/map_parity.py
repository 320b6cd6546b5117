"""Compare a checkpoint's APs with MMRotate's, on the same detections.

MMRotate runs in the Python that ``--peer`` names, where it should have a compiled MMCV. Every
fifth object is made difficult, since few data sets have many.
"""

import argparse
import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

THRESHOLDS = [percent / 100 for percent in range(50, 100, 5)]
MODES = ("11points", "area")
TOLERANCE = 1e-6


def detect(config: str, checkpoint: str, work_dir: str) -> tuple[list[Any], int]:
    """Return each image's detections and objects, and the number of classes."""
    from mmext.apis import load_config
    from mmext.engine.runner import open_runner
    from mmext.evaluation import GroundTruth

    options = {"load_from": checkpoint, "custom_hooks": [], "log_level": "WARNING"}
    with open_runner(load_config(config, work_dir=work_dir, cfg_options=options)) as runner:
        metric = runner.test_evaluator.metrics[0]
        metric.keep_scored = True
        runner.test()
    images = []
    for one in metric.scored:
        # Never an image's first: MMRotate forgets the objects of an image with only difficult ones.
        ignored = np.arange(len(one.truth.labels)) % 5 == 4
        images.append((one.found, GroundTruth(one.truth.boxes, one.truth.labels, ignored)))
    return images, len(metric.dataset_meta["classes"])


def score_in_peer(file: Path) -> None:
    """Replace the detections in the file with MMRotate's APs, as [mode][threshold][class]."""
    from mmext.compat import mend

    mend()
    import mmcv._ext
    from mmrotate.evaluation.functional import mean_ap

    print("MMRotate runs on", getattr(mmcv._ext, "__file__", None) or "mmext's kernels")
    found, truth = pickle.loads(file.read_bytes())

    def aps(mode: str, threshold: float) -> list[float]:
        options = {"iou_thr": threshold, "use_07_metric": mode == "11points", "logger": "silent"}
        classes = mean_ap.eval_rbbox_map(found, truth, nproc=1, **options)[1]
        return [float(one["ap"]) if one["num_gts"] else np.nan for one in classes]

    file.write_text(json.dumps([[aps(mode, thr) for thr in THRESHOLDS] for mode in MODES]))


def mmrotate_arguments(images: list[Any], classes: int) -> tuple[list[Any], list[Any]]:
    """Give detections and objects as ``eval_rbbox_map`` takes them."""
    by_class = [
        [np.column_stack([d.boxes, d.scores])[d.labels == label] for label in range(classes)]
        for d, _ in images
    ]
    annotations = [
        {"bboxes": t.boxes[~t.ignored], "labels": t.labels[~t.ignored]}
        | {"bboxes_ignore": t.boxes[t.ignored], "labels_ignore": t.labels[t.ignored]}
        for _, t in images
    ]
    return by_class, annotations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("checkpoint")
    parser.add_argument("--peer", default=sys.executable, metavar="PYTHON")
    args = parser.parse_args()
    from mmext.evaluation import score_detections

    with tempfile.TemporaryDirectory() as folder:
        images, classes = detect(args.config, args.checkpoint, folder)
        file = Path(folder, "exchange")
        file.write_bytes(pickle.dumps(mmrotate_arguments(images, classes)))
        subprocess.run([args.peer, __file__, "--score", str(file)], check=True)
        theirs = np.array(json.loads(file.read_text()))
    scores = [score_detections(images, classes, THRESHOLDS, mode) for mode in MODES]
    ours = np.array([[[one.ap for one in row] for row in table] for table in scores])
    objects = np.concatenate([truth.ignored for _, truth in images])
    detections = sum(len(found.labels) for found, _ in images)
    print(f"{detections} detections, {len(objects)} objects, {objects.sum()} of them difficult")
    for mode, own, other in zip(MODES, ours, theirs, strict=True):
        print(
            f"{mode}: AP50 {np.nanmean(own[0]):.6f} against {np.nanmean(other[0]):.6f}, "
            f"0.5:0.95 {np.nanmean(own):.6f} against {np.nanmean(other):.6f}, "
            f"each AP within {np.nanmax(np.abs(own - other)):.1e}"
        )
    if not np.allclose(ours, theirs, rtol=0, atol=TOLERANCE, equal_nan=True):
        sys.exit("The APs differ.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--score"]:
        score_in_peer(Path(sys.argv[2]))
    else:
        main()
