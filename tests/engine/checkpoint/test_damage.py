"""Checkpoints that are damaged or have diverged, under either kind of runner."""

import io
import math
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from mmengine._strategy import SingleDeviceStrategy

from mmext import apis
from mmext.engine import load_weights
from mmext.engine.checkpoint import fit
from mmext.engine.checkpoint.fallback import read_latest_sound
from mmext.engine.checkpoint.files import load_checkpoint, weights_only_loading
from mmext.utils import UserError
from mmext.utils.state_dicts import non_finite_tensors
from tests.engine import toy
from tests.hooks.toy import read_log

FLEXIBLE = {"runner_type": "FlexibleRunner"}
either_runner = pytest.mark.parametrize("kind", [{}, FLEXIBLE], ids=["plain", "flexible"])


def zero_a_tensor(path):
    tensor = load_checkpoint(str(path))["state_dict"]["layers.0.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(tensor, bytes(len(tensor))))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def diverge(path):
    checkpoint = load_checkpoint(str(path))
    checkpoint["state_dict"]["layers.4.bias"].fill_(math.nan)
    torch.save(checkpoint, path)


@pytest.fixture(scope="module")
def finished(toy_config, tmp_path_factory):
    return toy.train(toy_config, tmp_path_factory.mktemp("finished"))


@pytest.fixture
def work(finished, tmp_path):
    return Path(shutil.copytree(finished.work_dir, tmp_path / "work"))


def test_zeros_inside_a_tensor_are_found(work):
    zero_a_tensor(path := work / "epoch_3.pth")
    with pytest.raises(UserError, match=r"is damaged: \S+/data/\d+ in .* its checksum"):
        load_weights(toy.Net(), path)
    # MMEngine's loaders for object stores hand torch a buffer.
    with pytest.raises(UserError, match="is damaged"), weights_only_loading("s3://a.pth"):
        torch.load(io.BytesIO(path.read_bytes()))


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="new in 2.6")
def test_an_archive_without_checksums_opens(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"a": torch.ones(3)}, tmp_path / "a.pth")
    finally:
        torch.serialization.set_crc32_options(True)
    assert load_checkpoint(str(tmp_path / "a.pth"))["a"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("damage", "words", "kind", "named"),
    [
        (zero_a_tensor, "its checksum", {}, False),
        (cut_short, "Cannot read", {}, True),
        (diverge, "has NaN in layers.4.bias", {}, False),
        (zero_a_tensor, "its checksum", FLEXIBLE, False),
        (zero_a_tensor, "its checksum", FLEXIBLE, True),
    ],
)
def test_resuming_falls_back(toy_config, finished, work, damage, words, kind, named):
    damage(work / "epoch_3.pth")
    folder, resume = (work.with_name("other"), work) if named else (work, True)
    resumed = toy.train(toy_config, folder, kind, resume=resume)
    log = read_log(resumed)
    assert log.count(words) == 1
    assert f"Falling back to the earlier {work / 'epoch_2.pth'}" in log
    assert toy.weights(resumed) == toy.weights(finished)


def test_a_named_file_or_the_only_one_has_no_fallback(toy_config, work):
    cut_short(work / "epoch_3.pth")
    with pytest.raises(UserError, match=r"Cannot read the checkpoint \S+epoch_3"):
        toy.train(toy_config, work, resume=work / "epoch_3.pth")
    cut_short(work / "epoch_2.pth")
    (work / "epoch_1.pth").unlink()
    with pytest.raises(UserError, match=r"epoch_3.* no earlier one that can be read"):
        toy.train(toy_config, work, resume=True)


@either_runner
def test_a_diverged_checkpoint_is_tested_with_a_warning(toy_config, work, tmp_path, kind):
    diverge(work / "epoch_3.pth")
    options = {**kind, "experiment_name": tmp_path.name}
    with toy.quick_runners():
        metrics = apis.test(toy_config, work, work_dir=tmp_path / "test", cfg_options=options)
    assert math.isnan(metrics["toy/score"])
    [log] = (tmp_path / "test").glob("*/*.log")
    assert "NaN or infinite values in 1 tensor(s): layers.4.bias." in log.read_text()


def test_an_infinity_by_design_is_no_fault(monkeypatch):
    model = torch.nn.Linear(1, 1)
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    model.bias.data.fill_(-math.inf)
    monkeypatch.setattr(fit, "print_log", pytest.fail)
    fit.load_into_model(model, model.state_dict(), fine_tuning=False, require_finite=True)


