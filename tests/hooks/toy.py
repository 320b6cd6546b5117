"""A two-layer model on real operators, and a runner for it."""

import json
import uuid
from pathlib import Path

import torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from mmext import ops

BFLOAT16 = {
    "type": "mmext.compat.cpu_amp.BFloat16OptimWrapper",
    "optimizer": {"type": "SGD", "lr": 0.01},
}


class Deform(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(outputs, inputs, 3, 3) / 6)

    def forward(self, x):
        offset = x.new_full((len(x), 18, *x.shape[2:]), 0.3)
        # In place, so that a check that came late would see other numbers than the kernel gave.
        return ops.deform_conv2d(x, offset, self.weight, 1, 1).relu_()


class Head(torch.nn.Module):
    def overlap(self):
        boxes = torch.tensor([[0, 0, 4, 2, 0.3], [1, 0, 4, 2, 1.0]])
        return ops.box_iou_rotated(boxes, boxes).mean()


class Toy(BaseModel):
    """Each step calls `first` once, `second` on three sizes, and a method of `head`."""

    def __init__(self, *, fail_at=None, checkpointed=False):
        super().__init__()
        self.first, self.second, self.head = Deform(2, 4), Deform(4, 3), Head()
        self.steps, self.fail_at, self.checkpointed = 0, fail_at, checkpointed

    def forward(self, inputs, mode):
        self.steps += 1
        x = self.first(inputs)
        overlap = self.head.overlap()
        if self.steps == self.fail_at:
            raise RuntimeError("the step failed")
        crops = [x[..., :size, :size] for size in (8, 6, 4)]
        if self.checkpointed:
            maps = [checkpoint(self.second, crop, use_reentrant=False) for crop in crops]
        else:
            maps = [self.second(crop) for crop in crops]
        loss = sum((level.float() - overlap).square().mean() for level in maps)
        return {"loss": loss} if mode == "loss" else [{} for _ in inputs]


class Count(BaseMetric):
    default_prefix = "toy"

    def process(self, data_batch, data_samples):
        self.results.extend(data_samples)

    def compute_metrics(self, results):
        return {"images": len(results)}


def make_runner(work_dir, hooks, *, epochs=2, model=None, batches=None, **settings):
    """A runner with three iterations in an epoch, in validation and in test."""
    images = torch.randn(6, 2, 8, 8, generator=torch.Generator().manual_seed(0))

    def loader():
        return DataLoader([{"inputs": image} for image in images], batch_size=2)

    defaults = {
        "train_cfg": {"by_epoch": True, "max_epochs": epochs, "val_interval": epochs},
        "optim_wrapper": {"optimizer": {"type": "SGD", "lr": 0.01}},
        "randomness": {"seed": 0},
        "default_hooks": {"logger": {"type": "LoggerHook", "interval": 1}},
    }
    return Runner(
        model=model or Toy(),
        work_dir=str(work_dir),
        train_dataloader=DataLoader(batches, collate_fn=lambda one: one[0])
        if batches
        else loader(),
        val_dataloader=loader(),
        test_dataloader=loader(),
        val_cfg={},
        test_cfg={},
        val_evaluator=[Count()],
        test_evaluator=[Count()],
        custom_hooks=[dict(hook) if isinstance(hook, dict) else hook for hook in hooks],
        # MMEngine shares loggers and message hubs between runs of one name.
        experiment_name=uuid.uuid4().hex,
        **{**defaults, **settings},
    )


def hook_of(runner, kind):
    return next(hook for hook in runner.hooks if isinstance(hook, kind))


def read_records(folder, name, **wanted):
    """The lines of a file, read as strict JSON, whose fields equal ``wanted``."""

    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    path = Path(folder, f"{name}.jsonl")
    lines = path.read_text().splitlines() if path.exists() else []
    records = [json.loads(line, parse_constant=refuse) for line in lines]
    return [r for r in records if all(r[key] == value for key, value in wanted.items())]


def read_log(runner):
    return Path(runner.log_dir, f"{runner.timestamp}.log").read_text()
