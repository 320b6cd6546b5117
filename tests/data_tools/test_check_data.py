"""``mmext check-data``: its report, its sheet, and the config that it writes."""

import importlib.util
import json
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.registry import DATASETS, MODELS, TASK_UTILS, DefaultScope
from mmengine.structures import InstanceData

from mmext.apis import check_data, find_config, load_config
from mmext.cli.main import main
from mmext.data_tools.check import anchors, train_settings
from mmext.data_tools.check.annotations import SplitAnnotations
from mmext.datasets import LabelledImage, Labels
from mmext.hooks.model_accuracy.positives import PositiveCounter
from mmext.structures import boxes_to_corners
from mmext.utils import UserError
from tests.data_tools.own_data import TINY_MODEL, write_folder, write_image
from tests.datasets.label_files import label_text, write
from tests.ecosystem.families import BY_NAME


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def built(cfg, role):
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        return DATASETS.build(cfg[f"{role}_dataloader"].dataset)


def annotations_of(boxes, size):
    corners = boxes_to_corners(torch.as_tensor(boxes, dtype=torch.float64)).numpy()
    zeros = np.zeros(len(corners), np.int64)
    labels = Labels(corners, zeros, zeros, zeros, zeros.astype(bool))
    return SplitAnnotations(
        "train", ["car"], [LabelledImage(Path("a.png"), None, labels, None)], [size]
    )


def test_three_commands_lead_from_labels_to_pictures(tmp_path, monkeypatch, capsys):
    write_folder(Path("my-data"), 3)
    assert main(["check-data", "my-data", "--write-config", "mine.py"]) == 0
    assert "Scores come from the training images" in capsys.readouterr().out
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    tiny = [
        "--cfg-options",
        *(f"{key}={value}".replace(" ", "") for key, value in TINY_MODEL.items()),
    ]
    short = ["train_cfg.max_iters=2", "train_dataloader.batch_size=2", "custom_hooks=[]"]
    assert main(["train", "../mine.py", *tiny, *short]) == 0
    assert "Quick data check of 6 images: 0 error(s), 0 warning(s)." in capsys.readouterr().out
    detect = ["detect", "../mine.py", "work_dirs/mine/iter_2.pth", "../my-data", "--out", "found"]
    assert main([*detect, "--score-thr", "0", *tiny, "model.test_cfg.score_thr=0.0"]) == 0
    assert sorted(path.stem for path in Path("found/pictures").iterdir()) == ["00", "01", "02"]
    assert {line.split()[8] for line in Path("found/dota/00.txt").read_text().splitlines()} <= {
        "car",
        "ship",
    }
    assert Path("found/dota/00.txt").read_text()


def test_the_report_counts_and_names_every_fault(capsys):
    cars = [("car", 30, 30, 40, 20, 0), ("car", 90, 60, 20, 40, 0), ("car", 60, 50, 40, 20, 30)]
    write_image(Path("d/a.png"), [*cars, cars[0], ("car", 300, 30, 40, 20, -30)])
    write_image(Path("d/b.png"), [("ship", 60, 50, 60, 10, 60), ("ship", 20, 20, 30, 0, 0)])
    for name in ("bare", "gone", "cut"):
        write_image(Path(f"d/{name}.png"), [])
    Path("d/bare.xml").unlink()
    Path("d/gone.png").unlink()
    Path("d/cut.png").write_bytes(Path("d/cut.png").read_bytes()[:80])

    report = check_data("d", write_config="mine.py", sheet="sheet.png")
    train = report.splits["train"]
    assert (train.format, train.images, train.empty_images) == ("rolabelimg", 4, 2)
    assert train.image_sizes == {(128, 96): 3}
    assert [path.name for path in train.images_without_labels] == ["bare.png"]
    assert [path.name for path in train.labels_without_images] == ["gone.xml"]
    car, ship = train.classes["car"], train.classes["ship"]
    assert (car.objects, car.images, car.off_image, car.no_area) == (5, 1, 1, 0)
    assert (ship.objects, ship.images, ship.off_image, ship.no_area) == (2, 1, 0, 1)
    assert (car.angles, ship.angles) == ((2, 1, 0, 1, 0, 1), (0, 0, 1, 0, 0, 0))
    assert (*car.long_side, *ship.short_side) == pytest.approx((40, 40, 40, 10, 10, 10))
    found = {problem.kind: problem.message for problem in report.problems}
    assert "a.xml line 6" in found["off-image"]
    assert "a.xml line 5" in found["repeat"]
    assert "cut.png" in found["image"]
    assert {problem.kind for problem in report.errors} == {"no-image", "image"}
    assert report.config is None
    assert not Path("mine.py").exists()
    sheet = cv2.imread("sheet.png")
    assert ((sheet[..., 2] > 200) & (sheet[..., :2] < 90).all(axis=2)).any()

    assert main(["check-data", "d", "--headers-only"]) == 1
    out, err = capsys.readouterr()
    assert "car          5       1  40 (40-40)  20 (20-20)    40%     20%" in out
    assert "The data has 1 error(s)" in err
    assert Path("work_dirs/check-data/d.jpg").is_file()


