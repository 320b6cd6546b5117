"""Each layer's own error: its tensors are recorded in one run, and put in place in another.

Every layer of the second run thus gets the first run's inputs and gradients. An error stays where
it arose, and rounding neither adds up nor flips a ReLU.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from mmext.models.module_hooks import watching_fused


class Place(NamedTuple):
    """An ``'input'`` or ``'output'`` of a layer, which is its ``call``-th of this shape."""

    layer: str
    role: str
    shape: tuple[int, ...]
    call: int


def relative_error(first: Tensor, second: Tensor) -> float:
    """The norm of the difference over the greater norm. Like NaNs or infinities count as equal."""
    first, second = first.detach().cpu().double(), second.detach().cpu().double()
    finite = first.isfinite() & second.isfinite()
    if not finite.all():
        if not torch.allclose(first[~finite], second[~finite], equal_nan=True):
            return math.inf
        first, second = first[finite], second[finite]
    size = max(float(first.norm()), float(second.norm()))
    return float((first - second).norm()) / size if size else 0.0


class Tape:
    """One run's tensors, or, given an earlier run's tape, its errors against those.

    Attributes:
        places: In the order of the forward pass.
        errors: By place and direction, in the order in which they arose.
        folded: The convolution that each batch norm was folded into, by name.
    """

    def __init__(self, earlier: "Tape | None" = None) -> None:
        self.places: list[Place] = []
        self.errors: dict[tuple[Place, str], float] = {}
        self.folded: dict[str, str] = {}
        self._earlier = earlier
        self._tensors: dict[tuple[Place, str], Tensor] = {}
        self._calls: Counter[tuple[Any, ...]] = Counter()
        self._last = torch.empty(0)

    def enter(self, layer: str, role: str, tensor: Tensor) -> int:
        """Give the number of a new place."""
        key = layer, role, tuple(tensor.shape)
        self.places.append(Place(*key, self._calls[key]))
        self._calls[key] += 1
        return len(self.places) - 1

    def exchange(self, number: int, direction: str, tensor: Tensor) -> Tensor:
        """Give a new tensor, of the same layout, for the run to go on with."""
        key, result = (self.places[number], direction), tensor.clone()
        if self._earlier is None:
            copy = tensor.to("cpu", copy=True)
            # One layer's output is mostly the next one's input.
            if copy.dtype != self._last.dtype or not torch.equal(copy, self._last):
                self._last = copy
            self._tensors[key] = self._last
        elif (recorded := self._earlier._tensors.pop(key, None)) is not None:
            self.errors[key] = relative_error(recorded, tensor)
            result.copy_(recorded)
        return result


# Global, since a compiled graph can only call an operator, and CUDA's backward pass has a thread.
_tapes: list[Tape] = []


@torch.library.custom_op("mmext_compare::tap", mutates_args=())
def _tap(tensor: Tensor, layer: str, role: str) -> tuple[Tensor, Tensor]:
    number = _tapes[-1].enter(layer, role, tensor)
    return _tapes[-1].exchange(number, "forward", tensor), torch.tensor(number)


@torch.library.custom_op("mmext_compare::tap_gradient", mutates_args=())
def _tap_gradient(grad: Tensor, number: Tensor) -> Tensor:
    return _tapes[-1].exchange(int(number), "backward", grad)


_tap.register_fake(lambda x, *_: (torch.empty_like(x), torch.empty((), dtype=torch.long)))
_tap_gradient.register_fake(lambda grad, _: torch.empty_like(grad))
_tap.register_autograd(
    lambda ctx, grad, _: (_tap_gradient(grad, *ctx.saved_tensors), None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


def _tapped(value: Any, layer: str, role: str) -> Any:
    if isinstance(value, Tensor):
        return _tap(value, layer, role)[0] if value.is_floating_point() else value
    if type(value) in (list, tuple):
        return type(value)([_tapped(item, layer, role) for item in value])
    if type(value) is dict:
        return {key: _tapped(item, layer, role) for key, item in value.items()}
    return value


class Taps:
    """Passes a model's tensors through a tape: all modules' outputs, and the innermost's inputs.

    Its hooks are torch's global ones, since a module's own would switch off fused paths.
    """

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}

    @contextmanager
    def running(self, tape: Tape) -> Iterator[None]:
        """Use the tape for the forward and backward passes of a block."""
        with ExitStack() as stack:
            _tapes.append(tape)
            stack.callback(_tapes.pop)
            stack.enter_context(torch_modules.register_module_forward_pre_hook(self._before))
            stack.enter_context(torch_modules.register_module_forward_hook(self._after))
            stack.enter_context(watching_fused(self._fused))
            yield

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> Any:
        name = self._names.get(id(module))
        if not name or module._modules:
            return None
        tapped = _tapped(args, name, "input")
        if args and getattr(module, "inplace", False):  # Its caller may rely on that.
            return args[0].copy_(tapped[0]), *tapped[1:]
        return tapped

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        name = self._names.get(id(module))
        return _tapped(output, name, "output") if name else None

    def _fused(self, layers: Sequence[nn.Module], run: Callable[..., Tensor], x: Tensor) -> Any:
        conv, norm = (self._names[id(layer)] for layer in layers)
        _tapes[-1].folded[norm] = conv
        return _tapped(run(_tapped(x, conv, "input")), norm, "output")
