"""The saved config says what ran, and other runners and checkpoint hooks keep the behaviour."""

import tracemalloc

import pytest
import torch
from mmengine import hooks, runner
from mmengine.config import Config
from mmengine.registry import RUNNERS
from torch.utils.data import DataLoader

from mmext import apis
from mmext.apis import load_config
from mmext.engine import Runner
from mmext.engine.components import has_whole_model
from mmext.engine.data_loader import as_seekable
from mmext.engine.runner import open_runner
from mmext.utils import UserError
from tests.engine import toy
from tests.engine.test_resuming import BEST, DRIFT, EVERY_ITERATION, pytestmark  # noqa: F401
from tests.engine.toy import scores, train, weights
from tests.hooks.toy import read_log


class OwnRunner(runner.Runner):
    def save_checkpoint(self, out_dir, filename, *args, **kwargs):
        self.saved = [*getattr(self, "saved", []), filename]
        super().save_checkpoint(out_dir, filename, *args, **kwargs)


class OwnSaver(hooks.CheckpointHook):
    def __init__(self, note, **settings):
        super().__init__(**settings)
        self.note = note

    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint["note"] = self.note


class Registering(hooks.Hook):
    def __init__(self, stage):
        self.saver = hooks.CheckpointHook(interval=1, by_epoch=False)
        setattr(self, stage, lambda runner: runner.register_hook(self.saver))


FLEXIBLE = {"runner_type": "FlexibleRunner"}
OWN_RUNNER = {"runner_type": f"{__name__}.OwnRunner"}
OWN_SAVER = {"type": f"{__name__}.OwnSaver", "note": "mine", "interval": 1, "by_epoch": False}


@pytest.fixture(scope="module")
def saved(toy_config, tmp_path_factory):
    """A run that wrote its real config, and that file."""
    folder = tmp_path_factory.mktemp("saved")
    options = {**toy.WORKERS, "randomness.seed": None, "default_hooks.checkpoint": OWN_SAVER}
    return apis.train(toy_config, work_dir=folder, cfg_options=options), folder / "toy.py"


def test_the_saved_config_names_what_ran(saved):
    done, cfg = saved[0], Config.fromfile(saved[1])
    assert cfg.runner_type == "mmext.Runner"
    assert type(done) is Runner
    for key, loop in (("train_cfg", done.train_loop), ("val_cfg", done.val_loop)):
        assert cfg[key].type == f"mmext.{type(loop).__name__}"
    assert cfg.test_cfg.type == "mmext.WholeBatchTestLoop"
    assert cfg.default_hooks.checkpoint == OWN_SAVER
    assert cfg.default_hooks.resume_state.type == "mmext.ResumeStateHook"


def test_the_saved_config_resumes(saved, tmp_path):
    resumed = train(saved[1], tmp_path, resume=saved[1].with_name("iter_4.pth"))
    assert weights(resumed) == weights(saved[0])
    assert torch.load(tmp_path / "iter_9.pth", weights_only=True)["note"] == "mine"


@pytest.mark.parametrize("seeded", [True, False])
def test_the_saved_config_resumes_under_another_script(saved, tmp_path, seeded):
    """As MMDetection's tools/train.py builds it, which does not look for the checkpoint's seed."""
    options = {"resume": True, "load_from": str(saved[1].with_name("iter_4.pth"))}
    options |= {"randomness.seed": saved[0].seed if seeded else None}
    options["experiment_name"] = tmp_path.name
    with toy.quick_runners():
        resumed = RUNNERS.build(load_config(saved[1], work_dir=tmp_path, cfg_options=options))
        resumed.train()
    assert (weights(resumed) == weights(saved[0])) == seeded
    assert (f"lacks randomness.seed={saved[0].seed}" in read_log(resumed)) != seeded


