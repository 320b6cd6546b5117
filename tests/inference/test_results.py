"""What a Detector returns, and its thresholds."""

import copy
import dataclasses
import json
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS

from mmext.apis import Detector, detect, load_config
from mmext.cli.main import main
from mmext.engine.config import scope_of
from mmext.evaluation import Detections
from mmext.utils import UserError
from tests.evaluation import test_error_report
from tests.evaluation.test_analysis import box, image
from tests.inference.bright_shapes import BrightShapes, scene

# From the left: a ship, a tank, a ship and a tank, with scores of 0.2, 0.4, 0.6 and 0.8.
BOXES = [(x, 30, 30, 10, 0.5) for x in (40, 80, 120, 160)]


class ScoredShapes(BrightShapes):
    def find(self, image, scale):
        found = super().find(image, scale)
        places = (found.bboxes[:, 0] / 40).round()
        found.scores, found.labels = places / 5, places.long() % 2
        return found


@pytest.fixture
def files(setup, monkeypatch):
    monkeypatch.setitem(MODELS.module_dict, "BrightShapes", ScoredShapes)
    scene((200, 60), BOXES, "a.png")
    return setup()


def tenths(found):
    return (found.scores * 10).round().tolist()


def test_length_indexing_and_names(files):
    found = Detector(*files)("a.png")
    assert repr(found) == "<ImageDetections of 200 x 60 pixels: 2 oil tank, 1 ship>"
    assert repr(found[:0]).endswith("no objects>")
    assert [one.name for one in found] == found.names.tolist() == ["oil tank", "ship", "oil tank"]
    last = found[np.int64(-1)]
    assert (len(found), last.label, last.score, last.heading) == (3, 0, pytest.approx(0.4), None)
    for centre in last.box[:2], last.corners.mean(axis=0):
        assert centre == pytest.approx([80, 30], abs=1)
    for rows in np.s_[::2], [0, 2], found.names == "oil tank", torch.tensor([True, False, True]):
        assert (tenths(found[rows]), found[rows].size) == ([8, 4], (200, 60))
    assert len(found[[]]) == len(found[:0][found[:0].names == "ship"]) == 0
    assert (last == found[2], last in found, last in found[:2]) == (True, True, False)
    assert not np.shares_memory(found[:].boxes, found.boxes)
    with pytest.raises(IndexError):
        found[3]
    for wrong in "ship", found.scores[0] > 0.5, np.argwhere(found.scores > 0.5):
        with pytest.raises(TypeError, match=r"found\.names == NAME"):
            found[wrong]


def test_it_is_still_a_detections(files):
    found = Detector(*files)(scene((200, 60), BOXES))
    assert isinstance(found, Detections)
    assert found[:0]
    assert Detections(**dataclasses.asdict(found)) == found != found[:2]
    assert list(dataclasses.asdict(found)) == ["boxes", "labels", "scores"]
    assert dataclasses.replace(found, labels=found.labels + 7)[0].name == "class-7"
    moved = dataclasses.replace(found, boxes=found.boxes + 1)
    assert (moved != found, moved.classes) == (True, found.classes)
    for twin in pickle.loads(pickle.dumps(found)), copy.deepcopy(found):
        assert (twin, repr(twin)) == (found, repr(found))
    assert len(pickle.dumps(found)) < 2000


def test_results_keep_no_images_but_the_last_can_be_drawn(files):
    detector, pixels = Detector(*files), scene((200, 60), BOXES)
    first, alive = detector(held := pixels.copy()), weakref.ref(held)
    del held
    drawn = np.array(first.picture())
    detector(pixels)
    assert alive() is None
    with pytest.raises(UserError, match=r"Call picture\(image\)"):
        first.picture()
    np.testing.assert_array_equal(first.picture(pixels), drawn)
    np.testing.assert_array_equal(pixels, scene((200, 60), BOXES))
    with pytest.raises(UserError, match=r"this one has \(100, 60\)"):
        first.picture(pixels[:, :100])


@pytest.mark.parametrize("as_tensor", [False, True])
def test_the_images_of_a_stack_can_be_drawn_while_it_is_held(files, as_tensor):
    detector, images = Detector(*files), [scene((200, 60), BOXES[:count]) for count in (2, 4)]
    stack = np.stack(images)
    stack = torch.from_numpy(stack).permute(0, 3, 1, 2) if as_tensor else stack
    results = detector(stack)
    detector("a.png")
    for found, pixels in zip(results, images, strict=True):
        np.testing.assert_array_equal(found.picture(), found.picture(pixels))


def test_the_picture_and_the_json(files, monkeypatch, tmp_path):
    (done,) = detect(*files, "a.png", out="out").images
    found = Detector(*files)("a.png")
    (stored,) = json.loads(Path("out/detections.json").read_text())["images"]
    expected = {"version": 1, "width": 200, "height": 60, "objects": stored["objects"]}
    assert json.loads(found.to_json()) == expected
    monkeypatch.chdir(tmp_path / "out")
    drawn = np.array(pickle.loads(pickle.dumps(found))[1:2].picture()).astype(int)
    coloured = np.argwhere(drawn[..., 0] - drawn[..., 1] > 80)  # The ship's colour is magenta.
    assert np.median(coloured, axis=0) == pytest.approx([30, 120], abs=12)
    assert done.detections.picture(longest_side=100).size == (100, 30)


