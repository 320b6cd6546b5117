import copy

import pytest
import torch
from torch import nn

from mmext.models import PaddedConv2d, ResNet
from mmext.models.layers.cpu.conv2d import FastConv2d

# isort: split
from mmdet.models import ResNet as Original
from mmengine.model.efficient_conv_bn_eval import turn_on_efficient_conv_bn_eval

SMALL = dict(depth=18, base_channels=4, num_stages=2, strides=(1, 2), dilations=(1, 1))


def pair(**options):
    torch.manual_seed(0)
    ours, theirs = (kind(**SMALL | options, out_indices=(0, 1)) for kind in (ResNet, Original))
    for name, tensor in theirs.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("var", "weight")) else (-0.5, 0.5)))
    ours.load_state_dict(theirs.state_dict())
    for model in (ours, theirs):
        model.double().train()
    return ours, theirs, torch.randn(2, 3, 64, 72, dtype=torch.float64)


@pytest.fixture
def norm_calls(monkeypatch):
    calls, batch_norm = [], nn.functional.batch_norm
    monkeypatch.setattr(nn.functional, "batch_norm", lambda *a: calls.append(1) or batch_norm(*a))
    return calls


@pytest.mark.parametrize(
    ("options", "unfolded"),
    [
        (dict(), 0),
        (dict(depth=50, frozen_stages=1), 0),
        (dict(depth=50, style="caffe", deep_stem=True, avg_down=True), 5),
        (dict(norm_eval=False, frozen_stages=1), 5),
        (dict(with_cp=True), 9),
        (dict(norm_cfg=dict(type="GN", num_groups=2)), 0),
    ],
)
def test_results_gradients_and_statistics_are_mmdetections(options, unfolded, norm_calls):
    ours, theirs, x = pair(**options)
    results = [copy.deepcopy(ours)(x)]
    assert len(norm_calls) == unfolded
    for model in (ours, theirs):
        stages = model(x)
        sum(stage.square().sum() for stage in stages).backward()
        grads = {name: p.grad for name, p in model.named_parameters()}
        results.append((stages, grads, model.state_dict()))
    torch.testing.assert_close(results[0], results[2][0])
    torch.testing.assert_close(results[1], results[2])


def test_nothing_is_folded_off_the_cpu(norm_calls):
    ours, _, x = pair()
    ours.to("meta")(x.to("meta"))
    assert len(norm_calls) == sum(isinstance(m, nn.BatchNorm2d) for m in ours.modules()) == 10


def test_weights_that_change_behind_autograds_back_are_seen():
    ours, theirs, x = pair()
    with torch.no_grad():
        ours(x)
        for model in (ours, theirs):
            model.conv1.weight.data.mul_(2)
        torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("name", ["conv1", "layer1.0.bn2", "layer2.0.downsample"])
def test_a_hook_sees_its_layers_own_output(name):
    *models, x = pair()
    seen = []
    for model in models:
        model.get_submodule(name).register_forward_hook(lambda *call: seen.append(call[2].clone()))
        model(x)
    assert len(seen) == 2
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("kind", [FastConv2d, PaddedConv2d])
def test_mmengines_own_folding_takes_mmexts_convolutions(kind):
    layers = nn.Sequential(kind(2, 2, 3, padding=1), nn.BatchNorm2d(2)).eval()
    nn.init.normal_(layers[1].running_mean)
    x = torch.randn(1, 2, 5, 5)
    expected, calls = layers(x), []
    turn_on_efficient_conv_bn_eval(nn.ModuleDict(dict(backbone=layers)), ["backbone"])
    layers[1].register_forward_hook(lambda *call: calls.append(call))
    torch.testing.assert_close(layers(x), expected)
    assert not calls


def test_mmengines_own_folding_and_zeroed_residuals_still_work():
    ours, theirs, x = pair()
    turn_on_efficient_conv_bn_eval(nn.ModuleDict(dict(backbone=ours)), "backbone")
    torch.testing.assert_close(ours(x), theirs(x))
    fresh = ResNet(**SMALL, out_indices=(1,))
    fresh.init_weights()
    assert not fresh.layer1[0].bn2.weight.any()
