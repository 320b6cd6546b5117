"""Two processes: exact resumption, the metrics of one process, and the scripts that start them."""

import json
import os
import pickle
import select
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
import torch

from mmext import apis
from mmext.datasets import generate_scenes
from tests.engine import toy
from tests.hooks import test_all_hooks as real
from tests.support.forked import forked_ranks
from tests.support.processes import ROOT

pytestmark = real.pytestmark

BATCHINGS = [
    {},
    {"test_dataloader.batch_size": 1},
    {"test_dataloader.batch_size": 8},
    {"test_dataloader.batch_size": 8, "test_dataloader.sampler.round_up": False},
    {"test_dataloader.drop_last": True, "test_dataloader.dataset.size": 7},
    {"test_dataloader.sampler.shuffle": True},
]


def score(config, folder, options, **arguments):
    weights, work_dir = folder / "epochs/epoch_3.pth", folder / "test"
    with toy.quick_runners():
        metrics = apis.test(config, weights, work_dir=work_dir, cfg_options=options, **arguments)
    return metrics["toy/score"], metrics["toy/count"]


def detect(folder, name, **arguments):
    config, weights = folder / "five_sizes.py", folder / "epoch_1.pth"
    with toy.quick_runners():
        apis.test(config, weights, work_dir=folder, out=folder / name, errors=False, **arguments)


def prepare_images_of_five_sizes(tiny_config, folder):
    generate_scenes(folder / "val", 5, seed=2, size=128)
    for index, path in enumerate(sorted((folder / "val/images").iterdir())):
        wider = cv2.copyMakeBorder(cv2.imread(str(path)), 0, 0, 0, 32 * index, cv2.BORDER_REFLECT)
        cv2.imwrite(str(path), wider)
    with toy.quick_runners():
        real.run(tiny_config, folder, {"train_cfg.max_epochs": 1, "custom_hooks": []})
    (folder / "five_sizes.py").write_text(
        f"_base_ = {str(tiny_config)!r}\ncustom_hooks = []\n"
        f"test_dataloader = dict(dataset=dict(data_root={str(folder)!r}))\n"
    )


@pytest.fixture(scope="module")
def two_ranks(toy_config, tiny_config, tmp_path_factory):
    """Starting the processes costs more than all that they do, so they are started once."""
    folder = tmp_path_factory.mktemp("two")
    prepare_images_of_five_sizes(tiny_config, folder)
    forked_ranks(Path(__file__).with_name("on_two_ranks.py"), toy_config, folder)
    return folder, [torch.load(folder / f"outcomes{rank}.pt") for rank in range(2)]


def test_each_rank_resumes_exactly(two_ranks):
    _, ranks = two_ranks
    for outcomes in ranks:
        for unbroken, resumed in outcomes["pairs"]:
            assert resumed == unbroken
    # So it was each rank's own statistics that came back.
    first, second = (rank["pairs"][0][0][0]["module.layers.1.running_mean"] for rank in ranks)
    assert first != second


def test_ranks_that_would_start_apart_are_stopped(two_ranks):
    assert all("different iterations, [3, 6]" in outcomes["apart"] for outcomes in two_ranks[1])


def test_a_measure_that_fails_on_one_rank_is_left_out_on_all(two_ranks):
    assert [outcomes["accelerated"] for outcomes in two_ranks[1]] == [["faulty"]] * 2


def test_every_rank_is_refused_a_folder_that_is_in_use(two_ranks):
    assert all("Another `mmext train` is running" in outcomes["taken"] for outcomes in two_ranks[1])


def test_sigterm_to_one_rank_stops_all_at_a_place_that_resumes_exactly(two_ranks):
    for outcomes in two_ranks[1]:
        assert outcomes["terminated"] == [outcomes["pairs"][0][0]] * 2


def test_the_metrics_are_those_of_one_process(toy_config, two_ranks):
    folder, ranks = two_ranks
    alone = [score(toy_config, folder, options) for options in BATCHINGS]
    assert [count for _, count in alone] == [5, 5, 5, 5, 6, 5]
    for outcomes in ranks:
        assert outcomes["scores"] == alone
        _, validations = outcomes["pairs"][0][0]
        assert validations[-1] == alone[0][0]


def test_s2anet_finds_the_same_in_images_of_five_sizes(two_ranks):
    folder, _ = two_ranks
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # As each of the two has.
    try:
        detect(folder, "1.pkl")
    finally:
        torch.set_num_threads(threads)

    def found(name):
        return [
            (
                image["img_id"],
                *(image["pred_instances"][key].tolist() for key in ("bboxes", "scores")),
            )
            for image in pickle.loads((folder / name).read_bytes())
        ]

    assert len(found("1.pkl")) == 5
    assert found("2.pkl") == found("1.pkl")


def with_stub(folder, script, *words, **variables):
    """Run a script from another folder, with a torchrun that prints its arguments."""
    stub = folder / "a bin/torchrun"
    stub.parent.mkdir()
    stub.write_text(f"#!{sys.executable} -S\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n")
    stub.chmod(0o755)
    env = {"PATH": f"{stub.parent}:{os.defpath}", **variables}
    command = [ROOT / "tools" / script, *words]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=60)


def test_dist_train_keeps_each_argument_whole(tmp_path):
    rest = ["--work-dir", "my  runs/*", "--cfg-options", "a=[(1, 2)]", "b='$HOME'", ""]
    done = with_stub(tmp_path, "dist_train.sh", "my config.py", "2", *rest)
    assert json.loads(done.stdout) == [
        *("--nnodes=1", "--node-rank=0", "--master-addr=127.0.0.1", "--master-port=29500"),
        *("--nproc-per-node=2", str(ROOT.resolve() / "tools/train.py"), "--launcher", "pytorch"),
        *("my config.py", *rest),
    ]


def test_dist_test_reads_mmdetections_variables(tmp_path):
    place = {"NNODES": "3", "NODE_RANK": "1", "MASTER_ADDR": "localhost", "PORT": "4321"}
    done = with_stub(tmp_path, "dist_test.sh", "a b.py", "c d.pth", "4", **place)
    assert json.loads(done.stdout) == [
        *("--nnodes=3", "--node-rank=1", "--master-addr=localhost", "--master-port=4321"),
        *("--nproc-per-node=4", str(ROOT.resolve() / "tools/test.py"), "--launcher", "pytorch"),
        *("a b.py", "c d.pth"),
    ]


@pytest.mark.parametrize(
    "words", ["dist_train.sh", "dist_train.sh a.py --resume", "dist_test.sh a.py 2"]
)
def test_a_missing_count_gets_the_usage(tmp_path, words):
    done = with_stub(tmp_path, *words.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("usage: ")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_a_process_ends_when_its_torchrun_is_killed():
    child = (
        "import time; from mmext.engine.launcher import end_with_torchrun; "
        "end_with_torchrun(); print('up', flush=True); time.sleep(60)"
    )
    parent = "import subprocess, sys; subprocess.run(sys.argv[1:], start_new_session=True)"
    command = [sys.executable, "-c", parent, sys.executable, "-c", child]
    env = {**os.environ, "TORCHELASTIC_RUN_ID": "none"}
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout.readline() == b"up\n"
        launcher.kill()
        # The pipe closes when the child, which shares it, has ended too.
        assert select.select([launcher.stdout], [], [], 30)[0]
        assert launcher.stdout.read() == b""
