import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from mmext.models import ORConv2d
from mmext.models.layers.cpu import conv3x3, sparse_grad, winograd
from mmext.models.layers.cpu.conv3x3 import speed_up
from mmext.ops import instruction_sets, use_instruction_set
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import observing

LAST = torch.channels_last


@pytest.fixture
def ways(monkeypatch):
    """Lets small maps take the fast ways, in several blocks, and lists the ways taken."""
    taken = []

    def note(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a: taken.append(name) or function(*a))

    note(sparse_grad, "sparse_backward")
    note(winograd, "convolve")
    note(winograd, "weight_gradient")
    monkeypatch.setattr(conv3x3, "_LEAST_SPARSE_ELEMENTS", 0)
    monkeypatch.setattr(sparse_grad, "_BLOCK_ELEMENTS", 100)
    monkeypatch.setattr(winograd, "_LEAST_CHANNELS", 0)
    monkeypatch.setattr(winograd, "_LEAST_CELLS_PER_CHANNEL", 0)
    return taken


def pair(plain=None, bias=True, **ways):
    torch.manual_seed(0)
    plain = (plain or nn.Conv2d(3, 4, 3, padding=1, bias=bias)).double()
    return speed_up(copy.deepcopy(plain), **ways), plain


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
    assert ways == ["sparse_backward"] * (share < 1)


@pytest.mark.parametrize("size", [(1, 2), (4, 4), (16, 8), (13, 10), (19, 5), (3, 23)])
@pytest.mark.parametrize("bias", [True, False])
def test_winograd_gives_a_plain_convolutions_results(size, bias, ways):
    assert_same(pair(bias=bias, winograd=True), image(*size), torch.randn(2, 4, *size).double())
    assert ways == ["convolve", "convolve", "weight_gradient"]


def winograds_passes(x, weight, grad):
    return (
        winograd.convolve(x, weight, None),
        winograd.input_gradient(grad, weight),
        winograd.weight_gradient(grad, x),
    )


# Channels that fill no vector, whole panels and a rest, and more than a panel's depth. The first
# map has more tiles than a block of either pass.
@pytest.mark.parametrize("shape", [(5, 3, 50, 47), (64, 37, 9, 6), (270, 33, 5, 7)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_winograds_kernels_on_each_instruction_set(shape, layout, dtype, tolerance):
    torch.manual_seed(0)
    channels, filters, *size = shape
    sizes = [(2, channels, *size), (filters, channels, 3, 3), (2, filters, *size)]
    tensors = [torch.randn(s, dtype=dtype).contiguous(memory_format=layout) for s in sizes]
    x, weight, grad = (t.double().detach().requires_grad_() for t in tensors)
    y = nn.functional.conv2d(x, weight, padding=1)
    expected = (y, *torch.autograd.grad(y, [x, weight], grad))
    for name in instruction_sets():
        with use_instruction_set(name):
            for result, right in zip(winograds_passes(*tensors), expected, strict=True):
                assert (result - right).abs().max() < tolerance * right.abs().max(), name


def test_winograds_results_depend_on_neither_the_threads_nor_the_batch():
    torch.manual_seed(0)
    x, weight = torch.randn(3, 40, 41, 38), torch.randn(35, 40, 3, 3)
    grad = torch.randn(3, 35, 41, 38)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(winograds_passes(x, weight, grad))
    finally:
        torch.set_num_threads(before)
    for others in results[1:]:
        assert all(map(torch.equal, results[0], others))
    assert torch.equal(winograd.convolve(x[1:2], weight, None), results[0][0][1:2])


@pytest.mark.parametrize(
    ("weight", "bias", "wrong"),
    [((4, 2, 3, 3), 4, "weight"), ((4, 3, 1, 1), 4, "weight"), ((4, 3, 3, 3), 5, "bias")],
)
def test_winograds_kernel_refuses_sizes_that_do_not_fit(weight, bias, wrong):
    with pytest.raises(ValueError, match=f"{wrong} must be"):
        winograd.convolve(torch.ones(1, 3, 4, 4), torch.ones(weight), torch.ones(bias))


def test_winograd_serves_rotated_filters(ways):
    convs = pair(ORConv2d(3, 2, padding=1), winograd=True)
    assert_same(convs, image(6, 7), torch.randn(2, 16, 6, 7).double())
    assert "convolve" in ways


def test_winograds_rounding_at_a_heads_width():
    fast, plain = pair(nn.Conv2d(256, 256, 3, padding=1), winograd=True)
    x = torch.randn(1, 256, 32, 32).relu().contiguous(memory_format=LAST)
    assert winograd.is_faster(x, fast.weight)
    with torch.no_grad():
        result, expected = fast.float()(x), plain(x.double())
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
@pytest.mark.parametrize("way", ["winograd", "sparse_grad"])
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
    assert "weight_gradient" in ways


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
    assert ways == ["sparse_backward"]


def test_second_derivatives_at_a_gradient_of_zero(ways):
    zero = torch.zeros(2, 4, 1, 2).double().requires_grad_()
    conv = pair(sparse_grad=True, winograd=True)[0]
    assert torch.autograd.gradgradcheck(conv, image(1, 2), zero, fast_mode=True)


@pytest.mark.parametrize("form", [dict(stride=2), dict(groups=2), dict(padding_mode="reflect")])
def test_other_convolutions_are_left_alone(form):
    conv = nn.Conv2d(2, 2, 3, padding=1, **form)
    assert speed_up(conv, winograd=True) is conv
    assert not hasattr(conv, "winograd")


def test_a_converted_layer_keeps_its_tensors_hooks_and_sharing_and_draws_no_random_number():
    conv, calls = nn.Conv2d(2, 2, 3, padding=1).eval(), []
    handle = conv.register_forward_hook(lambda layer, *_: calls.append(layer))
    conv._register_load_state_dict_pre_hook(lambda layer, *_: calls.append(layer), with_module=True)
    model = nn.Sequential(conv, nn.Sequential(conv), conv)
    tensors, state = model.state_dict(keep_vars=True), torch.get_rng_state()
    conv3x3.speed_up_all(model, winograd=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert (type(conv), type(model[0])) == (nn.Conv2d, conv3x3.Conv3x3)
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
        conv3x3.convolve(image(8, 8), weight, torch.ones(4), by_winograd=True)
