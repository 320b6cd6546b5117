"""Defining ``torch.ops.mmext``, and the one place that every call passes.

That place lies below autograd, autocast and tracing, so compiled graphs pass it too. It checks the
devices, chooses between a device's kernel and the CPU's, and tells the observers.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from . import fallback, first_use, library, observers
from .checks import ArgumentError
from .registry import spec_of

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_REGISTRY = torch.library.Library("mmext", "DEF")


def _key_set(*names: str) -> Any:
    sets = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return functools.reduce(torch._C.DispatchKeySet.__or__, sets)


_AUTOCAST_KEYS = [name for name in dir(torch._C.DispatchKey) if name.startswith("Autocast")]
_AUTOCAST = _key_set(*_AUTOCAST_KEYS)
# What GPU kernels and observers do with torch's own operators is neither tracked nor cast.
_ABOVE_KERNELS = _AUTOCAST | _key_set("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")
_ONLY_THE_CPU = _key_set("CPU", "AutogradCPU")
_PLAIN_TENSOR = _ONLY_THE_CPU | _key_set("ADInplaceOrView", "AutocastCPU")
_CPU = torch.device("cpu")


class Route:
    """Takes the calls of one operator to ``kernel``, which checks its arguments and computes."""

    def __init__(self, name: str, kernel: Callable[..., Any]) -> None:
        self.kernel = kernel
        self._name, self._operator = name, operator(name)
        self._arguments = self._operator._schema.arguments
        self._defaults = tuple(argument.default_value for argument in self._arguments)
        kinds = [str(argument.type) for argument in self._arguments]
        self._required = [place for place, kind in enumerate(kinds) if kind == "Tensor"]
        self.tensor_places = [place for place, kind in enumerate(kinds) if "Tensor" in kind]

    def on_cpu(self, *args: Any) -> Any:
        """For a call whose tensors are all dense and on the CPU. This is the fast path."""
        for place in self._required:
            if args[place] is None:
                return self.on_any_device(*args)
        if observers.is_observing() or library.GPU_ON_HOST:
            return self.on_any_device(*args)
        # The dispatcher drops trailing arguments that equal their defaults.
        args += self._defaults[len(args) :]
        try:
            return self.kernel(*args)
        except ArgumentError as error:
            raise self._named(error) from None

    def on_any_device(self, *args: Any) -> Any:
        args += self._defaults[len(args) :]
        device = self.device_of(args)
        if device.type == "meta":  # Only a call without tensors comes here with that.
            return _FAKES[self._operator](*args)
        if device == _CPU and not library.GPU_ON_HOST:
            return self._run(self._checked, args)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if why := fallback.why_no_kernels(device):
            fallback.warn_once(device.type, why)
        elif first_use.passes_selfcheck(self._operator, device):
            return self._run(self._checked, args)
        return self._run(functools.partial(fallback.on_cpu_copies, self._checked, device), args)

    def device_of(self, args: tuple[Any, ...]) -> torch.device:
        """The device that all of a call's tensors are on, or else its ``device`` argument."""
        device = None
        for place in self.tensor_places:
            tensor = args[place] if place < len(args) else None
            if tensor is None:
                if place in self._required:
                    raise TypeError(f"{self._label(place)} must be a tensor, got None")
            elif tensor.layout is not torch.strided:
                raise NotImplementedError(
                    f"{self._name} has no kernel for {tensor.layout} tensors. Give it dense ones."
                )
            elif device is None:
                device = tensor.device
            elif tensor.device != device:
                raise ValueError(
                    f"{self._label(place)} must be on the same device as the tensors before it "
                    f"({device}), got {tensor.device}"
                )
        return device or observers.device_of(args)

    def _label(self, place: int) -> str:
        return f"{self._name}: {self._arguments[place].name}"

    def _run(self, kernel: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS):
            if observers.is_observing():
                return observers.call(spec_of(self._operator), args, kernel)
            return kernel(*args)

    def _checked(self, *args: Any) -> Any:
        try:
            return self.kernel(*args)
        except ArgumentError as error:
            raise self._named(error) from None

    def _named(self, error: ArgumentError) -> Exception:
        return error.kind(f"{self._name.removesuffix('_backward')}: {error}")


ROUTES: dict[Any, Route] = {}
_FAKES: dict[Any, Callable[..., Any]] = {}


def operator(name: str) -> Any:
    """``torch.ops.mmext.<name>``, with its one overload already chosen."""
    return getattr(torch.ops.mmext, name).default


