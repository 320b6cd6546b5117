import random

import numpy as np
import pytest
import torch
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.structures import BaseDataElement, InstanceData
from torch.utils.checkpoint import checkpoint

from mmext.hooks import OpAccuracyError
from mmext.hooks.nan.batches import bad_labels
from mmext.hooks.nan.finite_guard import _totals
from mmext.hooks.nan.origin import Replayer
from mmext.hooks.nan.overflows import OverflowJudge
from mmext.models.cpu_layers import convert_all
from tests.hooks.faults import planted
from tests.hooks.toy import Deform, make_runner, read_log, read_records

GOOD_BOX, FLAT_BOX = [4, 4, 3, 2, 0.5], [4, 4, 3, 0, 0.5]


class Apply(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, marked):
        return self.function(x) if marked else x


class Detector(BaseModel):
    """`odd` applies a function in the batch whose image is `marked.png`."""

    def __init__(self, function=lambda x: x, checkpointed=False):
        super().__init__()
        self.first, self.norm, self.odd = Deform(2, 4), torch.nn.BatchNorm2d(4), Apply(function)
        self.last, self.checkpointed = torch.nn.Conv2d(4, 2, 1), checkpointed

    def forward(self, inputs, data_samples=None, mode="loss"):
        if mode != "loss":
            return [{} for _ in inputs]
        x = torch.nn.functional.dropout(self.norm(self.first(inputs)))
        # Infinities that do no harm come before any that do.
        x = x * torch.zeros(2).masked_fill(torch.tensor([True, False]), -torch.inf).softmax(0)[1]
        marked = data_samples[0].img_path == "marked.png"
        if self.checkpointed:
            x = checkpoint(self.odd, x, marked, use_reentrant=True)
        else:
            x = self.odd(x, marked)
        sides = torch.cat([sample.gt_instances.bboxes[:, 2:4] for sample in data_samples])
        return {"loss": (self.last(x).mean((0, 2, 3)) - sides.log()).square().mean()}


def batch(name, box=GOOD_BOX):
    sample = BaseDataElement(metainfo={"img_path": name})
    sample.gt_instances = InstanceData(bboxes=torch.tensor([GOOD_BOX, box]))
    inputs = torch.randn(1, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    return {"inputs": inputs, "data_samples": [sample]}


def detector_runner(tmp_path, *model, third=None, hook=(), **settings):
    """The third of four batches is marked. Sampled checks see only the first."""
    torch.manual_seed(0)
    batches = [batch("a.png"), batch("b.png"), third or batch("marked.png"), batch("d.png")]
    hooks = [] if hook is None else [{"type": "mmext.OpAccuracyHook", **dict(hook)}]
    return make_runner(
        tmp_path, hooks, epochs=1, model=Detector(*model), batches=batches, **settings
    )


def train(runner):
    runner.train()
    return read_records(runner.log_dir, "events", phase="train")


def log_of_negatives(x):
    return (-x.abs() - 1).log()


def root_of_zero(x):
    return (x - x.detach()).sqrt()


def hidden_from_the_loss(x):
    return torch.where(x > 1e9, x * log_of_negatives(x.detach()), x)


def scaled_wrapper(model, scale, **settings):
    """MMEngine's wrapper, which refuses to start without a GPU, on torch's scaler for CPUs."""
    wrapper = OptimWrapper(torch.optim.SGD(model.parameters(), lr=0.01), **settings)
    methods = {name: vars(AmpOptimWrapper)[name] for name in ("backward", "step")}
    wrapper.__class__ = type("Scaled", (OptimWrapper,), methods)
    wrapper.loss_scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    wrapper._scale_update_param = None
    return wrapper


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    ("function", "what", "op", "direction"),
    [
        (log_of_negatives, "The loss", "aten::log", "forward"),
        (lambda x: (x.abs() + 100).exp_() * 0, "The loss", "aten::exp_", "forward"),
        (root_of_zero, "A gradient", "SqrtBackward0", "backward"),
        (hidden_from_the_loss, "A gradient", "aten::log", "forward"),
    ],
)
def test_the_origin_is_named(tmp_path, function, what, op, direction, checkpointed):
    runner = detector_runner(tmp_path, function, checkpointed)
    (event,) = train(runner)
    place = [event[name] for name in ("kind", "iter", "op", "direction", "layer", "images")]
    assert place == ["not_finite", 3, op, direction, "odd", ["marked.png"]]
    assert event["message"].startswith(
        f"{what} is not finite at train iteration 3. {op} {direction} in odd (test_origin.py:"
    )
    assert event["message"] in read_log(runner)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_kernels_nan_is_named_checked_and_survived(tmp_path, direction):
    runner = detector_runner(tmp_path, hook={"on_failure": "fallback"})
    with planted(
        "deform_conv2d", direction, lambda y, args: y * torch.nan if runner.iter > 1 else y
    ):
        nan, mismatch, fallback, dropped = train(runner)
    for event in nan, mismatch, fallback:
        place = event["iter"], event["op"], event["direction"], event["layer"]
        assert place == (3, "deform_conv2d", direction, "first")
    assert mismatch["replay"]
    assert "are dropped" in dropped["message"]
    assert all(value.isfinite().all() for value in runner.model.state_dict().values())


