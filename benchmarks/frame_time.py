"""Models' CPU time on a test image, from its file to its detections, as they take turns.

    OMP_NUM_THREADS=1 python benchmarks/frame_time.py CONFIG[=CHECKPOINT] ...

A model without a checkpoint has its initial weights, so it detects nothing and is spared NMS.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS, MODELS

from mmext.apis import load_config
from mmext.engine.checkpoint.trained_model import load_model
from mmext.engine.config import scope_of
from mmext.models.layout import feed_channels_last


def timer(config: str, checkpoint: str) -> Callable[[int], float]:
    cfg = load_config(config)
    with scope_of(cfg):
        dataset = DATASETS.build(cfg.test_dataloader.dataset)
        if checkpoint:
            model = load_model(cfg, checkpoint, torch.device("cpu"))[0]
        else:
            model = MODELS.build(cfg.model)
            model.init_weights()
    if cfg.get("channels_last"):
        feed_channels_last(model)
    model.eval()

    @torch.no_grad()
    def seconds(index: int) -> float:
        start = time.process_time()
        model.test_step(pseudo_collate([dataset[index % len(dataset)]]))
        return time.process_time() - start

    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", metavar="CONFIG[=CHECKPOINT]")
    parser.add_argument("--images", type=int, default=30)
    args = parser.parse_args()
    timers = [timer(*model.partition("=")[::2]) for model in args.models]
    turns = [[seconds(3 * index) for seconds in timers] for index in range(args.images + 1)][1:]
    for model, times in zip(args.models, zip(*turns, strict=True), strict=True):
        low, median, high = (1e3 * value for value in statistics.quantiles(times))
        print(f"{median:.0f} ms (quartiles {low:.0f} and {high:.0f})  {model}")


if __name__ == "__main__":
    main()
