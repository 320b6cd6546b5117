"""Every layer's time and memory, with faults planted in plain torch layers."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.model import BaseModel
from mmengine.structures import InstanceData
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from mmext.hooks import OpProfilerHook
from mmext.hooks.layer_tree import bottleneck, roll_up
from mmext.hooks.op_profiler import memory
from mmext.hooks.op_profiler.layer_watch import LayerWatch
from mmext.models.backbones.resnet import ResNet
from tests.hooks.op_profiler.test_hook import clock  # noqa: F401
from tests.hooks.toy import hook_of, make_runner, read_log, read_records

PROFILER = {"type": "mmext.OpProfilerHook", "torch_interval": 0}
EVERY = {**PROFILER, "interval": 1, "warmup": 0, "layer_interval": 1}
MIB = 2**20


class Through(nn.Module):
    """Passes its input to ``work``."""

    def __init__(self, work=lambda x: x * 1):
        super().__init__()
        self.work = work

    def forward(self, x):
        return self.work(x)


class Assigner:
    def assign(self):
        pass


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.assigner = nn.Linear(8, 3), Assigner()

    def loss_by_feat(self, scores):
        self.assigner.assign()
        return self.square(scores).mean()

    def square(self, scores):
        return scores.square()

    def predict_by_feat(self, scores):
        return [{} for _ in scores]


class Net(BaseModel):
    def __init__(self, middle=None, backbone=None, reentrant=None):
        super().__init__()
        convs = [nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 1)]
        self.backbone = backbone or nn.Sequential(*convs)
        self.neck = nn.Sequential(nn.Conv2d(4, 4, 1), middle or Through(), nn.Tanh())
        self.head, self.reentrant = Head(), reentrant

    def forward(self, inputs, mode, data_samples=None):
        x = self.backbone(inputs)
        if self.reentrant is None:
            x = self.neck(x)
        else:
            x = checkpoint(self.neck, x, use_reentrant=self.reentrant)
        scores = self.head.fc(x).relu_()
        if mode == "loss":
            return {"loss": self.head.loss_by_feat(scores)}
        return self.head.predict_by_feat(scores)


def trained(folder, model, hook=EVERY, iterations=2, **settings):
    train_cfg = {"by_epoch": False, "max_iters": iterations, "val_interval": 10**6}
    quiet = {"logger": None, "checkpoint": None}
    hooks = [hook] if hook else []
    # MMEngine sleeps for seconds whenever a loop by iteration reaches its loader's end.
    settings["batches"] = [{"inputs": torch.linspace(-1, 1, 256).view(2, 2, 8, 8)}] * iterations
    runner = make_runner(
        folder, hooks, model=model, train_cfg=train_cfg, default_hooks=quiet, **settings
    )
    runner.train()
    return runner


def rows(runner, field, **wanted):
    wanted = {"phase": "train", "iter": 2, **wanted}
    records = read_records(runner.log_dir, "layer_profile", **wanted)
    return {(r["layer"], r["direction"]): r[field] for r in records}


def slow_rows(runner, **wanted):
    return {key: round(ms) for key, ms in rows(runner, "ms", **wanted).items() if ms > 1}


def events(runner, kind):
    return [event for event in read_records(runner.log_dir, "events") if event["kind"] == kind]


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("how", ["forward", "forward hook", "tensor hook", "backward hook"])
def test_a_delay_is_named_with_its_layer(tmp_path, clock, how, reentrant):  # noqa: F811
    def work(x):
        x = x * 2
        clock.wait(40 if how == "forward" else 0)
        if how == "tensor hook" and x.requires_grad:
            x.register_hook(lambda grad: clock.wait(40))
        return x

    layer = Through(work)
    if how == "forward hook":
        layer.register_forward_hook(lambda *_: clock.wait(40))
    if how == "backward hook":
        layer.register_full_backward_hook(lambda *_: clock.wait(40))
    runner = trained(tmp_path, Net(layer, reentrant=reentrant))
    directions = ["backward"]
    if how.startswith("forward"):  # Checkpointing runs it again, as part of the backward pass.
        directions = ["forward"] if reentrant is None else ["forward", "backward"]
    assert slow_rows(runner) == {("neck.1", direction): 40 for direction in directions}
    assert "INFO - The bottleneck is neck.1 (Through), with " in read_log(runner)


def test_work_that_is_no_module_has_rows_and_all_sum_to_the_step(tmp_path, clock, monkeypatch):  # noqa: F811
    monkeypatch.setattr(Assigner, "assign", lambda self: clock.wait(10))
    monkeypatch.setattr(Head, "square", lambda self, x: clock.wait(20) or x.square())
    monkeypatch.setattr(Head, "predict_by_feat", lambda self, x: clock.wait(30) or [{}, {}])
    runner = make_runner(tmp_path, [EVERY], model=Net(), epochs=1)
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.optim_wrapper.optimizer.register_step_post_hook(lambda *_: clock.wait(40))
    runner.train()
    assert slow_rows(runner) == {
        ("head.<assignment>", "forward"): 10,
        ("head.<loss>", "forward"): 20,
        ("<optimizer>", "forward"): 40,
    }
    assert ("head.<loss>", "backward") in rows(runner, "ms")
    assert slow_rows(runner, phase="val") == {("head.<postprocess>", "forward"): 30}
    model = roll_up(read_records(runner.log_dir, "layer_profile", phase="train"))
    assert model.ms == pytest.approx(rows(runner, "step_ms")["", "forward"], abs=0.1)
    assert [(part.name, round(part.ms)) for part in model.children[:2]] == [
        ("<optimizer>", 40),
        ("head", 30),
    ]
    assert hook_of(runner, OpProfilerHook).layers().ms == pytest.approx(model.ms)
    assert bottleneck(model, data_ms=50).startswith("The bottleneck is data loading, with 42%")


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose2d(4, 4, (1, 3), padding=(0, 1))
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        x = self.up(x).flatten(1, 2)
        return self.attention(x, key=x[:, :5], value=x[:, 5:10])[0].view(2, 4, 8, 8)


def test_flops_are_those_that_torch_counts(tmp_path):
    runner = trained(tmp_path, Net(Attend()))
    with FlopCounterMode(display=False) as counter:
        loss = runner.model(torch.ones(2, 2, 8, 8), "loss")["loss"]
        forward = counter.get_total_flops()
        loss.backward()
    flops = rows(runner, "flops")
    assert sum(n for (_, direction), n in flops.items() if direction == "forward") == forward
    assert sum(flops.values()) == counter.get_total_flops()
    assert rows(runner, "bytes")["neck.2", "forward"] == 2 * 2 * 4 * 8 * 8 * 4
    assert rows(runner, "compute_efficiency")["backbone.0", "backward"] > 0


def test_a_folded_convolution_stays_folded_and_has_its_row(tmp_path):
    def run(hook):
        torch.manual_seed(0)
        resnet = ResNet(18, in_channels=2, base_channels=4, num_stages=1, out_indices=[0],
                        strides=[1], dilations=[1], zero_init_residual=False)  # fmt: skip
        backbone = nn.Sequential(nn.Upsample(scale_factor=4), resnet, Through(lambda x: x[0]))
        return trained(tmp_path / str(bool(hook)), Net(backbone=backbone), hook)

    watched, alone = run(EVERY), run(None)
    assert all(map(torch.equal, watched.model.parameters(), alone.model.parameters()))
    flops = rows(watched, "flops")
    assert flops["backbone.1.layer1.0.conv1", "backward"] == 2 * 2 * (2 * 4 * 8 * 8) * (4 * 9)
    assert not [layer for layer, _ in flops if ".bn" in layer]
    assert not any("_call_impl" in vars(module) for module in watched.model.modules())


def test_a_compiled_layer_is_one_row_and_is_not_compiled_again(tmp_path):
    graphs = []
    torch.compiler.reset()
    model = Net()
    model.backbone.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    neck = model.neck
    neck.forward = torch.compile(neck.forward, backend=lambda g, inputs: graphs.append(g) or g)
    runner = trained(tmp_path, model, {**EVERY, "warmup": 2}, iterations=3)
    layers = {layer for layer, _ in rows(runner, "ms", iter=3)}
    assert {layer for layer in layers if layer.startswith(("backbone", "neck"))} == {
        "backbone",
        "neck",
    }
    watched = len(graphs)
    runner.model.train()(torch.ones(2, 2, 8, 8), "loss")
    assert len(graphs) == watched <= 4  # Each for training and for validation.


def test_a_decorated_method_is_compiled_once(tmp_path):
    graphs = []

    class Decorated(torch.nn.Sequential):
        @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
        def forward(self, x):
            return self[0](x)

    torch.compiler.reset()
    model = Net()
    model.neck = Decorated(model.neck)
    runner = trained(tmp_path, model, {**EVERY, "warmup": 2}, iterations=3)
    assert {layer for layer, _ in rows(runner, "ms", iter=3) if "neck" in layer} == {"neck"}
    assert len(graphs) == 2  # For training and for validation.


def test_autograds_check_of_changes_in_place_still_holds(tmp_path):
    with pytest.raises(RuntimeError, match=r"neck\.1 kept .* inplace operation"):
        trained(tmp_path, Net(Through(lambda x: x.exp().add_(1))))


def test_the_trace_has_the_layers_in_both_passes(tmp_path):
    runner = trained(tmp_path, Net(), {**EVERY, "trace": True, "torch_interval": 10}, iterations=1)
    trace = json.loads(Path(runner.log_dir, "op_trace.train.json").read_text())["traceEvents"]

    def operators_in(name):
        ranges = [e for e in trace if e.get("name") == name]
        return {e["name"] for r in ranges for e in trace if 0 < e.get("ts", 0) - r["ts"] < r["dur"]}

    assert "aten::tanh" in operators_in("neck.2 forward") - operators_in("neck.0 forward")
    assert "aten::tanh_backward" in operators_in("neck.2 backward") - operators_in(
        "neck.0 backward"
    )


def test_cuda_is_timed_by_events_that_are_read_after_the_step(monkeypatch):
    gpu = SimpleNamespace(ms=0, waits=0)

    class Event:
        def __init__(self, enable_timing):
            pass

        def record(self, stream):
            self.ms = gpu.ms

        def synchronize(self):
            gpu.waits += 1

        def elapsed_time(self, later):
            assert gpu.waits
            return later.ms - self.ms

    def launch(x):
        gpu.ms += 7
        return x * 2

    monkeypatch.setattr(torch.cuda, "Event", Event)
    for name in ("current_stream", "max_memory_allocated", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    model = Net(Through(launch))
    watch = LayerWatch(model, torch.device("cuda"), compiled=False)
    with watch:
        model(torch.ones(2, 2, 8, 8), "loss")["loss"].backward()
    assert gpu.waits == 0
    times = {(scope.layer, way): row.ms for (scope, way), row in watch.rows().items() if row.ms}
    assert (times, gpu.waits) == ({("neck.1", "forward"): 7}, 1)


def keeps_4_mib(x):
    return x + (x.mean() * torch.ones(MIB)).mean()


def test_a_large_kept_tensor_is_named_with_its_layer(tmp_path):
    def work(x):
        x.mean() * torch.ones(2 * MIB)  # Saved, but for a graph that is dropped.
        return keeps_4_mib(x)

    adam = {"optimizer": {"type": "Adam"}}
    runner = trained(tmp_path, Net(Through(work)), optim_wrapper=adam)
    kept = rows(runner, "saved_bytes")
    assert max(kept, key=kept.get) == ("neck.1", "forward")
    assert kept["neck.1", "forward"] == 4 * MIB
    # The activation keeps its output, and the convolution that reads it adds nothing.
    assert (kept["backbone.1", "forward"], kept["backbone.2", "forward"]) == (2 * 4 * 8 * 8 * 4, 0)
    (record,) = read_records(runner.log_dir, "memory_profile", phase="train", iter=2)
    weights = list(runner.model.parameters())
    size = sum(weight.nbytes for weight in weights)
    assert record["saved_bytes"] == sum(kept.values()) < record["peak_bytes"]
    assert record["weight_bytes"] == record["gradient_bytes"] == size
    assert record["optimizer_bytes"] == 2 * size + 4 * len(weights)
    assert "4.0 MiB kept for the backward pass" in read_log(runner)


class Leak(nn.Module):
    def __init__(self, store, most=None):
        super().__init__()
        self.history, self.store, self.most = [], store, most

    def forward(self, x):
        wide = x.repeat(8, 1, 1, 1)
        if self.store:
            self.store(wide.detach())
        elif len(self.history) != self.most:
            self.history.append(wide.detach().clone())
        return wide


@pytest.mark.parametrize("where", ["attribute", "outside"])
def test_a_leak_is_named_with_its_layer(tmp_path, where):
    layer = Leak(None if where == "attribute" else [].append)
    runner = trained(tmp_path, Net(layer), PROFILER, iterations=320)
    (event,) = events(runner, "memory_growth")
    assert (event["iter"], event["layer"], event["bytes_per_iter"]) == (152, "neck.1", 2**14)
    assert ("attribute history of neck.1" in event["message"]) == (where == "attribute")


def test_growth_in_no_layer_is_reported_too(tmp_path, monkeypatch):
    steps = []
    monkeypatch.setattr(memory, "_resident", lambda: len(steps) * 100 * MIB)
    runner = trained(tmp_path, Net(Through(lambda x: steps.append(0) or x)), EVERY, iterations=7)
    (event,) = events(runner, "memory_growth")
    assert (event["layer"], event["bytes_per_iter"]) == (None, 100 * MIB)


def test_a_cache_that_fills_raises_no_alarm_in_500_iterations(tmp_path):
    runner = trained(tmp_path, Net(Leak(None, most=100)), PROFILER, iterations=500)
    assert not events(runner, "memory_growth")
    profiled = read_records(runner.log_dir, "memory_profile", phase="train")
    assert [record["iter"] for record in profiled] == [2, 12, 32, 72, 152, 312]


@pytest.mark.parametrize("iteration", [1, 2, 4])
def test_running_out_of_memory_is_explained(tmp_path, iteration):
    steps = []

    def greedy(x):
        steps.append(0)
        return x + torch.empty(2**58 if len(steps) == iteration else 1).numel()

    sample = DetDataSample(metainfo={"img_path": "crowd.png"})
    sample.gt_instances = InstanceData(labels=torch.zeros(7))
    batch = {"inputs": torch.ones(2, 2, 8, 8), "data_samples": [sample, sample]}
    model = Net(nn.Sequential(Through(keeps_4_mib), Through(greedy)))
    runner = make_runner(tmp_path, [PROFILER], model=model, batches=[batch] * 4)
    with pytest.raises(RuntimeError, match="allocate"):
        runner.train()
    (event,) = events(runner, "out_of_memory")
    assert (event["iter"], event["layer"], event["objects"]) == (iteration, "neck.1.1", 14)
    assert "The largest layers: neck.1.0 4.0 MiB" in event["message"]
    assert "crowd.png" in event["message"]
    assert not any("_call_impl" in vars(module) for module in model.modules())


def test_layer_interval_0_turns_it_off(tmp_path):
    runner = trained(tmp_path, Net(), {**EVERY, "layer_interval": 0})
    assert read_records(runner.log_dir, "step_profile")
    assert not read_records(runner.log_dir, "layer_profile")
    assert hook_of(runner, OpProfilerHook).layers() is None
