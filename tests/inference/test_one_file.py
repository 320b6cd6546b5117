"""A work folder, a checkpoint, a safetensors file or a name on the Hub is a whole model."""

import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from mmext import apis
from mmext.apis import Detector
from mmext.cli.main import main
from mmext.engine.checkpoint.files import load_checkpoint
from mmext.utils import UserError
from tests.support.released import CHECKPOINT, IMAGE, IMAGES, copy_release

THRESHOLDS = {"ship": 0.05, "truck": 1.0}


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(copy_release(tmp_path_factory.mktemp("one_file")))
        yield Path.cwd()


@pytest.fixture(scope="module")
def expected(folder):
    found = Detector("config.py", CHECKPOINT)(IMAGE)
    assert len(found) > 2
    return found


@pytest.fixture(scope="module")
def weights(folder):
    options = {"test_dataloader.dataset.data_root": str(folder / "data/scenes")}
    return apis.export("run", out="model.safetensors", cfg_options=options).path


@pytest.mark.parametrize(
    "model", [["run"], [CHECKPOINT], ["model.safetensors"], ["config.py", "model.safetensors"]]
)
def test_each_form_finds_the_same(model, weights, expected):
    found = Detector(*model)(IMAGE)
    np.testing.assert_array_equal(found.boxes, expected.boxes)
    assert found.classes == expected.classes


def test_a_name_on_the_hub(weights, expected, monkeypatch):
    asked = []

    def download(repo, file, revision):
        asked.append((repo, file, revision))
        return str(weights if file == weights.name else CHECKPOINT)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for name in "hf://me/net", "hf://me/net@v2/old/last.pth":
        np.testing.assert_array_equal(Detector(name)(IMAGE).boxes, expected.boxes)
    assert asked == [("me/net", "model.safetensors", None), ("me/net", "old/last.pth", "v2")]


def test_the_file_has_the_weights_and_nothing_of_the_run_or_the_machine(weights, folder):
    trained = load_checkpoint(CHECKPOINT)["state_dict"]
    torch.testing.assert_close(load_file(weights), dict(trained), rtol=0, atol=0)
    with safe_open(weights, "pt") as file:
        text = file.metadata()["mmext"]
    assert json.loads(text)["format_version"] == 1
    assert [word for word in (str(folder), "optim", "init_cfg", "work_dir") if word in text] == []
    assert load_checkpoint(str(weights))["state_dict"]._metadata["backbone.bn1"] == {"version": 2}


def test_stored_thresholds_are_the_default(expected, capsys):
    assert (
        main(["export", "run", "--out", "a.safetensors", "--score-thr", "ship=0.05,truck=1"]) == 0
    )
    assert "ship, truck, container" in capsys.readouterr().out
    apis.export("a.safetensors", out="b.safetensors")
    for model in ["b.safetensors"], ["config.py", "b.safetensors"]:
        assert Detector(*model).score_thr == THRESHOLDS
    changed = Detector("a.safetensors", score_thr={"ship": 0.5})
    assert changed.score_thr == THRESHOLDS | {"ship": 0.5}
    assert len(Detector("a.safetensors", score_thr=0.3)(IMAGE)) == len(expected)
    assert main(["detect", "a.safetensors", IMAGE, "--out", "found"]) == 0
    assert json.loads(Path("found/detections.json").read_text())["score_thr"] == THRESHOLDS
    with pytest.raises(UserError, match="names 'car'"):
        apis.export("run", out="c.safetensors", score_thr={"car": 0.5})


def test_detect_tells_a_model_from_a_config(expected):
    other = IMAGE.replace("0.png", "1.png")
    for words, count in (
        ([CHECKPOINT, IMAGE, other], 2),
        (["config.py", "--whole", "run", IMAGE], 1),
    ):
        assert main(["detect", *words, "--out", f"found_{count}"]) == 0
        assert (
            len(json.loads(Path(f"found_{count}/detections.json").read_text())["images"]) == count
        )
    assert len(apis.detect("run", IMAGES, progress=False).images) == 4


def test_a_model_of_another_scope_is_scored():
    pytest.importorskip("mmrotate")
    saved = load_checkpoint(CHECKPOINT)
    text = re.sub(r"\btype='(?!mm\w+\.)", "type='mmdet.", saved["meta"]["cfg"])
    text = re.sub(r"mmdet\.(nms_rotated|BN|GN|DefaultSampler)", r"\1", text)
    meta = {**saved["meta"], "cfg": f"{text}\ndefault_scope = 'mmrotate'"}
    torch.save({"state_dict": saved["state_dict"], "meta": meta}, "rotate.pth")
    assert apis.test("rotate.pth", errors=False)["dota/mAP"] == pytest.approx(0.875, abs=1e-3)


