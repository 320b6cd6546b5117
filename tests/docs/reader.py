"""A reader who follows a page from its top to its bottom, in the current folder.

| Block | What happens |
| --- | --- |
| ``sh`` | Each command is run or checked; see shell.py |
| ``python`` | It runs in the page's namespace, and each ``dict(type=...)`` is held to its class |
| ``python``, from a line ``# name.py`` | It is also saved as that file |
| ``python`` that sets ``_base_`` | It is loaded as a config, and its own ``model`` is run |
| ``text`` | Nothing: it is output, or a sample of a file |

A comment above a block excuses it: ``<!-- run by tests/x.py -->``, or
``<!-- not run: the reason -->``. It is then only parsed. Any other block fails.
"""

import importlib
import inspect
import re
import sys
from pathlib import Path

import torch
from mmdet import registry as mmdet_registries
from mmengine.config import Config
from mmengine.registry import DefaultScope, Registry

from mmext import ops
from mmext.apis import load_config
from mmext.compat.patching import replaced
from tests.docs import shell
from tests.docs.pages import ROOT
from tests.ecosystem.data import dicts_in

_UNSHRUNK = Config.fromfile
REGISTRIES = [r for r in vars(mmdet_registries).values() if isinstance(r, Registry)]


class Reader:
    def __init__(self):
        self.names = {"__name__": "__main__"}

    def follow(self, block):
        run = not _is_excused(block)
        if block.language in ("sh", "bash"):
            for words in shell.commands(block.code):
                shell.obey(words, run=run)
        elif block.language == "python":
            self._python(block, run)
        else:
            assert block.language == "text", "a block's language must be sh, python or text"

    def _python(self, block, run):
        # The blank lines make a traceback show the page's own.
        code = compile("\n" * block.line + block.code, str(block.path), "exec")
        named = re.match(r"# (\w+\.py)\n", block.code)
        file = Path(named[1] if named else f"line_{block.line}.py")
        is_config = "_base_" in code.co_names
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
            with replaced(sys, "path", [str(Path.cwd()), *sys.path]):
                self.names |= vars(importlib.import_module(file.stem))
        else:
            exec(code, self.names)
        new = [v for n, v in self.names.items() if v is not before.get(n) and n[:2] != "__"]
        check_types(new, "mmdet")


def _is_excused(block):
    if test := re.fullmatch(r"run by (\S+)", block.note):
        assert block.path.name in (ROOT / test[1]).read_text(), f"{test[1]} does not read this page"
    return bool(test or re.match(r"not run: \S", block.note))


def _load_config(file, with_model):
    with replaced(Config, "fromfile", _UNSHRUNK):
        cfg = load_config(file)
    if with_model:
        with DefaultScope.overwrite_default_scope(cfg.get("default_scope", "mmdet")):
            model = mmdet_registries.MODELS.build(cfg.model).eval()
        if not hasattr(model, "roi_head"):  # That would need the images' samples.
            with torch.no_grad():
                model(torch.zeros(1, 3, 64, 64), mode="tensor")
    return cfg


def find_types(name, scope="mmdet"):
    """The classes that a config's ``type`` may mean."""
    if "." not in name and scope != "mmdet":
        name = f"{scope}.{name}"
    for registry in REGISTRIES:
        if found := registry.get(name):
            yield found
    if found := getattr(ops, name, None):
        yield found


def check_types(settings, scope):
    """Each ``dict(type=...)`` must name a class, and only arguments that it or a base takes."""
    for node in dicts_in(settings):
        if isinstance(name := node.get("type"), str):
            given = {*node} - {"type", "priority", "_delete_", "_scope_"}
            found = next(find_types(name, scope), None)
            assert found, f"no registry has {name}"
            assert not (unknown := given - _arguments(found, given)), f"{name} takes no {unknown}"


def _arguments(target, given):
    known = set()
    for owner in getattr(target, "__mro__", [target]):
        function = vars(owner).get("__init__") if isinstance(owner, type) else owner
        if inspect.isfunction(function):
            parameters = inspect.signature(function).parameters.values()
            known |= {parameter.name for parameter in parameters}
            if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
                return known
    # No base says where the further keywords go.
    return known | given if known else known
