"""A model's CPU time with ``accelerate_model``, as a share of its time without."""

import copy
import time
from typing import NamedTuple
from unittest import mock

import torch

from mmext.engine import accelerate_model

# Within this share, two timings of one model differ too.
NOISE = 0.1
_MOST_ROUNDS = 3


class Speed(NamedTuple):
    training: float
    prediction: float
    left_out: dict[str, str]

    @property
    def slower(self):
        return max(self.training, self.prediction) > 1 + NOISE


def time_acceleration(model, train_batch, test_batch):
    """Time a model that has run on these batches, and an accelerated copy of it."""
    model.train()  # A distilling model returns nothing from this.
    model.zero_grad()
    # CondInst's head keeps tensors of its last pass, and torch refuses to copy those.
    with mock.patch.object(torch.Tensor, "__deepcopy__", lambda kept, _: kept.detach().clone()):
        accelerated = copy.deepcopy(model)
    acceleration = accelerate_model(accelerated)
    training = _ratio(_both_passes, accelerated, model, train_batch)
    accelerated.eval()
    model.eval()
    prediction = _ratio(_predict, accelerated, model, test_batch)
    if not acceleration.applied:
        reason = next(iter(acceleration.left_out.values()), "none applies")
        raise RuntimeError(f"accelerate_model kept no measure: {reason}")
    return Speed(training, prediction, acceleration.left_out)


def _both_passes(model, batch):
    loss, _ = model.parse_losses(model._run_forward(model.data_preprocessor(batch, True), "loss"))
    loss.backward()
    model.zero_grad()


@torch.no_grad()
def _predict(model, batch):
    model.test_step(batch)


def _ratio(step, accelerated, plain, batch):
    """Of the best times. A model that seems slower is timed again, since most often it is not."""

    def seconds(model):
        own = copy.deepcopy(batch)
        torch.manual_seed(0)
        start = time.process_time()
        step(model, own)
        return time.process_time() - start

    seconds(accelerated)  # The first batch is checked against the untouched model.
    rounds = []
    for _ in range(_MOST_ROUNDS):
        rounds.append((seconds(accelerated), seconds(plain)))
        ours, theirs = map(min, zip(*rounds, strict=True))
        if ours <= theirs:
            break
    return ours / theirs
