"""A written recipe with a heading through the commands, where its averaged weights must arrive."""

import pickle
import uuid

import pytest
import torch

from mmext import apis
from mmext.engine.checkpoint.files import load_checkpoint
from tests.data_tools.own_data import TINY_MODEL, write_folder
from tests.engine import toy

SCORES = "bbox_head.conv_cls.weight"
# With so low a gamma, a few steps set the average well apart from the last weights.
AVERAGE = dict(type="EMAHook", ema_type="ExpMomentumEMA", momentum=0.1, gamma=1, interval=2)
QUICK = {
    **TINY_MODEL,
    "custom_hooks": [{**AVERAGE, "update_buffers": True}],
    "train_cfg.max_iters": 5,
    "train_dataloader.batch_size": 2,
    "default_hooks.checkpoint.interval": 3,
    "model.test_cfg.score_thr": 0.0,
    "model.test_cfg.max_per_img": 5,
    "check_data": False,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("recipe")
    files = dict(write_config=root / "c.py", sheet=root / "sheet.jpg")
    config = apis.check_data(write_folder(root / "d", 2), heading=["ship"], **files).config
    # The checkpoints must have the config, for its heading.
    apis.train(config, work_dir=root / "run", cfg_options=QUICK)
    return config, root / "run"


def test_a_resumed_run_ends_with_the_same_average(run, tmp_path):
    config, folder = run
    toy.train(config, tmp_path, QUICK, resume=folder / "iter_3.pth")
    straight, resumed = (load_checkpoint(str(one / "iter_5.pth")) for one in (folder, tmp_path))
    for key in ("state_dict", "ema_state_dict"):
        torch.testing.assert_close(resumed[key], straight[key], rtol=0, atol=0)
    last = straight["ema_state_dict"][f"module.{SCORES}"]
    assert not torch.equal(straight["state_dict"][SCORES], last)


def test_a_test_with_the_classes_swapped_finds_what_detection_does(run, tmp_path):
    config, folder = run
    options = {
        **QUICK,
        "test_dataloader.dataset.metainfo.classes": ("ship", "car"),
        "model.bbox_head.heading": [0],
        "experiment_name": uuid.uuid4().hex,
    }
    out = tmp_path / "found.pkl"
    with toy.quick_runners():
        apis.test(config, folder, work_dir=tmp_path, cfg_options=options, out=out, errors=False)
    image = pickle.loads(out.read_bytes())[0]
    tested = image["pred_instances"]
    detector = apis.Detector(config, folder, score_thr=0, whole=True, cfg_options=options)
    found = detector(image["img_path"])
    assert [detector.classes[label] for label in found.heading_labels] == ["ship"]
    assert (1 - found.labels).tolist() == tested["labels"].tolist()
    torch.testing.assert_close(torch.from_numpy(found.scores), tested["scores"], rtol=1e-5, atol=0)
