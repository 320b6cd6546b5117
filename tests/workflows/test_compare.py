"""``mmext compare``: planted faults are named with their layer, and sound set-ups pass."""

import pytest
import torch

from mmext import apis
from mmext.cli.main import main
from mmext.datasets import generate_scenes
from mmext.models.layers.cpu.conv2d import FastConv2d
from mmext.ops.runtime.observers import observing
from tests.device import standin
from tests.device.processes import in_own_process
from tests.ecosystem.data import fit_to_data, write_data
from tests.ecosystem.families import BY_NAME
from tests.workflows.toy_detector import Toy, write_config

RCNN = """
_base_ = {base!r}
model = dict(
    backbone=dict(type="mmext.ResNet", base_channels=8, norm_eval=True),
    neck=dict(in_channels=[16, 32]),
)
train_dataloader = dict(batch_size=2, dataset=dict(data_root={data!r}))
"""
CHEAP_COMPILER = "compile = dict(backend='aot_eager')"


@pytest.fixture(scope="module")
def rcnn_config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    generate_scenes(folder / "train", 2, seed=0, size=96)
    base = str(apis.find_config("oriented_rcnn/oriented_rcnn_tiny_scenes.py"))
    (folder / "rcnn.py").write_text(RCNN.format(base=base, data=str(folder)))
    return folder / "rcnn.py"


def changed(config, folder, lines):
    (folder / "other.py").write_text(f"_base_ = {str(config)!r}\n{lines}")
    return folder / "other.py"


@pytest.mark.parametrize("against", ["amp", "float64", "itself"])
@pytest.mark.parametrize("name", ["tiny_config", "rcnn_config"])
def test_sound_detectors_pass(name, against, request):
    config = request.getfixturevalue(name)
    result = apis.compare(config, against=config if against == "itself" else against, batches=1)
    assert result.passed, result
    conv = result.layers["neck.fpn_convs.0.conv"]
    low, high = {"amp": (1e-3, 1e-2), "float64": (1e-8, 1e-5), "itself": (0, 0)}[against]
    assert low <= conv.output <= high
    assert low <= conv.gradient <= high
    assert any(choice.total for choice in result.choices.values())
    if (name, against) == ("rcnn_config", "amp"):
        assert result.choices["rpn_head.proposals"].changed
        assert "Rounding tipped choices of rpn_head.proposals" in str(result)


def test_a_stock_detector_passes(tmp_path):
    write_data(tmp_path)
    cfg = apis.load_config(BY_NAME["mmdet/retinanet"].path)
    fit_to_data(cfg, BY_NAME["mmdet/retinanet"])
    cfg.model.backbone.update(depth=18, stem_channels=8, base_channels=8)
    cfg.model.neck.update(in_channels=[8, 16, 32, 64], out_channels=8)
    cfg.model.bbox_head.update(in_channels=8, feat_channels=8, stacked_convs=1)
    cfg.train_dataloader.dataset.data_root = str(tmp_path / "data/coco")
    stock = tmp_path / "stock.py"
    stock.write_text(f"model = {cfg.to_dict()['model']}\ndefault_scope = 'mmdet'\n")
    options = {"train_dataloader": cfg.train_dataloader}
    result = apis.compare(stock, against="float64", batches=1, cfg_options=options)
    assert result.passed, result
    assert result.choices["bbox_head.assigner"].total
    assert 0 < result.layers["bbox_head.retina_cls"].gradient < 1e-5


@pytest.mark.parametrize(
    ("fault", "against", "layer", "what"),
    [
        ("output", "other", "second", "its output"),
        ("gradient", "other", "second", "the gradient of its input"),
        ("nan", "other", "second", "its output"),
        ("between", "other", "the model", "what is computed before last"),
        ("float32", "float64", "second", "its output"),
        ("cancelling", "amp", "second", "its output"),
        ("compiled", "compile", "second", "its output"),
    ],
)
def test_a_fault_is_named_with_its_layer(fault, against, layer, what, tmp_path):
    extra = CHEAP_COMPILER if against == "compile" else ""
    config = write_config(tmp_path, fault, extra)
    if against == "other":
        config, against = write_config(tmp_path), config
    result = apis.compare(config, against=against, batches=1)
    assert not result.passed
    assert result.jump[:2] == (layer, what)
    assert result.layers["last"].output < result.threshold, "the error stays where it arose"


@pytest.mark.parametrize("against", ["amp", "float64", "compile"])
def test_both_sides_get_the_same_random_draws(against, tmp_path):
    config = write_config(tmp_path, extra=CHEAP_COMPILER if against == "compile" else "")
    state = torch.get_rng_state()
    result = apis.compare(config, against=against)
    assert result.passed, result
    assert len(result.losses) == 2
    assert result.layers["dropout"].gradient is not None
    assert torch.equal(state, torch.get_rng_state())


