"""S2ANet checkpoints from MMRotate, and the settings that they must be run with."""

import pickle
import re
import shlex

import numpy as np
import pytest
import torch

from mmext import apis
from mmext.compat.safe_load.legacy_format import legacy_files_repacked
from mmext.datasets import generate_scenes
from mmext.engine import safe_checkpoints
from mmext.engine.checkpoint import fit
from mmext.engine.checkpoint.fit import load_weights
from mmext.models import AlignConv
from mmext.models.heads.postprocess import Postprocess
from mmext.registry import MODELS
from mmext.utils import UserError
from tests.models.test_s2anet import CONFIGS, batch, small_config

# isort: split
from mmengine import Config, DictAction
from mmengine.logging import HistoryBuffer
from mmengine.runner import load_checkpoint

CONFIG_0X = """
model = dict(
    type='S2ANet',
    fam_head=dict(
        anchor_generator=dict(type='RotatedAnchorGenerator', scales=[4], ratios=[1.0]),
        bbox_coder=dict(angle_range='le135', norm_factor=1, edge_swap=False, proj_xy=True,
                        target_stds=(1.0, 1.0, 1.0, 1.0, 1.0))),
    odm_head=dict(bbox_coder=dict(angle_range='le135', norm_factor=1, proj_xy=True)))
"""
ANGLE = "model.bbox_head_init.anchor_generator.angle_version=None"
SHARING = "model.bbox_head_refine.frm_cfg.share_weights=False"


def weights_in(path):
    with legacy_files_repacked():  # torch 2.16 no longer reads the old format by itself.
        return torch.load(path, weights_only=True)["state_dict"]


ROUTES = {
    "mmext": load_weights,
    "fine-tuning": lambda model, path: load_weights(model, path, fine_tuning=True),
    "mmengine": lambda model, path: load_checkpoint(model, str(path)),
    "torch": lambda model, path: model.load_state_dict(weights_in(path), False),
}


def build(config):
    """Build without ``init_weights``, which is slow and which a checkpoint would overwrite."""
    torch.manual_seed(0)
    return MODELS.build(config)


def changed(options, model=None):
    """Apply ``--cfg-options`` as a shell and the commands would."""
    config = Config({"model": model or small_config()})
    pairs = (option.split("=") for option in shlex.split(options))
    config.merge_from_dict({key: DictAction._parse_iterable(value) for key, value in pairs})
    return config.model


def scrambled(config):
    model = build(config)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def save(path, state, **meta):
    # MMRotate 0.x published its files in torch's older layout.
    torch.save({"meta": meta, "state_dict": state}, path, _use_new_zipfile_serialization=False)
    return path