@pytest.mark.parametrize("kind", [FLEXIBLE, OWN_RUNNER], ids=["flexible", "own"])
@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({**EVERY_ITERATION, **toy.WORKERS, "randomness.seed": None}, "iter_4"),
        ({**toy.ENDLESS, "optim_wrapper.accumulative_counts": 2}, "iter_3"),
        ({**toy.PLATEAU, "default_hooks.checkpoint": BEST}, "epoch_2"),
    ],
    ids=["within an epoch", "endless", "saved again as the best"],
)
def test_another_runner_resumes_exactly(toy_config, tmp_path, kind, options, start):
    options = {**kind, **options}
    unbroken = train(toy_config, tmp_path, options)
    resumed = train(toy_config, tmp_path / "b", options, resume=tmp_path / f"{start}.pth")
    assert type(resumed).__name__ == kind["runner_type"].rpartition(".")[2]
    assert weights(resumed) == weights(unbroken)
    assert scores(resumed) == scores(unbroken)
    assert DRIFT not in read_log(resumed)


def test_a_runner_of_ones_own_gets_mmexts_files(toy_config, tmp_path):
    done = train(toy_config, tmp_path, OWN_RUNNER)
    assert isinstance(done, OwnRunner)
    assert done.saved == ["epoch_1.pth", "epoch_2.pth", "epoch_3.pth"]
    checkpoint = torch.load(tmp_path / "epoch_1.pth", weights_only=True)
    assert checkpoint["meta"]["mmext_format"] == 1
    del checkpoint["state_dict"]["layers.0.bias"]
    torch.save(checkpoint, tmp_path / "less.pth")
    with pytest.raises(UserError, match="1 missing"):
        train(toy_config, tmp_path / "b", OWN_RUNNER, resume=tmp_path / "less.pth")


@pytest.mark.parametrize("stage", ["before_run", "before_train"])
def test_a_checkpoint_hook_that_code_registers_resumes_exactly(toy_config, tmp_path, stage):
    custom = [{"type": f"{__name__}.Registering", "stage": stage}]
    options = {"default_hooks.checkpoint": None, "custom_hooks": custom}
    unbroken = train(toy_config, tmp_path, options)
    resumed = train(toy_config, tmp_path / "b", options, resume=tmp_path / "iter_4.pth")
    assert weights(resumed) == weights(unbroken)
    (own,) = (hook.saver for hook in unbroken.hooks if isinstance(hook, Registering))
    assert own.last_ckpt == str(tmp_path / "iter_9.pth")


def test_a_checkpoint_is_not_built_in_memory(toy_config, tmp_path):
    done = train(toy_config, tmp_path, {"train_cfg.max_epochs": 1})
    done.model.register_buffer("large", torch.zeros(32 << 20, dtype=torch.uint8))
    tracemalloc.start()
    try:
        with toy.quick_runners():
            done.save_checkpoint(str(tmp_path), "large.pth")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "large.pth").stat().st_size / 4


def test_resuming_needs_no_checkpoint_hook(toy_config, tmp_path):
    unbroken = train(toy_config, tmp_path)
    options = {"default_hooks.checkpoint": None}
    resumed = train(toy_config, tmp_path / "b", options, resume=tmp_path / "epoch_1.pth")
    assert weights(resumed) == weights(unbroken)
    assert not list((tmp_path / "b").glob("*.pth"))


@pytest.mark.parametrize(
    ("strategy", "whole"), [("DDPStrategy", True), ("FSDPStrategy", False), ("Unknown", False)]
)
def test_a_sharded_model_keeps_mmengines_loops(strategy, whole):
    assert has_whole_model(Config({**FLEXIBLE, "strategy": {"type": strategy}})) == whole


def test_a_run_leaves_mmengines_runner_and_hook_alone(toy_config, tmp_path):
    def attributes():
        return [dict(vars(one)) for one in (runner.Runner, hooks.CheckpointHook)] + [
            getattr(runner.runner, name) for name in ("save_checkpoint", "_load_checkpoint")
        ]

    before = attributes()
    with toy.quick_runners(), open_runner(load_config(toy_config, work_dir=tmp_path)):
        assert attributes() == before


def test_a_loader_keeps_its_class_and_its_samplers():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    loader = as_seekable(Doubling(range(5), batch_size=2))
    with loader.sampling([[4, 1]]):
        assert ([batch.tolist() for batch in loader], len(loader)) == ([[8, 2]], 1)
        assert len(loader.batch_sampler) == 3
    assert [batch.tolist() for batch in loader] == [[0, 2], [4, 6], [8]]
