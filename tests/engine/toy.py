"""A run of a few milliseconds, in which every kind of state changes the weights."""

import random
import uuid
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import DefaultSampler
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.logging import MessageHub
from mmengine.model import BaseModel
from mmengine.runner import runner as runner_module

from mmext import apis

CONFIG = """
def _loader(size, training):
    return dict(
        batch_size=2,
        num_workers=0,
        sampler=dict(type="DefaultSampler", shuffle=training),
        dataset=dict(type="{toy}.Points", size=size, noisy=training),
    )


model = dict(type="{toy}.Net")
train_dataloader = _loader(6, True)
val_dataloader = test_dataloader = _loader(5, False)
val_evaluator = test_evaluator = dict(type="{toy}.Ordered")
train_cfg = dict(by_epoch=True, max_epochs=3)
val_cfg = test_cfg = dict()
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=0.05))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=5),
    dict(type="ExponentialLR", gamma=0.7),
]
randomness = dict(seed=0)
del _loader
"""
BY_ITERATION = {
    "train_cfg": {"_delete_": True, "by_epoch": False, "max_iters": 8, "val_interval": 3},
    "log_processor.by_epoch": False,
    "default_hooks.checkpoint": {"type": "CheckpointHook", "by_epoch": False, "interval": 1},
}
ENDLESS = {**BY_ITERATION, "train_dataloader.sampler.type": "InfiniteSampler"}
WORKERS = {"train_dataloader.num_workers": 2, "val_dataloader.num_workers": 1}
PERSISTENT = {
    **WORKERS,
    "train_dataloader.persistent_workers": True,
    "val_dataloader.persistent_workers": True,
}
# No epoch improves enough, so each validation but the first halves the learning rate.
PLATEAU = {
    "param_scheduler": [
        {"type": "ReduceOnPlateauLR", "monitor": "toy/score", "rule": "greater", "factor": 0.5}
        | {"patience": 0, "threshold": 1e6, "threshold_rule": "abs"}
    ]
}


def noise():
    return random.random() + np.random.normal() + torch.rand(()).item()


class Points:
    loaded = 0

    def __init__(self, size, noisy):
        self.size, self.noisy = size, noisy

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        Points.loaded += 1
        return {"inputs": [index + (noise() if self.noisy else 0.0), index % 3 - 1.0]}


class GlobalShuffle(DefaultSampler):
    """Draws from NumPy's own generator as it goes, like MMDetection's GroupMultiSourceSampler."""

    def __iter__(self):
        return (np.random.randint(len(self.dataset)) for _ in range(len(self)))


class Net(BaseModel):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.layers = nn.Sequential(
            nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 1)
        )

    def forward(self, inputs, mode):
        points = torch.tensor(inputs).T
        outputs, jitter = self.layers(points)[:, 0], noise()
        if mode == "loss":
            return {"loss": (outputs - points[:, 1] - jitter).square().mean()}
        # As with padding, a result depends on the rest of its batch.
        return [{"value": value} for value in (outputs + points[:, 0].max()).tolist()]


class Ordered(BaseMetric):
    """Depends on each result's place, as AP does where scores are equal."""

    default_prefix = "toy"

    def process(self, data_batch, data_samples):
        self.results.extend(sample["value"] for sample in data_samples)

    def compute_metrics(self, results):
        score = sum(value / place for place, value in enumerate(results, 1))
        done = MessageHub.get_current_instance().get_info("iter", 0)
        return {"score": score, "count": len(results), "iter": done}


class At(Hook):
    """Calls ``At.action`` with the runner, once, when a stage comes at an iteration."""

    action = None

    def __init__(self, stage, iteration):
        def call(runner, **kwargs):
            if runner.iter == iteration and not self.done:
                self.done = True
                At.action(runner)

        self.done = False
        setattr(self, stage, call)


def at(stage, iteration, action, *hooks):
    """The options that add an :class:`At`, after other hooks."""
    At.action = action
    own = {"type": f"{__name__}.At", "stage": stage, "iteration": iteration}
    return {"custom_hooks": [*hooks, own]}


def write_config(folder):
    path = Path(folder, "toy.py")
    path.write_text(CONFIG.format(toy=__name__))
    return path


@contextmanager
def quick_runners():
    """Leave out the formatting of the config and the survey of the machine, a second a run."""
    with (
        mock.patch.object(Config, "pretty_text", property(lambda cfg: "formatted = False\n")),
        mock.patch.object(runner_module, "collect_env", dict),
    ):
        yield


def train(config, folder, options=(), **arguments):
    # MMEngine shares a visualizer between runs of one name that start in the same second.
    options = {"experiment_name": uuid.uuid4().hex, **dict(options)}
    with quick_runners():
        return apis.train(config, work_dir=folder, cfg_options=options, **arguments)


def weights(runner):
    """As lists, which `==` compares exactly."""
    return {name: tensor.tolist() for name, tensor in runner.model.state_dict().items()}


def scores(runner):
    return runner.message_hub.get_scalar("val/toy/score").data[0].tolist()