def test_unmatched_objects_follow_the_configs_threshold_and_resize(tiny_config):
    objects = [("ship", 32, 32, 8, 8, 0), ("truck", 96, 64, 32, 32, 0)]
    write_image(Path("d/a.png"), objects)
    pipeline = [{"type": "mmext.LoadImage"}, {"type": "mmext.LoadRotatedAnnotations"}]

    def check(scale):
        resize = {"type": "Resize", "scale": scale, "keep_ratio": True}
        dataset = {"type": "mmext.OrientedDataset", "data_root": "d", "ann_file": "."}
        dataset |= {"data_prefix": {"img_path": "."}, "pipeline": [*pipeline, resize]}
        options = {"val_dataloader": None, "test_dataloader": None}
        options["train_dataloader.dataset"] = dataset
        options["model.train_cfg.init.assigner.min_pos_iou"] = 0.3
        return check_data(tiny_config, cfg_options=options)

    (problem,) = check([128, 128]).errors
    assert "Resize fails on an image of 128x96" in problem.message
    outcomes = []
    for scale in (128, 512):
        report = check((scale, scale))
        ship = report.splits["train"].classes["ship"]
        told = [problem.message for problem in report.problems if problem.kind == "anchors"]
        outcomes.append((ship.no_anchor, round(ship.best_iou, 3), len(told)))
        assert all("a.xml line 2" in text and "too small" in text for text in told)
    assert outcomes == [(1, round(8**2 / 32**2, 3), 1), (0, 1, 0)]


def test_s2anets_horizontal_anchors_are_matched_as_rotated_ones():
    model = load_config(find_config("s2anet/s2anet_tiny_scenes.py")).model
    model.bbox_head_init.anchor_generator = dict(
        type="mmext.PriorBoxGenerator", strides=[8, 16, 32], ratios=[], min_sizes=[24, 48, 96]
    )
    with DefaultScope.overwrite_default_scope("mmdet"):
        stage = anchors.find_anchor_head(MODELS.build(model))
    anns = annotations_of(np.array([[44.0, 28, 24, 18, 0]]), (160, 96))
    assert anchors.match_anchors(anns, *stage, 1).best_iou == pytest.approx([0.75])


@pytest.mark.parametrize("family", ["s2anet", "oriented_rcnn", "faster_rcnn"])
def test_it_finds_what_the_models_own_loss_leaves_unmatched(family, monkeypatch):
    cfg = load_config(find_config(f"{family}/{family}_tiny_scenes.py"))
    settings = cfg.model.train_cfg["init" if family == "s2anet" else "rpn"]
    settings.assigner.min_pos_iou, settings.allowed_border = 0.3, 0
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(cfg.model)
    boxes = np.random.default_rng(0).uniform((0, 0, 4, 4, -1), (160, 96, 50, 20, 1), (40, 5))
    anns, (name, head) = annotations_of(boxes, (160, 96)), anchors.find_anchor_head(model)
    matches = anchors.match_anchors(anns, name, head, 1)

    truth = anns.boxes
    if family == "faster_rcnn":
        truth = np.hstack([anns.corners.min(axis=1), anns.corners.max(axis=1)])
    objects = InstanceData(bboxes=torch.tensor(truth).float(), labels=torch.zeros(40).long())
    meta = {"img_shape": (96, 160), "pad_shape": (96, 160)}
    counter = PositiveCounter(model)
    counter.attach([objects.labels])
    features = model.extract_feat(torch.zeros(1, 3, 96, 160))
    head.loss(features, [DetDataSample(metainfo=meta, gt_instances=objects)])
    (tally,) = counter.take().values()
    assert 0 < matches.unmatched.sum() == tally.unmatched < 40
    assert sorted(anns.boxes[matches.unmatched, 0]) == pytest.approx(
        sorted(example[0] for example in tally.examples), abs=1e-3
    )

    monkeypatch.setattr(anchors, "_CROP_SIZE", 768)
    far = annotations_of(boxes + np.array([9984, 4992, 0, 0, 0]), (20000, 20000))
    near = annotations_of(boxes + np.array([192, 192, 0, 0, 0]), (640, 640))
    ious = [anchors.match_anchors(one, name, head, 1).best_iou for one in (far, near)]
    np.testing.assert_allclose(*ious, atol=1e-3)