def test_a_fault_that_no_layer_shows_still_fails(tmp_path, monkeypatch):
    forward = Toy.forward

    def with_offset(self, inputs, mode):
        loss = forward(self, inputs, mode)["loss"]
        return {"loss": loss + (self.fault == "offset")}

    monkeypatch.setattr(Toy, "forward", with_offset)
    result = apis.compare(write_config(tmp_path), against=write_config(tmp_path, "offset"))
    assert (result.passed, result.jump) == (False, None)
    assert "the losses differ" in str(result)


def test_fused_paths_stay_on_and_a_folded_convolution_is_named(rcnn_config, monkeypatch):
    convolve, stems, operators = FastConv2d._conv_forward, [], []

    def faulty(conv, x, weight, bias):
        if conv.in_channels == 3:
            stems.append(bias is not None)
            weight = weight * (1.001 if x.dtype == torch.float32 else 1)
        return convolve(conv, x, weight, bias)

    monkeypatch.setattr(FastConv2d, "_conv_forward", faulty)
    with observing(lambda call: operators.append((call.spec.name, call.spec.direction))):
        options = {"model.winograd": True}
        result = apis.compare(rcnn_config, against="float64", batches=1, cfg_options=options)
    assert stems == [True] * 4, "only a folded batch norm gives the stem a bias"
    assert operators.count(("multilevel_roi_extract", "forward")) == 4
    assert result.jump[:2] == ("backbone.conv1", "its output, with backbone.bn1 folded in")
    assert result.jump.error == pytest.approx(1e-3, rel=0.05)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rpn=dict(assigner=dict(pos_iou_thr=0.35))", "Changed assignment: rpn_head.assigner"),
        ("rpn_proposal=dict(max_per_img=100)", "Changed proposals: rpn_head.proposals"),
    ],
)
@pytest.mark.parametrize("extra", ["", "optim_wrapper = dict(type='AmpOptimWrapper')"])
def test_a_changed_choice_is_told_from_rounding(rcnn_config, tmp_path, setting, message, extra):
    other = changed(rcnn_config, tmp_path, f"model = dict(train_cfg=dict({setting}))\n{extra}")
    result = apis.compare(rcnn_config, against=other, batches=1)
    assert (result.passed, result.jump) == (False, None), result
    assert message in str(result)
    assert sum(choice.at_fault for choice in result.choices.values()) == 1


def test_the_command_exits_by_the_threshold_and_reads_the_checkpoint(tmp_path, capsys):
    weights = {name: torch.zeros_like(one) for name, one in Toy().state_dict().items()}
    torch.save({"state_dict": weights | {"last.bias": torch.tensor([3.0])}}, tmp_path / "w.pth")
    words = ["compare", str(write_config(tmp_path))]
    against = ["--against", str(write_config(tmp_path, "output"))]
    assert main([*words, *against]) == 1
    assert "The error first jumps at second: 1.0e-03 in its output" in capsys.readouterr().out
    assert main([*words, *against, "--threshold", "0.01", "--all-layers"]) == 0
    assert "The set-ups agree" in capsys.readouterr().out
    result = apis.compare(words[1], tmp_path / "w.pth", against="float64", batches=1)
    assert result.losses == [{"loss": (9, 9)}]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--against fp16", "--against must be amp, compile, cuda, float64 or a config file"),
        ("--against cuda", "--against cuda needs a GPU"),
        ("--against cuda --device cpu", "Name a GPU"),
        ("--against amp --batches 0", "--batches must be 1 or more"),
        ("--against amp --threshold nan", "--threshold must be"),
        ("missing.pth --against amp", "missing.pth"),
        ("--against wider.py", "cannot share their weights: "),
        ("--against empty.py", "model"),
    ],
)
def test_bad_input_gets_one_message(words, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    write_config(tmp_path, extra="model['width'] = 4").rename("wider.py")
    (tmp_path / "empty.py").write_text("")
    assert main(["compare", str(write_config(tmp_path)), *words.split()]) == 1
    assert message in capsys.readouterr().err


def compare_on_the_standin(*configs):
    standin.install(as_gpu=True)
    results = [apis.compare(one, against="cuda", device=standin.NAME, batches=1) for one in configs]
    return [[one.passed, one.jump and one.jump.layer, one.setups[1]] for one in results]


def test_against_a_device(rcnn_config, tmp_path):
    toys = write_config(tmp_path), write_config(tmp_path, "device")
    found = in_own_process(compare_on_the_standin, rcnn_config, *toys)
    assert [one[:2] for one in found] == [[True, None], [True, None], [False, "second"]]
    assert found[0][2].endswith(f"float32 on {standin.NAME}")
