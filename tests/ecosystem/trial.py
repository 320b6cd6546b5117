"""Two training iterations and a test of one stock config, and the grounds on which it counts."""

from contextlib import suppress

import torch
from mmdet.structures.bbox import get_box_tensor
from mmengine.config import Config
from mmengine.hooks import Hook
from torch.nn.modules.batchnorm import _BatchNorm

from mmext.apis import load_config
from mmext.engine.runner import open_runner
from mmext.ops.runtime import observers

from .data import fit_to_data

ITERATIONS = 2
HOOKS = [{"type": "mmext.OpProfilerHook"}, {"type": "mmext.OpAccuracyHook", "on_failure": "raise"}]


class DoesNotCount(Exception):
    """The run ended without an error, but did not show that the family works."""


class _Trained(Exception):
    """Leaves the training loop, so that the config's schedule can stay as it is."""


def try_family(family, work_dir, *, hooks=False):
    """Run in the folder that has the data. Return the operators that were called on real input."""
    cfg = load_config(family.path, work_dir=work_dir)
    # Laying the config out for the log would take as long as a training iteration.
    cfg = Config(cfg.to_dict(), filename=cfg.filename, format_python_code=False)
    fit_to_data(cfg, family)
    if hooks:
        cfg.custom_hooks = [*cfg.get("custom_hooks", []), *HOOKS]
    witness = Witness()
    with open_runner(cfg) as runner, observers.observing(witness.see):
        runner.register_hook(witness, "LOWEST")
        with suppress(_Trained):
            runner.train()
        runner.test()
    witness.require(family.operators)
    return sorted({name for name, _ in witness.operators})


class Witness(Hook):
    """Notes the losses, the heads' gradients, the detections and the operators of a run."""

    def __init__(self):
        self.losses = []
        self.gradients = {}
        self.detections = []
        self.operators = set()
        self._in_step = False
        self._norms = []

    def see(self, call):
        # The metric's calls say nothing about the model.
        tensors = [arg for arg in call.args if isinstance(arg, torch.Tensor)]
        if self._in_step and all(t.numel() and t.isfinite().all() for t in tensors):
            self.operators.add((call.spec.name, call.spec.direction))

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self._in_step = True

    def before_train(self, runner):
        for name, module in runner.model.named_modules():
            weights = [weight for weight in module.parameters() if weight.requires_grad]
            if type(module).__name__.endswith("Head") and weights:
                seen = self.gradients[name] = []
                for weight in weights:
                    weight.register_post_accumulate_grad_hook(
                        lambda weight, seen=seen: seen.append(weight.grad.abs().max())
                    )

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self._in_step = False
        self.losses.append(outputs)
        modules = runner.model.modules()
        self._norms = [norm for norm in modules if isinstance(norm, _BatchNorm) and norm.training]
        if len(self.losses) == ITERATIONS:
            raise _Trained

    def before_test_epoch(self, runner):
        # A new classifier's bias holds each score near 0.01, under the config's threshold, and NMS
        # would see no box. Zeroing it stands in for trained weights.
        for name, bias in runner.model.named_parameters():
            if name.endswith("bias") and bias.max() < -4:
                bias.data.zero_()

    def before_test_iter(self, runner, batch_idx, data_batch=None):
        self._in_step = True
        # Under the running statistics of two steps, a deep network's activations vanish.
        for norm in self._norms:
            norm.train()

    def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self._in_step = False
        self.detections += [get_box_tensor(sample.pred_instances.bboxes) for sample in outputs]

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