def define(schema: str, *, differentiable: bool = False) -> Callable[[Kernel], Kernel]:
    """Define an operator, with the decorated function as its kernel for the CPU and for CUDA.

    A ``differentiable`` one needs :func:`register_gradient`. The results of any other have no
    gradient, and for one called ``*_backward`` it is an error to ask for one.
    """

    def decorate(kernel: Kernel) -> Kernel:
        name = _REGISTRY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        route = ROUTES[operator(name)] = Route(name, kernel)
        _REGISTRY.impl(name, untraced(route.on_any_device), "CompositeExplicitAutograd")
        _REGISTRY.impl(name, untraced(route.on_cpu), "CPU")
        if name.endswith("_backward"):
            register_gradient(operator(name), functools.partial(_refuse, name), lambda *_: None)
        elif not differentiable:
            _REGISTRY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return kernel

    return decorate


def is_watched() -> bool:
    """Whether an observer, mode, tracer or profiler would miss a call that bypassed them."""
    return bool(
        observers.is_observing()
        or library.GPU_ON_HOST
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._get_tracing_state()
        or torch.autograd._profiler_enabled()
    )


def call_backward(operator: Any, *tensors: Tensor) -> Any:
    """As ``operator(*tensors)``, for a backward pass so short that dispatch overhead matters."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or is_watched():
        return operator(*tensors)
    for tensor in tensors:
        if torch._C._dispatch_keys(tensor) != _PLAIN_TENSOR:
            return operator(*tensors)
    return ROUTES[operator].on_cpu(*tensors)


def _refuse(name: str, *_: Any) -> NoReturn:
    raise NotImplementedError(f"derivative for mmext::{name} is not implemented")


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hide a kernel from torch.compile, which would trace it when a graph breaks at its call.

    torch's own decorator imports the compiler at the first call, which takes seconds.
    """
    hidden = torch._disable_dynamo(lambda *args: function(*args))  # It cannot take a method.

    def enter(*args: Any) -> Any:
        return (hidden if "torch._dynamo" in sys.modules else function)(*args)

    # The compiler does see this frame, and counts the ways in which each code object is called.
    return types.FunctionType(enter.__code__.replace(), globals(), closure=enter.__closure__)


def register_fake(operator: Any, fake: Callable[..., Any]) -> None:
    """As ``torch.library.register_fake``, with the check of devices that real calls get."""

    def checked(*args: Any) -> Any:
        ROUTES[operator].device_of(args)
        return fake(*args)

    _FAKES[operator] = fake
    torch.library.register_fake(operator, checked, lib=_REGISTRY)


def register_gradient(
    operator: Any, gradient: Callable[..., Any], save: Callable[[Any, Any, Any], None]
) -> None:
    """As ``torch.library.register_autograd``, for an operator without defaults or keywords.

    That one reads the schema anew in each call, which takes longer than a small kernel.
    """
    tensors, on_cpu = ROUTES[operator].tensor_places, ROUTES[operator].on_cpu

    def beneath(keys: Any, args: tuple[Any, ...]) -> Any:
        if keys == _ONLY_THE_CPU:  # Nothing lies between, so the dispatcher can be skipped.
            return on_cpu(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *args)

    def forward(ctx: Any, *args: Any) -> Any:
        # The dispatch keys come last, so that needs_input_grad counts as the operator does.
        output = beneath(args[-1], args[:-1])
        save(ctx, args[:-1], output)
        return output

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return (*gradient(ctx, *grads), None)

    passes = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    name = operator.__name__.removesuffix(".default").title().replace("_", "")
    function: Any = type(name, (torch.autograd.Function,), passes)

    def track_if_wanted(keys: Any, *args: Any) -> Any:
        if torch.is_grad_enabled():
            for place in tensors:
                if args[place] is not None and args[place].requires_grad:
                    return function.apply(*args, keys)
        return beneath(keys, args)

    _REGISTRY.impl(operator, untraced(track_if_wanted), "Autograd", with_keyset=True)


def register_autocast(operator: Any, lowered: tuple[int, ...]) -> None:
    """Under autocast, lower the floating arguments at these places, but none of float64."""

    def cast(*args: Any) -> Any:
        device = observers.device_of(args).type
        values = list(args)
        for place in lowered:
            value = values[place]
            if value is not None and value.is_floating_point() and value.dtype != torch.float64:
                values[place] = value.to(torch.get_autocast_dtype(device))
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return operator(*values)

    for key in _AUTOCAST_KEYS:
        _REGISTRY.impl(operator, untraced(cast), key)


# What a program may ask of the library without importing more than torch.
for _schema, _function in {
    "compiler_version() -> str _0": library.compiler_version,
    "has_cuda_kernels() -> bool _0": lambda: library.HAS_GPU_KERNELS,
    "instruction_set() -> str _0": library.instruction_set,
    "instruction_sets() -> str[] _0": library.instruction_sets,
    "set_instruction_set(str _0) -> ()": library.set_instruction_set,
    "set_observing(bool _0) -> ()": observers.set_observing,
}.items():
    _REGISTRY.impl(_REGISTRY.define(_schema), _function, "CompositeImplicitAutograd")
