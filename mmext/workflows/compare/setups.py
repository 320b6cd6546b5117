"""One side of a comparison: a model, with its device, precision and compiler."""

import copy
import logging
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.model.efficient_conv_bn_eval import turn_on_efficient_conv_bn_eval
from mmengine.optim import AmpOptimWrapper
from mmengine.registry import MODELS
from mmengine.runner.activation_checkpointing import turn_on_activation_checkpointing
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from mmext.compat.mmengine_patches.devices import running_on
from mmext.engine.config import scope_of
from mmext.models.layout import feed_channels_last

from .decisions import Calls, Decisions
from .draws import SameDraws
from .taps import Tape, Taps

_AMP_WRAPPERS = ("AmpOptimWrapper", "BFloat16OptimWrapper")


@dataclass(frozen=True)
class Arithmetic:
    """All that decides how a model rounds. ``compile`` has the options of ``torch.compile``."""

    device: torch.device
    dtype: torch.dtype
    compile: dict[str, Any] | None

    @classmethod
    def of(cls, cfg: Config, device: torch.device, *, amp: bool | None = None) -> "Arithmetic":
        """That in which ``mmext train`` would run the config, with ``amp`` on or off if given."""
        wrapper = cfg.get("optim_wrapper") or {}
        if amp is None:
            kind = wrapper.get("type")
            amp = kind is AmpOptimWrapper or str(kind).endswith(_AMP_WRAPPERS)
        half = device.type == "cuda" and "bfloat16" not in str(wrapper.get("dtype"))
        dtype = (torch.float16 if half else torch.bfloat16) if amp else torch.float32
        options = cfg.get("compile")
        options = dict(options) if isinstance(options, dict) else {} if options else None
        return cls(device, dtype, options)

    @property
    def is_half(self) -> bool:
        return self.dtype in (torch.float16, torch.bfloat16)

    @property
    def threshold(self) -> float:
        """The greatest error of a sound layer's output."""
        if self.dtype == torch.bfloat16:
            return 0.1
        # TF32 has the mantissa of float16, and torch's convolutions use it by default.
        tf32 = self.device.type == "cuda" and self.dtype == torch.float32
        return 0.02 if tf32 or self.dtype == torch.float16 else 1e-4

    def __str__(self) -> str:
        compiled = "" if self.compile is None else ", compiled"
        return f"{str(self.dtype).removeprefix('torch.')} on {self.device}{compiled}"


class Step(NamedTuple):
    """What a forward and a backward pass gave. ``gradients`` are those of each layer's weights."""

    losses: dict[str, float]
    calls: Calls
    gradients: dict[str, Tensor]


def build_model(cfg: Config, *, initialise: bool) -> Any:
    """Build the config's model as training does, on the CPU."""
    with scope_of(cfg), _quiet_log():
        seed_all(0)
        model = revert_sync_batchnorm(MODELS.build(cfg.model))
        if initialise and hasattr(model, "init_weights"):
            model.init_weights()
    return model


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Setup:
    """Runs training steps of a model, with no update of its weights."""

    def __init__(self, cfg: Config, model: Any, arithmetic: Arithmetic) -> None:
        self.model, self.arithmetic, self._cfg = model, arithmetic, cfg
        model.to(arithmetic.device).train()
        if arithmetic.dtype == torch.float64:
            _to_float64(model)
        if cfg.get("channels_last"):
            feed_channels_last(model)
        if modules := cfg.get("activation_checkpointing"):
            turn_on_activation_checkpointing(model, modules)
        if modules := cfg.get("efficient_conv_bn_eval"):
            turn_on_efficient_conv_bn_eval(model, modules)
        self._taps, self._decisions = Taps(model), Decisions(model, arithmetic.device)
        self._forward = model._run_forward
        if arithmetic.compile is not None:
            self._forward = torch.compile(self._forward, **arithmetic.compile)

    def step(
        self,
        batch: Any,
        seed: int,
        other: Arithmetic,
        tape: Tape | None = None,
        earlier: Calls | None = None,
    ) -> Step:
        """Run a batch, through a tape and with an earlier step's choices if those are given."""
        own, model = self.arithmetic, self.model
        model.zero_grad()
        with ExitStack() as stack:
            stack.enter_context(running_on(own.device))
            stack.enter_context(scope_of(self._cfg))
            calls = stack.enter_context(self._decisions.recording(earlier, own != other))
            if tape is not None:
                stack.enter_context(self._taps.running(tape))
            if own.compile is not None:
                # Inductor would draw its own numbers, and a frame past the limit runs uncompiled.
                stack.enter_context(torch._inductor.config.patch(fallback_random=True))
                stack.enter_context(torch._dynamo.config.patch(cache_size_limit=256))
            elif other.compile is None:
                stack.enter_context(SameDraws())
            if own.dtype == torch.float64:
                stack.enter_context(_MixingFloats())
            seed_all(seed)
            with torch.autocast(own.device.type, own.dtype) if own.is_half else ExitStack():
                data = model.data_preprocessor(copy.deepcopy(batch), True)
                if own.dtype == torch.float64:
                    data = {**data, "inputs": _doubled(data["inputs"])}
                loss, losses = model.parse_losses(self._forward(data, mode="loss"))
            # As a loss scaler would, and on both sides alike.
            (loss * (128 if torch.float16 in (own.dtype, other.dtype) else 1)).backward()
        named = {name: float(value.detach()) for name, value in losses.items() if "loss" in name}
        return Step(named, calls, dict(_gradients(model)))


def _gradients(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A layer's are joined, since that of a bias before a norm is nothing but rounding."""
    for name, layer in model.named_modules():
        grads = [one.grad for one in layer.parameters(recurse=False) if one.grad is not None]
        if grads:
            yield name, torch.cat([grad.cpu().flatten() for grad in grads])


def _doubled(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def _to_float64(model: Any) -> None:
    for name, part in model.named_children():
        if name != "data_preprocessor":
            part.double()
    for tensor in model.parameters(recurse=False):
        tensor.data = tensor.data.double()


class _MixingFloats(TorchFunctionMode):
    """Lets a float64 model take the tensors that MMDetection always makes in float32."""

    _STRICT = (F.linear, F.grid_sample, torch.conv2d, torch.bmm, torch.matmul, torch.cdist)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._STRICT:
            args = tuple(map(_doubled, args))
        elif func is Tensor.__setitem__ and isinstance(args[2], Tensor):
            args = (*args[:2], args[2].to(args[0].dtype))
        return func(*args, **(kwargs or {}))


@contextmanager
def _quiet_log() -> Iterator[None]:
    """With no log file, MMEngine prints how each weight was initialised."""
    logger = MMLogger.get_current_instance()
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
