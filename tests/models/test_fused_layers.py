"""Whole blocks on mmext's layer kernels, against the same blocks on torch's."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn

from mmext.models.cpu_layers import convert_all
from mmext.models.layers.cpu import linear
from mmext.models.module_hooks import watching_fused
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import as_tuple, observing

# isort: split
from mmcv.cnn import ConvModule
from mmdet.models import CSPNeXt, ResNet
from mmengine.model import revert_sync_batchnorm

BN = dict(type="BN")
SMALL = dict(base_channels=16, num_stages=2, strides=(1, 2), dilations=(1, 1), out_indices=(1,))
BLOCKS = {
    "basic": lambda: ResNet(18, **SMALL, norm_eval=False),
    "bottleneck": lambda: ResNet(50, **SMALL),
    "frozen": lambda: ResNet(50, **SMALL, frozen_stages=1, deep_stem=True, avg_down=True),
    "cspnext": lambda: revert_sync_batchnorm(
        CSPNeXt(
            deepen_factor=0.1, widen_factor=0.125, out_indices=(4,), norm_cfg=dict(type="SyncBN")
        )
    ),
    "modules": lambda: nn.Sequential(
        ConvModule(3, 16, 3, padding=1),
        ConvModule(16, 16, 3, padding=1, bias=True, norm_cfg=BN, act_cfg=dict(type="SiLU")),
        ConvModule(16, 16, 1, norm_cfg=dict(type="GN", num_groups=2)),
        ConvModule(16, 16, 1, norm_cfg=BN, order=("norm", "act", "conv")),
        ConvModule(16, 16, 1, norm_cfg=dict(BN, momentum=None), act_cfg=dict(type="LeakyReLU")),
        nn.Sequential(nn.Conv2d(16, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1)),
    ),
}
EACH_BLOCK = pytest.mark.parametrize("name", BLOCKS)


def pair(name, dtype=torch.float64, side=64):
    torch.manual_seed(0)
    plain = nn.Sequential(BLOCKS[name]()).to(dtype).train()
    for key, tensor in plain.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(*((0.5, 1.5) if key.endswith(("var", "weight")) else (-0.5, 0.5)))
    fast = copy.deepcopy(plain)
    convert_all(fast)
    x = torch.randn(2, 3, side, side + 6, dtype=dtype)
    return fast, plain, x.contiguous(memory_format=torch.channels_last)


def step(model, x):
    (output,) = as_tuple(model(x))
    output.sin().sum().backward()
    return output, {name: p.grad for name, p in model.named_parameters()}, model.state_dict()


def calls_in(run):
    calls = []
    with observing(calls.append):
        run()
    return calls


@EACH_BLOCK
@pytest.mark.parametrize("training", [True, False])
def test_results_gradients_and_statistics_are_torchs(name, training):
    *models, x = pair(name)
    torch.testing.assert_close(*(step(model.train(training), x) for model in models))
    with torch.no_grad():
        torch.testing.assert_close(*(model(x) for model in models))


def test_after_its_stem_a_resnets_inference_is_nothing_but_kernels():
    fast, _, x = pair("bottleneck")
    with torch.no_grad(), torch.profiler.profile() as profile:
        fast.eval()(x)
    names = [event.name for event in profile.events()]
    assert {"mmext_layers::convolution", "mmext_layers::max_pool"} <= set(names)
    torchs = ["aten::convolution", "aten::relu_", "aten::batch_norm", "aten::add_"]
    assert list(map(names.count, torchs)) == [1, 1, 0, 0]


@pytest.mark.parametrize("name", ["basic", "bottleneck", "cspnext"])
def test_every_real_call_passes_its_check_and_replays_when_cut(name):
    fast, _, x = pair(name, torch.float32)
    seen = set()

    def judge(call):
        spec = call.spec
        kind = spec.name, spec.direction, call.args[0].shape, len(call.outputs[0])
        if kind not in seen:
            seen.add(kind)
            assert check(spec, call.args, call.outputs).passed, kind
            args, part = spec.shrink(call.args, call.outputs, random.Random(0))
            again = as_tuple(spec.kernel(*args))
            assert [t.shape for t in again] == [t.shape for t in part]
            assert check(spec, args, again).passed, kind

    alone = step(copy.deepcopy(fast), x)
    with observing(judge):
        torch.testing.assert_close(step(fast, x), alone, rtol=0, atol=0)
    assert len({kind[:2] for kind in seen}) >= 5


def test_no_change_of_the_weights_is_missed():
    *models, x = pair("bottleneck", side=32)
    with torch.no_grad():
        for model in models:
            model.eval()(x)
            for tensor in model.state_dict(keep_vars=True).values():
                tensor.data.copy_(tensor.data.flip(0) if tensor.dim() else tensor)
        copies = pickle.loads(pickle.dumps(models[0])), copy.deepcopy(models[0])
        for model in (models[0], *copies):
            torch.testing.assert_close(model(x), models[1](x))
    assert list(models[0].state_dict()) == list(models[1].state_dict())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layer", ["conv1", "relu", "layer1.0.bn2", "layer2.0.downsample.0"])
def test_a_hook_sees_its_layers_own_output(layer, training):
    *models, x = pair("basic", side=16)
    seen = []
    for model in models:
        hooked = model.train(training)[0].get_submodule(layer)
        hooked.register_forward_hook(lambda *call: seen.append(call[2].clone()))
        model(x)
    assert len(seen) == 2
    torch.testing.assert_close(*seen)


def test_a_watcher_gets_each_norms_own_output_from_the_kernels():
    fast, plain, x = pair("bottleneck", side=16)
    names, seen, expected = {layer: name for name, layer in fast.named_modules()}, {}, {}

    def watch(layers, run, x):
        output = run(x)
        seen[names[layers[1]]] = output.clone()
        return output

    for name, layer in plain.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_hook(lambda *call, n=name: expected.update({n: call[2].clone()}))
    with watching_fused(watch):
        assert len(calls_in(lambda: fast(x))) == len(seen) - 1, "the stem is torch's"
    plain(x)
    torch.testing.assert_close(seen, expected)


@pytest.mark.parametrize("name", ["basic", "bottleneck", "modules"])
def test_second_derivatives(name):
    *models, x = pair(name, side=16)
    for model in models:
        loss = as_tuple(model(x))[0].sin().sum()
        grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in models))


@EACH_BLOCK
def test_planar_maps_autocast_and_other_devices_get_no_kernel(name):
    fast, _, x = pair(name, torch.float32)
    fast.eval()
    assert calls_in(lambda: fast(x))
    assert not calls_in(lambda: fast(x.contiguous()))
    assert not calls_in(lambda: torch.autocast("cpu", torch.bfloat16)(fast)(x))
    assert not calls_in(lambda: fast.to("meta")(x.to("meta")))


def test_a_conv_module_still_leaves_out_what_it_is_told_to():
    *models, x = pair("modules", side=8)
    for options in (dict(activate=False), dict(norm=False)):
        torch.testing.assert_close(*(model[0][1](model[0][0](x), **options) for model in models))


@pytest.mark.parametrize("shape", [(7, 40), (2, 5, 40), (40,)])
def test_a_linear_layer(shape, monkeypatch):
    monkeypatch.setattr(linear, "_LEAST_PRODUCTS", 0)
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(40, 9), nn.ReLU(inplace=True)).double()
    fast, x = copy.deepcopy(plain), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    convert_all(fast)
    assert [call.spec.name for call in calls_in(lambda: fast(x))] == ["direct_conv2d"]
    results = [(step(m, x), torch.autograd.grad(m(x).sum(), x)) for m in (fast, plain)]
    torch.testing.assert_close(*results)


def small_pair(*layers):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Sequential(*layers)).double()
    fast = copy.deepcopy(plain)
    convert_all(fast)
    x = torch.randn(2, 4, 6, 6, dtype=torch.float64)
    return fast, plain, x.contiguous(memory_format=torch.channels_last)


def test_a_shared_norm_may_run_in_torch_and_then_in_the_kernel():
    """As in a head whose smallest level has one cell."""
    *models, x = small_pair(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    for model in models:
        first = model(x[..., :1, :1].contiguous())
        (first.sin().sum() + model(x).sin().sum()).backward()
    torch.testing.assert_close(*(step(model, x) for model in models))


@pytest.mark.parametrize("training", [True, False])
def test_a_norm_without_a_bias(training):
    *models, x = small_pair(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    for model in models:
        model.train(training)[0][1].bias = None  # As newer torch's `bias=False` leaves it.
    torch.testing.assert_close(*(step(model, x) for model in models))


def test_a_weight_that_was_replaced_by_one_of_another_size():
    *models, x = small_pair(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU())
    for model in models:
        model[0][0].weight = nn.Parameter(model[0][0].weight.detach()[:, :, :1, :1])
    torch.testing.assert_close(*(step(model, x) for model in models))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_linear_layer_still_takes_sparse_and_nested_tensors(monkeypatch):
    monkeypatch.setattr(linear, "_LEAST_PRODUCTS", 0)
    fast, plain, x = small_pair(nn.Linear(6, 3))
    rows = x[0, 0].contiguous()
    torch.testing.assert_close(fast(rows.to_sparse()), plain(rows))
    torch.testing.assert_close(fast(torch.nested.nested_tensor([rows, rows[:2]]))[0], plain(rows))
