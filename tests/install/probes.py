"""What ``check_install.py`` asks from inside an environment: ``python probes.py FUNCTION``."""

import hashlib
import importlib
import inspect
import os
import sys
import time
from pathlib import Path


def torch_version():
    import torch

    return torch.__version__.split("+")[0]


def seconds_to_first_iteration():
    """Of the imports that any user of MMDetection waits for, and of the rest of ``mmext demo``."""
    start = time.perf_counter()
    for module in ("torch", "torch._dynamo", "mmengine.runner", "mmcv", "mmdet"):
        importlib.import_module(module)
    from torch.optim.optimizer import register_optimizer_step_post_hook

    imported = time.perf_counter()

    def stop(*_):
        print(f"{imported - start} {time.perf_counter() - imported}", flush=True)
        os._exit(0)  # The hooks would answer an exception by writing their report.

    register_optimizer_step_post_hook(stop)
    from mmext.cli.main import main

    main(["demo", "--work-dir", "timed"])
    raise AssertionError("The demo ended without an optimiser's step.")


def train(*arguments):
    """Run ``mmext train``, and return the instruction set that the kernels were on."""
    from mmext.cli.main import main

    assert main(["train", *arguments]) == 0
    from mmext.ops import instruction_set

    return instruction_set()


def inherit(*names):
    """Each named config, as a base with the prefix, must equal the installed file."""
    from mmengine.config import Config

    import mmext.registry

    folder = Path(mmext.__file__).parent / ".mim" / "configs"
    assert folder.resolve().is_relative_to(Path(sys.prefix).resolve()), folder
    for name in names:
        Path("inherits.py").write_text(f"_base_ = 'mmext::{name}'")
        inherited = Config.fromfile("inherits.py").to_dict()
        assert inherited, name
        assert inherited == Config.fromfile(folder / name).to_dict(), name
    return len(names)


def mmcv_results(*import_first):
    """A digest of what MMCV's operators compute. They must be its own compiled functions."""
    for module in import_first:
        importlib.import_module(module)
    import torch
    from mmcv import _ext, ops

    assert _ext.__file__.endswith(".so"), _ext
    functions = {name: value for name, value in vars(_ext).items() if inspect.isroutine(value)}
    assert all(map(inspect.isbuiltin, functions.values())), functions

    torch.manual_seed(0)
    torch.set_num_threads(1)
    boxes, scores = torch.rand(50, 5) * 8 + 4, torch.rand(50)
    image = torch.rand(1, 4, 16, 16, requires_grad=True)
    rois = torch.cat([torch.zeros(50, 1), boxes], dim=1)
    pooled = ops.roi_align_rotated(image, rois, 3, 1.0, 2)
    results = [
        ops.box_iou_rotated(boxes, boxes),
        *ops.nms_rotated(boxes, scores, 0.5),
        ops.deform_conv2d(image, torch.rand(1, 18, 14, 14), torch.rand(4, 4, 3, 3)),
        pooled,
        *torch.autograd.grad(pooled.sum(), image),
    ]
    content = b"".join(result.detach().numpy().tobytes() for result in results)
    return f"{len(functions)} functions, results {hashlib.sha256(content).hexdigest()}"


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
