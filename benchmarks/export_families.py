"""Export a small form of each family of one-stage detectors, and run each file in OpenVINO too.

The weights are random. Each export checks its file against the model in ONNX Runtime. Run it from
the repository's root, as `python -m benchmarks.export_families`.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch

from mmext.apis import export
from mmext.export.check import generated_images
from mmext.export.formats import open_onnx
from mmext.inference.runtimes import open_session
from tests.export.families import FAMILIES, config_of, small


def openvino_error(path: Path, images: torch.Tensor) -> float:
    """How far each image's best score in OpenVINO is from that in ONNX Runtime."""
    ours = open_session(str(path), "openvino")(images.numpy())[1]
    scores = torch.from_numpy(ours), open_onnx(path)(images)[1]
    first, second = (one.flatten(1).amax(dim=1) for one in scores)
    return (first - second).abs().max().item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--nms", action="store_true")
    parser.add_argument("--opset", type=int)
    flags = vars(parser.parse_args())
    print("| Family | Box error | Score error | OpenVINO's best score is off by | CPU seconds |")
    print("| --- | ---: | ---: | ---: | ---: |")
    worst = 0.0
    for name in flags.pop("families") or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint, start = Path(folder, "model.pth"), time.process_time()
            meta = {"dataset_meta": {"classes": list("abc")}}
            torch.save({"state_dict": small(name)[1].state_dict(), "meta": meta}, checkpoint)
            settings = dict(size=(160, 128), cfg_options=FAMILIES[name][0], progress=False)
            file = export(config_of(name), checkpoint, Path(folder, "m.onnx"), **settings, **flags)
            shape = (3, 45, 203) if flags["dynamic"] else (3, 128, 160)
            error = openvino_error(file.path, generated_images(2, shape))
        errors = " | ".join(f"{one:.0e}" for one in (file.box_error, file.score_error, error))
        print(f"| {name} | {errors} | {time.process_time() - start:.0f} |", flush=True)
        worst = max(worst, error)
    return int(worst > 1e-3)


if __name__ == "__main__":
    sys.exit(main())
