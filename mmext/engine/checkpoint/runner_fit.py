"""Fitting a checkpoint to what a runner of either kind is about to do with it."""

from typing import Any

from mmengine.optim import BaseOptimWrapper
from mmengine.runner import BaseLoop

from mmext.datasets.transforms.loading import image_loaders
from mmext.models.multiband import widen_first_layer

from ..bands import as_trained, compare_resumed
from ..dist import unwrapped
from .classes import Purpose, match_classes
from .fit import compare_settings


def purpose_of(runner: Any) -> Purpose:
    """What the runner is loading a checkpoint for."""
    if runner._resume:
        return "resuming"
    # Only training builds the optimizer, and it does so before it loads `load_from`.
    return "fine-tuning" if isinstance(runner.optim_wrapper, BaseOptimWrapper) else "testing"


def adapt_to_runner(checkpoint: dict[str, Any], runner: Any) -> None:
    """Compare the checkpoint's settings with the model's, and match its classes to the data's.

    A test reads its images as the checkpoint was trained, and fine-tuning may widen its first
    layer. This comes before the hooks see it, since ``EMAHook`` copies its weights.
    """
    purpose = purpose_of(runner)
    compare_settings(runner.model, checkpoint, fine_tuning=purpose == "fine-tuning")
    if purpose == "fine-tuning":
        widen_first_layer(unwrapped(runner.model), checkpoint.get("state_dict", checkpoint))
    elif purpose == "resuming":
        compare_resumed(runner.cfg, checkpoint)
    # A runner builds the loop that it is about to run before it loads, and leaves the others.
    loops = (runner._test_loop, runner._val_loop) if purpose == "testing" else (runner._train_loop,)
    if loop := next((loop for loop in loops if isinstance(loop, BaseLoop)), None):
        dataset = getattr(loop.dataloader, "dataset", None)
        match_classes(checkpoint, runner.model, runner.cfg.get("model"), dataset, purpose)
        if purpose == "testing" and (loaders := image_loaders(dataset)):
            options = {own: as_trained(own, checkpoint) for own in {one.options for one in loaders}}
            for loader in loaders:
                loader.options = options[loader.options]
