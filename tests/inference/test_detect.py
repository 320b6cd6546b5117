import json
import os
import signal

import cv2
import numpy as np
import pytest
import torch
from mmdet.registry import MODELS

from mmext.apis import Detector, detect, find_config, load_config
from mmext.cli.main import main
from mmext.datasets import read_dota_labels
from mmext.datasets.io.image_files import distinct_names
from mmext.engine.config import scope_of
from mmext.inference import result_files
from mmext.inference.tiling import Tiling
from mmext.ops import box_iou_rotated
from mmext.utils import UserError
from tests.export.families import small
from tests.inference.bright_shapes import CLASSES, FIXED, HALVED, BrightShapes, scene


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        (FIXED, {}),
        (FIXED, {"scale": 2, "tile_size": 256, "overlap": 64}),
        (HALVED, {"tile_size": 256}),
        ((), {"tile_size": 256, "overlap": 40}),
    ],
)
def test_objects_on_seams_are_found_once_and_in_place(setup, steps, options):
    boxes = [(x, y, 60, 24, x + y) for x in range(45, 680, 70) for y in range(45, 420, 70)]
    boxes.append((350, 500, 600, 30, 0.05))
    detector = Detector(*setup(steps), **options)
    found = detector(scene((720, 560), boxes))
    assert len(detector.model.shapes) >= 12
    assert len(found.boxes) == len(boxes)
    iou = box_iou_rotated(torch.tensor(boxes), torch.from_numpy(found.boxes))
    assert iou.amax(dim=1).min() > 0.8


@pytest.mark.parametrize(
    ("steps", "options", "size", "inputs"),
    [
        (FIXED, {}, (128, 64), [(128, 256)]),
        (FIXED, {}, (300, 64), [(256, 256)] * 2),
        (FIXED, {"scale": 1}, (128, 64), [(256, 256)]),
        (FIXED, {"scale": 0.5}, (600, 64), [(256, 256)] * 2),
        (FIXED, {"whole": True}, (512, 64), [(32, 256)]),
        (FIXED, {"cfg_options": {"detect_cfg.whole": True}}, (512, 64), [(32, 256)]),
        (FIXED, {"cfg_options": {"detect_cfg.whole": True}, "scale": 1}, (99, 64), [(256, 256)]),
        ([{**FIXED[0], "scale": (400, 200)}], {}, (200, 400), [(400, 200)]),
        ([{"type": "Resize", "scale": (300, 200)}], {}, (310, 100), [(200, 300)] * 2),
        (HALVED, {}, (2048, 64), [(32, 1024)]),
        (HALVED, {}, (2049, 64), [(32, 1024)] * 2),
        (HALVED, {}, (1, 1), [(1, 1)]),
        (FIXED, {"whole": True}, (1024, 1), [(1, 256)]),
        ([{**HALVED[0], "scale_factor": 0.25}], {"whole": True}, (1, 40), [(10, 1)]),
        ((), {}, (1100, 64), [(64, 1024)] * 2),
    ],
)
def test_the_pipeline_sets_the_scale(setup, steps, options, size, inputs):
    detector = Detector(*setup(steps), **options)
    detector(scene(size))
    assert detector.model.shapes == inputs


def test_the_loading_steps_settings_hold(setup):
    scene((80, 60), path="a.png")
    for settings, channels, dtype in [
        ({"to_float32": True}, 3, torch.float32),
        ({"color_type": "grayscale"}, 1, torch.uint8),
    ]:
        steps = [{"type": "LoadImageFromFile", **settings}, {"type": "PackDetInputs"}]
        options = {"test_dataloader.dataset.pipeline": steps}
        pipeline = Detector(*setup(), cfg_options=options).pipeline
        inputs = pipeline.pack(pipeline.opener.read("a.png"))["inputs"]
        assert (len(inputs), inputs.dtype) == (channels, dtype)
        result = detect(*setup(), "a.png", out="out", cfg_options=options)
        assert len(result.images[0].corners) == 1


def test_mmrotates_dota_tiles_are_never_enlarged(setup):
    detector = Detector(*setup(FIXED, dataset="DOTADataset"))
    assert detector(scene((128, 64))).boxes[0, :2] == pytest.approx([40, 30], abs=1)
    assert detector.model.shapes == [(256, 256)]


