"""Print how much faster ``Detector`` is on a list of images than on each alone, by their size."""

import argparse
import statistics
import time

import cv2

from mmext.apis import Detector
from mmext.datasets import read_image

IMAGES = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a work folder, a checkpoint or an exported file")
    parser.add_argument("image", help="it is resized to each side")
    parser.add_argument("--sides", type=int, nargs="+", default=[128, 256, 384, 640])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    sizes = (1, None, IMAGES)
    detectors = [Detector(args.model, batch_size=size, device=args.device) for size in sizes]
    print(f"| Image side | Alone, ms | Default batches | Batches of {IMAGES} |")
    print("| ---: | ---: | ---: | ---: |")
    for side in args.sides:
        images = [cv2.resize(read_image(args.image), (side, side))] * IMAGES
        times: list[list[float]] = [[] for _ in detectors]
        for _ in range(1 + args.rounds):  # The first warms up.
            for detector, taken in zip(detectors, times, strict=True):
                start = clock()
                detector(images)
                taken.append(clock() - start)
        alone, *batched = (statistics.median(taken[1:]) for taken in times)
        gains = " | ".join(f"{alone / one:.2f}" for one in batched)
        print(f"| {side} | {1000 * alone / IMAGES:.1f} | {gains} |", flush=True)


if __name__ == "__main__":
    main()
