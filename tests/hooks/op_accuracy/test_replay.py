import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from mmext import ops
from mmext.cli.main import main
from mmext.hooks.op_accuracy.saved_calls import SavedCall
from mmext.ops.runtime.accuracy import FLOAT16_STEP, check
from mmext.ops.specs.deform_conv import PLAIN_BACKWARD
from tests.hooks.faults import planted
from tests.hooks.toy import make_runner, read_records


def one_row_off(output, args):
    output = output.clone()
    output[1, 2, 3] += 0.5
    return output


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    hooks = [{"type": "mmext.OpAccuracyHook", "report": False}]
    runner = make_runner(tmp_path_factory.mktemp("run"), hooks)
    with planted("deform_conv2d", "forward", one_row_off):
        runner.test()
    (event,) = read_records(runner.log_dir, "events", layer="first")
    return Path(runner.log_dir, event["replay"])


def test_it_shows_where_a_faulty_kernel_differs(saved, capsys):
    with planted("deform_conv2d", "forward", one_row_off):
        assert main(["replay", str(saved)]) == 1
    out = capsys.readouterr().out
    assert out.startswith("deform_conv2d forward in first (float32, cpu, test iteration 1)")
    assert "8 of 512 elements differ, all within [1:2, 2:3, 3:4, 0:8]" in out
    assert "Run again:\nThe same." in out


def test_it_passes_once_the_kernel_is_mended(saved, capsys):
    assert main(["replay", str(saved)]) == 0
    then, now = capsys.readouterr().out.split("Run again:")
    assert "FAILS" in then
    assert "agrees with its reference now" in now


@pytest.mark.parametrize(("steps", "status"), [(2, 0), (40, 1)])
def test_it_allows_for_underflow_as_the_hook_does(tmp_path, capsys, steps, status):
    def moved(output, args):
        output = output + 2 * FLOAT16_STEP
        output.flatten()[:1] += (steps - 2) * FLOAT16_STEP
        return output

    spec = next(s for s in ops.registered_ops() if s.kernel is PLAIN_BACKWARD)
    shapes = {(1, 2, 3, 3): 1e-6, (1, 1, 3, 3): 1, (1, 18, 3, 3): 0, (2, 1, 3, 3): 1}
    tensors = [torch.full(shape, value, dtype=torch.half) for shape, value in shapes.items()]
    args = (*tensors, [1, 1], [1, 1], [1, 1], 1, 1, [True, False, False])
    with planted("deform_conv2d", "backward", moved):
        call = SavedCall(spec.name, "backward", "", "cpu", None, 1, args, spec.kernel(*args))
        call.save(tmp_path / "call")
        assert main(["replay", str(tmp_path / "call")]) == status
    assert check(spec, args, call.outputs).passed == (status == 0)
    words = "1 of 9 elements differ" if status else "Underflow in float16 explains"
    assert words in capsys.readouterr().out


def test_a_call_keeps_its_layouts_and_every_kind_of_argument(tmp_path):
    tensors = (
        torch.randn(2, 3, 4, 5).bfloat16().contiguous(memory_format=torch.channels_last),
        torch.arange(20).view(4, 5)[1:, ::2],
        torch.ones(()).expand(3, 7),
        torch.empty(0, 5),
    )
    others = (None, True, 3, float("inf"), "max", [1, 2], (3, [4]), torch.device("cpu"), torch.half)
    call = SavedCall("op", "forward", "", "cpu", None, 1, (*tensors, *others), tensors[:1])
    call.save(tmp_path / "call")
    assert (tmp_path / "call").stat().st_size <= call.size()
    loaded = SavedCall.load(tmp_path / "call")
    assert loaded.args[4:] == others
    for before, after in zip(tensors, loaded.args, strict=False):
        torch.testing.assert_close(after, before, rtol=0, atol=0, check_stride=True)


def header(**changes):
    fields = {"version": 1, "op": "nms", "direction": "forward", "place": "", "device": "cpu"}
    fields.update(threshold=None, seed=None, args=[], outputs=[])
    metadata = {"mmext_call": json.dumps({**fields, **changes})}
    return lambda path: save_file({"0": torch.ones(4)}, path, metadata)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "There is nothing at"),
        (lambda path: path.mkdir(), "Cannot read"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "is damaged"),
        (lambda path: save_file({}, path), "is damaged"),
        (header(version=2), "Upgrade mmext"),
        (header(op="mine"), "--import MODULE"),
        (header(device="cuda:99"), "--device cpu"),
        (header(), "does not take the call"),
        (header(args=[{"tensor": "0", "shape": [9], "strides": [1]}]), "is damaged"),
        (header(args=[{"tensor": "0", "shape": [2**40], "strides": [0]}]), "more than 4294967296"),
    ],
)
def test_a_bad_file_gets_one_message(tmp_path, capsys, write, message):
    write(tmp_path / "call")
    assert main(["replay", str(tmp_path / "call")]) == 1
    assert message in capsys.readouterr().err