@pytest.mark.parametrize("family", ["gliding_vertex", "rotated_atss"])
def test_mmrotates_assigners_get_the_boxes_that_they_take(family):
    if importlib.util.find_spec("mmrotate") is None:
        pytest.skip("MMRotate is not installed")
    model = load_config(BY_NAME[f"mmrotate/{family}"].path).model
    train_cfg = model.train_cfg.get("rpn", model.train_cfg)
    generator = model.get("rpn_head", model.get("bbox_head")).anchor_generator
    with DefaultScope.overwrite_default_scope("mmrotate"):
        parts = [TASK_UTILS.build(one) for one in (generator, train_cfg.assigner)]
    head = SimpleNamespace(prior_generator=parts[0], assigner=parts[1], train_cfg=train_cfg)
    # Both have a square anchor of 32 px here.
    matches = anchors.match_anchors(
        annotations_of([(128, 128, 32, 32, 0)], (256, 256)), "", head, 1
    )
    assert matches.best_iou == pytest.approx([1])
    assert not matches.unmatched.any()


def test_a_config_with_slips_fails_with_all_of_them(tiny_config, capsys):
    options = [
        "model.bbox_head_init.num_classes=5",
        "model.bbox_head_refine.num_classes=5",
        "val_dataloader.dataset.metainfo.classes=(truck,ship,container)",
        "val_dataloader.dataset.pipeline.2.scale_factor=0.5",
        "test_dataloader.dataset.data_root=absent",
    ]
    assert main(["check-data", str(tiny_config), "--cfg-options", *options]) == 1
    errors = "".join(x for x in capsys.readouterr().out.splitlines() if x.startswith("error: "))
    for words in ("num_classes is 5", "label 0 is 'ship' and 'truck'", "boxes by 0.5", "absent"):
        assert words in errors


def test_names_and_paths_stay_text_and_a_fifth_is_held_out(monkeypatch):
    monkeypatch.setenv("WHO", "replaced")
    names = ('a "b" \\n', "it's {{$WHO:x}}", "{{{fileBasename}}}", "{{ _base_.model }} 船")
    folder = write_folder(Path("my \"{{fileDirname}}\" \\x 'data'\n"), 15, names)
    report = check_data(folder, write_config="sub/mine.py")
    cfg = load_config(report.config)
    assert cfg.classes == tuple(sorted(names))
    assert cfg.data_root == str(folder.resolve())
    assert cfg.model.bbox_head.num_classes == 4
    taught, asked = (
        {dataset.get_data_info(index)["img_id"] for index in range(len(dataset))}
        for dataset in (built(cfg, "train"), built(cfg, "val"))
    )
    assert 0 < len(asked) < len(taught)
    assert len(taught | asked) == len(taught) + len(asked) == 15
    assert check_data(report.config, cfg_options=TINY_MODEL).problems == []


