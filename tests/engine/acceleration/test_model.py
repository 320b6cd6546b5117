"""What ``accelerate_model`` promises of any model, shown on a plain network."""

import copy
import logging
import pickle
import random

import pytest
import torch
from mmengine.model import BaseModel
from torch import nn
from torch.utils.checkpoint import checkpoint

from mmext.engine import accelerate_model
from mmext.engine.acceleration import model as acceleration
from mmext.engine.acceleration.measure import Measure
from mmext.utils import UserError


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.body = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.Dropout2d(0.2))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.body(self.stem(x)).square().mean(dim=(2, 3)) * (1 + random.random())


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net()


@pytest.fixture
def log(monkeypatch):
    lines = []
    monkeypatch.setattr(acceleration, "_log", lambda text, level=0: lines.append((level, text)))
    return lines


X = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(1))


def step(model):
    torch.manual_seed(2)
    random.seed(2)
    output = model(X)
    if output.requires_grad:
        output.sum().backward()
    return output, torch.rand(1), random.random()


def state_of(model):
    return [(type(module), dict(vars(module))) for module in model.modules()]


def add_measure(monkeypatch, wrapper, part="body"):
    def apply(model, edits):
        edits.wrap(model.get_submodule(part), "forward", wrapper)
        return 1

    first, *rest = acceleration.MEASURES
    monkeypatch.setattr(acceleration, "MEASURES", (first, Measure("faulty", apply), *rest))


def test_a_checked_step_is_the_untouched_models(net, log):
    plain = copy.deepcopy(net)
    result = accelerate_model(net)
    assert "channels_last" in result.applied
    assert [text.split()[1] for _, text in log] == list(result.applied)
    for model in (plain, net):  # As when gradients are accumulated.
        model.stem[0].weight.grad = torch.ones(32, 3, 3, 3)
    torch.testing.assert_close(step(net), step(plain))
    torch.testing.assert_close(net.state_dict(), plain.state_dict())
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (net, plain)))
    assert (net.calls, result.left_out) == (1, {})
    step(net)
    with torch.inference_mode():
        step(net.eval())
        step(net)
    assert ["gradients" in text for _, text in log if "one batch" in text] == [True, False]


def test_the_check_leaves_no_trace_in_what_a_model_changes_in_place():
    class Remembering(Net):
        def __init__(self):
            super().__init__()
            self.history, self.counts, self.seen = [], {"calls": 0}, torch.zeros(())
            self.teacher = nn.Parameter(torch.zeros(()), requires_grad=False)

        def forward(self, x):
            self.history.append(len(x))
            self.counts["calls"] += 1
            self.seen += 1
            self.teacher += 1
            return super().forward(x)

    model = Remembering()
    accelerate_model(model)
    step(model)
    assert (model.history, model.counts, model.seen, model.teacher) == ([2], {"calls": 1}, 1, 1)


def test_modules_that_share_a_dict_share_it_in_the_check(net):
    """DDQ's decoder hands its head a mask so."""
    net.stem.shared = net.body.shared = {}
    net.stem.register_forward_pre_hook(lambda stem, _: stem.shared.update(gain=2))
    net.body.register_forward_hook(lambda body, _, output: output * body.shared.pop("gain"))
    result = accelerate_model(net)
    step(net)
    assert result.applied
    assert not result.left_out


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("holder", ["script", "trace", "list"])
def test_the_check_leaves_no_trace_in_weights_that_are_held_elsewhere(holder):
    def build():
        torch.manual_seed(0)
        model = Net()
        if holder == "list":
            weights = [model.body[0].weight]
            model.body.register_forward_hook(lambda _, __, output: output * weights[0].sum())
        elif holder == "script":
            model.stem = torch.jit.script(model.stem)
        else:
            model.stem = torch.jit.trace(model.stem, X, check_trace=False)
        return model

    plain, model = build(), build()
    result = accelerate_model(model)
    for one in (plain, model):
        step(one)
    assert result.applied
    assert not result.left_out
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    gradients = ([weight.grad for weight in one.parameters()] for one in (model, plain))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("backbone", [None, "resnet"])
def test_a_backbone_need_not_be_a_module(net, backbone):
    net.backbone = backbone
    assert "channels_last" in accelerate_model(net).applied


