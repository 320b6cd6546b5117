"""The check of the data that training runs first."""

import pickle
import random
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS, MODELS, DefaultScope
from mmengine.runner import Runner

from mmext import apis
from mmext.data_tools.check import quick
from mmext.datasets import OrientedDataset
from mmext.evaluation import DOTAMetric
from mmext.utils import UserError
from tests.data_tools.own_data import write_folder, write_image

LOAD, LABELS = {"type": "mmext.LoadImage"}, {"type": "mmext.LoadRotatedAnnotations"}
HALVE = {"type": "Resize", "scale_factor": 0.5, "keep_ratio": True}
NAMES = ("ship", "truck", "container")


@pytest.fixture(autouse=True)
def _scope():
    with DefaultScope.overwrite_default_scope("mmdet"):
        yield


@pytest.fixture(scope="module")
def model(tiny_config):
    with DefaultScope.overwrite_default_scope("mmdet"):
        return MODELS.build(apis.load_config(tiny_config).model)


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("good"), 8, NAMES)


def dataset(folder, classes=NAMES, pipeline=(LOAD, LABELS)):
    return {
        "type": "mmext.OrientedDataset",
        "ann_file": str(folder),
        "data_prefix": {"img_path": str(folder)},
        "metainfo": {"classes": classes},
        "pipeline": list(pipeline),
        "serialize_data": False,  # That runs the garbage collector, which takes most of the time.
    }


def check(model, training, validation=None, rank=0):
    """Return the warnings, and the line that sums up."""
    built = [DATASETS.build(x) if isinstance(x, dict) else x for x in (training, validation)]
    loops = [SimpleNamespace(dataloader=SimpleNamespace(dataset=one)) for one in built]
    runner = Mock(
        spec=Runner,
        model=model,
        rank=rank,
        logger=Mock(),
        train_loop=loops[0],
        val_loop=validation and loops[1],
        val_evaluator=SimpleNamespace(metrics=[DOTAMetric()]),
    )
    quick.check_before_training(runner)
    warnings = [call.args[0] for call in runner.logger.warning.call_args_list]
    return warnings, runner.logger.info.call_args and runner.logger.info.call_args.args[0]


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ({"scale": 3}, "have their centre off the image"),
        ({"scale": 1.5, "stated": (192, 144)}, "is 128x96, not 192x144"),
        ({"scale": 0.5, "stated": (64, 48)}, "The boxes fit the stated size"),
        ({"scale": 1 / 128}, "fractions of the image|divided by"),
    ],
)
def test_boxes_at_another_scale_stop_it(model, good, tmp_path, labels, words):
    bad = dataset(write_folder(tmp_path, 8, NAMES, **labels))
    for pair in [(bad, None), (dataset(good), bad)]:
        with pytest.raises(UserError, match=words):
            check(model, *pair)


@pytest.mark.parametrize(
    ("training", "validation", "words"),
    [
        ({"classes": ("bus", *NAMES)}, {"classes": ("bus", *NAMES)}, "cannot learn 'container'"),
        ({}, {"classes": NAMES[::-1]}, "label 0 is 'ship' and 'container'"),
        ({"pipeline": [LOAD, HALVE, LABELS]}, {}, "scales the image by 0.5 before"),
        ({}, {"pipeline": [LOAD, LABELS, HALVE]}, "scales the boxes by 0.5"),
    ],
)
def test_slips_in_the_config_stop_it(model, good, training, validation, words):
    wrapped = {"type": "RepeatDataset", "times": 3, "dataset": dataset(good, **training)}
    with pytest.raises(UserError, match=words):
        check(model, wrapped, dataset(good, **validation))


def test_objects_that_no_anchor_matches_stop_it(model, good, monkeypatch):
    monkeypatch.setattr(model.bbox_head_init.assigner, "min_pos_iou", 0.3)
    shrunk = dataset(good, pipeline=[LOAD, LABELS, HALVE, HALVE])
    with pytest.raises(UserError, match=r"24 of 24 objects would match no anchor.*too small"):
        check(model, shrunk)


