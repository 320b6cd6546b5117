import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from mmcv.cnn import ConvModule, build_conv_layer
from mmengine.registry import DefaultScope
from torch import nn
from torch.testing import assert_close

from mmext import models
from mmext.models import PaddedConv1d, PaddedConv2d, PaddedConvTranspose1d, PaddedConvTranspose2d
from mmext.utils import conv_output_length, conv_padding, deconv_output_length

NAMES = ["valid", "same", "full", "causal"]
NUMPY_FILLS = {
    "zeros": dict(mode="constant"),
    "constant": dict(mode="constant", constant_values=-1.5),
    "reflect": dict(mode="reflect"),
    "replicate": dict(mode="edge"),
    "circular": dict(mode="wrap"),
}

seeded = settings(max_examples=30, derandomize=True, database=None, deadline=None)
every_rank = pytest.mark.parametrize("rank", [1, 2, 3])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def margins_of(length, k, padding, s, d, extra):
    if isinstance(padding, int):
        return padding, padding
    return conv_padding(length, k, padding, s, d, extra=extra)


@st.composite
def cases(draw, rank, paddings):
    """A layer's settings, an input size that they fit, and its margins. Many are wider than it."""
    extra = draw(st.sampled_from(["right", "left"]))
    axes = []
    for _ in range(rank):
        k, s, d = (draw(st.integers(1, most)) for most in (4, 4, 3))
        padding = draw(st.sampled_from(paddings))
        length = draw(st.integers(1, 7))
        if padding == "valid" or isinstance(padding, int):
            length += max((k - 1) * d - (0 if padding == "valid" else 2 * padding), 0)
        axes.append((k, padding, s, d, length, margins_of(length, k, padding, s, d, extra)))
    *values, size, margins = zip(*axes, strict=True)
    options = dict(zip(["kernel_size", "padding", "stride", "dilation"], values, strict=True))
    return dict(options, extra=extra, groups=draw(st.integers(1, 2))), size, margins


def check_against_numpy(options, size, margins, fill):
    rank, value = len(size), NUMPY_FILLS[fill].get("constant_values", 0)
    layer = getattr(models, f"PaddedConv{rank}d")(
        2, 4, **options, padding_mode=fill, padding_value=value, dtype=torch.float64
    )
    x = torch.randn(2, 2, *size, dtype=torch.float64)
    padded = torch.from_numpy(np.pad(x.numpy(), [(0, 0), (0, 0), *margins], **NUMPY_FILLS[fill]))
    expected = getattr(F, f"conv{rank}d")(
        padded, layer.weight, layer.bias, layer.stride, 0, layer.dilation, layer.groups
    )
    assert_close(layer(x), expected)
    assert_close(layer(x[0]), expected[0])
    assert layer(x[:0]).shape == expected[:0].shape


@pytest.mark.parametrize("fill", NUMPY_FILLS)
@pytest.mark.parametrize("padding", NAMES)
@seeded
@given(data=st.data())
def test_every_padding_with_every_fill_equals_padding_by_hand(padding, fill, data):
    options, size, margins = data.draw(cases(1, [padding]))
    check_against_numpy(dict(options, padding=padding), size, margins, fill)


@pytest.mark.parametrize("fill", NUMPY_FILLS)
@pytest.mark.parametrize("rank", [2, 3])
@seeded
@given(data=st.data())
def test_each_axis_has_its_own_settings(rank, fill, data):
    check_against_numpy(*data.draw(cases(rank, [*NAMES, 0, 1, 5])), fill)


@pytest.mark.parametrize("fill", NUMPY_FILLS)
@pytest.mark.parametrize("size", [(1, 2), (3, 2), (6, 7)])
def test_gradients_pass_through_the_fill(size, fill):
    layer = PaddedConv2d(1, 1, 3, 2, "full", 2, padding_mode=fill).double()
    x = torch.randn(1, 1, *size, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer, x)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("fill", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", "valid", 2, (0, 1)])
def test_stands_in_for_torchs_convolution(padding, fill):
    arguments = (4, 6, (4, 3), 1, padding, (1, 2), 2, True, fill)
    theirs, ours, x = nn.Conv2d(*arguments), PaddedConv2d(*arguments), torch.randn(2, 4, 7, 8)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x), theirs(x))
    assert repr(ours) == f"Padded{theirs!r}"


def test_causal_output_never_sees_the_future():
    layer = PaddedConv1d(1, 1, 3, padding="causal", dilation=2, padding_mode="replicate")
    jacobian = torch.autograd.functional.jacobian(layer, torch.randn(1, 9)).squeeze()
    assert jacobian.diagonal().all()
    assert not jacobian.triu(1).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("paddings", [*([name] for name in NAMES), [*NAMES, 0, 1, 5]], ids=str)
@every_rank
@seeded
@given(data=st.data())
def test_transposed_layer_is_the_adjoint(rank, paddings, dtype, data):
    options, size, _ = data.draw(cases(rank, paddings))
    conv = getattr(models, f"PaddedConv{rank}d")(2, 4, **options, bias=False, dtype=dtype)
    transposed = getattr(models, f"PaddedConvTranspose{rank}d")(4, 2, **options, dtype=dtype)
    transposed.weight = conv.weight
    x = torch.randn(2, 2, *size, dtype=dtype, requires_grad=True)
    out = conv(x)
    y = torch.randn_like(out, requires_grad=True)
    (adjoint,) = torch.autograd.grad(out, x, y)
    back = transposed(y, output_size=size)
    assert_close(back, adjoint + transposed.bias.view(-1, *[1] * rank))
    assert back.is_contiguous()
    assert_close(torch.autograd.grad(back, y, x)[0], out)
    assert_close(transposed(y[0], output_size=x[0].shape), back[0])
    assert conv(transposed(y, x.shape)).shape == y.shape