def test_raising_comes_before_clipping_and_the_optimiser(tmp_path):
    wrapper = {"optimizer": {"type": "SGD", "lr": 0.01}, "clip_grad": {"max_norm": 1}}
    hook = {"on_failure": "raise"}
    runner = detector_runner(tmp_path, root_of_zero, hook=hook, optim_wrapper=wrapper)
    with pytest.raises(OpAccuracyError, match=r"iteration 3\. SqrtBackward0 .*marked\.png"):
        runner.train()
    assert all(weight.isfinite().all() for weight in runner.model.parameters())
    assert runner.model.last.weight.grad.isfinite().all()


def test_under_accumulation_the_batch_at_fault_is_named(tmp_path):
    wrapper = {"optimizer": {"type": "SGD", "lr": 0.01}, "accumulative_counts": 4}
    (event,) = train(detector_runner(tmp_path, root_of_zero, optim_wrapper=wrapper))
    assert (event["iter"], event["images"]) == (3, ["marked.png"])


def test_the_replay_draws_the_same_random_numbers(tmp_path):
    drawn = []

    def first_draw_is_fatal(x):
        drawn.append((torch.rand(()).item(), random.random(), np.random.rand()))
        return x / float(drawn[-1] != drawn[0])

    (event,) = train(detector_runner(tmp_path, first_draw_is_fatal))
    assert event["op"] == "aten::div"


def test_a_nan_that_does_not_recur_is_said_to(tmp_path):
    factors = iter([torch.nan, 1.0])
    (event,) = train(detector_runner(tmp_path, lambda x: x * next(factors)))
    assert "did not recur" in event["message"]
    assert (event["op"], event["images"]) == (None, ["marked.png"])


def test_a_nan_from_code_that_torch_cannot_see_is_not_blamed_on_its_reader(tmp_path):
    def spoil(x):
        x = x + 0
        x.detach().numpy()[0, 0] = torch.nan
        return x

    (event,) = train(detector_runner(tmp_path, spoil))
    assert "was the first to read NaN" in event["message"]


def test_a_bad_label_is_named_only_when_it_is_the_cause(tmp_path):
    (event,) = train(detector_runner(tmp_path / "cause", third=batch("c.png", FLAT_BOX)))
    assert "bad label: the box (4, 4, 3, 0, 0.5) in c.png has no area" in event["message"]
    third = batch("marked.png", FLAT_BOX)
    (event,) = train(detector_runner(tmp_path / "bystander", log_of_negatives, third=third))
    assert "label" not in event["message"]


@pytest.mark.parametrize(
    ("training", "tensor", "value", "op"),
    [(True, "weight", 3e38, "fused_batch_norm"), (False, "running_var", -1, "aten::rsqrt_")],
)
def test_a_fused_norm_is_named_with_the_models_own_line(tmp_path, training, tensor, value, op):
    block = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), torch.nn.BatchNorm2d(4))
    getattr(block[1], tensor).data.fill_(value)

    def function(x):
        layers = runner.model.odd.layers.train(training)
        return layers(x.contiguous(memory_format=torch.channels_last))

    runner = detector_runner(tmp_path, function)
    runner.model.odd.layers = block
    convert_all(runner.model.odd)
    (event,) = train(runner)
    assert f"{op} forward in odd.layers.1 (test_origin.py:" in event["message"]