def test_thresholds_by_call_and_class(files):
    detector = Detector(*files, score_thr={"ship": 0.7})
    assert tenths(detector("a.png")) == [8, 4]
    assert tenths(detector("a.png", score_thr=0.2)) == [8, 6, 4, 2]
    assert tenths(detector("a.png", score_thr={"oil tank": 0.5})) == [8]
    assert tenths(detector("a.png")) == [8, 4]
    detector.score_thr = 0.5
    assert tenths(detector("a.png")) == [8, 6]
    for wrong, words in [
        ({"Ship": 0.5}, "names 'Ship', but the model's classes are 'oil tank', 'ship'"),
        ({"ship": 50}, "of 'ship' must be a number from 0 to 1"),
        ([0.5, 0.5], "must be a number"),
        ("0.5", "takes a number, a score for each class, or the errors.json"),
        ("a.png", "is not an error report"),
    ]:
        with pytest.raises(UserError, match=words):
            detector("a.png", score_thr=wrong)


def test_the_thresholds_of_an_error_report(files, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(test_error_report, "CLASSES", ("ship", "oil tank"))
    monkeypatch.setattr(test_error_report.writer, "render", lambda *_, **__: "")
    detections = [(box(9), 0, 0.15), (box(99), 1, 0.7), (box(199), 1, 0.5)]
    pair = image(detections, [(box(9), 0), (box(99), 1)])
    stats = test_error_report.report(tmp_path / "a=b", [pair])[1]
    assert tenths(Detector(*files, score_thr=tmp_path / "a=b")("a.png")) == [8, 6, 2]
    for given in "a=b/errors.json", "ship=0.15, oil tank=0.7":
        assert main(["detect", *files, "a.png", "--out", "out", "--score-thr", given]) == 0
        index = json.loads(Path("out/detections.json").read_text())
        assert index["score_thr"] == {"ship": 0.15, "oil tank": 0.7}
        assert len(index["images"][0]["objects"]) == 3

    del stats["confusion_matrix"]  # As the last release wrote it.
    stats["classes"][0]["best_score_thr"], stats["all"]["best_score_thr"] = None, 0.33
    Path("errors.json").write_text(json.dumps(stats))
    assert Detector(*files, score_thr="errors.json").score_thr["ship"] == 0.33
    Path("errors.json").write_text(json.dumps(stats | {"version": 2}))
    with pytest.raises(UserError, match="newer mmext"):
        Detector(*files, score_thr="errors.json")


def test_a_real_model_in_batches_and_under_its_own_threshold(tiny_config, tmp_path):
    torch.manual_seed(0)
    cfg = load_config(tiny_config)
    with scope_of(cfg):
        torch.save({"state_dict": MODELS.build(cfg.model).state_dict()}, tmp_path / "model.pth")
    files, high = (tiny_config, tmp_path / "model.pth"), {"model.test_cfg.score_thr": 0.9}
    detector = Detector(*files, score_thr=0, whole=True, cfg_options=high)
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(64, side, 3), dtype=np.uint8) for side in (64, 70, 64)]
    alone = [detector(one, score_thr=1e-4) for one in images]
    assert min(map(len, alone)) > 0 == len(detector(images[0]))
    for one, batched in zip(alone, detector(images, score_thr=1e-4), strict=True):
        np.testing.assert_allclose(batched.scores, one.scores, atol=1e-6)
        np.testing.assert_allclose(batched.corners, one.corners, atol=1e-3)
    assert Detector(*files, score_thr=1e-4, whole=True, cfg_options=high)(images[0]) == alone[0]


def test_a_threshold_that_cannot_be_lowered_is_told_once(files, monkeypatch):
    told = []
    monkeypatch.setattr("mmext.inference.thresholds.warn", told.append)
    monkeypatch.setattr(ScoredShapes, "__init__", lambda self, **_: BrightShapes.__init__(self, 2))
    detector = Detector(*files, cfg_options={"model.test_cfg.score_thr": 0.1})
    detector("a.png")
    assert not told
    detector("a.png", score_thr=0.01), detector("a.png", score_thr=0.01)
    assert ["no score under 0.1" in text for text in told] == [True]


def test_a_stock_models_threshold_must_be_a_number(files, monkeypatch):
    monkeypatch.setattr(ScoredShapes, "__init__", lambda self, **_: BrightShapes.__init__(self, 2))
    with pytest.raises(UserError, match=r"score_thr in model\.test_cfg must be a number.*'0,3'"):
        Detector(*files, cfg_options={"model.test_cfg.score_thr": "0,3"})("a.png")
