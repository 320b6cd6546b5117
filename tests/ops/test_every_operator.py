"""What holds for each registered spec. These tests know no operator by name."""

import functools
import inspect

import pytest
import torch

from mmext import ops
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import as_tuple, observing

pytestmark = pytest.mark.usefixtures("device")

SPECS = [spec for spec in ops.registered_ops() if hasattr(spec.kernel, "_schema")]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def over(specs):
    return pytest.mark.parametrize("spec", specs, ids=lambda s: f"{s.name}-{s.direction}")


def here():
    return torch.empty(0).device


def is_float(arg):
    return isinstance(arg, torch.Tensor) and arg.is_floating_point()


def first_sample(spec, dtype=torch.float32):
    return next(iter(spec.samples(dtype, here())))


def replaced(args, place, value):
    return (*args[:place], value, *args[place + 1 :])


def requiring_grad(spec, args):
    """Positions to sample at and the weights of classes have no gradient, by definition."""
    constant = {"rois", "best_rbboxes", *["weight"] * spec.name.endswith("_loss")}
    names = (argument.name for argument in spec.kernel._schema.arguments)
    return tuple(
        arg.requires_grad_() if is_float(arg) and name not in constant else arg
        for name, arg in zip(names, args, strict=True)
    )


WITH_BACKWARD = {spec.name for spec in SPECS if spec.direction == "backward"}
DIFFERENTIABLE = [s for s in SPECS if s.direction == "forward" and s.name in WITH_BACKWARD]
TAKING_TENSORS = [s for s in SPECS if any(map(is_float, first_sample(s)))]


def test_every_operator_in_the_dispatcher_has_a_spec():
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("mmext::")]
    kernels = {n for n in names if torch._C._dispatch_has_kernel_for_dispatch_key(n, "CPU")}
    assert kernels == {spec.kernel.name() for spec in SPECS}


@over(SPECS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_its_reference(spec, dtype):
    for args in spec.samples(dtype, here()):
        result = check(spec, args, spec.kernel(*args))
        assert result.passed, result


@over(SPECS)
def test_the_check_notices_one_wrong_element(spec):
    args = first_sample(spec)
    first, *rest = as_tuple(spec.kernel(*args))
    first[(0,) * first.dim()] += 0.01 if first.is_floating_point() else 1
    assert not check(spec, args, (first, *rest)).passed


# Registrations are the same for every instruction set.
@pytest.mark.parametrize(
    "device", ["baseline", *["cuda"] * torch.cuda.is_available()], indirect=True
)
@over(SPECS)
def test_opcheck(spec):
    for args in list(spec.samples(torch.float32, here()))[:2]:
        args = args if spec.direction == "backward" else requiring_grad(spec, args)
        assert set(torch.library.opcheck(spec.kernel, args).values()) == {"SUCCESS"}


@over(DIFFERENTIABLE)
def test_gradcheck(spec):
    for index, args in enumerate(spec.samples(torch.float64, here())):
        assert torch.autograd.gradcheck(
            spec.kernel, requiring_grad(spec, args), fast_mode=index > 0, nondet_tol=1e-12
        )


@over(DIFFERENTIABLE)
def test_a_call_is_tracked_only_when_a_gradient_is_wanted(spec):
    def tracked(args):
        return as_tuple(spec.kernel(*args))[0].requires_grad

    assert not tracked(first_sample(spec))
    args = requiring_grad(spec, first_sample(spec))
    assert tracked(args)
    with torch.no_grad():
        assert not tracked(args)


@over(DIFFERENTIABLE)
def test_double_backward_is_refused(spec):
    args = requiring_grad(spec, first_sample(spec))
    (grad,) = torch.autograd.grad(
        as_tuple(spec.kernel(*args))[0].square().sum(), args[0], create_graph=True
    )
    with pytest.raises(RuntimeError, match=f"{spec.name}_backward is not implemented"):
        grad.sum().backward()


@over(DIFFERENTIABLE)
def test_a_gradient_with_lazy_values_is_read_rightly(spec):
    """torch gives such a one a flag in place of negating or filling its memory."""
    args = requiring_grad(spec, first_sample(spec))
    output = as_tuple(spec.kernel(*args))[0]
    zeros = torch._efficientzerotensor(output.shape, device=output.device)
    ones = torch.ones_like(output)
    for lazy, plain in ((ones._neg_view(), -ones), (zeros, 0 * ones)):
        grads = (torch.autograd.grad(output, args[0], g, retain_graph=True) for g in (lazy, plain))
        torch.testing.assert_close(*grads)


@over([spec for spec in TAKING_TENSORS if spec.name not in WITH_BACKWARD])
def test_results_without_a_gradient_do_not_ask_for_one(spec):
    outputs = as_tuple(spec.kernel(*requiring_grad(spec, first_sample(spec))))
    assert not any(output.requires_grad for output in outputs)


@over(TAKING_TENSORS)
def test_strides_do_not_matter(spec, with_threads):
    def spread(arg):
        return (
            torch.stack([arg, torch.zeros_like(arg)], -1)[..., 0]
            if isinstance(arg, torch.Tensor)
            else arg
        )

    for args in spec.samples(torch.float32, here()):
        dense = with_threads(1, functools.partial(spec.kernel, *args))
        strided = with_threads(1, functools.partial(spec.kernel, *map(spread, args)))
        torch.testing.assert_close(strided, dense, rtol=0, atol=0)


@over(TAKING_TENSORS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 1e-45])
def test_extreme_values_give_results_of_the_right_shape(spec, value):
    for args in spec.samples(torch.float32, here()):
        ranks = [out.dim() for out in as_tuple(spec.kernel(*args))]
        for place, arg in enumerate(args):
            if is_float(arg):
                spoilt = arg.masked_fill(torch.rand(arg.shape) < 0.3, value)
                if spec.kernel._schema.arguments[place].name == "rois":
                    spoilt[:, 0] = arg[:, 0]  # A wrong batch index is an error, with its own test.
                outputs = as_tuple(spec.kernel(*replaced(args, place, spoilt)))
                assert [out.dim() for out in outputs] == ranks


