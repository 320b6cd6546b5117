import pytest
import torch
from torch.nn import Linear, ModuleDict, Sequential

from mmext.engine.checkpoint.fit import load_into_model
from mmext.utils import UserError


def network(*, depth=2, classes=3, **more):
    body = Sequential(*[Linear(2, 2) for _ in range(depth)])
    return ModuleDict({"body": body, "head": Linear(2, classes), **more})


def load(source, fine_tuning=False):
    model = network()
    load_into_model(model, {"state_dict": source.state_dict()}, fine_tuning=fine_tuning)
    return model


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"classes": 4}, r"2 of another shape \(head.weight, head.bias\)"),
        ({"depth": 1}, r"2 missing \(body.1.weight, body.1.bias\)"),
        ({"depth": 3}, r"2 in layers that the model lacks \(body.2.weight, body.2.bias\)"),
    ],
)
def test_another_model_serves_only_for_fine_tuning(other, words):
    source = network(**other)
    with pytest.raises(UserError, match=f"6 tensors: {words}. Use the config"):
        load(source)
    assert torch.equal(load(source, fine_tuning=True).body[0].weight, source.body[0].weight)


def test_fine_tuning_needs_half_of_the_tensors():
    with pytest.raises(UserError, match=r"4 missing .* Point load_from"):
        load(network(depth=0), fine_tuning=True)


def test_a_spare_part_is_ignored():
    source = network(teacher=network())
    assert torch.equal(load(source).head.weight, source.head.weight)
