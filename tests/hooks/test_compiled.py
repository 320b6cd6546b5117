"""The operator hooks round a step that MMEngine has compiled."""

import pytest
import torch

from mmext.hooks import OpAccuracyError
from tests.hooks.faults import planted
from tests.hooks.toy import Toy, make_runner, read_records

HOOKS = [
    {"type": "mmext.OpProfilerHook", "interval": 2, "warmup": 0},
    {"type": "mmext.OpAccuracyHook", "interval": 3, "on_failure": "raise"},
]


class Steady(Toy):
    def forward(self, inputs, mode):
        loss = self.second(self.first(inputs)).square().mean()
        return {"loss": loss} if mode == "loss" else [{} for _ in inputs]


GRAPHS = []


@torch._dynamo.register_backend
def recording(graph, inputs):
    GRAPHS.append([str(node.target) for node in graph.graph.nodes if node.op == "call_function"])
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def compiled_runner(folder, hooks):
    torch.compiler.reset()
    torch.manual_seed(0)
    GRAPHS.clear()
    return make_runner(folder, hooks, model=Steady(), cfg={"compile": {"backend": "recording"}})


def test_they_see_inside_the_graph_and_change_neither_it_nor_the_weights(tmp_path):
    alone = compiled_runner(tmp_path / "off", [])
    alone.train()
    graphs_alone = list(GRAPHS)
    watched = compiled_runner(tmp_path / "on", HOOKS)
    watched.train()
    first = next(filter(None, GRAPHS))  # torch 2.4 begins with a graph that calls nothing.
    assert any("mmext.deform_conv2d" in target for target in first)
    assert graphs_alone == GRAPHS
    assert torch.equal(watched.model.first.weight, alone.model.first.weight)
    steps = read_records(watched.log_dir, "step_profile", phase="train")
    (profiled,) = (step["iter"] for step in steps if "torch_ms" in step)
    assert profiled > 1, "torch.profiler waits for the compiler"
    layers = read_records(watched.log_dir, "layer_profile", phase="train")
    assert {record["layer"] for record in layers} == {"<compiled>", "<optimizer>"}
    assert sum(record["saved_bytes"] for record in layers) > 0
    for name, iterations in ("op_profile", (1, 3, 5)), ("op_accuracy", (1, 4)):
        records = read_records(watched.log_dir, name, phase="train")
        found = {(record["iter"], record["direction"]) for record in records}
        assert found == {
            (i, direction) for i in iterations for direction in ("forward", "backward")
        }


def test_a_nan_is_traced_to_its_layer(tmp_path):
    runner = compiled_runner(tmp_path, HOOKS)
    with (
        planted("deform_conv2d", "backward", lambda y, args: y / float(runner.iter != 1)),
        pytest.raises(OpAccuracyError, match=r"iteration 2\. deform_conv2d backward in second"),
    ):
        runner.train()
