"""Runs four commands under random faults, in the empty folder argv[1], with the seed argv[2].

Each trial is a fork of this process. A fault strikes at a random change to the output folder, or a
random number of function calls after one. argv[3] multiplies the number of trials.
"""

import json
import os
import random
import resource
import shutil
import signal
import sys
import traceback
from pathlib import Path

import torch
from mmdet.registry import MODELS

sys.path.insert(0, str(Path(__file__).parents[2]))

from mmext.apis import find_config
from mmext.cli.main import main
from mmext.datasets import generate_scenes
from mmext.engine import runner
from mmext.engine.checkpoint.location import latest_checkpoint
from tests.engine import toy
from tests.export import test_export
from tests.inference import bright_shapes

OUT = Path(sys.argv[1], "out").absolute()
STATUSES = {"SIGKILL": -signal.SIGKILL, "SIGTERM": 143, "full disk": 1}
draw = random.Random(int(sys.argv[2]))
_listeners = []


def _audit(event, arguments):
    changes = event in ("os.rename", "os.remove", "os.mkdir")
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if _listeners and (changes or writes) and str(arguments[0]).startswith(str(OUT)):
        _listeners[0]()


def count_changes(words):
    """Run a command undisturbed."""
    changes = []
    _listeners.append(lambda: changes.append(None))
    assert main(words) == 0
    _listeners.clear()
    return len(changes)


def arm(fault, changes, calls, room):
    def strike():
        if fault == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        else:
            signal.raise_signal(getattr(signal, fault))

    def on_call(frame, event, argument):
        nonlocal calls
        if event == "call" and (calls := calls - 1) == 0:
            sys.setprofile(None)
            strike()

    def on_change():
        nonlocal changes
        if (changes := changes - 1) == 0:
            sys.setprofile(on_call) if calls else strike()

    _listeners.append(on_change)


def trial(words, fault, changes):
    """Run a command under a fault. Return its status, which must fit the fault, and its output."""
    plan = fault, draw.randint(1, changes), draw.choice([0, int(3000 ** draw.random())])
    plan += (draw.choice([0, 100]),)
    print(words[0], plan, flush=True)
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        status = 99
        try:
            signal.alarm(300)
            for stream in (1, 2):
                os.dup2(writer, stream)
            arm(*plan)
            status = main(words)
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)
    os.close(writer)
    with open(reader) as pipe:
        output = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    # The fault may come too late to matter, or Python may drop it in a finaliser.
    assert status in (0, STATUSES[fault]), (status, output[-3000:])
    if status:
        print(f"{words[0]} was stopped by {fault}")
        assert "Traceback" not in output, output[-3000:]
    if status == 1:
        assert output.count(f"mmext {words[0]}: error: ") == 1, output[-3000:]
        assert "File too large" in output.splitlines()[-1], output[-3000:]
    return status, output


def faults(rounds):
    return [*STATUSES] * rounds * int(sys.argv[3] if sys.argv[3:] else 1)


def contents():
    """The files that a user sees, by their paths in the output folder."""
    paths = (path.relative_to(OUT) for path in OUT.rglob("*") if path.is_file())
    return {str(p): (OUT / p).read_bytes() for p in paths if "/." not in f"/{p}"}


def restore(snapshot):
    shutil.rmtree(OUT, ignore_errors=True)
    if snapshot:
        shutil.copytree(snapshot, OUT)


