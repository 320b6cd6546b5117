"""Print the peak resident memory of a process that trains on one crowded image. It needs Linux.

The peak is the whole process's, with Python and torch. The exit status is 1 if it is over 1.5 GB.
"""

import argparse
import resource
import sys
import time

from beside_release import batch

ALLOWANCE = 1.5e9


def peak() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="oriented_rcnn/oriented_rcnn_tiny_scenes.py")
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--objects", type=int, default=10000)
    args = parser.parse_args()

    from mmengine import init_default_scope
    from mmengine.optim import build_optim_wrapper
    from mmengine.registry import MODELS

    from mmext.apis import find_config, load_config

    config = load_config(find_config(args.config))
    config.model.backbone.init_cfg = None
    init_default_scope(config.default_scope)
    model = MODELS.build(config.model)
    model.init_weights()
    optimizer = build_optim_wrapper(model, config.optim_wrapper)
    data = {key: images[:1] for key, images in batch(args.size, args.objects).items()}
    before, start = peak(), time.perf_counter()
    loss = model.train().train_step(data, optimizer)["loss"].item()
    print(
        f"{args.objects} objects at {args.size} px: peak {peak() / 1e9:.2f} GB, and "
        f"{before / 1e9:.2f} GB before the step; {time.perf_counter() - start:.1f} s; "
        f"loss {loss:.3f}"
    )
    return int(peak() > ALLOWANCE)


if __name__ == "__main__":
    sys.exit(main())
