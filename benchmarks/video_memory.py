"""Print the peak resident memory of ``mmext detect`` after a short video and after a long one.

Both pan over one image. With no model, the tests' stand-in boxes white patches, which is fast
enough for many frames. The exit status is 1 if the long video adds over 50 MB. It needs Linux.
"""

import argparse
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from mmext.apis import detect
from mmext.datasets import read_image
from mmext.inference.video import VideoWriter

ALLOWANCE_MB, SHORT = 50, 30


def stand_in(folder: Path) -> tuple[list[Path], np.ndarray]:
    """The stand-in's config and checkpoint, and an image with twelve objects for it."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from mmdet.registry import MODELS

    from tests.inference.bright_shapes import CLASSES, CONFIG, BrightShapes, scene

    MODELS.register_module(module=BrightShapes)
    config, checkpoint = folder / "config.py", folder / "model.pth"
    config.write_text(CONFIG.format(steps=[], dataset="mmext.DOTADataset"))
    meta = {"dataset_meta": {"classes": CLASSES}}
    torch.save({"state_dict": {"weight": torch.ones(2)}, "meta": meta}, checkpoint)
    boxes = [(x, y, 60, 24, x + y) for x in range(80, 640, 160) for y in (100, 250, 400)]
    return [config, checkpoint], scene((640, 512), boxes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a work folder, a checkpoint or an exported file")
    parser.add_argument("--image", help="what the frames show")
    parser.add_argument("--frames", type=int, default=1500, help="of the long video")
    args = parser.parse_args()
    print("| Frames | Decoded | Objects | Peak |\n| ---: | ---: | ---: | ---: |")
    peaks = []
    with tempfile.TemporaryDirectory() as name:
        model, image = stand_in(folder := Path(name))
        image = read_image(args.image) if args.image else image
        for frames in SHORT, args.frames:
            writer = VideoWriter(video := folder / f"{frames}.mp4", 30)
            for shift in range(frames):
                writer.write(np.roll(image, shift, axis=1))
            writer.finish()
            config, checkpoint = (args.model, None) if args.model else model
            (done,) = detect(config, checkpoint, video, out=folder / "out", progress=False).videos
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
            decoded, objects = done.frames * image.nbytes / 1e6, sum(done.counts.values())
            print(f"| {done.frames:,} | {decoded:,.0f} MB | {objects:,} | {peaks[-1]:.0f} MB |")
    return int(peaks[1] - peaks[0] > ALLOWANCE_MB)


if __name__ == "__main__":
    sys.exit(main())