def test_the_files(setup, tmp_path, capsys):
    scene((600, 300), [(250, 100, 80, 30, 0.5)], "in/deep/a b.PNG")
    (tmp_path / "in/a b.xml").write_text("<annotation/>")
    assert main(["detect", *setup(FIXED), "in", "in/deep/a b.PNG", "--out", "in/out"]) == 0
    assert "600 x 300, 8 tile(s), 1 object(s)" in capsys.readouterr().err
    # A second run replaces the first's files, and does not take its pictures for input.
    result = detect(*setup(FIXED), "in", out="in/out")
    out = tmp_path / "in/out"
    files = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    tasks = {"Task1/Task1_oil-tank.txt", "Task1/Task1_ship.txt"}
    assert files == {".checksums-1", "detections.json", "pictures/a b.jpg", "dota/a b.txt", *tasks}

    document = json.loads((out / "detections.json").read_text())
    assert (document["version"], document["complete"], document["skipped"]) == (1, True, [])
    (image,) = document["images"]
    (one,) = image.pop("objects")
    assert image == {
        "path": "in/deep/a b.PNG",
        "name": "a b",
        "tiles": 8,
        "width": 600,
        "height": 300,
    }
    assert (one["class"], one["label"], one["score"]) == ("oil tank", 0, 0.75)
    assert one["box"][:4] == pytest.approx([250, 100, 80, 30], abs=2.5)
    assert one["box"][4] == pytest.approx(0.5, abs=0.02)
    corners = read_dota_labels(out / "dota/a b.txt", CLASSES).corners
    np.testing.assert_allclose(corners, [one["corners"]], atol=0.011)
    np.testing.assert_allclose(corners, result.images[0].corners, atol=0.011)
    picture = cv2.imread(str(out / "pictures/a b.jpg")).astype(int)
    coloured = np.argwhere(np.ptp(picture, axis=2) > 80)
    assert picture.shape == (300, 600, 3)
    assert np.median(coloured, axis=0) == pytest.approx([100, 250], abs=20)


def test_the_picture_size(setup, tmp_path):
    scene((600, 300), path="a.png")
    detect(*setup(), "a.png", out="small", picture_size=200)
    assert cv2.imread("small/pictures/a.jpg").shape == (100, 200, 3)
    detect(*setup(), "a.png", out="none", picture_size=0)
    assert not (tmp_path / "none/pictures").exists()


def test_it_goes_on_past_bad_input(setup, tmp_path, capsys):
    for path in ("x/a.png", "y/a.png", "z/\x1b[bold]\udcff.png"):
        scene((80, 60), path=path)
    (tmp_path / "x/0.jpg").write_text("not an image")
    (tmp_path / "empty").mkdir()
    assert main(["detect", *setup(), "x", "gone.png", "empty", "y", "z", "--out", "out"]) == 1
    told = capsys.readouterr().err
    for words in ("skipped: x/0.jpg", "skipped: gone.png", "3 input(s) were", r"\x1b[bold]\udcff"):
        assert words in told
    document = json.loads((tmp_path / "out/detections.json").read_text())
    assert [one["path"] for one in document["skipped"]] == ["gone.png", "empty", "x/0.jpg"]
    assert [one["name"] for one in document["images"]][:2] == ["x_a", "y_a"]
    assert len(list((tmp_path / "out/pictures").iterdir())) == 3


def test_an_interrupted_run_keeps_what_it_found(setup, tmp_path, monkeypatch):
    scene((80, 60), path="in/a.png")
    scene((90, 60), path="in/b.png")
    forward = BrightShapes.forward

    def once(self, **batch):
        if self.shapes:
            raise KeyboardInterrupt
        return forward(self, **batch)

    monkeypatch.setattr(BrightShapes, "forward", once)
    assert main(["detect", *setup(), "in", "--out", "out"]) == 130
    document = json.loads((tmp_path / "out/detections.json").read_text())
    assert (document["complete"], len(document["images"])) == (False, 1)


@pytest.mark.parametrize("stage", ["forward", "picture"])
def test_sigterm_over_an_earlier_result(setup, tmp_path, monkeypatch, stage):
    for name in "abc":
        scene((80, 60), path=f"in/{name}.png")
    words = ["detect", *setup(), "in", "--out", "out"]
    index, earlier = tmp_path / "out/detections.json", tmp_path / "out/detections.earlier.json"
    assert main(words) == 0
    first, as_after_a_kill = index.read_bytes(), []
    owner, name = (BrightShapes, "forward") if stage == "forward" else (result_files, "write_image")
    function = getattr(owner, name)

    def terminated_at_the_second_image(*args, **kwargs):
        as_after_a_kill.append(json.loads(index.read_text()))
        if len(as_after_a_kill) == 2:
            signal.raise_signal(signal.SIGTERM)
        return function(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, terminated_at_the_second_image)
        assert main(words) == 143
    done = 1 if stage == "forward" else 2
    for document, count in [(as_after_a_kill[1], 1), (json.loads(index.read_text()), done)]:
        assert document["complete"] is False
        assert [image["objects"][0]["score"] for image in document["images"]] == [0.75] * count
    assert sum(len(path.read_text().splitlines()) for path in index.parent.glob("Task1/*")) == done
    assert earlier.read_bytes() == first
    assert main(words) == 0
    assert (index.read_bytes(), earlier.exists()) == (first, False)


