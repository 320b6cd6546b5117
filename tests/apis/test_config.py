import sys
from pathlib import Path

import pytest

import mmext
from mmext.apis import find_config, load_config
from mmext.apis.config import parse_cfg_options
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