def test_nothing_is_overwritten_unasked():
    write_folder(Path("d"), 1)
    Path("mine.py").write_text("mine = 1\n")
    image = Path("d/00.png").read_bytes()
    with pytest.raises(UserError, match="--overwrite"):
        check_data("d", write_config="mine.py")
    with pytest.raises(UserError, match="is one of the images"):
        check_data("d", sheet="d/00.png")
    assert (Path("mine.py").read_text(), Path("d/00.png").read_bytes()) == ("mine = 1\n", image)
    check_data("d", write_config="mine.py", overwrite=True)
    assert load_config("mine.py").classes == ("car", "ship")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent", "There is nothing at absent"),
        ("d/00.xml", "is no config"),
        ("empty.py", "has no train_dataloader"),
        ("empty.py --write-config new.py", "are for a folder"),
        ("d --write-config new.txt", "a .py file"),
        ("d --sheet new.pdf", "a .png or .jpg file"),
        ("d --format voc2", "voc2"),
        ("d --cfg-options a=1", "changes a config"),
        ("d --minutes 5", "Add --write-config"),
        ("d --write-config new.py --minutes nan", "--minutes must be"),
        ("d --write-config new.py --size small --base empty.py", "Give one of them"),
        ("d --write-config new.py --base empty.py", "needs a whole config"),
        ("d --write-config new.py --base absent.py", "no config file"),
        ("d --write-config empty.py --overwrite --base empty.py", "is the base itself"),
        ("d --write-config new.py --base mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py", "masks"),
    ],
)
def test_each_mistake_is_named(words, message, capsys):
    write_folder(Path("d"), 1)
    Path("empty.py").write_text("a = 1\n")
    assert main(["check-data", *words.split()]) == 1
    assert message in capsys.readouterr().err


def test_large_images_are_cut_into_tiles(monkeypatch):
    monkeypatch.setattr(train_settings, "_MAX_PIXELS", 10**5)
    objects = [("big car", 100, 100, 40, 20, 30), ("big car", 1700, 150, 40, 20, 60)]
    write_image(Path("d/a.png"), objects, size=(1800, 200))
    Path("mine_tiles").mkdir()
    cfg = load_config(check_data("d", write_config="mine.py").config)
    assert Path(cfg.data_root).name == "mine_tiles_2"
    dataset = built(cfg, "train")
    assert [len(dataset.get_data_info(index)["instances"]) for index in range(2)] == [1, 1]
    assert dataset[0]["inputs"].shape == (3, 128, 128)


def test_a_stock_data_set_in_wrappers():
    write_folder(Path("d"), 2)
    images = [{"id": i, "file_name": f"0{i}.png", "width": 128, "height": 96} for i in range(2)]
    boxes = [
        {"id": i, "image_id": i, "category_id": 7, "bbox": [10, 20, 20, 50], "area": 1000}
        for i in range(2)
    ]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 7, "name": "car"}]}
    Path("d/coco.json").write_text(json.dumps(coco))
    inner = {
        "type": "CocoDataset",
        "ann_file": "d/coco.json",
        "data_prefix": {"img": "d"},
        "metainfo": {"classes": ["car"]},
        "pipeline": [{"type": "LoadImageFromFile"}, {"type": "LoadAnnotations"}],
    }
    repeated = {"type": "RepeatDataset", "times": 9, "dataset": inner}
    loader = {"dataset": {"type": "ConcatDataset", "datasets": [repeated, inner]}}
    Path("c.json").write_text(json.dumps({"default_scope": "mmdet", "train_dataloader": loader}))
    report = check_data("c.json")
    assert report.problems == []
    assert list(report.splits) == ["train 1", "train 2"]
    car = report.splits["train 1"].classes["car"]
    assert (car.objects, car.long_side[1], car.angles[3]) == (2, pytest.approx(50), 2)


def test_splits_with_lists_of_their_own_are_joined_by_name():
    for part, name in ("train", "car"), ("val", "ship"):
        files = {"a.png": None, "a.txt": "0 10 20 50 20 50 30 10 30", "classes.txt": name}
        write(Path("data", part), files)
    report = check_data("data")
    counts = [[one.objects for one in split.classes.values()] for split in report.splits.values()]
    assert counts == [[1, 0], [0, 1]]


def test_a_folder_tells_of_unread_labels_and_shared_images():
    files = {f"images/{name}.png": None for name in "abc"}
    files |= {f"labels/{name}.txt": label_text("dota") for name in "abc"}
    write(Path("data"), files | {"trainval.txt": "a\nb", "val.txt": "b"})
    text = str(check_data("data"))
    assert "are not read: c.txt" in text
    assert "val: 1 image(s) are also in train" in text
    (problem,) = check_data("data/images").errors
    assert "Found no labels for the images" in problem.message
