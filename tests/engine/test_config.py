import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from mmengine.config import Config

import mmext
from mmext.apis import find_config, load_config
from mmext.engine.config_options import parse_cfg_options
from mmext.utils import UserError


def write(tmp_path, text):
    path = tmp_path / "mine.py"
    path.write_text(text)
    return path


def test_an_installed_package_has_its_configs_inside(tmp_path, monkeypatch):
    assert find_config("_base_/default_runtime.py").is_file()
    shipped = tmp_path / "mmext/.mim/configs/a.py"
    shipped.parent.mkdir(parents=True)
    shipped.touch()
    monkeypatch.setattr(mmext, "__file__", str(tmp_path / "mmext/__init__.py"))
    assert find_config("a.py") == shipped.resolve()
    with pytest.raises(UserError, match=r"no config b\.py"):
        find_config("b.py")


def test_the_work_folder_comes_from_the_flag_then_the_config_then_its_name(tmp_path):
    assert Path(load_config(write(tmp_path, "")).work_dir) == Path("work_dirs/mine")
    path = write(tmp_path, "work_dir = 'in_config'")
    assert load_config(path).work_dir == "in_config"
    assert load_config(path, work_dir="flag", cfg_options={"work_dir": "x"}).work_dir == "flag"


def test_options_follow_mmengine(tmp_path):
    options = parse_cfg_options(["hooks.0.interval=3", "size=(1,2)", "a.b=None"])
    cfg = load_config(write(tmp_path, "hooks = [dict(type='H')]"), cfg_options=options)
    assert cfg.hooks == [{"type": "H", "interval": 3}]
    assert (cfg.size, cfg.a.b) == ((1, 2), None)


@pytest.mark.parametrize("word", ["no_value", "a=[1,(2]"])
def test_a_malformed_option_is_named(word):
    with pytest.raises(UserError, match="KEY=VALUE"):
        parse_cfg_options([word])


def test_an_option_that_does_not_fit_is_named(tmp_path):
    with pytest.raises(UserError, match=r"Cannot set hooks\.4\.a"):
        load_config(write(tmp_path, "hooks = [dict()]"), cfg_options={"hooks.4.a": 1})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = 1\nb = c", r"name 'c' is not defined \(.*mine\.py, line 2\)"),
        ("a = (", "SyntaxError"),
        ("_base_ = 'gone.py'", r"gone\.py"),
    ],
)
def test_a_broken_config_gets_a_message(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_config(write(tmp_path, text))


def test_inheriting_from_mmdet_needs_no_pkg_resources(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pkg_resources", None)
    cfg = load_config(write(tmp_path, "_base_ = 'mmdet::_base_/schedules/schedule_1x.py'"))
    assert cfg.train_cfg.max_epochs == 12


def test_options_can_be_used_again(tmp_path):
    path, options = write(tmp_path, "a = dict(old=1)"), {"a": {"_delete_": True, "new": 2}}
    assert [load_config(path, cfg_options=options).a for _ in range(2)] == [{"new": 2}] * 2


def test_a_shipped_config_is_the_same_by_prefix_as_by_path(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pkg_resources", None)
    for name in ("s2anet/s2anet_r50_dota.py", "ssd/ssd_tiny_scenes.py", "_base_/short_run.py"):
        expected = load_config(find_config(name), work_dir="w").to_dict()
        assert load_config(f"mmext::{name}", work_dir="w").to_dict() == expected
        mine = write(tmp_path, f"_base_ = 'mmext::{name}'\nwork_dir = 'w'")
        assert Config.fromfile(mine).to_dict() == expected


def test_importing_the_registry_is_enough_for_the_prefix(tmp_path):
    mine = write(tmp_path, "_base_ = ['mmext::_base_/default_runtime.py']")
    program = (
        "import sys, mmengine, mmext.registry; "
        "print(mmengine.Config.fromfile(sys.argv[1]).default_scope)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, mine], text=True) == "mmdet\n"


def test_a_misspelt_shipped_config_gets_the_nearest_name(tmp_path):
    for config in (
        "mmext::s2anet_r50_dota.py",
        write(tmp_path, "_base_ = 'mmext::s2anet/r50_dota'"),
    ):
        with pytest.raises(UserError, match=r"Did you mean s2anet/s2anet_r50_dota\.py\?"):
            load_config(config)


def test_a_base_is_found_in_a_package_whose_module_has_another_name(tmp_path, monkeypatch):
    configs = tmp_path / "mmseg/.mim/configs/_base_"
    configs.mkdir(parents=True)
    (configs / "a.py").write_text("a = 1")
    (tmp_path / "mmseg/__init__.py").touch()
    (tmp_path / "mmseg/.mim/model-index.yml").write_text("Import: []")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_config(write(tmp_path, "_base_ = 'mmseg::_base_/a.py'")).a == 1


def test_a_custom_import_that_lacks_libgl_gets_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "needs_gl.py").write_text("raise ImportError('libGL.so.1: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="opencv-python-headless"):
        load_config(write(tmp_path, "custom_imports = dict(imports=['needs_gl'])"))


def test_spaces_inside_an_option_are_kept():
    words = ["root=my data/a (1)", "classes=( small  vehicle , ship)", "size=[(1, 2), (3,4)]"]
    assert parse_cfg_options(words) == {
        "root": "my data/a (1)",
        "classes": ("small  vehicle", "ship"),
        "size": [(1, 2), (3, 4)],
    }


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("mmdet::retinanet/retinanet_r18_fpn_1x_coco.py", "RetinaNet"),
        ("mmrotate::s2anet/s2anet-le135_r50_fpn_1x_dota.py", "RefineSingleStageDetector"),
    ],
)
def test_another_packages_config_is_found_by_its_prefix(name, model):
    if importlib.util.find_spec(name.partition("::")[0]) is None:
        pytest.skip("needs MMRotate")
    cfg = load_config(name)
    assert (cfg.model.type, Path(cfg.work_dir).name) == (model, Path(name).stem)
    with pytest.raises(UserError, match=f"Did you mean {name.partition('::')[2]}"):
        load_config(name.removesuffix(".py"))


def test_a_prefix_of_no_package():
    with pytest.raises(UserError, match="mmnothing, which is not installed"):
        load_config("mmnothing::a/b.py")


@pytest.mark.parametrize("base", ["mmext.configs.s2anet.s2anet_tiny_scenes", ".between"])
def test_a_pure_python_config_inherits_from_one_of_ours(tmp_path, base):
    name = "mmext::s2anet/s2anet_tiny_scenes.py"
    (tmp_path / "between.py").write_text(f"_base_ = {name!r}")
    text = (
        "from mmengine.config import read_base\nfrom torch.optim import SGD\n"
        f"with read_base():\n    from {base} import *\n"
        "optim_wrapper.optimizer.update(type=SGD)"
    )
    cfg, expected = (load_config(one, work_dir="w") for one in (write(tmp_path, text), name))
    assert cfg.optim_wrapper.optimizer.type.__name__ == "SGD"
    expected.optim_wrapper.optimizer.type = "torch.optim.SGD"
    assert cfg.to_dict() == expected.to_dict()