def assert_same_weights(model, source):
    torch.testing.assert_close(model.state_dict(), source.state_dict(), atol=0, rtol=0)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A model with the settings of 0.x, and its file."""
    model = scrambled(changed(f"{ANGLE} {SHARING}"))
    path = tmp_path_factory.mktemp("old") / "a.pth"
    return model, save(path, model.state_dict_for_mmrotate0(), config=CONFIG_0X)


@pytest.mark.parametrize("options", [ANGLE, f"{ANGLE} {SHARING}"])
def test_the_names_of_0x(options):
    def pairs(head, *names):
        names = ("cls_convs.0.conv", "reg_convs.0.conv", *names)
        return {f"{head}.{name}.{part}" for name in names for part in ("weight", "bias")}

    expected = pairs("fam_head", "retina_cls", "retina_reg")
    expected |= pairs("odm_head", "odm_cls", "odm_reg", "or_conv") | {"odm_head.or_conv.indices"}
    expected |= {f"align_conv.ac.{level}.deform_conv.weight" for level in range(3)}
    model = scrambled(changed(options)).eval()
    state = model.state_dict_for_mmrotate0()
    assert {name for name in state if not name.startswith(("backbone", "neck"))} == expected

    back = build(changed(f"{ANGLE} {SHARING}")).eval()
    back.load_state_dict(state)
    data = batch(model, ((64, 64), []))
    torch.testing.assert_close(back(**data, mode="tensor"), model(**data, mode="tensor"))


def test_0x_cannot_take_turned_anchors():
    with pytest.raises(UserError, match="angle_version=None"):
        build(small_config()).state_dict_for_mmrotate0()


@pytest.mark.parametrize("route", ROUTES)
def test_a_0x_checkpoint_loads_only_with_its_settings(old, route):
    for given, lacking in (("", f"{ANGLE} {SHARING}"), (ANGLE, SHARING), (SHARING, ANGLE)):
        with pytest.raises(UserError, match=f"--cfg-options {lacking}$"):
            ROUTES[route](build(changed(given)), old[1])
    model = build(changed(f"{ANGLE} {SHARING}"))
    ROUTES[route](model, old[1])
    assert_same_weights(model, old[0])


def test_a_0x_checkpoint_loads_into_a_part_of_a_model(old):
    parent = torch.nn.ModuleDict({"teacher": build(changed(f"{ANGLE} {SHARING}"))})
    parent.load_state_dict({f"teacher.{k}": v for k, v in weights_in(old[1]).items()})
    assert_same_weights(parent.teacher, old[0])


def test_the_config_for_0x_has_the_published_settings():
    model = Config.fromfile(CONFIGS / "s2anet/s2anet_r50_dota_mmrotate0.py").model
    published = Config.fromfile(CONFIGS / "s2anet/s2anet_r50_dota.py").model
    assert model == changed(f"{ANGLE} {SHARING} model.test_cfg.nms_pre_by_anchor=True", published)


def test_the_commands_take_a_0x_checkpoint(old, tmp_path):
    generate_scenes(tmp_path / "val", 1, seed=0, size=96)
    config = apis.load_config(CONFIGS / "s2anet/s2anet_tiny_scenes.py")
    model = changed(f"{ANGLE} {SHARING}")
    for head in (model.bbox_head_init, model.bbox_head_refine):
        head.num_classes = 3
    model.test_cfg.score_thr = 0
    source = scrambled(model)
    state = {f"module.{k}": v for k, v in source.state_dict_for_mmrotate0().items()}
    path = save(tmp_path / "a.pth", state, config=CONFIG_0X, hook_msgs={"best": np.float64(0.5)})
    config.merge_from_dict(
        {"custom_hooks": [], "train_cfg.max_iters": 1, "work_dir": str(tmp_path)}
    )
    config.model = model
    for loader in (config.train_dataloader, config.val_dataloader, config.test_dataloader):
        loader.dataset.update(data_root=str(tmp_path), ann_file="val/labelTxt")
        loader.dataset.data_prefix.img_path = "val/images"
    config.dump(tmp_path / "config.py")

    still = {"load_from": str(path), "optim_wrapper.optimizer.lr": 0.0}
    runner = apis.train(tmp_path / "config.py", cfg_options=still)
    assert_same_weights(runner.model, source)
    with pytest.raises(UserError, match=ANGLE):
        load_weights(build(changed(SHARING)), tmp_path / "iter_1.pth")

    apis.test(tmp_path / "config.py", path, out=tmp_path / "found.pkl")
    found = pickle.loads((tmp_path / "found.pkl").read_bytes())[0]["pred_instances"]
    with torch.no_grad():
        expected = source.eval().test_step(next(iter(runner.val_dataloader)))[0].pred_instances
    assert len(expected) > 0
    torch.testing.assert_close(found, expected.to_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("stages", [None, 2])
def test_other_settings_get_the_options_that_mend_them(stages, tmp_path, monkeypatch):
    def config(convention):
        model = small_config(convention)
        if stages:
            model.bbox_head_refine = [model.bbox_head_refine.copy() for _ in range(stages)]
            model.train_cfg.stage_loss_weights = [1.0] * stages
        return model

    theirs = config("le90")
    theirs.bbox_head_init.anchor_generator.scales = [3]
    theirs.bbox_head_init.bbox_coder.update(norm_factor=None, edge_swap=True)
    last = theirs.bbox_head_refine[-1] if stages else theirs.bbox_head_refine
    last.bbox_coder = {**last.bbox_coder, "target_stds": (0.1, 0.1, 0.2, 0.2, 0.1)}
    source = scrambled(theirs).eval()
    path = save(tmp_path / "a.pth", source.state_dict(), cfg=Config({"model": theirs}).pretty_text)

    with pytest.raises(UserError, match="trained with other settings") as error:
        load_weights(build(config("le135")), path)
    options = re.search("--cfg-options (.*)", str(error.value))[1]
    assert len(options.split()) == (7 if stages else 6)
    model = build(changed(options, config("le135"))).eval()
    load_weights(model, path)
    data = batch(model, ((64, 64), []))
    torch.testing.assert_close(model(**data, mode="tensor"), source(**data, mode="tensor"))

    model, warnings = build(config("le135")), []
    monkeypatch.setattr(fit, "print_log", lambda line, *_: warnings.append(line))
    load_weights(model, path, fine_tuning=True)
    assert warnings == [str(error.value)]
    assert_same_weights(model, source)


def test_mmengines_loader_reads_a_file_with_training_state(tmp_path):
    source, model = scrambled(small_config()), build(small_config())
    hub = {"log_scalars": {"train/loss": HistoryBuffer([0.5], [1])}}
    torch.save({"state_dict": source.state_dict(), "message_hub": hub}, tmp_path / "a.pth")
    with safe_checkpoints():
        load_checkpoint(model, str(tmp_path / "a.pth"), strict=True)
    assert_same_weights(model, source)


@pytest.mark.parametrize("route", ROUTES)
def test_mostly_other_tensors_are_an_error(route, tmp_path):
    model = build(small_config())
    wider = changed("model.backbone.base_channels=8 model.neck.in_channels=[8,16,32,64]")
    for state in (model.backbone.state_dict(), build(wider).state_dict(), {"model": {}}):
        with pytest.raises(UserError, match="does not fit"):
            ROUTES[route](model, save(tmp_path / "a.pth", state))


def test_a_part_of_the_model_may_be_loaded_on_purpose():
    source, model = scrambled(small_config()), build(small_config())
    model.load_state_dict(source.neck.state_dict(prefix="neck."), strict=False)
    assert_same_weights(model.neck, source.neck)


def test_each_level_can_have_its_own_alignment():
    torch.manual_seed(0)
    own, shared = AlignConv(4, 3, [8, 16], share_weights=False), AlignConv(4, 3, [8, 16])
    own.init_weights()
    maps, boxes = [torch.randn(1, 4, 4, 4), torch.randn(1, 4, 2, 2)], torch.rand(1, 20, 5) * 30
    for level, conv in enumerate(own.deform_convs):
        shared.deform_conv.load_state_dict(conv.state_dict())
        assert torch.equal(own(maps, boxes)[level], shared(maps, boxes)[level])
        assert not torch.equal(own(maps, boxes)[1 - level], shared(maps, boxes)[1 - level])


@pytest.mark.parametrize(
    ("by_anchor", "expected"),
    [(False, {(0, 0), (0, 1), (3, 1)}), (True, {(0, 0), (0, 1), (2, 0), (2, 1), (3, 1)})],
)
def test_what_nms_pre_counts(by_anchor, expected):
    scores = torch.tensor([[0.9, 0.8], [0.6, 0.5], [0.1, 0.7], [0.01, 0.2], [0.01, 0.01]])
    postprocess = Postprocess.from_config({"nms_pre": 2, "nms_pre_by_anchor": by_anchor})
    rows, labels = postprocess.candidates(scores, [3, 2])
    assert set(zip(rows.tolist(), labels.tolist(), strict=True)) == expected
    assert len(postprocess.candidates(scores * 0, [3, 2])[0]) == 0
