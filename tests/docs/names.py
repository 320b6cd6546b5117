"""Whether the flags, commands, paths and classes that a page names exist."""

import inspect
import pkgutil
import re

from mmdet import registry as mmdet_registries
from mmengine.registry import Registry

from mmext import ops
from mmext.cli import main as cli
from tests.docs.pages import ROOT
from tests.ecosystem.data import dicts_in

REGISTRIES = [r for r in vars(mmdet_registries).values() if isinstance(r, Registry)]
(COMMANDS,) = (action.choices for action in cli._parser()._actions if action.dest == "command")
_FLAGS = {
    f for parser in (cli._parser(), *COMMANDS.values()) for f in parser._option_string_actions
}
# MMDetection's, pip's and torchrun's.
_FLAGS |= {"--tta", "--force-reinstall", "--no-build-isolation", "--no-deps", "--nproc-per-node"}
_SCRIPTS = ("benchmarks/*.py", "tests/*/check*.py", "tests/gpu/kit.py")
_FOLDERS = r"\.ci|\.github|benchmarks|configs|csrc|docs|mmext|tests|tools"


def unknown_names(code):
    """The names in a code span, or a line of shell, that stand for nothing."""
    makefile, project = ((ROOT / name).read_text() for name in ("Makefile", "pyproject.toml"))
    scripts = re.findall(r"benchmarks/\w+\.py", code) or _SCRIPTS
    kinds = {
        r"(?<![\w-])--[a-z][a-z0-9-]*": lambda flag: flag in _FLAGS or _takes(scripts, flag),
        r"^mmext ([a-z][a-z-]*)": COMMANDS.__contains__,
        r"^make ([a-z-]+)": lambda target: f"\n{target}:" in makefile,
        r"^make \S+ ([A-Z_]+)=": lambda variable: f"$({variable})" in makefile,
        r"^pip .*\[([a-z,]+)\]": lambda some: all(f"\n{e} = " in project for e in some.split(",")),
        r"(?<![\w./-])mmext(?:\.(?!NAME)\w+)+": _is_name,
        rf"(?<![\w./:-])(?:{_FOLDERS})/[\w./*-]*": _is_path,
    }
    for pattern, exists in kinds.items():
        yield from (name for name in re.findall(pattern, code) if not exists(name))


def _takes(scripts, flag):
    return any(f'"{flag}"' in path.read_text() for script in scripts for path in ROOT.glob(script))


def _is_name(name):
    try:
        return any(_find_types(name)) or pkgutil.resolve_name(name) is not None
    except (AttributeError, ImportError):
        return False


def _is_path(path):
    """A word in capitals, as in ``tools/NAME.py``, stands for any name."""
    return any(ROOT.glob(re.sub(r"[A-Z]{4,}", "*", path)))


def _find_types(name, scope="mmdet"):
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
            found = next(_find_types(name, scope), None)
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
