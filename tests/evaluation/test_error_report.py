"""The report of ``mmext test`` on where a model goes wrong."""

import io
import json
import math
import os
from html.parser import HTMLParser
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from mmengine.config import Config
from PIL import Image

from mmext import apis
from mmext.cli.main import main
from mmext.datasets import LoadImage
from mmext.evaluation import DOTAMetric
from mmext.evaluation.dota_metric import EvalImage
from mmext.evaluation.error_report import pictures, tables, writer
from mmext.utils import UserError
from mmext.workflows import error_report
from tests.evaluation.test_analysis import box, image, one_of_each

CLASSES = ("$\\bad{ <script>alert(1)</script>", "_船 {{ 7 * 7 }}")


class Page(HTMLParser):
    """A page's tags, its text, and the rows of each table by its class."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.tables = [], "", {}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        if tag == "table":
            self.rows = self.tables[dict(attrs)["class"]] = []
        elif tag == "tr":
            self.rows.append([])
        elif tag == "td":
            self.start = len(self.text)

    def handle_endtag(self, tag):
        if tag == "td":
            self.rows[-1].append(self.text[self.start :])

    def handle_data(self, data):
        self.text += data


def report(folder, pairs, path="", horizontal=False, score_thr=None):
    metric = DOTAMetric(eval_mode="area")
    metric.dataset_meta = {"classes": CLASSES}
    metric.scored = [EvalImage("", str(path), horizontal, *pair) for pair in pairs]
    log = writer.write_error_report(metric, folder, score_thr, LoadImage(), "<b>.pth")
    return log, json.loads((folder / "errors.json").read_text()), Page(folder / "errors.html")


def test_the_log_the_figures_and_the_page_of_a_known_case(tmp_path):
    path = tmp_path / os.fsdecode(b'<i>"$x\xff.png')
    path.write_bytes(cv2.imencode(".png", np.zeros((100, 960), np.uint8))[1].tobytes())
    (tmp_path / "worst_02.jpg").touch()
    log, figures, page = report(tmp_path, [one_of_each()], path, score_thr=0.6)
    # The first class has hits at ranks 1 and 5 for 5 objects, and the second at rank 2 for 1.
    assert log.splitlines() == [
        "At IoU 0.5 and a score of 0.6 or more, 2 of 6 objects are found.",
        "  Misses: 4 (wrong class 1, poor box 1, low score 1, near miss 0, unseen 1)",
        "  False alarms: 4 (wrong class 1, poor box 1, duplicate 1, background 1)",
        "  Median angle error: 0.0 degrees on 2 oblong boxes",
        "  mAP by size: 0.390 16-32 px",
        f"  The error report is {tmp_path / 'errors.html'}",
    ]
    assert figures["version"] == 1
    assert figures["worst_images"] == [
        {"image": str(path), "misses": 4, "false_alarms": 4, "picture": "worst_01.jpg"}
    ]
    assert page.tables["overview"][1:] == [
        [CLASSES[0], "5", "0.280", "20.0%", "25.0%", "0.200"],
        [CLASSES[1], "1", "0.500", "100.0%", "50.0%", "0.600"],
        ["all", "6", "0.390", "33.3%", "33.3%", "0.200"],
    ]
    assert page.tables["confusions"][1:] == [[*CLASSES, "1"]]
    assert figures["confusion_matrix"] == [[1, 1, 3], [0, 1, 0], [3, 0, 0]]
    assert page.tables["matrix"][1:] == [
        [CLASSES[0], "1", "1", "3"],
        [CLASSES[1], "", "1", ""],
        ["no object", "3", "", ""],
    ]
    assert page.tables["alarms"][2] == [CLASSES[1], "1", "1", "0", "0", "0"]
    assert [page.tags.count(tag) for tag in ("script", "svg", "img")] == [1, 4, 1]
    assert '<i>"$x\\udcff.png' in page.text
    assert "<b>.pth" in page.text
    assert [file.name for file in tmp_path.glob("*.jpg")] == ["worst_01.jpg"]


def test_the_confusion_matrix_counts_each_object_and_detection_once():
    # One object is found and also given a wrong class, and one is given two wrong classes.
    found = [(box(9), 0, 0.9), (box(9), 1, 0.9), (box(99), 1, 0.6), (box(99), 2, 0.8)]
    found += [(box(199), 2, 0.1), (box(299), 2, 0.9)]
    pair = image(found, [(box(9), 0), (box(99), 0), (box(199), 1), (box(299), 1)], [3])
    matrix = writer.analyse_errors([pair], 3, score_thr=0.5).confusion_matrix
    assert matrix.tolist() == [[1, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0], [0, 2, 1, 0]]


def test_a_matrix_of_many_classes_shows_the_most_confused():
    counts = np.diag([5] * 90 + [0] * 11)
    counts[70, 80], counts[60, -1], counts[-1, 50] = 2, 9, 9
    names = [{"name": f"c{label}"} for label in range(100)]
    table = tables.confusion_matrix({"confusion_matrix": counts.tolist(), "classes": names})
    assert table.header[-6:] == ["c50", "c60", "c70", "c80", "70 other classes", "missed"]
    assert len(table.rows) == 22
    assert sum(cell.value for row in table.rows for cell in row[1:]) == counts.sum()


@pytest.mark.parametrize("width", [480, 3200])
def test_each_outcome_is_drawn_in_its_place_and_colour(width):
    unit = width / 480
    at = [[x * unit, 50 * unit, 40 * unit, 20 * unit, 0] for x in (50, 150, 250, 350, 450)]
    detections = [(at[0], 0, 0.9), (at[2], 0, 0.9), (at[4], 0, 0.1), ([math.nan] * 5, 0, 0.9)]
    pair = image(detections, [(at[0], 0), (at[1], 1), (at[3], 0)], [2])
    [outcomes] = writer.analyse_errors([pair], 2, score_thr=0.5).outcomes
    blue = np.full((width // 4, width, 3), (90, 0, 0), np.uint8)
    drawn = np.array(Image.open(io.BytesIO(pictures.draw_errors(blue, *pair, outcomes, CLASSES))))
    zoom = drawn.shape[1] / 480
    lower_sides = drawn[round(60 * zoom), [round(x * zoom) for x in (50, 150, 250, 350, 450)]]
    np.testing.assert_allclose(lower_sides, [*pictures.COLOURS.values(), (0, 0, 90)], atol=30)


@pytest.mark.parametrize(
    ("pair", "options", "words"),
    [
        (image([], [(box(9), 0)]), {}, ["detected nothing", "lack 'img_path'"]),
        (image([(box(9), 0, 1)], []), {"path": "gone.png"}, ["cannot be drawn. gone.png"]),
        (image([(box(9), 0, 1)], [(box(9), 0)]), {"horizontal": True}, ["no angle error"]),
    ],
)
def test_what_cannot_be_shown_is_said(tmp_path, pair, options, words):
    log, _, page = report(tmp_path, [pair], **options)
    assert all(text in log and text in page.text for text in words)
    assert "img" not in page.tags
    assert "angles" not in page.tables


def test_pictures_are_read_as_the_test_reads_them():
    own = LoadImage(value_range=(0, 4095))
    plain = SimpleNamespace(pipeline=SimpleNamespace(transforms=[own]))
    for dataset in plain, SimpleNamespace(dataset=SimpleNamespace(datasets=[plain])):
        assert error_report._image_loader(dataset) is own
    assert error_report._image_loader([]).value_range is None


@pytest.fixture(scope="module")
def files(tiny_config, tmp_path_factory):
    """A config without hooks whose images are tiles, and a checkpoint of random weights."""
    from mmdet.registry import MODELS
    from mmengine.registry import DefaultScope

    folder = tmp_path_factory.mktemp("errors")
    for file in (tiny_config.parent / "val").glob("*/*"):
        tile = folder / "val" / file.parent.name / f"{file.stem}__128__0___0{file.suffix}"
        tile.parent.mkdir(parents=True, exist_ok=True)
        tile.write_bytes(file.read_bytes())
    options = {"custom_hooks": [], "test_dataloader.dataset.data_root": str(folder)}
    cfg = Config(apis.load_config(tiny_config, cfg_options=options).to_dict())
    cfg.dump(folder / "config.py")
    with DefaultScope.overwrite_default_scope("mmdet"), torch.random.fork_rng([]):
        torch.manual_seed(0)
        torch.save({"state_dict": MODELS.build(cfg.model).state_dict()}, folder / "weights.pth")
    return folder / "config.py", folder / "weights.pth"


def log_of(work_dir):
    return "".join(file.read_text() for file in work_dir.glob("*/*.log"))


def test_two_runs_in_one_second_each_get_their_log(files, tmp_path, monkeypatch):
    now = [1.7e9]  # A clock that moves only in a sleep.
    monkeypatch.setattr("time.time", lambda: now[0])
    monkeypatch.setattr("time.sleep", lambda seconds: now.append(now.pop() + seconds))
    for name in ("first", "second"):
        apis.test(*files, work_dir=tmp_path / name, errors=False)
    assert [log_of(tmp_path / name).count("dota/mAP") for name in ("first", "second")] == [1, 1]


def test_it_is_written_by_default_and_changes_no_metric(files, tmp_path, monkeypatch):
    options = {"cfg_options": {"test_evaluator.iou_thrs": [0.02, 0.5]}}
    metrics = apis.test(*files, work_dir=tmp_path / "on", **options)
    [file] = (tmp_path / "on").glob("*/errors/errors.json")
    figures = json.loads(file.read_text())
    assert figures["all"]["ap"] == metrics["dota/AP2"] > 0
    assert len(list(file.parent.glob("worst_0[123].jpg"))) == figures["images"] == 3
    assert f"The error report is {file.with_suffix('.html')}" in log_of(tmp_path / "on")

    assert apis.test(*files, work_dir=tmp_path / "off", errors=False, **options) == metrics
    assert not list((tmp_path / "off").glob("*/errors"))

    def full_disk(path):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writer, "atomic_write", full_disk)
    monkeypatch.setattr(writer, "render", lambda *_, **__: "")
    assert apis.test(*files, work_dir=tmp_path / "full", **options) == metrics
    assert "No space left on device. The metrics stand." in log_of(tmp_path / "full")


def test_the_flags_with_merged_tiles(files, tmp_path):
    words = ["test", *files, "--work-dir", tmp_path, "--out", tmp_path / "out"]
    words += ["--errors-dir", tmp_path / "here", "--errors-score-thr", 0, "--cfg-options"]
    words += ["test_evaluator.merge_patches=True", "test_evaluator.iou_thrs=0.5:0.95"]
    assert main(list(map(str, words))) == 0
    figures = json.loads((tmp_path / "here" / "errors.json").read_text())
    assert figures["all"]["hits"] + sum(figures["all"]["false_alarms"].values()) == 30
    assert "of the tiles" in figures["notes"][0]
    assert "dota/AP95" in log_of(tmp_path)
    assert (tmp_path / "out" / "Task1.zip").is_file()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"test_dataloader.dataset.ann_file": ""}, "the test set has no labels"),
        ({"test_evaluator.format_only": True}, "test_evaluator has no mmext.DOTAMetric, or only"),
    ],
)
def test_the_log_says_why_there_is_none(files, tmp_path, options, reason):
    assert not apis.test(*files, work_dir=tmp_path, out=tmp_path / "out", cfg_options=options)
    assert f"There is no error report: {reason}" in log_of(tmp_path)


def test_mistakes_are_refused_before_the_test(files, tmp_path):
    unscored = {"out": tmp_path / "out", "cfg_options": {"test_evaluator.format_only": True}}
    for options, words in [
        ({"errors_dir": files[0]}, "Name another with --errors-dir"),
        ({"errors_score_thr": math.nan}, "from 0 to 1"),
        ({"errors": False, "errors_dir": tmp_path}, "Leave out one"),
        ({"errors_dir": tmp_path, **unscored}, "can be no error report"),
    ]:
        with pytest.raises(UserError, match=words):
            apis.test(*files, work_dir=tmp_path, **options)
    assert not list((tmp_path / "out").iterdir())
