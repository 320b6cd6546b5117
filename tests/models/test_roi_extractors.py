import math

import pytest
import torch
from torch import nn

from mmext import ops
from mmext.models import ORRoIExtractor, RoIExtractor
from mmext.utils import UserError

# isort: split
from mmdet.models.roi_heads import SingleRoIExtractor

STRIDES = [4, 8, 16]
# With a finest_scale of 16, these go to the levels 2, 0, 1, 0 and 2.
HORIZONTAL = torch.tensor(
    [
        [0, 10, 12, 90, 100],
        [1, 40, 40, 60, 55],
        [1, 8, 16, 40, 48],
        [0, 70, 3, 75, 90],
        [1, -200, -200, 300, 300],
    ],
    dtype=torch.float32,
)
ROTATED = torch.cat(
    [
        HORIZONTAL[:, :1],
        (HORIZONTAL[:, 1:3] + HORIZONTAL[:, 3:]) / 2,
        HORIZONTAL[:, 3:] - HORIZONTAL[:, 1:3],
        torch.arange(5.0)[:, None] - 1.3,
    ],
    dim=1,
)
LEVELS = [2, 0, 1, 0, 2]
KINDS = [("RoIPool", HORIZONTAL), ("RoIAlign", HORIZONTAL), ("RoIAlignRotated", ROTATED)]
ROTATED_LAYER = dict(type="RoIAlignRotated", output_size=7, sampling_ratio=2)


