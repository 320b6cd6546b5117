"""A config inside a model's file is data."""

import math
import sys

import pytest
from mmdet.registry import MODELS

from mmext.apis import find_config, load_config
from mmext.engine.stored_config import config_source, registered_name, stored_config
from mmext.models import OBBNet
from mmext.utils import UserError

LOADERS = ["test_dataloader", "train_dataloader"]


def text(model="", step="", dataset="", more="", metric=""):
    return f"""
model = dict(type='mmext.OBBNet', {model})
test_dataloader = dict(dataset=dict(pipeline=[dict(type='mmext.LoadImage'), {step}], {dataset}))
test_evaluator = dict(type='mmext.DOTAMetric', {metric})
{more}
"""


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """A module that could be imported, and must not be."""
    (tmp_path / "planted").mkdir()
    (tmp_path / "planted" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    yield
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    ("stored", "reason"),
    [
        (None, "holds no config"),
        ("model = <class 'Net'>", "cannot be read"),
        ("x = " + "[" * 5000, "cannot be read"),
        (text(more="import planted"), "code 'import planted'"),
        (text(more="_base_ = 'planted/__init__.py'"), "code"),
        (text(more="model.update(neck=None)"), "code"),
        (text("neck=__import__('planted')"), "code"),
        (text("**planted"), "code"),
        (text("rate=float('1-')"), "code"),
        (text("neck={{_base_.neck}}"), "code"),
        (text("neck='{{$HOME:x}}'"), "may name a file or code"),
        (text(more="custom_imports = dict(imports=['planted'])"), "custom_imports, of 'planted'"),
        (text(more="custom_imports = dict(imports='planted')"), "custom_imports"),
        (text(more="default_scope = 'planted'"), "scope 'planted'"),
        (text("neck=dict(type='FPN', _scope_='planted')"), "scope 'planted'"),
        (text("neck=dict(type='planted')"), "not a registered type"),
        (text("neck=dict(type='planted.FPN')"), "not a registered type"),
        (text("neck=dict(type='mmdet.models.necks.FPN')"), "not a registered type"),
        (text("neck=[('type', 'planted')]"), "'type'"),
        (text("test_cfg=dict(nms=dict(type='print(1)'))"), "not a registered type"),
        (text("neck=dict(type='BertModel', name='bert')"), "may download"),
        (text("neck=dict(type='GLIP')"), "may download"),
        (text("teacher_config='teacher.py'"), "reads another file"),
        (text("neck=dict(type='FPN', weights='../other.pth')"), "may name a file"),
        (text(step="dict(type='RandomResize', resize_type='planted')"), "not a registered type"),
        (text(step="dict(type='LoadImageFromFile', backend_args=dict(a=1))"), "another file"),
        (text(dataset="type='BaseDetDataset', ann_file='a.pkl'"), "may unpickle"),
        (text(dataset="type='mmext.OrientedDataset', format='planted.Format'"), "is imported"),
        (text(dataset="type='CocoDataset', proposal_file='a.pkl'"), "proposal_file"),
        (text(dataset="type='CocoDataset', ann_file='s3://a/b.json'"), "no local file"),
        (text(more="test_evaluator = dict(type='DumpDetResults')"), "DumpDetResults"),
        (text(more="test_dataloader = None"), "no test pipeline"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_could_run_or_fetch_is_refused(stored, reason, planted):
    with pytest.raises(UserError, match=rf"net.pth .*{reason}.*Detector\(CONFIG, CHECKPOINT\)"):
        stored_config(stored, "net.pth", loaders=LOADERS)


def test_what_is_not_needed_is_left_out(planted):
    more = """
custom_hooks = [dict(type='planted.Hook', every=planted.count())]
custom_imports = dict(imports=['mmext.hooks'])
work_dir = '/elsewhere'
"""
    model = "init_cfg=dict(type='Pretrained', checkpoint='s3://a/b.pth')"
    stored = text(model, dataset="type='CocoDataset'", more=more, metric="out_dir='/elsewhere'")
    cfg = stored_config(stored, "net.pth", loaders=LOADERS)
    assert cfg.model == {"type": "mmext.OBBNet"}
    assert cfg.test_evaluator == {"type": "mmext.DOTAMetric"}
    assert not {"custom_hooks", "custom_imports", "work_dir"} & set(cfg)


def test_detection_needs_no_data_set(planted):
    cfg = stored_config(text(dataset="type='planted.Ships'"), "net.pth")
    assert cfg.test_dataloader.dataset.type == "mmext.OrientedDataset"


def test_values_come_back_as_they_were():
    classes = ("{{ fileDirname }}", "船's", "type")
    values = stored_config(text(), "net.pth").to_dict()
    values["model"]["ranges"] = [(-1, 64), (1e-8, math.inf), -math.inf, None, True]
    values["model"]["drop_path"] = 0.1
    values["test_dataloader"]["dataset"]["metainfo"] = {"classes": classes}
    for stored in values, config_source(values), stored_config(values, "a").pretty_text:
        assert repr(stored_config(stored, "net.pth").model.ranges) == repr(
            values["model"]["ranges"]
        )
        assert stored_config(stored, "a").test_dataloader.dataset.metainfo.classes == classes


def test_a_class_gets_its_name_in_the_registry():
    assert registered_name(OBBNet) == "mmext.OBBNet"
    assert registered_name(MODELS.get("FPN")) == "mmdet.FPN"


@pytest.mark.parametrize(
    "name",
    [
        *sorted(find_config("_base_/recipe.py").parents[1].glob("[a-z]*/*_tiny_scenes.py")),
        "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py",
        "mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py",
        "mmrotate::rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py",
        "mmrotate::oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py",
    ],
    ids=lambda name: str(name).rpartition("/")[2],
)
def test_usual_configs_are_accepted(name):
    cfg = load_config(name)
    stored = stored_config(cfg.to_dict(), "net.pth", loaders=LOADERS)
    assert stored.model.test_cfg == cfg.model.test_cfg
    assert stored.test_dataloader.dataset == cfg.test_dataloader.dataset