def test_equal_stems_get_names_of_their_own(tmp_path):
    files = ["x/a.png", "y/A.png", "x/b.png", "x/b.jpg", "p/x/c.png", "q/x/c.png", "c_2.png"]
    names = distinct_names([tmp_path / file for file in files])
    assert names == ["x_a", "y_A", "b_png", "b_jpg", "c", "c_3", "c_2"]
    files = ["a\nb.png", ".x/d.png", "y/d.png", f"{'船' * 80}1.png", f"{'船' * 80}2.png"]
    names = distinct_names([tmp_path / file for file in files])
    assert names == ["a_b", "_x_d", "y_d", "船" * 66, "船" * 66 + "_2"]


def test_it_replaces_nothing_of_the_users(setup, tmp_path):
    scene((80, 60), path="mine/pictures/a.jpg")
    scene((80, 60), path="a.png")
    before = (tmp_path / "mine/pictures/a.jpg").read_bytes()
    with pytest.raises(UserError, match="mmext detect did not write it"):
        detect(*setup(), "a.png", out="mine")
    detect(*setup(), "a.png", out="out")
    (tmp_path / "link.jpg").symlink_to("out/pictures/a.jpg")
    for image, out in [
        ("mine/pictures", "mine"),
        ("out/pictures/a.jpg", "out"),
        ("link.jpg", "out"),
    ]:
        with pytest.raises(UserError, match="results would be written to"):
            detect(*setup(), image, out=out)
    assert (tmp_path / "mine/pictures/a.jpg").read_bytes() == before


@pytest.mark.parametrize(
    ("meta", "options", "classes"),
    [
        ({"CLASSES": ["a", "b"]}, {}, ("a", "b")),
        ({}, {"test_dataloader.dataset.metainfo.classes": ("c", "d")}, ("c", "d")),
        ({}, {}, ("class-0", "class-1")),
        (
            {},
            {"test_dataloader.dataset.type": "WIDERFaceDataset", "model.num_classes": 1},
            ("face",),
        ),
    ],
)
def test_class_names(setup, meta, options, classes):
    assert Detector(*setup(meta=meta), cfg_options=options).classes == classes


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--overlap", "256"], "--overlap must be a whole number from 0 to 255"),
        (["--tile-size", "8"], "--tile-size must be"),
        (["--tile-size", "100000"], "--tile-size must be a whole number from 32 to 16384"),
        (["--cfg-options", "detect_cfg=3"], "detect_cfg must be a dict"),
        (["--scale", "nan"], "--scale must be"),
        (["--score-thr", "30"], "--score-thr must be"),
        (["--whole", "--scale", "1"], "--whole cuts no tiles"),
        (["--cfg-options", "detect_cfg.size=1"], "detect_cfg has no setting 'size'"),
        (["--out", "a.png"], "Cannot make the output folder"),
    ],
)
def test_bad_settings(setup, capsys, flags, words):
    scene((80, 60), path="a.png")
    assert main(["detect", *setup(FIXED), "a.png", "--out", "out", *flags]) == 1
    assert words in capsys.readouterr().err


def test_a_checkpoint_runs_no_code(setup):
    with pytest.raises(UserError, match="could run code"):
        Detector(*setup(meta={"call": os.getcwd}))