@pytest.mark.parametrize(
    ("name", "value", "refused"),
    [("running_var", math.inf, False), ("running_var", math.nan, True), ("bias", math.inf, True)],
)
def test_only_an_infinite_statistic_still_detects(monkeypatch, name, value, refused):
    """Training lets a pretrained layer keep one."""
    model, said = torch.nn.BatchNorm1d(1), []
    state = {**model.state_dict(), name: torch.tensor([value])}
    monkeypatch.setattr(fit, "print_log", lambda text, *_: said.append(text))
    with pytest.raises(UserError, match=name) if refused else nullcontext():
        fit.load_into_model(model, state, fine_tuning=False, require_finite=True)
    assert [name in text for text in said] == ([] if refused else [True])


def test_resuming_does_not_go_back_from_an_infinity(work):
    checkpoint = load_checkpoint(str(latest := work / "epoch_3.pth"))
    checkpoint["state_dict"]["range"] = torch.tensor([0, math.inf])
    torch.save(checkpoint, latest)
    assert read_latest_sound(str(latest))[0] == str(latest)


def test_which_tensors_are_not_finite():
    tensors = {
        "nan": torch.tensor([1, math.nan], dtype=torch.bfloat16),
        "infinite": torch.tensor(-math.inf),
        "eight bits": torch.tensor([math.nan]).to(torch.float8_e4m3fn),
        "large": torch.full([9], 3e38),
        "count": torch.tensor(3),
        "sparse": torch.eye(2).to_sparse(),
        "extra state": {"a": 1},
    }
    assert non_finite_tensors(tensors) == ["nan", "infinite", "eight bits"]


def test_a_missing_package_is_not_called_damage(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(UserError, match=r"needs a package .*torchvision") as caught:
        load_checkpoint("torchvision://resnet50")
    assert "damaged" not in str(caught.value)


def test_a_published_checkpoint_with_its_logs_opens(toy_config, tmp_path):
    hook = {"type": "CheckpointHook", "published_keys": ["meta", "state_dict", "message_hub"]}
    options = {"default_hooks.checkpoint": {**hook, "interval": 1}, "train_cfg.max_epochs": 1}
    toy.train(toy_config, tmp_path, options)
    [published] = tmp_path.glob("epoch_1-*.pth")
    assert list(torch.load(published, weights_only=True)) == hook["published_keys"]
    # As MMEngine's own hook publishes it, and as mmext's once did.
    torch.save(load_checkpoint(str(published)), tmp_path / "earlier.pth")
    for path in published, tmp_path / "earlier.pth":
        logs = load_weights(toy.Net(), path)["message_hub"]["log_scalars"]
        assert len(logs["train/loss"].data[0]) == 3


@pytest.mark.parametrize("how", ["test", "resume"])
def test_flexible_runner_refuses_a_checkpoint_that_does_not_fit(toy_config, work, tmp_path, how):
    checkpoint = load_checkpoint(str(work / "epoch_1.pth"))
    del checkpoint["state_dict"]["layers.0.bias"]
    torch.save(checkpoint, less := tmp_path / "less.pth")
    options = {**FLEXIBLE, "experiment_name": tmp_path.name}
    command, arguments = (apis.test, "checkpoint") if how == "test" else (apis.train, "resume")
    with pytest.raises(UserError, match=r"1 missing \(layers.0.bias\)"), toy.quick_runners():
        command(toy_config, work_dir=tmp_path / "b", cfg_options=options, **{arguments: less})
    toy.train(toy_config, tmp_path / "tuned", {**FLEXIBLE, "load_from": str(less)})


class Sharded(SingleDeviceStrategy):
    """Reads a folder, as DeepSpeed's strategy does."""

    def load_checkpoint(self, filename, **options):
        return super().load_checkpoint(str(Path(filename, "rank_0.pt")), **options)


def test_a_strategy_may_read_a_checkpoint_that_is_a_folder(toy_config, finished, work, tmp_path):
    (shards := tmp_path / "sharded" / "epoch_2.pth").mkdir(parents=True)
    shutil.copy(work / "epoch_3.pth", shards / "rank_0.pt")
    options = {**FLEXIBLE, "strategy": {"type": f"{__name__}.Sharded"}}
    for resume in shards, True:
        resumed = toy.train(toy_config, shards.parent, options, resume=resume)
        assert toy.weights(resumed) == toy.weights(finished)
    with toy.quick_runners():
        options["experiment_name"] = tmp_path.name
        metrics = apis.test(toy_config, shards, work_dir=tmp_path / "test", cfg_options=options)
    assert metrics["toy/score"] == toy.scores(finished)[-1]
