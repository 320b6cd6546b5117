"""Which layers have a faster class on a CPU, for the detectors and ``accelerate_model``."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from mmcv.cnn import ConvModule
from mmdet.models.backbones import resnet
from torch import nn

from .backbones.resnet import FUSED_BLOCKS, ResNet
from .layers.conversion import convert_layer
from .layers.cpu.conv2d import FastConv2d, is_same_3x3
from .layers.cpu.fused import ACTIVATIONS, CONVS, FusedConvModule, FusedSequential, is_batch_norm
from .layers.cpu.linear import FastLinear
from .layers.cpu.max_pool import FastMaxPool2d
from .layers.cpu.methods import geometry_of
from .layers.or_conv import ORConv2d

# By exact class, since a subclass may compute something else.
_DIRECT: dict[type, type] = {nn.Linear: FastLinear, nn.MaxPool2d: FastMaxPool2d}
_FUSED: dict[type, type] = {ConvModule: FusedConvModule, resnet.ResNet: ResNet, **FUSED_BLOCKS}


class Conversion(NamedTuple):
    """A layer's class or a subclass that needs no further state, and an attribute to set true."""

    kind: type
    option: str | None = None


def for_winograd(layer: Any) -> Conversion | None:
    if type(layer) not in (*CONVS, ORConv2d) or not is_same_3x3(layer):
        return None
    return Conversion(ORConv2d if type(layer) is ORConv2d else FastConv2d, "winograd")


def for_sparse_grad(layer: Any) -> Conversion | None:
    fits = type(layer) in CONVS and is_same_3x3(layer)
    return Conversion(FastConv2d, "sparse_grad") if fits else None


def for_direct_kernels(layer: Any) -> Conversion | None:
    if type(layer) in CONVS and geometry_of(layer) is not None:
        return Conversion(FastConv2d, "direct")
    return Conversion(_DIRECT[type(layer)]) if type(layer) in _DIRECT else None


def for_fusion(layer: Any) -> Conversion | None:
    if type(layer) is nn.Sequential and any(
        type(first) in CONVS and (is_batch_norm(second) or type(second) in ACTIVATIONS)
        for first, second in itertools.pairwise(layer)
    ):
        return Conversion(FusedSequential)
    return Conversion(_FUSED[type(layer)]) if type(layer) in _FUSED else None


Rule = Callable[[Any], Conversion | None]


def converted(layer: Any, *rules: Rule) -> Any:
    """Give the module to use in a layer's place. One that no rule takes comes back unchanged."""
    for rule in rules:
        if conversion := rule(layer):
            if conversion.kind is not type(layer):
                layer = convert_layer(layer, conversion.kind)
            if conversion.option:
                setattr(layer, conversion.option, True)
    return layer


def convert_all(model: nn.Module) -> None:
    """Give every layer of a model its faster class. A shared layer stays shared."""
    rules = for_winograd, for_direct_kernels, for_fusion
    faster = {layer: converted(layer, *rules) for layer in model.modules()}
    for parent in faster:
        # named_children() would list a layer once that a parent holds twice.
        for name, child in list(parent._modules.items()):
            if child is not None and faster[child] is not child:
                parent.register_module(name, faster[child])