@pytest.mark.parametrize("padding", NAMES)
@seeded
@given(data=st.data())
def test_transposed_layer_has_the_length_of_the_arithmetic(padding, data):
    options, (length,), _ = data.draw(cases(1, [padding]))
    window = (options["kernel_size"][0], padding, options["stride"][0], options["dilation"][0])
    y = torch.randn(1, 2, conv_output_length(length, *window))
    for more in (None, 0, length - deconv_output_length(y.size(2), *window, 0)):
        layer = PaddedConvTranspose1d(2, 2, **options, output_padding=more)
        assert layer(y).size(2) == deconv_output_length(y.size(2), *window, more)


@pytest.mark.parametrize("more", [{}, dict(output_padding=(1, 2))])
def test_stands_in_for_torchs_transposed_convolution(more):
    arguments = dict(kernel_size=(3, 2), stride=(2, 3), padding=(1, 2), dilation=(1, 2), **more)
    theirs, ours = nn.ConvTranspose2d(4, 6, **arguments), PaddedConvTranspose2d(4, 6, **arguments)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 4, 5, 6)
    assert_close(ours(x), theirs(x))
    assert_close(ours(x, output_size=[10, 15]), theirs(x, output_size=[10, 15]))


@pytest.mark.parametrize("scope", ["mmengine", "mmdet"])
@pytest.mark.parametrize(("kind", "length"), [("PaddedConv", 4), ("PaddedConvTranspose", 14)])
@every_rank
def test_builds_as_conv_cfg(rank, kind, length, scope):
    cfg = dict(type=f"mmext.{kind}{rank}d")
    with DefaultScope.overwrite_default_scope(scope):
        block = ConvModule(2, 4, 3, 2, "same", conv_cfg=cfg, norm_cfg=dict(type=f"BN{rank}d"))
        bare = build_conv_layer(dict(cfg, padding="causal"), 2, 4, 3, stride=2)
    x = torch.randn(2, 2, *[7] * rank)
    assert block(x).shape == bare(x).shape == (2, 4, *[length] * rank)
    assert block.transposed == (kind == "PaddedConvTranspose")
    block(x).sum().backward()
    assert block.conv.weight.grad is not None
    assert "padding=same" in repr(block)


def test_conv_module_keeps_the_fill_when_it_folds_its_batch_norm():
    cfg = dict(type="mmext.PaddedConv2d", padding_mode="constant", padding_value=2.0, extra="left")
    block = ConvModule(2, 4, 3, 2, "same", conv_cfg=cfg, norm_cfg=dict(type="BN"))
    x = torch.randn(2, 2, 8, 8)
    block(x)
    block.eval()
    expected = block.bn(F.conv2d(F.pad(x, (1, 0, 1, 0), value=2.0), block.conv.weight, stride=2))
    assert_close(block(x), expected.relu())
    block.turn_on_efficient_conv_bn_eval()
    assert_close(block(x), expected.relu())


def test_compiles_to_one_graph_for_all_sizes():
    net = nn.Sequential(
        PaddedConv2d(2, 3, 5, 2, "same", padding_mode="reflect"),
        PaddedConvTranspose2d(3, 2, 3, 2, "same"),
    )
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(net, backend=backend, fullgraph=True, dynamic=True)
    for size in [(10, 12), (14, 20)]:
        x = torch.randn(2, 2, *size)
        assert_close(compiled(x), net(x))
    assert len(graphs) == 1


def upsample(output_size=None, padding="same"):
    return PaddedConvTranspose1d(1, 1, 3, 2, padding)(torch.zeros(1, 1, 4), output_size)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PaddedConv2d(1, 1, 3, padding="half"), "PaddedConv2d: padding .*, got 'half'"),
        (lambda: PaddedConv2d(1, 1, 3, padding=-1), "padding must be an integer of at least 0"),
        (lambda: PaddedConv2d(1, 1, 3, padding=(1, 1, 1)), "one for each axis"),
        (lambda: PaddedConv2d(1, 1, 0), "kernel_size"),
        (lambda: PaddedConv2d(1, 1, 3, stride=1.5), "stride"),
        (lambda: PaddedConv2d(1, 1, 3, padding_mode="wrap"), "padding_mode must be one of"),
        (lambda: PaddedConv2d(1, 1, 3, padding_value=1), "needs padding_mode='constant'"),
        (lambda: PaddedConv2d(1, 1, 3, padding_value="1"), "padding_value must be a number"),
        (lambda: PaddedConv2d(1, 1, 3, extra="top"), "extra"),
        (lambda: PaddedConv2d(1, 1, 3, padding="same")(torch.zeros(4, 4)), r"\[B, C, H, W\]"),
        (lambda: PaddedConv1d(1, 1, 3, padding="full")(torch.zeros(1, 1, 0)), "at least one cell"),
        (lambda: PaddedConvTranspose2d(1, 1, 3, 2, output_padding=2), "below the stride"),
        (lambda: PaddedConvTranspose2d(1, 1, 3, padding_mode="reflect"), "fills nothing"),
        (lambda: upsample([9]), r"among \[\[7, 8\]\].*got \[9\]"),
        (lambda: upsample([1, 8]), "1 or 3 entries"),
        (lambda: upsample(padding=5), "leaves a result"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