def train():
    """A new run in a used folder, stopped again and again, ends as an unbroken one."""
    config = toy.write_config(".")
    config.write_text(
        config.read_text() + "optim_wrapper['accumulative_counts'] = 2\n"
        "default_hooks = dict(checkpoint=dict(type='CheckpointHook', interval=1, max_keep_ckpts=1,"
        " save_best='toy/iter', rule='greater'))\n"
    )

    def words(*more, seed=0):
        options = [f"randomness.seed={seed}", f"experiment_name={draw.getrandbits(64):x}_"]
        return ["train", str(config), "--work-dir", str(OUT), *more, "--cfg-options", *options]

    def latest():
        path = latest_checkpoint(OUT)[0]
        saved = torch.load(path, weights_only=True) if path else {"meta": {"seed": 0, "iter": 0}}
        weights = {name: t.tolist() for name, t in saved.get("state_dict", {}).items()}
        return saved["meta"]["seed"], saved["meta"]["iter"], weights

    count_changes(words(seed=1))
    earlier = {data for name, data in contents().items() if name.endswith(".pth")}
    shutil.copytree(OUT, "used")
    changes, unbroken = count_changes(words()), latest()
    restore("used")
    for fault in faults(6):
        seed, before, _ = latest()
        status, output = trial(words("--resume") if seed == 0 else words(), fault, changes // 2)
        assert earlier <= set(contents().values())
        for path in OUT.rglob("[!.]*.pth"):
            torch.load(path, weights_only=True)
        if seed == 0:
            assert latest()[1] >= before
        if ", on SIGTERM" in output:
            assert f"Saving checkpoint at {latest()[1]} iterations, on SIGTERM" in output
        if status == 0 or latest()[:2] == unbroken[:2]:
            assert main(words("--resume")) == 0
            assert latest() == unbroken
            restore("used")
    assert main(words("--resume") if latest()[0] == 0 else words()) == 0
    assert latest() == unbroken


def detect():
    """Over an earlier result: that stays whole, or the index says which images are new."""
    MODELS.register_module(module=bright_shapes.BrightShapes)
    Path("bright.py").write_text(bright_shapes.CONFIG.format(steps=[], dataset="mmext.DOTADataset"))
    meta = {"dataset_meta": {"classes": bright_shapes.CLASSES}}
    torch.save({"state_dict": {"weight": torch.ones(2)}, "meta": meta}, "bright.pth")
    words = ["detect", "bright.py", "bright.pth", "scenes", "--out", str(OUT)]
    results = []
    for x in (30, 50):
        for name in "abcd":
            bright_shapes.scene((80, 60), [(x, 30, 30, 10, 0.5)], f"scenes/{name}.png")
        changes = count_changes(words)
        results.append(contents())
        shutil.copytree(OUT, f"found_{x}")
    old, new = results
    for fault in faults(5):
        restore("found_30")
        status, _ = trial(words, fault, changes)
        files = contents()
        kept = files.pop("detections.earlier.json", None)
        index = json.loads(files["detections.json"])
        if index["complete"]:
            assert files in ([old, new] if status else [new])
            continue
        assert status
        assert kept == old["detections.json"]
        assert (
            index["images"] == json.loads(new["detections.json"])["images"][: len(index["images"])]
        )
        listed = {f"dota/{image['name']}.txt" for image in index["images"]}
        written = {name for name in files if name.startswith("dota") and files[name] == new[name]}
        assert listed == written if fault == "SIGTERM" else listed <= written
        assert main(words) == 0
        assert contents() == new


def split():
    """The folder has no tiles, or all of them with their labels."""
    generate_scenes("large", 2, seed=0, size=128)
    words = ["split", "large", "--out", str(OUT), "--tile-size", "96", "--overlap", "32"]
    changes, whole = count_changes(words), contents()
    for fault in faults(4):
        restore(None)
        status, _ = trial(words, fault, changes)
        if not contents():
            assert status
            assert main(words) == 0
        assert contents() == whole or (fault == "SIGKILL" and not (OUT / "images").exists())


def export():
    """The file is the earlier one, or one that has passed its check."""
    base = str(find_config("_base_/models/s2anet_r50_fpn.py"))
    Path("small.py").write_text(test_export.CONFIG.format(base=base))
    meta = {"dataset_meta": {"classes": test_export.CLASSES}}
    weights = test_export.lively("small.py").state_dict()
    torch.save({"state_dict": weights, "meta": meta}, "small.pth")
    file = OUT / "model.onnx"
    words = ["export", "small.py", "small.pth", "--out", str(file)]
    changes, whole = count_changes(words), contents()
    for fault in faults(1):
        status = 0
        while not status:  # Much of its work comes after its last write.
            file.write_text("earlier")
            status, _ = trial(words, fault, changes)
            assert contents() in ([whole, {file.name: b"earlier"}] if status else [whole])


os.chdir(sys.argv[1])
sys.addaudithook(_audit)
runner._ensure_unique_timestamp = lambda cfg: None  # It waits up to a second.
with toy.quick_runners():
    for command in (train, detect, split, export):
        restore(None)
        command()
