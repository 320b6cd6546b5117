from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from mmengine.structures import InstanceData

from mmext.apis import check_data
from mmext.datasets.io.tile_reader import TileReader
from mmext.evaluation import Detections, GroundTruth
from mmext.evaluation.error_report.pictures import draw_errors
from mmext.evaluation.outcomes import MISSES
from mmext.inference.picture import detection_picture
from mmext.visualization import RotatedVisualizer, fonts
from mmext.visualization.drawing import draw_caption
from tests.datasets.label_files import label_text, write

# isort: split
from mmdet.structures import DetDataSample

BOXES, LABELS = np.array([[30, 50, 40, 20, 0.5], [95, 50, 40, 20, 0.5]]), np.array([0, 1])
BLACK = np.zeros((100, 128, 3), np.uint8)


@pytest.fixture
def installed(monkeypatch):
    """The machine's fonts: none, until a test adds one."""
    paths = []
    monkeypatch.setattr(fonts, "_system_fonts", lambda: paths)
    fonts._font_with.cache_clear()
    yield paths
    fonts._font_with.cache_clear()


def detect(classes, folder):
    found = Detections(BOXES, LABELS, np.ones(2))
    return detection_picture(TileReader(BLACK.copy()), found, classes, 512)


def errors(classes, folder):
    truth = GroundTruth(BOXES, LABELS, np.zeros(2, bool))
    none = Detections(BOXES[:0], LABELS[:0], np.ones(0))
    return list(draw_errors(BLACK, none, truth, (np.zeros(0), np.array(MISSES[:1] * 2)), classes))


def visualizer(classes, folder):
    drawer = RotatedVisualizer()
    drawer.dataset_meta = {"classes": classes}
    truth = InstanceData(bboxes=torch.tensor(BOXES), labels=torch.tensor(LABELS))
    drawer.add_datasample("a", BLACK, DetDataSample(gt_instances=truth), out_file=f"{folder}/a.png")
    return cv2.imread(f"{folder}/a.png")


def sheet(classes, folder):
    files = {"val/a.png": None, "val/a.txt": label_text("yolo"), "classes.txt": "\n".join(classes)}
    write(folder / "data", files)
    return cv2.imread(str(check_data(folder / "data", sheet=folder / "a.png").sheet))


@pytest.mark.parametrize("draw", [detect, errors, visualizer, sheet])
def test_a_name_that_no_font_has_is_drawn_as_its_number(installed, tmp_path, draw):
    picture = draw(("货船", "渔船"), tmp_path)
    assert np.array_equal(picture, draw(("class 0", "class 1"), tmp_path))
    assert not np.array_equal(picture, draw(("class 1", "class 0"), tmp_path))


def test_an_installed_font_draws_what_the_shipped_one_lacks(installed, tmp_path):
    (tmp_path / "damaged.ttf").write_bytes(b"no font")
    # Matplotlib's STIX has one Japanese letter.
    installed += [
        str(tmp_path / "damaged.ttf"),
        str(Path(fonts._SHIPPED).parent / "STIXGeneral.ttf"),
    ]
    names = [fonts.class_caption(name, 3) for name in ("の", "の船", "судно")]
    assert names == ["の", "class 3", "судно"]
    drawn, lacking, other = (draw_caption([(text, (255, 0, 0))], 64, 16) for text in "の货渔")
    assert np.array_equal(lacking, other)
    assert not np.array_equal(drawn, lacking)