@pytest.mark.parametrize(
    ("labels", "classes", "words"),
    [
        ({"names": NAMES[:2]}, NAMES[:2], "num_classes is 3"),
        ({"names": NAMES}, (*NAMES, "unused"), "num_classes is 3"),
        ({"names": NAMES, "stated": (256, 192)}, NAMES, "may miss their objects"),
        ({"names": NAMES, "scale": 0.5}, NAMES, "as labels of smaller images would"),
    ],
)
def test_what_may_yet_train_is_a_warning(model, tmp_path, labels, classes, words):
    (warning,), _ = check(model, dataset(write_folder(tmp_path, 8, **labels), classes))
    assert words in warning


def test_it_reads_a_sample_and_more_only_in_doubt(model, tmp_path, monkeypatch):
    monkeypatch.setattr(quick, "_IMAGES", 20)
    write_folder(tmp_path, 60, NAMES)
    opened = Mock(wraps=quick.image_size)
    monkeypatch.setattr(quick, "image_size", opened)
    assert check(model, dataset(tmp_path))[0] == []
    assert opened.call_count == 20
    write_image(tmp_path / "01.png", [("rare", 60, 50, 40, 20, 0)])
    with pytest.raises(UserError, match="cannot learn 'rare'"):
        check(model, dataset(tmp_path, (*NAMES, "rare")))


def test_what_it_cannot_know_is_skipped_aloud(model, good):
    warnings, line = check(torch.nn.Linear(1, 1), [1, 2, 3])
    assert warnings == []
    assert "the labels of train, as it has no get_data_info" in line
    own = dataset(good, pipeline=[LOAD, HALVE, LABELS, lambda results: results])
    (warning,), line = check(model, own)
    assert "scales the image" in warning
    assert "Skipped: stopping on errors" in line


def test_data_for_other_tasks_and_own_data_sets_do_not_stop_it(model, good):
    masks = BaseDataset(lazy_init=True, serialize_data=False, pipeline=[LOAD])
    masks.data_list = [{"img_path": str(good / "00.png"), "seg_map_path": "00.png"}]
    masks._fully_initialized = True
    assert "its items have no instances" in check(model, masks)[1]

    class Mine(OrientedDataset):
        pass

    (warning,), _ = check(model, dataset(good), {**dataset(good, NAMES[::-1]), "type": Mine})
    assert "label 0 is 'ship' and 'container'" in warning
    # A model that tells no classes apart may be scored on any.
    assert check(torch.nn.Linear(1, 1), dataset(good), dataset(good, NAMES[::-1]))[0] == []


def test_it_draws_no_random_number(model, good):
    def state():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())
        )

    resize = {"type": "RandomResize", "scale": (128, 96), "ratio_range": (0.8, 1.2)}
    built, before = DATASETS.build(dataset(good, pipeline=[LOAD, LABELS, resize])), state()
    assert check(model, built) == ([], "Quick data check of 8 images: 0 error(s), 0 warning(s).")
    assert state() == before


def test_other_ranks_take_the_first_ones_verdict(model, good, monkeypatch):
    monkeypatch.setattr(quick, "first_message", lambda message: message or "from rank 0")
    with pytest.raises(UserError, match=r"^from rank 0$"):
        check(model, dataset(good), dataset(good, NAMES[::-1]), rank=1)


def test_training_runs_it_and_ends_with_the_same_weights(tiny_config, tmp_path):
    def train(**options):
        short = {"train_cfg.max_epochs": 1, "custom_hooks": []}
        return apis.train(tiny_config, work_dir=tmp_path, cfg_options={**short, **options})

    slip = {"val_dataloader.dataset.metainfo.classes": NAMES[::-1]}
    with pytest.raises(UserError, match="check_data=False"):
        train(**slip)
    assert not list(tmp_path.glob("*.pth"))
    weights = [run.model.state_dict() for run in (train(), train(check_data=False, **slip))]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