def pyramid():
    torch.manual_seed(0)
    return [torch.randn(2, 6, 128 // s, 128 // s, requires_grad=True) for s in STRIDES]


def extractor(kind):
    return RoIExtractor(dict(type=kind, output_size=(3, 2)), 6, STRIDES, finest_scale=16)


def or_extractor(**settings):
    sizes = dict(in_channels=6, out_channels=8, featmap_strides=STRIDES, finest_scale=16)
    return ORRoIExtractor(ROTATED_LAYER, **sizes | settings)


@pytest.mark.parametrize(("kind", "rois"), KINDS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_each_roi_is_pooled_from_its_level(kind, rois, layout):
    feats = [feat.contiguous(memory_format=layout) for feat in pyramid()]
    pooled = extractor(kind)(feats, rois)
    assert pooled.is_contiguous(memory_format=layout)
    options = dict(clockwise=True) if kind == "RoIAlignRotated" else {}
    for result, roi, level in zip(pooled, rois, LEVELS, strict=True):
        layer = getattr(ops, kind)((3, 2), 1 / STRIDES[level], **options)
        torch.testing.assert_close(result, layer(feats[level], roi[None])[0])


@pytest.mark.parametrize("factor", [None, 1.3])
def test_values_and_gradients_are_those_of_mmdetections_extractor(factor):
    stock = SingleRoIExtractor(dict(type=ops.RoIAlign, output_size=(3, 2)), 6, STRIDES, 16)
    results = []
    for module in (extractor("RoIAlign"), stock):
        feats = pyramid()
        pooled = module(feats, HORIZONTAL, factor)
        results.append([pooled, *torch.autograd.grad(pooled.square().sum(), feats)])
    torch.testing.assert_close(*results)


def test_enlarging_upright_rois_is_the_same_in_both_forms():
    feats, upright = pyramid(), ROTATED * torch.tensor([1, 1, 1, 1, 1, 0])
    rotated = extractor("RoIAlignRotated")(feats, upright[:4], 1.5)
    expected = extractor("RoIAlign")(feats, HORIZONTAL[:4], 1.5)
    torch.testing.assert_close(rotated, expected, atol=1e-4, rtol=0)


def test_a_rotated_roi_lies_along_a_box_that_turns_clockwise():
    falling = torch.eye(32)[None, None]
    roi = torch.tensor([[0, 16, 16, 20, 0.1, math.pi / 4]])
    module = RoIExtractor(dict(type="RoIAlignRotated", output_size=(1, 5)), 1, [1])
    assert module([falling], roi).min() > 0.5


@pytest.mark.parametrize(("kind", "rois"), KINDS)
@pytest.mark.parametrize("rows", [[], [1]])
def test_levels_without_rois_get_a_zero_gradient(kind, rois, rows):
    feats = pyramid()
    pooled = extractor(kind)(feats, rois[rows])
    assert pooled.shape == (len(rows), 6, 3, 2)
    grads = torch.autograd.grad(pooled.sum(), feats)
    assert [bool(grad.any()) for grad in grads] == [bool(rows), False, False]


@pytest.mark.parametrize(("kind", "rois"), KINDS)
def test_rois_of_a_diverging_model_give_zeros(kind, rois):
    rois = rois.clone()
    rois[0, 3], rois[1, 4] = math.nan, math.inf
    pooled = extractor(kind)(pyramid(), rois)
    assert [bool(one.any()) for one in pooled] == [False, False, True, True, True]


def test_rois_stay_precise_beside_half_precision_features():
    feat = torch.zeros(1, 1, 1, 1024, dtype=torch.bfloat16)
    feat[..., 1001] = 1
    module = RoIExtractor(dict(type="RoIAlign", output_size=1), 1, [1, 2])
    pooled = module([feat, feat[..., ::2]], torch.tensor([[0.0, 1001, 0, 1002, 1]]))
    assert (pooled.dtype, pooled.item()) == (torch.bfloat16, 1)


def before_and_after_a_quarter_turn(module):
    """Give the first result turned as the second should be, and the second."""
    rois = torch.tensor([[0, 60, 70, 28, 28, 0.3], [1, 50, 64, 70, 70, -2.0]])
    turned = rois + torch.tensor([0, 0, 0, 0, 0, math.pi / 2])
    # A frame that turns clockwise sees the image turn the other way, as rot90 turns it.
    return module(pyramid(), rois).rot90(1, (2, 3)), module(pyramid(), turned)


@pytest.mark.parametrize("rotations", [4, 8])
def test_turning_a_square_roi_turns_its_map_and_keeps_the_values(rotations):
    expected, turned = before_and_after_a_quarter_turn(or_extractor(rotations=rotations))
    torch.testing.assert_close(turned, expected, atol=1e-4, rtol=0)
    assert (turned - turned.rot90(-1, (2, 3))).abs().max() > 0.5


def test_a_plain_convolution_does_not_keep_the_values():
    module = or_extractor()
    module.or_conv = nn.Conv2d(6, 8 * 8, 3, padding=1, bias=False)
    expected, turned = before_and_after_a_quarter_turn(module)
    assert (turned - expected).abs().max() > 0.1


def test_without_the_maximum_a_turn_also_shifts_the_orientations():
    module = or_extractor(rotations=4, pool_orientations=False)
    expected, turned = (x.unflatten(1, (2, 4)) for x in before_and_after_a_quarter_turn(module))
    torch.testing.assert_close(turned, expected.roll(-1, 2), atol=1e-4, rtol=0)


@pytest.mark.parametrize("pool_orientations", [False, True])
def test_the_filters_get_a_gradient_without_rois(pool_orientations):
    module = or_extractor(pool_orientations=pool_orientations)
    pooled = module(pyramid(), ROTATED[:0])
    assert pooled.shape == (0, 8, 7, 7)
    pooled.sum().backward()
    assert not module.or_conv.weight.grad.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: extractor("DeformRoIPool"), "must be one of"),
        (lambda: RoIExtractor(dict(ROTATED_LAYER, type="RoIPool"), 6, [4]), "sampling_ratio"),
        (lambda: RoIExtractor(ROTATED_LAYER, 6, []), "positive featmap_strides"),
        (lambda: extractor("RoIPool")(pyramid()[:2], HORIZONTAL), "3 featmap_strides but got 2"),
        (lambda: extractor("RoIPool")(pyramid(), ROTATED), r"\[5, 6\] for its RoIPool"),
        (lambda: or_extractor()(pyramid(), HORIZONTAL), r"\[5, 5\] for its RoIAlignRotated"),
        (lambda: or_extractor(in_channels=8)(pyramid(), ROTATED), r"\[B, 8, H, W\]"),
        (lambda: or_extractor(rotations=3), "1, 2, 4 or 8"),
        (lambda: or_extractor(out_channels=12, pool_orientations=False), "multiple of the 8"),
        (
            lambda: ORRoIExtractor(
                dict(type="RoIPool", output_size=7),
                in_channels=6,
                out_channels=8,
                featmap_strides=[4],
            ),
            "must be 'RoIAlignRotated'",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(UserError, match=message):
        call()


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_on_one_layer_runs(kind):
    module, feats, calls = extractor("RoIAlign"), pyramid(), []
    expected = module(feats, HORIZONTAL)
    getattr(module.roi_layers[1], f"register_{kind}_hook")(lambda *_: calls.append(kind))
    pooled = module(feats, HORIZONTAL)
    pooled.sum().backward()
    assert calls == [kind]
    torch.testing.assert_close(pooled, expected)
