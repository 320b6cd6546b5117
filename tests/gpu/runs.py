"""The parts that train, resume, test and detect, by the commands that a user gives."""

import json
import math
import statistics
from functools import cache, partial

from tests.gpu.box import ROOT, last_match
from tests.gpu.report import Failure
from tests.support.processes import free_port

OPENMMLAB = (
    *("mmengine", "mmcv", "mmdet"),
    *("cv2", "lxml", "matplotlib", "pycocotools", "scipy", "shapely"),
)
LEAST_MAP = 0.7

_S2ANET = ROOT / "configs/s2anet/s2anet_tiny_scenes.py"
# The tiny configs' second and third hooks are OpAccuracyHook and ModelAccuracyHook.
_STRICT = ("custom_hooks.1.on_failure=raise", "custom_hooks.2.on_failure=raise")
# Barely trained weights would otherwise leave NMS and the metric nothing to do.
_ANY_SCORE = "model.test_cfg.score_thr=0.0"
_SCENES = """
import sys
from mmext.datasets import generate_scenes
generate_scenes(f"{sys.argv[1]}/scenes/train", 48, seed=0)
generate_scenes(f"{sys.argv[1]}/scenes/val", 8, seed=1)
generate_scenes(f"{sys.argv[1]}/large", 1, seed=2, size=512)
"""


def training(box):
    for config in sorted(ROOT.glob("configs/*/*_tiny_scenes.py")):
        for precision in ("float32", "amp"):
            name = f"{config.parent.name}, {precision}"
            yield name, partial(_learn, box, config, precision)


def commands(box):
    yield "resume", partial(_resume, box)
    yield "test", partial(_test, box)
    yield "detect", partial(_detect, box)
    yield f"{'gloo' if box.rehearsal else 'NCCL'}, one process", partial(_distributed, box)


def demo(box):
    yield "mAP50", partial(_demo, box)


def _iterations(box):
    return 6 if box.rehearsal else 100


@cache
def _data(box):
    box.require(*OPENMMLAB)
    box.python("-c", _SCENES, box.folder / "data")
    return box.folder / "data"


def _train(box, name, config, *flags, options=(), python=()):
    """Train into the folder ``name``, and return that and the output."""
    count, folder = _iterations(box), box.folder / name
    settings = [
        *_STRICT,
        "custom_hooks.1.interval=10",
        f"train_cfg.max_iters={count}",
        f"default_hooks.checkpoint.interval={count // 2}",
        "default_hooks.logger.interval=1",
        "log_processor.window_size=1",
        *options,
    ]
    words = ["train", config, "--work-dir", folder, *flags, "--cfg-options", *settings]
    return folder, box.mmext(*words, python=python, MMEXT_DATA=str(_data(box)))


def _records(folder, name):
    return [json.loads(line) for path in folder.rglob(name) for line in path.open()]


def _losses(folder):
    return {one["step"]: one["loss"] for one in _records(folder, "scalars.json") if "loss" in one}


def _summary(box, folder):
    """Hold a run's records to what was asked of it. A run that ends well may have done nothing."""
    losses = list(_losses(folder).values())
    if len(losses) != _iterations(box) or not all(map(math.isfinite, losses)):
        raise Failure(f"{_iterations(box)} finite losses should be logged, got {losses}")
    tenth = math.ceil(len(losses) / 10)
    first, last = statistics.mean(losses[:tenth]), statistics.mean(losses[-tenth:])
    if not box.rehearsal and not last < first:
        raise Failure(f"the loss did not fall: from {first:.2f} to {last:.2f}")
    for event in _records(folder, "events.jsonl"):
        if event["kind"] == "check_error":
            raise Failure(event["message"])
    calls = _records(folder, "op_accuracy.jsonl")
    calls = [call for call in calls if call["device"].startswith(box.device)]
    if not calls:
        raise Failure(f"OpAccuracyHook checked no call on {box.device}")
    types = " and ".join(sorted({call["dtype"] for call in calls if call["dtype"]}))
    return (
        f"loss {first:.2f} to {last:.2f} in {len(losses)} steps, {len(calls)} calls right ({types})"
    )


def _learn(box, config, precision):
    flags = ["--amp"] * (precision == "amp")
    return _summary(box, _train(box, f"{config.parent.name}_{precision}", config, *flags)[0])


def _repeatable(box, name, *flags):
    return _train(box, name, _S2ANET, *flags, options=["randomness.deterministic=True", _ANY_SCORE])


@cache
def _unbroken(box):
    return _repeatable(box, "unbroken")[0]


def _checkpoint(box):
    return _unbroken(box) / f"iter_{_iterations(box)}.pth"


def _resume(box):
    half, unbroken = _iterations(box) // 2, _unbroken(box)
    resumed = _losses(_repeatable(box, "resumed", "--resume", unbroken / f"iter_{half}.pth")[0])
    expected = {step: loss for step, loss in _losses(unbroken).items() if step > half}
    if not expected or resumed != expected:
        differing = sorted(set(resumed.items()) ^ set(expected.items()))
        raise Failure(f"the steps and losses differ from the unbroken run's, at {differing[:2]}")
    return f"the {len(resumed)} losses after step {half} equal the unbroken run's"


def _test(box):
    folder = box.folder / "test"
    words = ["test", _S2ANET, _checkpoint(box), "--work-dir", folder, "--out", folder / "dota"]
    output = box.mmext(*words, "--cfg-options", _ANY_SCORE, MMEXT_DATA=str(_data(box)))
    score = float(last_match(r"dota/AP50: (\S+)", output))
    validated = _records(_unbroken(box), "scalars.json")[-1]["dota/AP50"]
    if not abs(score - validated) <= 0.01:
        raise Failure(f"AP50 is {score:.3f}, and was {validated:.3f} in validation")
    count = sum(len(path.read_text().splitlines()) for path in folder.glob("dota/Task1_*.txt"))
    if not count:
        raise Failure("the submission has no detections")
    return f"AP50 {score:.3f}, as in validation; {count} detections"


def _detect(box):
    folder = box.folder / "detect"
    words = ["detect", _S2ANET, _checkpoint(box), _data(box) / "large/images", "--out", folder]
    tiles = ["--tile-size", 256, "--overlap", 64]
    box.mmext(*words, *tiles, "--score-thr", 0, "--cfg-options", _ANY_SCORE)
    (image,) = json.loads((folder / "detections.json").read_text())["images"]
    finding = f"{len(image['objects'])} detections in {image['tiles']} tiles"
    if not image["objects"]:
        raise Failure(finding)
    return finding


def _distributed(box):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=1", "--master-addr=127.0.0.1"]
    python = [*torchrun, f"--master-port={free_port()}"]
    folder, output = _train(box, "distributed", _S2ANET, "--launcher", "pytorch", python=python)
    last_match("Distributed training: True", output)
    return _summary(box, folder)


def _demo(box):
    box.require(*OPENMMLAB)
    options = [*_STRICT, *["train_cfg.max_iters=20"] * box.rehearsal]
    output = box.mmext("demo", "--work-dir", box.folder / "run", "--cfg-options", *options)
    score = float(last_match(r"mAP50 on held-out scenes: (\S+)", output))
    if box.rehearsal:
        return f"{score:.3f} after only 20 steps, so not held to {LEAST_MAP}"
    if not score >= LEAST_MAP:
        raise Failure(f"{score:.3f}, where {LEAST_MAP} is the least")
    return f"{score:.3f} (at least {LEAST_MAP})"
