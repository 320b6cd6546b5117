"""What OpAccuracyHook does after a failure works for each operator, in both directions."""

import pytest
import torch

from mmext.apis import replay
from mmext.hooks.op_accuracy.fallback import Fallback
from mmext.hooks.op_accuracy.saved_calls import SavedCall
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import as_tuple, observing
from mmext.ops.runtime.registry import registered_ops

SPECS = [spec for spec in registered_ops() if getattr(spec.kernel, "namespace", "") == "mmext"]


def layouts(tensors):
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: f"{spec.name}-{spec.direction}")
def test_a_wrong_call_is_replaced_and_replayed(spec, tmp_path):
    args = next(iter(spec.samples(torch.float32, torch.device("cpu"))))
    fallback = Fallback()
    fallback.kernels.add((spec.name, spec.direction))
    file, sound = tmp_path / "call.safetensors", []

    def fail(call):
        sound.extend(call.outputs)
        call.outputs = tuple(~out if out.dtype == torch.bool else out + 1 for out in call.outputs)
        SavedCall(spec.name, spec.direction, "", "cpu", None, 0, call.args, call.outputs).save(file)
        fallback(call)

    with observing(fail):
        outputs = as_tuple(spec.kernel(*args))
    assert layouts(outputs) == layouts(sound)
    assert check(spec, args, outputs).passed
    result = replay(file)
    assert result.passed
    assert "FAILS" in result.account.partition("Run again")[0]
