"""A short run of one stock config, and the grounds on which it counts."""

import copy
from contextlib import nullcontext, suppress
from fnmatch import fnmatch
from pathlib import Path

import torch
from mmdet.structures.bbox import get_box_tensor
from mmengine.config import Config
from mmengine.hooks import Hook
from torch.nn.modules.batchnorm import _BatchNorm

from mmext.apis import load_config
from mmext.engine.amp import BFloat16OptimWrapper
from mmext.engine.runner import open_runner
from mmext.ops.runtime import observers

from .data import fit_to_data
from .economies import made_shallow, quick_initialisation, shorten
from .speed import time_acceleration

ITERATIONS = 2
HOOKS = [{"type": "mmext.OpProfilerHook"}, {"type": "mmext.OpAccuracyHook", "on_failure": "raise"}]
# By the name of their records.
_ON_EVERY_STEP = {
    "op_profile": {**HOOKS[0], "interval": 1, "warmup": 0},
    "op_accuracy": {**HOOKS[1], "interval": 1},
    "model_accuracy": {"type": "mmext.ModelAccuracyHook", "interval": 1, "images": 2},
}


class DoesNotCount(Exception):
    """The run ended without an error, but did not show that the family works."""


class _Trained(Exception):
    """Leaves the training loop, so that the config's schedule can stay as it is."""


def try_family(family, work_dir, *, hooks=False, accelerate=False, quick=False):
    """Run in the folder that has the data.

    Returns:
        The operators that were called on real input, and any ``Speed`` with ``accelerate_model``.
    """
    cfg = load_config(family.path, work_dir=work_dir)
    # Laying the config out for the log would take as long as a training iteration.
    cfg = Config(cfg.to_dict(), filename=cfg.filename, format_python_code=False)
    fit_to_data(cfg, family.halved() if quick else family)
    shorten(cfg)
    if hooks:
        cfg.custom_hooks = [*cfg.get("custom_hooks", []), *_ON_EVERY_STEP.values()]
    witness = Witness()
    depth = made_shallow(cfg) if quick else nullcontext()
    with depth, quick_initialisation(), open_runner(cfg) as runner:
        runner.register_hook(witness, "LOWEST")
        with observers.observing(witness.see):
            with suppress(_Trained):
                runner.train()
            runner.test()
        witness.require(family.operators)
        for name in _ON_EVERY_STEP if hooks else ():
            if not any(file.read_text() for file in Path(runner.log_dir).rglob(f"{name}.jsonl")):
                raise DoesNotCount(f"{name}.jsonl has no record")
        runner.model.load_state_dict(witness.tested)  # EMAHook has put other weights back.
        speed = time_acceleration(runner.model, *witness.batches) if accelerate else None
        _step_in_bfloat16(runner, witness.batches[0])
    return sorted({name for name, _ in witness.operators}), speed


def _step_in_bfloat16(runner, batch):
    """A training step with the wrapper that ``--amp`` gives a CPU."""
    model = runner.model
    model.train()
    model.zero_grad()
    # It never steps, so that the gradients stay.
    wrapper = BFloat16OptimWrapper(runner.optim_wrapper.optimizer, accumulative_counts=2)
    undefined = set()

    # torch 2.13 leaves part of a weight's bfloat16 gradient unwritten, if it strides over one cell.
    def note(layer, inputs):
        if isinstance(layer, torch.nn.Conv2d) and max(layer.stride) > 1 == min(inputs[0].shape[2:]):
            undefined.add(layer.weight)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        losses = model.train_step(batch, wrapper)
    weights = {name: w for name, w in model.named_parameters() if w not in undefined}
    gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
    if lacks := [
        name for name, value in (losses | gradients).items() if not value.sum().isfinite()
    ]:
        raise DoesNotCount(f"in bfloat16, these are not finite: {', '.join(reversed(lacks))}")