def test_a_model_is_scored_on_its_own_test_set(weights):
    before = sorted(Path("run").iterdir())
    metrics = apis.test("run", errors=False, show_dir="pictures")
    assert metrics["dota/mAP"] == pytest.approx(0.875, abs=1e-3)
    assert sorted(Path("run").iterdir()) == before
    assert len(list(Path("work_dirs/run").glob("*/pictures/*"))) == 4
    key = "test_dataloader.dataset.data_root"
    with pytest.raises(UserError, match=f"--cfg-options {key}=PATH"):
        apis.test(weights)
    assert apis.test(weights, errors=False, cfg_options={key: "data/scenes"}) == metrics


def test_training_starts_from_the_file(weights):
    options = {"load_from": str(weights), "train_cfg.max_iters": 1, "custom_hooks": []}
    runner = apis.train("config.py", work_dir="tuned", cfg_options=options)
    assert runner.message_hub.get_scalar("val/dota/mAP").current() > 0.5
    with pytest.raises(UserError, match="no training state"):
        load_checkpoint(str(weights), resuming=True)


def test_a_model_with_code_of_its_own_exports_and_needs_its_config(expected):
    Path("own.py").write_text("_base_ = 'config.py'\ncustom_imports = dict(imports=['json'])")
    (note,) = apis.export("own.py", "run", "own.safetensors").notes
    assert "custom_imports" in note
    with pytest.raises(UserError, match=r"custom_imports.*Detector\(CONFIG, CHECKPOINT\)"):
        Detector("own.safetensors")
    assert len(Detector("own.py", "own.safetensors")(IMAGE)) == len(expected)


def test_wrong_files_are_named(weights):
    tensors = load_file(weights)
    save_file(tensors, "bare.safetensors")
    save_file(tensors, "new.safetensors", {"mmext": '{"format_version": 2}'})
    save_file(tensors, "odd.safetensors", {"mmext": "[]"})
    Path("cut.safetensors").write_bytes(weights.read_bytes()[:-9])
    shutil.copy(weights, "model.pt2")
    for name, message in {
        "bare.safetensors": "holds no config",
        "new.safetensors": "format 2.*Upgrade",
        "odd.safetensors": "metadata .* is damaged",
        "cut.safetensors": "cut short",
        "model.pt2": "can run code",
        "config.py": "is a config",
        "absent": "no model at absent",
        "hf://net": "not of the form",
        "scheme://net.onnx": "only from hf://",
    }.items():
        with pytest.raises(UserError, match=message):
            Detector(name)
    for pair in (CHECKPOINT, "config.py"), ("run", "out.onnx"):
        with pytest.raises(UserError, match="cannot follow it"):
            apis.export(*pair)
    with pytest.raises(UserError, match="--runtime is for an ONNX file"):
        Detector("run", runtime="openvino")
    for options in {"size": 64}, {"nms": True}, {"int8": True}:
        with pytest.raises(UserError, match=f"--{next(iter(options))}"):
            apis.export("run", out="other.safetensors", **options)


def test_a_file_cannot_have_another_read_and_its_faults_are_named(weights):
    with safe_open(weights, "pt") as file:
        metadata = json.loads(file.metadata()["mmext"])
    Path("marker.json").write_text('{"version": 1, "all": {"best_score_thr": 1}, "classes": []}')
    newer = metadata["config"].replace("'depth'", "'of_a_newer_release': 1, 'depth'")
    for change, message in [
        ({"score_thr": "marker.json"}, "score_thr in changed.safetensors is no number"),
        ({"classes": "ship"}, "damaged.*classes"),
        ({"module_versions": []}, "damaged.*module_versions"),
        ({"config": newer}, "of_a_newer_release.*upgrade"),
    ]:
        text = json.dumps(metadata | change)
        save_file(load_file(weights), "changed.safetensors", {"mmext": text})
        with pytest.raises(UserError, match=message):
            Detector("changed.safetensors")


def test_a_folder_cannot_have_a_checkpoint_fetched(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("fetched"))
    Path("pointing").mkdir()
    Path("pointing/last_checkpoint").write_text("hf://me/net")
    for command in Detector, apis.test, apis.export:
        with pytest.raises(UserError, match="If you trust that address"):
            command("pointing")
