import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from mmext.models import ORConv2d, cpu_layers
from mmext.models.cpu_layers import converted
from mmext.models.layers.cpu import conv2d, methods, sparse_grad
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import observing

LAST = torch.channels_last
RULES = dict(
    winograd=cpu_layers.for_winograd,
    direct=cpu_layers.for_direct_kernels,
    sparse_grad=cpu_layers.for_sparse_grad,
)


@pytest.fixture
def ways(monkeypatch):
    """Lets small maps take the fast ways, in several blocks, and lists the ways taken."""
    taken = []

    monkeypatch.setattr(conv2d, "_LEAST_SPARSE_ELEMENTS", 0)
    monkeypatch.setattr(sparse_grad, "_BLOCK_ELEMENTS", 100)
    monkeypatch.setattr(methods, "_LEAST_WINOGRAD_CHANNELS", 0)
    monkeypatch.setattr(methods, "_LEAST_WINOGRAD_CELLS", 0)
    monkeypatch.setattr(methods, "_LEAST_DIRECT_CHANNELS", 0)
    with observing(lambda call: taken.append(f"{call.spec.name} {call.spec.direction}")):
        yield taken


def pair(plain=None, bias=True, **ways):
    torch.manual_seed(0)
    plain = (plain or nn.Conv2d(3, 4, 3, padding=1, bias=bias)).double()
    return converted(copy.deepcopy(plain), *map(RULES.get, ways)), plain


def image(*size, layout=LAST):
    return torch.randn(2, 3, *size).double().contiguous(memory_format=layout).requires_grad_()


def assert_same(convs, x, grad):
    results = []
    for conv in convs:
        y = conv(x).relu_()
        results.append([y, *torch.autograd.grad(y, [x, *conv.parameters()], grad)])
    torch.testing.assert_close(*results)
    assert results[0][0].stride() == results[1][0].stride()
    assert results[0][1].stride() == x.stride()


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
@pytest.mark.parametrize("share", [0, 0.1, 1])
@pytest.mark.parametrize("bias", [True, False])
def test_a_sparse_gradient_gives_a_plain_convolutions(layout, share, bias, ways):
    convs = pair(bias=bias, sparse_grad=True)
    grad = torch.randn(2, 4, 7, 9).double() * (torch.rand(2, 1, 7, 9) < share)
    if share:
        # In the corners, and with a sum of 0 over the channels.
        grad[:, :, ::6, ::8] = torch.tensor([1, -1, 0, 0]).view(4, 1, 1)
    assert_same(convs, image(7, 9, layout=layout), grad)
    assert ways == ["sparse_conv2d backward"] * (share < 1)


@pytest.mark.parametrize("size", [(1, 2), (4, 4), (16, 8), (13, 10), (19, 5), (3, 23)])
@pytest.mark.parametrize("bias", [True, False])
def test_winograd_gives_a_plain_convolutions_results(size, bias, ways):
    assert_same(pair(bias=bias, winograd=True), image(*size), torch.randn(2, 4, *size).double())
    assert ways == ["winograd_conv2d forward", "winograd_conv2d backward"]


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ((14, 6, 1), "direct"),
        ((14, 6, 1, 2), "direct"),
        ((14, 6, 3, 2, 1), "direct"),
        ((14, 6, 2, 1, 0), "direct"),
        ((3, 6, 7, 2, 3), None),
        ((6, 6, 5, 1, 2, 1, 6), "depthwise"),
        ((6, 6, 3, 2, 1, 1, 6), "depthwise"),
        ((6, 6, 1, 2, 0, 1, 6), "depthwise"),
        ((14, 6, 5, 1, 2), None),
        ((6, 12, 3, 1, 1, 1, 6), None),
        ((6, 6, 3, 1, 1, 1, 2), None),
    ],
)
def test_other_windows_give_a_plain_convolutions_results(form, name, ways):
    convs = pair(nn.Conv2d(*form), direct=True)
    x = torch.randn(2, form[0], 9, 12).double().contiguous(memory_format=LAST).requires_grad_()
    assert_same(convs, x, torch.randn_like(convs[1](x)))
    assert ways == ([f"{name}_conv2d forward", f"{name}_conv2d backward"] if name else [])


def test_winograd_serves_rotated_filters(ways):
    convs = pair(ORConv2d(3, 2, padding=1), winograd=True)
    assert_same(convs, image(6, 7), torch.randn(2, 16, 6, 7).double())
    assert "winograd_conv2d forward" in ways


def test_winograds_rounding_at_a_heads_width(ways):
    fast, plain = pair(nn.Conv2d(256, 256, 3, padding=1), winograd=True)
    x = torch.randn(1, 256, 32, 32).relu().contiguous(memory_format=LAST)
    with torch.no_grad():
        result, expected = fast.float()(x), plain(x.double())
    assert ways == ["winograd_conv2d forward"]
    assert (result - expected).abs().max() < 1e-5 * expected.abs().max()


