"""Export a small form of each family of one-stage detectors, and run each file in each runtime.

The weights are random. It exits with 1 if a file's detections differ from its model's by more than
ties of scores explain. Run it from the repository's root: python -m benchmarks.export_families
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from mmext.apis import export
from mmext.engine.any_boxes import rotated
from mmext.export.check import box_distances, generated_images
from mmext.inference.onnx_detector import OnnxDetector
from tests.export.families import FAMILIES, config_of, small

# isort: split
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor

RUNTIMES = ("onnxruntime", "openvino")
LEAST_SHARE = 0.98
# Untrained models give few scores above the usual threshold.
THRESHOLD = {"model.test_cfg.score_thr": 0.005}


@torch.no_grad()
def detections(model: Any, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    sample = DetDataSample(metainfo={"img_shape": image.shape[1:], "scale_factor": (1.0, 1.0)})
    found = model.test_step({"inputs": [image], "data_samples": [sample]})[0].pred_instances
    return rotated(get_box_tensor(found.bboxes)), found.labels


def compare(name: str, folder: Path, flags: dict[str, Any]) -> bool:
    """Print a family's row, and give whether its file passes."""
    options, checkpoint = FAMILIES[name][0] | THRESHOLD, folder / "model.pth"
    model, meta = small(name, options)[1], {"dataset_meta": {"classes": list("abc")}}
    torch.save({"state_dict": model.state_dict(), "meta": meta}, checkpoint)
    settings = dict(size=(160, 128), cfg_options=options, progress=False)
    file = export(config_of(name), checkpoint, folder / "model.onnx", **settings, **flags)
    (image,) = generated_images(1, (3, 96, 224) if flags["dynamic"] else (3, 128, 160))
    (boxes, labels), cells, passed = detections(model, image), [], True
    for runtime in RUNTIMES:
        theirs, their_labels = detections(OnnxDetector(str(file.path), runtime), image)
        same = (box_distances(boxes[:, None], theirs) < 0.1) & (labels[:, None] == their_labels)
        count = int(same.any(dim=1).sum())
        cells.append(f"{count} of {len(theirs)}")
        passed &= count >= LEAST_SHARE * max(len(boxes), len(theirs), 1)
    errors = f"{file.box_error:.0e} | {file.score_error:.0e}"
    print(f"| {name} | {errors} | {len(boxes)} | {' | '.join(cells)} |", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--nms", action="store_true")
    parser.add_argument("--opset", type=int)
    flags = vars(parser.parse_args())
    print("| Family | Box error | Score error | Detections | Same in ONNX Runtime | OpenVINO |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    passed = True
    for name in flags.pop("families") or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            passed &= compare(name, Path(folder), flags)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
