from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mmext.apis import check_data, load_config
from mmext.cli.main import main
from mmext.datasets import generate_scenes
from mmext.utils import UserError


@pytest.fixture(autouse=True)
def _scenes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generate_scenes("scenes", 16, seed=0, heading=True)


def findings(source="scenes", **options):
    report = check_data(source, decode=False, **options)
    return [one.message for one in report.errors + report.warnings if one.kind == "heading"]


def test_the_written_config_has_the_heading_and_is_checked_for_it():
    main(["check-data", "scenes", "--heading", "Truck", "ship", "--write-config", "c.py"])
    cfg = load_config("c.py")
    assert [cfg.classes[label] for label in cfg.model.bbox_head.heading] == ["ship", "truck"]
    assert findings("c.py") == []
    (refusal,) = findings("c.py", cfg_options={"model.bbox_head.heading": False})
    assert "Only mmext.OBBHead" in refusal
    Path("c.py").write_text(Path("c.py").read_text().replace("front_side=1", "front_side=2"))
    assert "side 2 is a long side of many objects" in findings("c.py")[0]


def test_corners_that_start_at_the_top_left_get_a_warning():
    for file in Path("scenes/labelTxt").iterdir():
        lines = []
        for *numbers, name, _ in map(str.split, file.read_text().splitlines()):
            corners = np.array(numbers, float).reshape(4, 2)
            if name != "truck":
                corners = np.roll(corners, -corners.sum(axis=1).argmin(), axis=0)
            lines.append(f"{' '.join(map(str, corners.flat))} {name} 0\n")
        file.write_text("".join(lines))
    (message,) = findings(heading=["ship", "truck"], sheet="arrows.png")
    assert "no heading for ship." in message
    assert findings(sheet="plain.png") == []
    assert Image.open("arrows.png").tobytes() != Image.open("plain.png").tobytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heading": ["boat"]}, "'boat', which is no class"),
        ({"front_side": 2}, "Add --heading"),
        ({"heading": True, "front_side": 5}, "--front-side must be"),
        ({"heading": True, "base": "mmext::s2anet/s2anet_r50_dota.py"}, "mmext.OBBHead"),
    ],
)
def test_a_heading_that_cannot_be_met_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        check_data("scenes", write_config="c.py", **options)
    assert not Path("c.py").exists()
