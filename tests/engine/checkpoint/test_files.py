import os
import sys
import tarfile
import zipfile
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread
from types import ModuleType

import addict
import numpy as np
import pytest
import torch
from mmengine.config import Config, ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader
from mmengine.runner import checkpoint as checkpoint_module
from mmengine.runner import load_checkpoint as mmengine_load_checkpoint
from mmengine.runner import runner as runner_module

from mmext.engine import safe_checkpoints
from mmext.engine.checkpoint.files import FORMAT_VERSION, load_checkpoint, save_checkpoint
from mmext.engine.checkpoint.fit import load_weights
from mmext.engine.checkpoint.saved_config import saved_model_config
from mmext.utils import UserError


def training_state():
    return {
        "meta": {"iter": 3, "epoch": 1, "dataset_meta": {"classes": ("car", "ship")}},
        "state_dict": torch.nn.BatchNorm1d(2).state_dict(),
        "message_hub": {
            "log_scalars": {"train/loss": HistoryBuffer([0.5, 0.1], [1, 1])},
            "runtime_info": {"best_score": np.float32(0.25)},
        },
        "param_schedulers": [{"milestones": Counter([8, 11])}],
    }


class Calls:
    """Pickles as a call."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def test_a_saved_checkpoint_needs_no_allowed_classes(tmp_path):
    state = training_state()
    state["meta"]["options"] = ConfigDict(inner=dict(size=3))
    save_checkpoint(state, str(tmp_path / "a.pth"))

    stored = torch.load(tmp_path / "a.pth", weights_only=True)
    assert stored["meta"]["mmext_format"] == FORMAT_VERSION
    assert stored["meta"]["options"] == {"inner": {"size": 3}}
    assert stored["state_dict"]._metadata == state["state_dict"]._metadata
    assert isinstance(state["message_hub"]["log_scalars"]["train/loss"], HistoryBuffer)
    assert os.listdir(tmp_path) == ["a.pth"]


@pytest.mark.parametrize("save", [save_checkpoint, torch.save], ids=["mmext", "mmengine"])
def test_training_state_comes_back(tmp_path, save):
    path = str(tmp_path / "a.pth")
    save(training_state(), path)

    loaded = load_checkpoint(path, resuming=True)
    history = loaded["message_hub"]["log_scalars"]["train/loss"]
    history.update(0.3)
    assert history.data[0].tolist() == [0.5, 0.1, 0.3]
    assert history.statistics("max") == 0.5
    assert loaded["message_hub"]["runtime_info"]["best_score"] == 0.25
    assert loaded["param_schedulers"][0]["milestones"][5] == 0


def test_built_in_values_come_back_on_every_torch(tmp_path):
    meta = {"seen": {1, 2}, "digest": b"\xff", "buffer": bytearray(b"a"), "root": 1j}
    save_checkpoint({"meta": meta}, str(tmp_path / "a.pth"))
    assert load_checkpoint(str(tmp_path / "a.pth"))["meta"].items() >= meta.items()


def test_archives_that_get_round_weights_only_are_not_opened(tmp_path, monkeypatch):
    """Before 2.6, torch hands TorchScript and tar files to readers that can run code."""
    opened = []
    monkeypatch.setattr(torch.jit, "load", lambda *_, **__: opened.append("zip"), raising=False)
    monkeypatch.setattr(tarfile.TarFile, "extract", lambda *_, **__: opened.append("tar"))
    with zipfile.ZipFile(tmp_path / "script.pth", "w") as archive:
        archive.writestr("script/version", "3")
        archive.writestr("script/constants.pkl", "")
        archive.writestr("script/data.pkl", b"\x80\x02c__torch__\nModel\n.")
    with tarfile.open(tmp_path / "tar.pth", "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    for name in ("script.pth", "tar.pth"):
        with pytest.raises(UserError, match=name):
            load_checkpoint(str(tmp_path / name))
    assert not opened


def test_a_failed_save_keeps_the_earlier_file(tmp_path):
    path = str(tmp_path / "a.pth")
    save_checkpoint(training_state(), path)
    with pytest.raises(Exception, match="lambda"):
        save_checkpoint({"meta": {"cannot be pickled": lambda: None}}, path)
    assert load_checkpoint(path)["meta"]["iter"] == 3
    assert os.listdir(tmp_path) == ["a.pth"]


def test_code_in_a_checkpoint_does_not_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    marker = tmp_path / "ran"
    torch.save({"meta": Calls(os.mkdir, str(marker))}, tmp_path / "a.pth")
    with pytest.raises(UserError, match=r"Python object \(\w+\.mkdir\)"):
        load_checkpoint(str(tmp_path / "a.pth"))
    assert not marker.exists()
    assert os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] == "1"


@pytest.mark.parametrize(
    "load",
    [
        partial(mmengine_load_checkpoint, torch.nn.Linear(1, 1)),
        lambda address: CheckpointLoader.load_checkpoint(address),  # As Swin and PVT call it.
    ],
    ids=["load_checkpoint", "CheckpointLoader"],
)
def test_mmengines_own_loader_runs_no_code_from_an_address(tmp_path, monkeypatch, load):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    marker = tmp_path / "ran"
    torch.save({"meta": Calls(os.mkdir, str(marker))}, tmp_path / "a.pth")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.handle_request, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/a.pth"
        with safe_checkpoints(), pytest.raises(UserError, match="Python object"):
            load(address)
    assert not marker.exists()


def test_mmengines_configs_come_back_as_plain_values(tmp_path):
    values = {"model": {"type": "A", "heads": [{"keys": [1, 2]}]}}
    meta = {"cfg": Config(values), "part": ConfigDict(values), "names": np.array(["car", "ship"])}
    torch.save({"meta": meta}, tmp_path / "a.pth")
    loaded = load_checkpoint(str(tmp_path / "a.pth"))
    assert loaded["meta"].pop("names").tolist() == ["car", "ship"]
    assert loaded["meta"] == {"cfg": values, "part": values}
    assert saved_model_config(loaded) == values["model"]
    save_checkpoint(loaded, str(tmp_path / "b.pth"))
    assert torch.load(tmp_path / "b.pth", weights_only=True)["meta"]["cfg"] == values


def test_a_config_of_mmcv_1_loads_without_that_package(tmp_path, monkeypatch):
    old = ModuleType("mmcv.utils.config")
    old.ConfigDict = type("ConfigDict", (addict.Dict,), {"__module__": old.__name__})
    values = {"type": "SGD", "inner": {"lr": 0.1}, "empty": {}}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, old.__name__, old)
        state = {"meta": {"optimizer": old.ConfigDict(values)}}
        torch.save(state, tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    assert load_checkpoint(str(tmp_path / "a.pth"))["meta"]["optimizer"] == values


@pytest.mark.parametrize(
    ("text", "model"),
    [
        ("model = dict(a=[dict(b=(1, -2.0))], c=None)", {"a": [{"b": [1, -2.0]}], "c": None}),
        ("exit(1)\nmodel = dict(a=exit(1))", {"a": "exit(1)"}),
        ("model = dict(", None),
        ("model = exit(1)", None),
        (None, None),
    ],
)
def test_the_saved_config_is_read_and_not_run(text, model):
    assert saved_model_config({"meta": {"cfg": text}}) == model


def test_getattr_reaches_only_the_history_statistics(tmp_path):
    torch.save({"meta": Calls(getattr, HistoryBuffer, "__init__")}, tmp_path / "a.pth")
    with pytest.raises(UserError, match=r"Python object \(getattr\)"):
        load_checkpoint(str(tmp_path / "a.pth"))


def test_the_laxer_reader_of_onedls_fork_is_not_used(tmp_path, monkeypatch):
    def lax(file, map_location=None):
        return {"read by": "the fork"}

    def load_from_local(filename, map_location):
        return checkpoint_module._safe_torch_load(filename, map_location=map_location)

    monkeypatch.setattr(checkpoint_module, "_safe_torch_load", lax, raising=False)
    monkeypatch.setitem(CheckpointLoader._schemes, "", load_from_local)
    torch.save({"read by": "torch"}, tmp_path / "a.pth")
    assert load_checkpoint(str(tmp_path / "a.pth")) == {"read by": "torch"}
    assert checkpoint_module._safe_torch_load is lax


def test_config_text_that_resuming_would_run_is_dropped(tmp_path):
    state = training_state()
    state["meta"]["config"] = "gpu_ids = [0]"
    torch.save(state, tmp_path / "a.pth")
    assert "config" not in load_checkpoint(str(tmp_path / "a.pth"))["meta"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1, 2], "holds a list, not a checkpoint"),
        ({"meta": {"mmext_format": FORMAT_VERSION + 1}}, "Upgrade mmext"),
        ({"state_dict": {}}, "no training state"),
    ],
)
def test_the_wrong_contents_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "a.pth")
    with pytest.raises(UserError, match=message):
        load_checkpoint(str(tmp_path / "a.pth"), resuming=True)


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b"<html>"])
def test_a_damaged_file_gets_a_message(tmp_path, damage):
    path = Path(tmp_path, "a.pth")
    save_checkpoint(training_state(), str(path))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match="Cannot read the checkpoint"):
        load_checkpoint(str(path))


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_the_filters_that_redet_drops_in_training_are_not_missed(tmp_path):
    e2cnn = pytest.importorskip("e2cnn")
    fields = e2cnn.nn.FieldType(space := e2cnn.gspaces.Rot2dOnR2(2), [space.regular_repr])

    def build():
        return torch.nn.Sequential(e2cnn.nn.R2Conv(fields, fields, 1))

    trained, fresh = build().train(), build()
    torch.nn.init.normal_(trained[0].bias)
    torch.save({"state_dict": trained.state_dict()}, tmp_path / "a.pth")
    load_weights(fresh, tmp_path / "a.pth")
    torch.testing.assert_close(fresh.eval().state_dict(), trained.eval().state_dict())
    # Out of training, a layer would go on with the filter of its old weights.
    with pytest.raises(UserError, match=r"2 missing \(0\.expanded_bias, 0\.filter\)"):
        load_weights(build().eval(), tmp_path / "a.pth")


def test_the_patch_nests_and_is_undone():
    def state():
        allowed = set(torch.serialization.get_safe_globals())
        return runner_module.save_checkpoint, runner_module._load_checkpoint, allowed

    before = state()
    with safe_checkpoints():
        outer = state()
        with safe_checkpoints():
            assert runner_module.save_checkpoint is save_checkpoint
        assert state() == outer
    assert state() == before


def test_a_class_that_the_user_allows_during_a_run_stays_allowed():
    with safe_checkpoints():
        torch.serialization.add_safe_globals([Calls])
    assert Calls in torch.serialization.get_safe_globals()
    kept = [item for item in torch.serialization.get_safe_globals() if item is not Calls]
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(kept)