def _fit_norms(model):
    """Stand in for trained statistics, without which a deep network's values vanish or explode.

    Each batch norm takes those of its next input, over all channels, since a map may have one cell.
    """

    def fit(norm, inputs):
        handles.pop(norm).remove()
        if inputs[0].numel():
            norm.running_mean.fill_(inputs[0].detach().mean())
            norm.running_var.fill_(inputs[0].detach().var())

    norms = (norm for norm in model.modules() if isinstance(norm, _BatchNorm))
    handles = {norm: norm.register_forward_pre_hook(fit) for norm in norms}
    return handles


class Witness(Hook):
    """Notes the losses, the heads' gradients, the detections and the operators of a run."""

    def __init__(self):
        self.losses = []
        self.gradients = {}
        self.detections = []
        self.operators = set()
        self.batches = [None, None]  # The last of training, and of the test.
        self.tested = {}  # The weights of the test.
        self._in_step = False
        self._handles, self._unfitted = [], {}

    def see(self, call):
        # The metric's calls say nothing about the model.
        tensors = [arg for arg in call.args if isinstance(arg, torch.Tensor)]
        if self._in_step and all(t.numel() and t.isfinite().all() for t in tensors):
            self.operators.add((call.spec.name, call.spec.direction))

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self._in_step, self.batches[0] = True, copy.deepcopy(data_batch)

    def before_train(self, runner):
        self._unfitted = _fit_norms(runner.model)
        for name, module in runner.model.named_modules():
            if name.endswith("fc_reg"):  # Six untrained stages would move every box off its object.
                for weight in module.parameters():
                    weight.data.mul_(0.1)
            weights = [weight for weight in module.parameters() if weight.requires_grad]
            if type(module).__name__.endswith("Head") and weights:
                seen = self.gradients[name] = []
                self._handles += [
                    weight.register_post_accumulate_grad_hook(
                        lambda weight, seen=seen: seen.append(weight.grad.norm())
                    )
                    for weight in weights
                ]

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self._in_step = False
        self.losses.append(outputs)
        if len(self.losses) == ITERATIONS:
            for handle in [*self._handles, *self._unfitted.values()]:
                handle.remove()
            raise _Trained

    def before_test_epoch(self, runner):
        self._unfitted = _fit_norms(runner.model)
        # A new classifier's bias holds each score near 0.01, under the config's threshold, and NMS
        # would see no box. Zeroing it stands in for trained weights.
        for name, values in runner.model.named_parameters():
            if name.endswith(("bias", "bias0")) and values.min() < -4:
                values.data.zero_()
            elif name.endswith("fc_cls.weight"):  # Two steps can teach it to see only background.
                values.data.mul_(0.1)
            elif fnmatch(name, "*_centripetal_shift.*.1.conv.bias"):  # Corners must reach a centre.
                values.data.fill_(1.5)

    def before_test_iter(self, runner, batch_idx, data_batch=None):
        self._in_step, self.batches[1] = True, copy.deepcopy(data_batch)

    def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self._in_step = False
        self.detections += [get_box_tensor(sample.pred_instances.bboxes) for sample in outputs]
        self.tested = copy.deepcopy(runner.model.state_dict())
        for handle in self._unfitted.values():
            handle.remove()

    def require(self, operators):
        """Raise :class:`DoesNotCount` with everything that the run lacks."""
        lacks = [] if len(self.losses) == ITERATIONS else [f"{len(self.losses)} iterations ran"]
        for losses in self.losses:
            lacks += [f"{name} is {loss}" for name, loss in losses.items() if not loss.isfinite()]
        if not self.gradients:
            lacks.append("the model has no head")
        for name, seen in self.gradients.items():
            if not (any(seen) and torch.stack(seen).isfinite().all()):
                lacks.append(f"the gradients of {name} are zero or not finite")
        if not any(map(len, self.detections)):
            lacks.append("nothing was detected")
        if not all(boxes.isfinite().all() for boxes in self.detections):
            lacks.append("a detection is not finite")
        for word in operators.split():
            name = word.rstrip("*")
            for direction in ("forward", "backward") if word.endswith("*") else ("forward",):
                if (name, direction) not in self.operators:
                    lacks.append(f"{name} ({direction}) was not called on real input")
        if lacks:
            raise DoesNotCount("; ".join(lacks))