def test_a_student_and_a_teacher_each_get_channels_last():
    class Detector(BaseModel):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Conv2d(3, 16, 1)

        def forward(self, x):
            return self.backbone(x)

    pair = nn.ModuleDict({"student": Detector(), "teacher": Detector()})
    assert accelerate_model(pair).applied["channels_last"] == 2
    for detector in pair.values():
        assert detector(torch.rand(2, 3, 4, 4)).is_contiguous(memory_format=torch.channels_last)


def test_a_head_that_post_processes_bare_tensors_is_left_alone(net):
    net.body._bbox_post_process = lambda multi_bboxes: multi_bboxes
    assert "box_indexing" not in accelerate_model(net).applied
    assert net.body._bbox_post_process(multi_bboxes=1) == 1


def test_a_model_may_differentiate_by_its_input():
    class Penalised(Net):
        def forward(self, x):
            return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0]

    torch.manual_seed(0)
    model = Penalised()
    result = accelerate_model(model)
    model(X.clone().requires_grad_())
    assert not result.left_out


def test_a_later_wrapper_outlasts_a_measure_that_is_left_out_and_the_undoing(net, monkeypatch):
    """MMEngine puts activation checkpointing on ``forward`` after the hook has run."""
    add_measure(monkeypatch, scaled)
    result, calls = accelerate_model(net), []
    inner = net.forward
    net.forward = lambda x: calls.append(len(x)) or inner(x)
    step(net)
    step(net)
    assert list(result.left_out) == ["faulty"]
    result.undo()
    step(net)
    assert calls == [2, 2, 2]


def test_a_later_parametrisation_outlasts_the_check_and_the_undoing(net):
    plain, result = copy.deepcopy(net), accelerate_model(net)
    nn.utils.parametrizations.weight_norm(net.body[0])
    torch.testing.assert_close(step(net), step(plain))
    assert not result.left_out
    result.undo()
    torch.testing.assert_close(step(net), step(plain))


def test_undoing_is_exact_and_parameters_stay_the_same_objects(net):
    before, tensors = state_of(net), net.state_dict(keep_vars=True)
    accelerate_model(net)
    result = accelerate_model(net)
    step(net)
    now = net.state_dict(keep_vars=True)
    assert list(now) == list(tensors)
    assert all(now[name] is tensor and tensor.is_contiguous() for name, tensor in tensors.items())
    result.undo()
    result.undo()
    net.calls = 0
    assert (state_of(net), result.applied) == (before, {})


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_is_accelerated_and_runs_on_its_own_weights(net, twin_of):
    plain = copy.deepcopy(net).eval()
    result = accelerate_model(net.eval())
    twin = twin_of(net)
    result.undo()
    nn.init.zeros_(net.body[0].weight)
    torch.testing.assert_close(step(twin), step(plain))
    assert state_of(twin)[0][1].keys() > state_of(plain)[0][1].keys()
    accelerate_model(twin).undo()
    assert [(kind, set(state)) for kind, state in state_of(twin)] == [
        (kind, set(state)) for kind, state in state_of(plain)
    ]


def scaled(module, forward, x):
    return forward(x) * 1.01


def wrong_gradient(module, forward, x):
    return forward(x + (x - x.detach()) * 0.2)


def not_a_number(module, forward, x):
    return forward(x).index_fill(1, torch.tensor([0]), torch.nan)


def cut_off(module, forward, x):
    return forward(x.detach())


def raising(module, forward, x):
    raise RuntimeError("no such view")


@pytest.mark.parametrize(
    ("wrapper", "reason"),
    [
        (scaled, "the output of body differs by 0.01"),
        (not_a_number, "the output of body differs by nan"),
        (wrong_gradient, "the gradient of stem.0.weight differs by 0.2"),
        (cut_off, "the gradient of stem.0.bias is missing"),
        (raising, "RuntimeError: no such view"),
    ],
)
def test_only_the_measure_that_changes_results_is_left_out(net, log, monkeypatch, wrapper, reason):
    plain = copy.deepcopy(net)
    add_measure(monkeypatch, wrapper)
    result = accelerate_model(net)
    others = set(result.applied) - {"faulty"}
    torch.testing.assert_close(step(net), step(plain))
    assert (set(result.applied), list(result.left_out)) == (others, ["faulty"])
    (warning,) = [text for level, text in log if level == logging.WARNING]
    assert warning.startswith("left out faulty")
    assert reason in warning


