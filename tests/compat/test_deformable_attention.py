"""MMCV's deformable attention on a CPU, which never calls the extension by itself."""

import inspect
from contextlib import contextmanager

import pytest
import torch
from torch.autograd import forward_ad

from mmext.compat import accelerate
from mmext.compat.compiled_mmcv.wrappers import compiled_extension
from mmext.ops.runtime.accuracy import check
from tests.compat.mmcv_calls import LEVELS, leaf, names, theirs, watched

MODULE, NAME = theirs.multi_scale_deform_attn, "multi_scale_deformable_attn_pytorch"
PLAIN = inspect.unwrap(getattr(MODULE, NAME))
SHAPES = LEVELS[0]


@pytest.fixture
def routed():
    """Over mmcv-lite this must already be so."""
    with accelerate(["ms_deform_attn"] if compiled_extension(load=True) else []):
        yield getattr(MODULE, NAME)


@contextmanager
def unrouted():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MODULE, NAME, PLAIN)
        yield


def inputs():
    torch.manual_seed(0)
    return leaf(2, 14, 3, 4), torch.rand(2, 5, 3, 2, 4, 2).requires_grad_(), leaf(2, 5, 3, 2, 4)


def with_gradients(output, leaves, **options):
    return output, *torch.autograd.grad(output.sin().sum(), leaves, **options)


def test_both_of_mmcvs_ways_give_the_plain_forms_results(routed):
    leaves = value, *rest = inputs()
    expected = with_gradients(PLAIN(value, SHAPES, *rest), leaves)
    with watched() as calls, accelerate():
        on_gpus = MODULE.MultiScaleDeformableAttnFunction.apply(value, *LEVELS, *rest, 64)
        for output in (routed(value, SHAPES, *rest), on_gpus):
            torch.testing.assert_close(with_gradients(output, leaves), expected, rtol=0, atol=1e-4)
    assert names(calls) == ["ms_deform_attn"] * 4


def test_a_compiled_mmcv_is_changed_only_while_that_is_asked_for(extension):
    def seen():
        value, *rest = inputs()
        with watched() as calls:
            getattr(MODULE, NAME)(value, SHAPES, *rest)
        return names(calls)

    with unrouted():
        with accelerate(["nms"]):
            assert seen() == []
        first, second = accelerate(), accelerate(["ms_deform_attn"])
        first.undo()
        assert seen() == ["ms_deform_attn"]
        assert getattr(MODULE, NAME).__wrapped__ is PLAIN
        second.undo()
        assert getattr(MODULE, NAME) is PLAIN


def test_sizes_in_a_list_are_taken_and_wrong_ones_are_refused_as_before(routed):
    value, *rest = inputs()
    assert torch.equal(routed(value, SHAPES.tolist(), *rest), PLAIN(value, SHAPES, *rest))
    with pytest.raises(RuntimeError, match="split_with_sizes"):
        routed(value, SHAPES - 1, *rest)


def test_weights_that_only_the_plain_form_takes_give_its_results(routed):
    *rest, weights = inputs()
    for odd in (weights.flatten(3), weights > 0, weights.double()):
        args = rest[0], SHAPES, rest[1], odd
        torch.testing.assert_close(routed(*args), PLAIN(*args), rtol=0, atol=0)


def test_gradients_of_gradients(routed):
    def penalty(attend):
        weights = fixed[2].detach().requires_grad_()
        # One input is made from another, which must not be counted twice.
        locations = fixed[1] + weights[..., None].detach() / 9
        value = fixed[0] * weights.mean()
        output = attend(value, SHAPES, locations, weights)
        grad = with_gradients(output, weights, create_graph=True)[1]
        return grad, *torch.autograd.grad(grad.square().sum(), weights)

    fixed = [tensor.detach().double() for tensor in inputs()]
    try:
        expected = penalty(PLAIN)
    except RuntimeError:
        pytest.skip("this torch's grid_sample has no second derivative")
    torch.testing.assert_close(penalty(routed), expected)


def test_functional_transforms(routed):
    value, locations, weights = inputs()

    def results(attend):
        def total(weights):
            return attend(value, SHAPES, locations, weights).square().sum()

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(total(forward_ad.make_dual(weights, weights))).tangent
        return tangent, torch.func.grad(total)(weights), torch.vmap(total)(weights[None])

    torch.testing.assert_close(results(routed), results(PLAIN))


class Attend(torch.nn.Module):
    def forward(self, value, locations, weights):
        return getattr(MODULE, NAME)(value, SHAPES, locations, weights)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_holds_only_torchs_operators_and_a_compiled_graph_has_mmexts(routed):
    leaves = inputs()
    expected = with_gradients(Attend()(*leaves), leaves)
    traced = torch.jit.trace(Attend(), leaves, check_trace=False)
    assert "grid_sampler" in str(traced.graph)
    torch.testing.assert_close(traced(*leaves), expected[0])
    if hasattr(torch.compiler, "is_exporting"):
        compiled = torch.compile(Attend(), backend="aot_eager", fullgraph=True)
        with watched() as calls:
            torch.testing.assert_close(with_gradients(compiled(*leaves), leaves), expected)
        assert names(calls) == ["ms_deform_attn"] * 2


@pytest.mark.parametrize("decoder", ["DeformableDetr", "Dino"])
def test_mmdetections_transformers_train_as_on_the_plain_form(routed, decoder):
    from mmdet.models import layers

    torch.manual_seed(0)
    width = {"embed_dims": 256}
    attention = {**width, "num_levels": 2, "dropout": 0.0}
    layer = {"ffn_cfg": {**width, "feedforward_channels": 8}}
    encode = layers.DeformableDetrTransformerEncoder(1, {**layer, "self_attn_cfg": attention})
    layer |= {"self_attn_cfg": {**width, "num_heads": 2}, "cross_attn_cfg": attention}
    decode = getattr(layers, f"{decoder}TransformerDecoder")(2, layer, None)
    features, queries, boxes = leaf(2, 14, 256), leaf(2, 3, 256), torch.rand(2, 3, 4)
    levels = {"spatial_shapes": SHAPES, "level_start_index": LEVELS[1]}
    levels |= {"key_padding_mask": None, "valid_ratios": torch.ones(2, 2, 2)}
    own = {"self_attn_mask": None, "reg_branches": [torch.nn.Linear(256, 4)] * 2}
    own = own if decoder == "Dino" else {"query_pos": queries}
    leaves = [features, *encode.parameters(), *decode.layers.parameters()]

    def step():
        memory = encode(features, None, **levels)
        output = decode(query=queries, value=memory, reference_points=boxes, **levels, **own)[0]
        return with_gradients(output, leaves)

    with watched() as calls:
        step()
    assert names(calls) == ["ms_deform_attn"] * 6
    assert all(check(call.spec, call.args, call.outputs).passed for call in calls)
    # Off the cells' centres, where the plain form's rounding chooses the gradient's side.
    with torch.no_grad():
        for parameter in leaves[1:]:
            parameter += torch.randn_like(parameter) / 100
    with unrouted():
        expected = step()
    torch.testing.assert_close(step(), expected, rtol=1e-3, atol=1e-3)
