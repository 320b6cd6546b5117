"""Sound models that use torch's rarer features train under the hooks as they do alone."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.hooks.op_profiler.test_layers import Net
from tests.hooks.toy import make_runner, read_records

HOOKS = [
    {"type": "mmext.OpProfilerHook", "torch_interval": 0, "report": False},
    {"type": "mmext.OpAccuracyHook", "report": False},
]


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv2d(4, 4, 1)])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Unusual(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.teacher = way, None
        self.inner = torch.jit.script(Chain()) if way == "scripted" else Chain()

    def forward(self, x):
        return getattr(self, self.way)(x) if self.training else x

    def scripted(self, x):
        return self.inner(x)

    def second_derivative(self, x):
        return torch.autograd.grad(self.inner(x).tanh().sum(), x, create_graph=True)[0]

    def checkpointed_function(self, x):
        return checkpoint(lambda x: F.layer_norm(x, [8]).softmax(-1), x, use_reentrant=False)

    def mapped(self, x):
        return torch.vmap(self.inner)(x)

    def functional_gradient(self, x):
        slope = torch.func.grad(lambda x: self.inner(x).sin().sum())
        return torch.func.grad(lambda x: slope(x).square().sum())(x)

    def copied_in_a_step(self, x):
        if self.teacher is None:
            self.teacher = copy.deepcopy(self.inner).requires_grad_(False)
        return self.inner(x) + self.teacher(x)


@pytest.mark.parametrize("way", [name for name in vars(Unusual) if name[0] != "_"][1:])
def test_it_raises_no_alarm_and_keeps_its_weights(tmp_path, way):
    def trained(hooks):
        torch.manual_seed(0)
        runner = make_runner(
            tmp_path / str(len(hooks)),
            hooks,
            model=Net(Unusual(way)),
            train_cfg={"by_epoch": False, "max_iters": 3, "val_interval": 10**6},
            default_hooks={"logger": None, "checkpoint": None},
            batches=[{"inputs": torch.linspace(-1, 1, 256).view(2, 2, 8, 8)}] * 3,
        )
        runner.train()
        return runner

    watched, alone = trained(HOOKS), trained([])
    assert {event["kind"] for event in read_records(watched.log_dir, "events")} <= {"no_operator"}
    torch.testing.assert_close(watched.model.state_dict(), alone.model.state_dict(), rtol=0, atol=0)
    # What is kept after the unusual layer is still counted.
    assert read_records(watched.log_dir, "layer_profile", layer="neck.2")[0]["saved_bytes"]