def test_a_replay_adds_nothing_to_a_models_lists(tmp_path):
    def function(x):
        runner.model.history.append(len(x))
        return log_of_negatives(x)

    runner = detector_runner(tmp_path, function)
    runner.model.history = []
    (event,) = train(runner)
    assert (event["op"], runner.model.history) == ("aten::log", [1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_with_a_scripted_part_is_replayed(tmp_path):
    runner = detector_runner(tmp_path, log_of_negatives)
    runner.model.norm = torch.jit.script(runner.model.norm)
    weight = runner.model.norm.weight
    (event,) = train(runner)
    assert event["op"] == "aten::log"
    assert runner.model.norm.weight is weight


def test_a_bad_image_is_named(tmp_path):
    third = batch("c.png")
    third["inputs"][0, 0, 0, 0] = torch.inf
    (event,) = train(detector_runner(tmp_path, third=third))
    assert "images were not finite" in event["message"]


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ([1, 1, 2, 2], [1, 1, 1, 2]),
        (GOOD_BOX, [torch.nan, 4, 3, 2, 0]),
        ([0, 0, 2, 0, 2, 1, 0, 1], [0, 0, 1, 1, 2, 2, 3, 3]),
    ],
)
def test_bad_labels_of_each_box_type(good, bad):
    sample = BaseDataElement(gt_instances=InstanceData(bboxes=torch.tensor([good, bad, good])))
    assert [label.box for label in bad_labels({"data_samples": [sample]})] == [1]


def test_a_scalers_overflow_is_no_failure_and_its_replay_leaves_no_trace(tmp_path):
    def run(name, hook):
        runner = detector_runner(tmp_path / name, lambda x: (x * 1e-30) * 1e30, hook=hook)
        runner.optim_wrapper = scaled_wrapper(runner.model, 2.0**60)
        assert train(runner) == []
        assert runner.optim_wrapper.loss_scaler.get_scale() == 2.0**59
        return runner.model.state_dict()

    watched, alone = run("on", {"on_failure": "raise"}), run("off", None)
    assert all(torch.equal(watched[name], alone[name]) for name in alone)


def test_a_true_nan_is_found_under_a_scaler(tmp_path):
    runner = detector_runner(tmp_path, root_of_zero)
    runner.optim_wrapper = scaled_wrapper(runner.model, 2.0**16)
    (event,) = train(runner)
    assert event["op"] == "SqrtBackward0"


def test_huge_finite_gradients_are_no_alarm():
    finite = [torch.full((8,), 3e38), torch.eye(3).to_sparse(), torch.ones(0)]
    assert _totals(finite).isfinite().all()
    spoilt = [torch.ones(3), torch.tensor([torch.inf, -torch.inf]), torch.tensor([torch.nan, 1])]
    torch.testing.assert_close(
        _totals(spoilt), torch.tensor([1, torch.inf, torch.nan]), equal_nan=True
    )


def test_weights_that_have_exploded_are_named(tmp_path):
    too_fast = {"optimizer": {"type": "SGD", "lr": 1e12}}
    (event,) = train(detector_runner(tmp_path / "fast", optim_wrapper=too_fast))
    assert "from finite input" in event["message"]
    assert "Training has diverged: the largest weight has grown from " in event["message"]
    (event,) = train(detector_runner(tmp_path / "calm", log_of_negatives))
    assert "diverged" not in event["message"]


@pytest.fixture
def one_rank(tmp_path):
    store = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_ddp_does_not_take_a_replay_for_a_step(tmp_path, option, monkeypatch):
    """DDP notes each gradient that is accumulated, even between its steps."""
    monkeypatch.setattr(OverflowJudge, "is_ordinary", lambda *args, **kwargs: False)
    monkeypatch.setattr(Replayer, "is_finite", lambda *args: False)

    def weights(hooks):
        torch.manual_seed(0)
        model = Detector(torch.nn.PReLU())  # Only a marked batch uses this weight.
        names = ["marked.png"] + ["marked.png" if option == "static_graph" else "b.png"] * 3
        wrapper = scaled_wrapper(model, 1e38)
        wrapper.loss_scaler.set_backoff_factor(1e-36)
        runner = make_runner(
            tmp_path / str(len(hooks)),
            hooks,
            epochs=1,
            model=MMDistributedDataParallel(module=model, **{option: True}),
            batches=[batch(name, [4, 4, 1e30, 1e30, 0]) for name in names],
            optim_wrapper=wrapper,
        )
        assert train(runner) == []
        assert wrapper.loss_scaler.get_scale() == pytest.approx(100), "one step overflowed"
        return model.state_dict()

    watched, alone = weights([{"type": "mmext.OpAccuracyHook"}]), weights([])
    torch.testing.assert_close(watched, alone, rtol=0, atol=0)