@over(TAKING_TENSORS)
def test_a_wrong_rank_or_type_is_named(spec):
    args = first_sample(spec)
    for place, arg in enumerate(args):
        if isinstance(arg, torch.Tensor):
            named = rf"{spec.name}: {spec.kernel._schema.arguments[place].name} must be .*, got "
            for wrong in (arg[None], arg.flatten()[0]):
                with pytest.raises(ValueError, match=named + r"\["):
                    spec.kernel(*replaced(args, place, wrong))
            with pytest.raises(TypeError, match=named + "torch.complex64"):
                spec.kernel(*replaced(args, place, arg.to(torch.complex64)))


@over([spec for spec in TAKING_TENSORS if len(spec.kernel._schema.arguments) > 1])
def test_a_missing_tensor_or_one_on_another_device_is_named(spec):
    args = first_sample(spec)
    name = spec.kernel._schema.arguments[1].name
    with pytest.raises(TypeError, match=f"{spec.name}.*: {name} must be a tensor, got None"):
        spec.kernel(*replaced(args, 1, None))
    with pytest.raises(ValueError, match=f"{spec.name}.*: {name} must be on the same device.*meta"):
        spec.kernel(*replaced(args, 1, args[1].to("meta")))


@over(DIFFERENTIABLE)
def test_forward_mode_is_refused(spec):
    function = getattr(ops, spec.name)
    positional = [
        p for p in inspect.signature(function).parameters.values() if p.kind != p.KEYWORD_ONLY
    ]
    first, *rest = first_sample(spec)[: len(positional)]
    with pytest.raises(NotImplementedError, match=f"{spec.name}: forward-mode"):
        torch.func.jvp(lambda x: function(x, *rest), (first,), (first,))


@over(TAKING_TENSORS)
def test_any_changed_size_is_refused_or_right(spec):
    args = first_sample(spec)
    for place, arg in enumerate(args):
        for dim in range(arg.dim() if isinstance(arg, torch.Tensor) else 0):
            for size in (0, arg.shape[dim] - 1):
                changed = replaced(args, place, arg.narrow(dim, 0, size))
                try:
                    outputs, message = spec.kernel(*changed), None
                except ValueError as error:
                    outputs, message = None, str(error)
                if message is None:
                    assert check(spec, changed, outputs).passed
                else:
                    assert message.startswith(f"{spec.name}: ")


@over(SPECS)
def test_observers_see_the_call_once_with_all_its_arguments(spec):
    args, calls = first_sample(spec), []
    with observing(calls.append):
        outputs = as_tuple(spec.kernel(*args))
    spec.kernel(*args)
    (call,) = calls
    assert call.spec is spec
    assert len(call.args) == len(args)
    assert all(seen is given for seen, given in zip(call.outputs, outputs, strict=True))
    assert spec.cost(*call.args).bytes >= sum(out.nbytes for out in outputs)