def test_inference_has_a_check_of_its_own(net, monkeypatch):
    add_measure(monkeypatch, lambda module, forward, x: forward(x) + (not module.training))
    result = accelerate_model(net)
    step(net)
    assert not result.left_out
    step(net.eval())
    assert list(result.left_out) == ["faulty"]


def test_a_decision_that_rounding_tips_is_no_difference(monkeypatch):
    class Choosing(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Identity())

        def forward(self, x):
            return self.body(x).argmax(dim=1)

    add_measure(monkeypatch, lambda module, forward, x: forward(x) + torch.tensor([0, 1e-6]))
    model = Choosing()
    result = accelerate_model(model)
    assert model(torch.ones(1, 2)).item() == 1
    assert not result.left_out


def test_dropout_is_no_difference_and_stays_on(net):
    net.body[1] = nn.Dropout(0.5)
    result = accelerate_model(net)
    step(net)
    assert (result.left_out, net.body[1].training) == ({}, True)


def test_a_view_that_channels_last_would_break_still_works():
    class Viewing(Net):
        def forward(self, x):
            return self.stem(x).view(len(x), -1)

    model = Viewing()
    result = accelerate_model(model)
    assert model(X).shape == (2, 32 * 16 * 16)
    assert list(result.left_out) == ["channels_last"]


def test_ddp_with_activation_checkpoints_sees_one_backward_pass(net, tmp_path):
    class Checkpointed(Net):
        def forward(self, x):
            return checkpoint(self.body, self.stem(x), use_reentrant=True)

    model, reduced = Checkpointed(), []
    model.body[0].weight.register_post_accumulate_grad_hook(reduced.append)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        result = accelerate_model(wrapped)
        step(wrapped)
        step(wrapped)
    finally:
        torch.distributed.destroy_process_group()
    assert (len(reduced), result.left_out) == (2, {})
    assert result.applied


def step_with_a_fault_on_rank_one():
    """For ``on_two_ranks.py``. Like a detector, the model sums over the ranks after its stages."""

    class Summing(Net):
        def forward(self, x):
            output, count = super().forward(x), torch.ones(1)
            torch.distributed.all_reduce(count)
            return output / count

    with pytest.MonkeyPatch.context() as patches:
        add_measure(patches, lambda _, forward, x: forward(x) + torch.distributed.get_rank())
        model = nn.parallel.DistributedDataParallel(Summing())
        result = accelerate_model(model)
        step(model)
    return list(result.left_out)


def test_a_bad_batch_gets_the_models_own_error_and_the_check_waits(net, log):
    result = accelerate_model(net)
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        net(X[:, :2])
    step(net)
    assert result.applied
    assert "one batch" in log[-1][1]


def test_a_call_that_cannot_be_repeated_runs_untouched_and_says_so(log):
    class Reading(Net):
        def forward(self, images):
            return self.stem(next(images))

    model = Reading()
    result = accelerate_model(model)
    assert model(x for x in [X]).shape == (2, 32, 16, 16)
    assert not result.applied
    assert "channels_last" in result.left_out
    assert log[-1][0] == logging.WARNING


def test_nothing_is_applied_on_a_device_where_nothing_was_timed(net, log):
    before = state_of(net.to("meta"))
    assert accelerate_model(net).applied == {}
    assert state_of(net) == before
    assert log == [(0, "no measure is known to make this model faster on meta.")]


def test_a_model_that_moves_to_such_a_device_loses_its_measures(net):
    result = accelerate_model(net)
    assert net.to("meta")(X.to("meta")).is_meta
    assert result.applied == {}


def test_a_measure_can_be_skipped_and_bad_arguments_are_refused(net):
    assert "channels_last" not in accelerate_model(net, skip=["channels_last"]).applied
    for skip in ("winograd", ["vinograd"], None):
        with pytest.raises(UserError, match=r"skip must be a list out of .*'winograd'"):
            accelerate_model(net, skip=skip)
    with pytest.raises(UserError, match=r"takes a torch\.nn\.Module, got str"):
        accelerate_model("config.py")