def test_planar_maps_and_lowered_precision_take_torchs_convolution(ways):
    conv = pair(winograd=True)[0].float()
    conv(image(8, 8, layout=torch.contiguous_format).float())
    with torch.autocast("cpu", torch.bfloat16):
        assert conv(image(8, 8).float()).dtype == torch.bfloat16
    assert ways == []


def on_fake_tensors(conv, x):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = mode.from_tensor(x)
        return torch.autograd.grad(conv(fake).sum(), fake)[0].shape


def in_forward_mode(conv, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(conv(forward_ad.make_dual(x, x))).tangent


def under_vmap(conv, x):
    return torch.vmap(conv)(torch.stack([x, -x]))


def through_make_fx(conv, x):
    return torch.autograd.grad(make_fx(conv)(x)(x).sum(), x)


@pytest.mark.parametrize("run", [on_fake_tensors, in_forward_mode, under_vmap, through_make_fx])
@pytest.mark.parametrize("way", RULES)
def test_torchs_transforms_get_its_own_convolution(run, way, ways):
    convs, x = pair(**{way: True}), image(5, 6)
    torch.testing.assert_close(*(run(conv, x) for conv in convs))
    assert ways == []


def test_winograd_has_a_plain_convolutions_flops(ways):
    counts = []
    for conv in pair(winograd=True):
        with FlopCounterMode(display=False) as counter:
            conv(image(5, 6)).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
    assert "winograd_conv2d backward" in ways


def test_the_hooks_see_each_fast_way_with_its_own_arithmetic(ways):
    conv, calls = pair(winograd=True, sparse_grad=True)[0], []
    with observing(calls.append):
        conv(image(8, 8)).sum().backward()
        conv(image(8, 8))[0, :, 1, 2].sum().backward()
    forward = 2 * 36 * 8 * conv.weight[..., 0, 0].numel()
    assert [(c.spec.name, c.spec.direction, c.spec.cost(*c.args).flops) for c in calls] == [
        ("winograd_conv2d", "forward", forward),
        ("winograd_conv2d", "backward", 2 * forward),
        ("winograd_conv2d", "forward", forward),
        ("sparse_conv2d", "backward", 4 * conv.weight.numel()),
    ]
    for call in calls[2:]:
        assert check(call.spec, call.args, call.outputs).passed
        assert not check(call.spec, call.args, [out * 1.001 for out in call.outputs]).passed


def test_nan_in_the_gradient_is_passed_on(ways):
    conv = pair(sparse_grad=True)[0]
    grad = torch.zeros(2, 4, 5, 5).double()
    grad[0, 1, 2, 2] = torch.nan
    conv(image(5, 5)).backward(grad)
    assert conv.weight.grad[1].isnan().all()
    assert ways == ["sparse_conv2d backward"]


def test_second_derivatives_at_a_gradient_of_zero(ways):
    zero = torch.zeros(2, 4, 1, 2).double().requires_grad_()
    conv = pair(sparse_grad=True, winograd=True)[0]
    assert torch.autograd.gradgradcheck(conv, image(1, 2), zero, fast_mode=True)


@pytest.mark.parametrize("form", [dict(stride=2), dict(groups=2), dict(padding_mode="reflect")])
def test_other_convolutions_are_left_alone(form):
    conv = nn.Conv2d(2, 2, 3, padding=1, **form)
    assert converted(conv, cpu_layers.for_winograd, cpu_layers.for_sparse_grad) is conv
    assert not hasattr(conv, "winograd")


def test_a_converted_layer_keeps_its_tensors_hooks_and_sharing_and_draws_no_random_number():
    conv, calls = nn.Conv2d(2, 2, 3, padding=1).eval(), []
    handle = conv.register_forward_hook(lambda layer, *_: calls.append(layer))
    conv._register_load_state_dict_pre_hook(lambda layer, *_: calls.append(layer), with_module=True)
    model = nn.Sequential(conv, nn.Sequential(conv), conv)
    tensors, state = model.state_dict(keep_vars=True), torch.get_rng_state()
    cpu_layers.convert_all(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert (type(conv), type(model[0])) == (nn.Conv2d, conv2d.FastConv2d)
    assert model[0] is model[1][0] is model[2]
    assert (model[0].winograd, model[0].training) == (True, False)
    after = model.state_dict(keep_vars=True)
    assert [(k, id(t)) for k, t in after.items()] == [(k, id(t)) for k, t in tensors.items()]
    del conv
    model[0](torch.ones(1, 2, 3, 3))
    handle.remove()
    model[0](torch.ones(1, 2, 3, 3))
    model[0].load_state_dict(model[0].state_dict())
    assert calls == [model[0]] * 2


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_gets_torchs_convolution(ways):
    fast, plain = pair(winograd=True, sparse_grad=True)
    x = image(8, 8)
    assert torch.equal(torch.jit.script(fast)(x), plain(x))


def test_a_bias_of_another_type_gets_torchs_error(ways):
    weight = torch.ones(4, 3, 3, 3).double()
    with pytest.raises(RuntimeError, match="type"):
        conv2d.convolve_3x3(image(8, 8), weight, torch.ones(4))
