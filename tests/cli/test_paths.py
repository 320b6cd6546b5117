"""A wrong path is reported before torch is imported."""

import json
import pkgutil

from mmext.cli import commands
from tests.support.processes import python

# `file` is a file, and `.` a folder.
MISTAKES = {
    "train absent.py": "no config file at absent.py",
    "train absent.py --show-hooks": "no config file at absent.py",
    "train mmdet::yolo/absent.py": "mmdet has no config yolo/absent.py",
    "train file --resume absent.pth": "no checkpoint file at absent.pth",
    "train file --work-dir file/run": "Name another with --work-dir",
    "test file absent.pth --cfg-options a=1": "no checkpoint file at absent.pth",
    "test file .": "it is a folder with no last_checkpoint",
    "train file --resume .": "it is a folder with no last_checkpoint",
    "test file file --show-dir /dev/null/pictures": "Name another with --show-dir",
    "test file file --out file/results": "Name another with --out",
    "test file file --errors-dir file": "Name another with --errors-dir",
    "demo --work-dir file": "Name another with --work-dir",
    "detect mmext::absent.py file . --out found": "mmext has no config absent.py",
    "detect file.py . . --out found": "it is a folder with no last_checkpoint",
    "detect file.py file absent.png --out found": "nothing at absent.png",
    "detect file.py file . --out file": "Name another with --out",
    "detect absent.onnx . --out found": "no model at absent.onnx",
    "detect file --out found": "There is no image",
    "detect file absent.png --out found": "nothing at absent.png",
    "detect file.py --out found": "file.py is a config. Name a checkpoint",
    "test file.py": "file.py is a config. Name a checkpoint",
    "test file.py --verbose model.pt2": "torch.export.load can run code",
    "test .": "it is a folder with no last_checkpoint",
    "export file absent.pth": "no checkpoint file at absent.pth",
    "export file file --out file/model.onnx": "Name another with --out",
    "compare absent.py --against amp": "no config file at absent.py",
    "compare file --against absent.py": "nothing at absent.py",
    "check-data absent": "nothing at absent",
    "check-data . --write-config file/mine.py": "Name another with --write-config",
    "split . absent --out tiles": "nothing at absent",
    "split . --out file": "Name another with --out",
    "convert absent --to dota --out new": "nothing at absent",
    "convert . --to dota --out file": "Name another with --out",
    "report . absent": "nothing at absent",
    "replay absent.pt": "nothing at absent.pt",
    "benchmark --out file": "Name another with --out",
}
PROGRAM = """
import contextlib, io, json, os, sys
from mmext.cli.main import main

os.chdir(sys.argv[1])
ends = {}
for words in sys.argv[2:]:
    with contextlib.redirect_stderr(io.StringIO()) as said:
        ends[words] = main(words.split()), said.getvalue()
    assert not {"torch", "mmengine"} & sys.modules.keys(), words
print(json.dumps(ends))
"""


def test_each_wrong_path_is_named_without_torch(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "file.py").touch()
    ends = json.loads(python("-c", PROGRAM, tmp_path, *MISTAKES))
    for words, message in MISTAKES.items():
        assert ends[words][0] == 1
        assert message in ends[words][1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "file.py"]


def test_every_command_that_takes_a_path_is_tried():
    names = {found.name.replace("_", "-") for found in pkgutil.iter_modules(commands.__path__)}
    assert names - {words.split()[0] for words in MISTAKES} == {"selfcheck"}
