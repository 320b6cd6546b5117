import pytest
import torch
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper

from mmext.engine.amp import adapt_amp_to_cpu
from mmext.utils import UserError

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="adapts CPU-only machines")


def config(**settings):
    return Config({"optim_wrapper": {"optimizer": {"type": "SGD", "lr": 0.1}, **settings}})


def test_amp_means_bfloat16():
    cfg = config(type="AmpOptimWrapper", loss_scale="dynamic")
    adapt_amp_to_cpu(cfg)
    adapt_amp_to_cpu(cfg)
    model = torch.nn.Linear(2, 2)
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    with wrapper.optim_context(model):
        output = model(torch.ones(2))
    assert output.dtype == torch.bfloat16

    before = model.weight.detach().clone()
    wrapper.update_params(output.sum())
    torch.testing.assert_close(model.weight, before - 0.1)


def test_float16_is_refused():
    with pytest.raises(UserError, match="on a CPU is bfloat16"):
        adapt_amp_to_cpu(config(type="AmpOptimWrapper", dtype="float16"))


def test_other_wrappers_are_left_alone():
    cfg = config(type="OptimWrapper")
    adapt_amp_to_cpu(cfg)
    assert cfg.optim_wrapper.type == "OptimWrapper"
