"""Finding the layer that an operator call belongs to."""

import sys
from types import FrameType

import torch

from mmext.ops.runtime.observers import OpCall


class LayerFinder:
    """Names the module behind each call of one step, as ``model.named_modules()`` does.

    It reads Python's stack. Forward hooks would slow down every module, and would miss methods such
    as a head's ``loss``, which MMDetection calls directly.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._owners = {id(w): name.rpartition(".")[0] for name, w in model.named_parameters()}
        self._by_node: dict[int, str | None] = {}

    def layer_of(self, call: OpCall) -> str | None:
        """The innermost running module, or for a backward call that of its forward call."""
        if call.spec.direction == "forward":
            return self.forward_layer()
        # Where the forward call was torch's, and so unseen, a weight tells the layer.
        owners = (self._owners.get(id(arg)) for arg in call.args)
        return next((name for name in (self.backward_layer(), *owners) if name is not None), None)

    def backward_layer(self) -> str | None:
        """The module whose forward call made the autograd node that is running."""
        node = torch._C._current_autograd_node()
        return None if node is None else self._by_node.get(node._sequence_nr())

    def forward_layer(self) -> str | None:
        """The innermost running module, which is recorded for the call's backward pass."""
        layer = self.innermost_module()
        # Autograd numbers a call's node just before the kernel runs. A call that needs no gradient
        # has no node and sees an earlier call's number, so the first entry for a number is kept.
        self._by_node.setdefault(torch.autograd._get_sequence_nr() - 1, layer)
        return layer

    def innermost_module(self) -> str | None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code = frame.f_code
            if code.co_argcount and code.co_varnames[0] == "self":
                name = self._names.get(id(frame.f_locals.get("self")))
                if name is not None:
                    return name
            frame = frame.f_back
        return None