@pytest.mark.parametrize(
    ("name", "tiling"),
    [
        ("s2anet/s2anet_r18_hituav.py", Tiling(0.75, (1365, 1365), 267)),
        ("oriented_rcnn/oriented_rcnn_tiny_scenes.py", Tiling(1, (1024, 1024), 200)),
        ("faster_rcnn/faster_rcnn_tiny_scenes.py", Tiling(1, (1024, 1024), 200)),
    ],
)
def test_each_family_needs_no_data_and_no_download(name, tiling, tmp_path, monkeypatch):
    monkeypatch.setenv("MMEXT_DATA", str(tmp_path / "nowhere"))
    monkeypatch.setattr("mmext.models.pretrained.download", pytest.fail)
    cfg = load_config(find_config(name))
    torch.manual_seed(0)
    with scope_of(cfg):
        weights = MODELS.build(cfg.model).state_dict()
    torch.save({"state_dict": weights}, tmp_path / "model.pth")
    detector = Detector(find_config(name), tmp_path / "model.pth", score_thr=0)
    assert detector.tiling == tiling
    assert detector.classes == cfg.metainfo.classes
    found = detector(scene((tiling.tile[0] + 300, 48)))
    assert found.boxes[:, 0].max() > tiling.tile[0]
    assert ("faster" in name) == (np.abs(np.sin(2 * found.boxes[:, 4])).max() < 1e-6)


@pytest.mark.parametrize("family", ["s2anet", "oriented_rcnn", "faster_rcnn"])
def test_the_dota_configs_pad_a_small_image_as_split_does(setup, family):
    options = {
        "detect_cfg": dict(load_config(find_config(f"{family}/{family}_r50_dota.py")).detect_cfg)
    }
    detector = Detector(*setup(FIXED), cfg_options=options)
    assert detector(scene((128, 64))).boxes[0, :2] == pytest.approx([40, 30], abs=1)
    assert detector.model.shapes == [(256, 256)]


def test_the_configs_limits_do_not_thin_a_crowded_tile(tiny_config, tmp_path):
    torch.manual_seed(0)
    cfg = load_config(tiny_config)
    with scope_of(cfg):
        torch.save({"state_dict": MODELS.build(cfg.model).state_dict()}, tmp_path / "model.pth")

    def count(limit, **options):
        limits = {"model.test_cfg.nms_pre": limit, "model.test_cfg.max_per_img": limit}
        detector = Detector(tiny_config, tmp_path / "model.pth", cfg_options=limits, **options)
        return len(detector(scene((128, 128))).boxes)

    assert count(2, score_thr=1e-6) == count(-1, score_thr=1e-6) > 10
    assert count(2, score_thr=1e-6, whole=True) == count(2, score_thr=0) == 2


def test_a_second_run_keeps_corrected_labels(setup, tmp_path):
    scene((80, 60), path="in/a.png")
    detect(*setup(), "in", out="out")
    assert detect(*setup(), "in", out="out", score_thr=0.9).images
    scene((80, 60), path="in/b.png")
    mine = {tmp_path / "out/dota/a.txt": "corrected", tmp_path / "out/dota/b.txt": ""}
    for file, text in mine.items():
        file.write_text(text)
    with pytest.raises(UserError, match=r"2 file.* edited or added.* out/dota/a.txt, out/dota/b"):
        detect(*setup(), "in", out="out")
    scene((80, 60), path="c.png")
    detect(*setup(), "c.png", out="out")
    assert {file: file.read_text() for file in mine} == mine


def test_the_search_passes_over_old_pictures_and_tells_of_links(setup, tmp_path, monkeypatch):
    told = []
    monkeypatch.setattr("mmext.datasets.io.image_files.warn", told.append)
    scene((80, 60), path="in/pictures/a.png")
    detect(*setup(), "in", out="in/first")
    (tmp_path / "in/link").symlink_to(tmp_path)
    assert [image.name for image in detect(*setup(), "in", out="in/second").images] == ["a"]
    assert told == ["Links to folders are searched only if you name them: in/link."]


def test_classes_that_differ_in_a_vowel_sign_get_files_of_their_own(setup, tmp_path):
    scene((80, 60), path="a.png")
    detect(*setup(meta={"CLASSES": ["कील", "काल"]}), "a.png", out="out")
    assert set(os.listdir("out/Task1")) == {"Task1_कील.txt", "Task1_काल.txt"}


@pytest.mark.parametrize(
    ("options", "side"),
    [({"tile_size": 650}, 704), ({"tile_size": 500}, 640), ({"scale": 6}, 704), ({}, 640)],
)
def test_a_model_that_its_pipeline_pads_for_takes_any_tile(tmp_path, options, side):
    cfg, model = small("mmdet/rtmdet")
    cfg.dump(tmp_path / "config.py")
    torch.save({"state_dict": model.state_dict()}, tmp_path / "model.pth")
    detector, shapes = Detector(tmp_path / "config.py", tmp_path / "model.pth", **options), []
    detector.model.backbone.register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape[2:]))
    detector(scene((80, 60)))
    assert shapes == [(side, side)]
