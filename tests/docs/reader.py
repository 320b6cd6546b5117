"""A reader who follows a page from its top to its bottom, in the current folder.

| Block | What happens |
| --- | --- |
| ``sh`` | Each ``mmext`` command runs, in this process. names.py checks the words of the others |
| ``python`` | It runs in the page's namespace, and each ``dict(type=...)`` is held to its class |
| ``python``, from a line ``# name.py`` | It is also saved as that file |
| ``python`` that sets ``_base_`` | It is loaded as a config, and its own ``model`` is run |
| ``text`` | Nothing: it is output, or a sample of a file |

A comment above a block excuses it: ``<!-- run by tests/x.py -->``, or
``<!-- not run: the reason -->``. It is then only parsed. Any other block fails.
"""

import glob
import importlib
import os
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import DefaultScope

from mmext.apis import load_config
from mmext.cli import main as cli
from tests.docs.names import check_types
from tests.docs.pages import ROOT

_UNSHRUNK = Config.fromfile
# These take minutes, and their own tests run them on less.
_SLOW = ("benchmark", "demo", "selfcheck")


class Reader:
    def __init__(self):
        self.names = {"__name__": "__main__"}

    def follow(self, block):
        run = not _is_excused(block)
        if block.language == "sh":
            for line in block.lines():
                _command(line, run)
        elif block.language == "python":
            self._python(block, run)
        else:
            assert block.language == "text", "a block's language must be sh, python or text"

    def _python(self, block, run):
        # The blank lines make a traceback show the page's own.
        code = compile("\n" * block.line + block.code, str(block.path), "exec")
        named = re.match(r"# (\w+\.py)\n", block.code)
        file = Path(named[1] if named else f"line_{block.line}.py")
        is_config = bool({"_base_", "read_base"} & {*code.co_names})
        if named or is_config:
            file.write_text(block.code, encoding="utf-8")
        if not run:
            return
        before = dict(self.names)
        if is_config:
            cfg = _load_config(file, with_model="model" in code.co_names)
            scope = cfg.get("default_scope", "mmdet")
            check_types([cfg[n] for n in code.co_names if n in cfg and n != "model"], scope)
            return
        if named and re.search(r"^(import|from) ", block.code, re.MULTILINE):
            # As a module, so that a later import does not register its classes again.
            importlib.invalidate_caches()
            with _importing_from_here():
                self.names |= vars(importlib.import_module(file.stem))
        else:
            exec(code, self.names)
        new = [v for n, v in self.names.items() if v is not before.get(n) and n[:2] != "__"]
        check_types(new, "mmdet")


def _is_excused(block):
    if test := re.fullmatch(r"run by (\S+)", block.note):
        assert block.path.name in (ROOT / test[1]).read_text(), f"{test[1]} does not read this page"
    return bool(test or re.match(r"not run: \S", block.note))


def _importing_from_here():
    return mock.patch.object(sys, "path", [os.getcwd(), *sys.path])


def _command(line, run):
    command = line.removeprefix("PYTHONPATH=. ")
    if not command.startswith("mmext "):
        known = r"make |pip |torchrun |tools/|(OMP_NUM_THREADS=1 )?python (-m |benchmarks/)"
        assert re.match(known, command), f"the reader cannot follow {line}"
        return
    args = cli._parser().parse_args(shlex.split(command, comments=True)[1:])
    if not run or args.command in _SLOW or "--device cuda" in command:
        return

    words = shlex.split(command, comments=True)[1:]
    words = [path for word in words for path in sorted(glob.glob(word)) or [word]]
    with _importing_from_here():
        status = cli.main(words)
    assert status == 0, f"{line} ends with status {status}"


def _load_config(file, with_model):
    with mock.patch.object(Config, "fromfile", _UNSHRUNK):
        cfg = load_config(file)
    if with_model:
        with DefaultScope.overwrite_default_scope(cfg.get("default_scope", "mmdet")):
            model = MODELS.build(cfg.model).eval()
        if not hasattr(model, "roi_head"):  # That would need the images' samples.
            with torch.no_grad():
                model(torch.zeros(1, 3, 64, 64), mode="tensor")
    return cfg
