"""The config inside a model's file, as far as it can be used without trusting that file.

MMEngine runs a config as Python, imports any dotted ``type``, and some registered classes evaluate
a string, unpickle a file or download one. So the text is only parsed, just the parts in use are
taken, and in the model and its pipeline each string must be a registered type or a plain word.
"""

import ast
import functools
import importlib
import itertools
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.config import Config

from mmext.compat.mending import install_mends
from mmext.datasets.messages import quote
from mmext.utils import UserError

from .config import dicts_in, tested_dataset
from .config_checks import require_scope_package
from .config_text import LiteralConfig

_SCOPES = ("mmengine", "mmdet", "mmrotate", "mmext")
_REGISTRIES = ("MODELS", "TASK_UTILS", "TRANSFORMS", "DATASETS", "METRICS")
_WORD = re.compile(r"[\w+-]*", re.ASCII)
_TYPE_KEYS = ("type", "resize_type")
# These only say where the weights came from, or where a past run wrote.
DROPPED = ("init_cfg", "pretrained", "out_dir", "outfile_prefix", "collect_dir", "format_only")
_NAMES_A_FILE = re.compile(r"ckpt|checkpoint|teacher_config|_file$|_path$|(backend|client)_args")
# Registered, but they evaluate an argument or download what it names.
_UNSAFE_MODULES = re.compile(
    r"language_models|vlfusion|glip|grounding_dino|text_transformers|tracking|rfsearch"
)
# Types that are looked up among MMCV's operators, and in no registry.
_OPERATORS = re.compile(
    r"(soft_)?nms(_rotated|_quadri)?|(Ri)?RoIAlign(Rotated)?|RoIPool|(Modulated)?DeformRoIPoolPack"
)
# Other data sets read their `ann_file` by MMEngine's `load`, which unpickles.
_DATASETS = re.compile(r"(Concat|Repeat|ClassBalanced|Coco|VOC|DOTA(v15|v2)?|HRSC|DIOR)Dataset")
_METRICS = re.compile(r"(DOTA|Coco|RotatedCoco|VOC)Metric")


class _Untrusted(Exception):
    """The message says what in a stored config cannot be used."""


def stored_config(
    stored: Any, filename: str, *, model: bool = True, loaders: Sequence[str] = ()
) -> Config:
    """Make a config of what a model's file holds, or raise :class:`UserError`.

    Args:
        stored: The config's text, or its values.
        filename: The model's file, for messages.
        model: Whether the torch model will be built.
        loaders: Those whose data sets will be built. Of the others there is only the test pipeline.
    """
    install_mends()
    try:
        text = config_source(stored) if isinstance(stored, Mapping) else stored
        values = _taken(_assignments(text), filename, model, loaders)
    except (_Untrusted, RecursionError) as error:
        raise UserError(
            f"{filename} cannot be loaded by itself: {error}. Name the config that it was trained "
            "with too, as in Detector(CONFIG, CHECKPOINT) or `mmext detect CONFIG CHECKPOINT ...`."
        ) from None
    return as_config(values, filename)


def as_config(values: dict[str, Any], filename: str) -> Config:
    """Wrap settings that come from a model's file, which MMEngine must not read as a config."""
    return LiteralConfig(values, cfg_text="\n", filename=filename)


def config_source(values: Mapping[str, Any]) -> str:
    """Write settings as the text that :func:`stored_config` reads. JSON would lose the tuples."""
    return "".join(f"{name} = {_builtin(value)!r}\n" for name, value in values.items())


def registered_name(kind: Any) -> str:
    """Name a class of a pure-Python config as :func:`stored_config` would find it, if it can."""
    scopes = [scope for scope in _SCOPES if f"{scope}.registry" in sys.modules]
    for scope, registry in itertools.product(scopes, _REGISTRIES):
        for name, entry in _entries(scope, registry).items():
            if entry is kind:
                return f"{scope}.{name}"
    name = getattr(kind, "__name__", type(kind).__name__)
    return name if _OPERATORS.fullmatch(name) else f"{kind.__module__}.{name}"


def _builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _builtin(item) for key, item in value.items()}
    return type(value)(map(_builtin, value)) if type(value) in (list, tuple) else value


def _assignments(text: Any) -> dict[str, ast.expr]:
    if not isinstance(text, str) or not text.strip():
        raise _Untrusted("it holds no config")
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError, MemoryError):
        raise _Untrusted("its config cannot be read") from None
    found = {}
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if name != "_base_":
                found[name] = value
            case _:
                raise _Untrusted(f"its config has the code {quote(ast.unparse(statement))}")
    return found


def _literal(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[]) if all(k.arg for k in node.keywords):
            return _without_dropped({item.arg: item.value for item in node.keywords})
        case ast.Dict() if all(isinstance(key, ast.Constant) for key in node.keys):
            keys: list[Any] = node.keys
            return _without_dropped(dict(zip((k.value for k in keys), node.values, strict=True)))
        case ast.List():
            return list(map(_literal, node.elts))
        case ast.Tuple():
            return tuple(map(_literal, node.elts))
        case ast.Constant(value=None | int() | float() | str() as value):
            return value
        case ast.UnaryOp(op=ast.USub()) if isinstance(size := _literal(node.operand), int | float):
            return -size
    source = ast.unparse(node)
    if number := re.fullmatch(r"(inf|nan)|float\('(-?inf|nan)'\)", source):
        return float(number[1] or number[2])
    raise _Untrusted(f"its config has the code {quote(source)}")


def _without_dropped(nodes: Mapping[Any, ast.expr]) -> dict[Any, Any]:
    return {key: _literal(node) for key, node in nodes.items() if key not in DROPPED}


def _taken(
    nodes: Mapping[str, ast.expr], filename: str, model: bool, loaders: Sequence[str]
) -> dict[str, Any]:
    def read(name: str) -> Any:
        return _literal(nodes[name]) if name in nodes else None

    imports = read("custom_imports") or {}
    modules = imports.get("imports") if isinstance(imports, dict) else imports
    for module in modules if isinstance(modules, list | tuple) else filter(None, [modules]):
        if str(module).partition(".")[0] != "mmext":  # The registries import mmext's own.
            raise _Untrusted(f"its config has custom_imports, of {quote(str(module))}")
    scope = _scope(read("default_scope") or "mmdet")
    values = {"default_scope": scope, "channels_last": bool(read("channels_last"))}
    require_scope_package(as_config(values, filename))
    if (detect_cfg := read("detect_cfg")) is not None:
        values["detect_cfg"] = detect_cfg
    if model:
        if not isinstance(settings := read("model"), dict):
            raise _Untrusted("its config has no model")
        values["model"] = _checked(settings, scope, ("MODELS", "TASK_UTILS"))

    test = read("test_dataloader")
    if not (tested := tested_dataset(as_config({"test_dataloader": test}, filename))):
        raise _Untrusted("its config has no test pipeline")
    if "test_dataloader" in loaders:
        values["test_dataloader"] = _loader(test, scope)
        values["test_evaluator"] = _checked_data(read("test_evaluator"), scope, "METRICS", _METRICS)
    else:
        kind = str(tested.get("type"))  # Only its name counts, so a user's own is no obstacle.
        if not _DATASETS.fullmatch(kind.removeprefix("mmrotate.")):
            kind = "mmext.OrientedDataset"
        steps = _checked(_builtin(tested["pipeline"]), tested.get("_scope_", scope), ["TRANSFORMS"])
        dataset = {"type": kind, "pipeline": steps}
        if isinstance(tested.get("metainfo"), dict):
            dataset["metainfo"] = tested["metainfo"]
        values["test_dataloader"] = {"dataset": dataset}
    if "val_dataloader" in loaders and (val := read("val_dataloader")):
        values["val_dataloader"] = _loader(val, scope)
    if "train_dataloader" in loaders and (train := read("train_dataloader")):
        for part in dicts_in(train):
            if "pipeline" in part:
                part["pipeline"] = []
        values["train_dataloader"] = _loader(train, scope)
    return values


def _loader(settings: Any, scope: str) -> dict[str, Any]:
    if not isinstance(settings, dict):
        raise _Untrusted("its config has a loader that is no dict")
    return {
        "batch_size": settings.get("batch_size", 1),
        "sampler": {"type": "DefaultSampler", "shuffle": False},
        "dataset": _checked_data(settings.get("dataset"), scope, "DATASETS", _DATASETS),
    }


def _scope(name: Any) -> str:
    if name not in _SCOPES:
        raise _Untrusted(f"its config has the scope {quote(str(name))}")
    return str(name)


def _checked(value: Any, scope: str, registries: Sequence[str]) -> Any:
    """Return a model's or a pipeline's settings if they are types, plain words and numbers."""
    if isinstance(value, dict):
        scope = _scope(value.get("_scope_", scope))
        for key, item in value.items():
            if key in _TYPE_KEYS:
                if not _OPERATORS.fullmatch(str(item)):
                    _registered(item, scope, registries)
            elif _NAMES_A_FILE.search(str(key)) and _says_where(item):
                raise _Untrusted(f"its config sets {quote(str(key))}, which reads another file")
            else:
                _checked([key, item], scope, registries)
    elif isinstance(value, list | tuple):
        for item in value:
            _checked(item, scope, registries)
    # `dict()` would turn a pair that begins with 'type' into a type that nothing has checked.
    elif isinstance(value, str) and (value in _TYPE_KEYS or not _WORD.fullmatch(value)):
        raise _Untrusted(f"its config has {quote(value)}, which may name a file or code")
    return value


def _checked_data(value: Any, scope: str, registry: str, known: re.Pattern[str]) -> Any:
    """As :func:`_checked`, for data sets and metrics, which name local files."""
    if isinstance(value, dict):
        scope = _scope(value.get("_scope_", scope))
        for key, item in value.items():
            if key == "type":
                kind = _registered(item, scope, [registry])
                if not (kind.__module__.startswith("mmext.") or known.fullmatch(kind.__name__)):
                    raise _Untrusted(f"its config has {item}, which may unpickle a file")
            elif key == "pipeline":
                _checked(item, scope, ["TRANSFORMS"])
            elif key == "format" and "." in str(item):
                raise _Untrusted(f"its config has the format {quote(str(item))}, which is imported")
            elif key in ("proposal_file", "backend_args", "file_client_args") and _says_where(item):
                raise _Untrusted(f"its config sets {key}, which may fetch or unpickle a file")
            elif key != "metainfo":
                _checked_data(item, scope, registry, known)
            elif isinstance(item, dict):  # MMEngine opens a file for each string in there.
                texts = [one for one in item.values() if isinstance(one, str)]
                _checked_data(texts, scope, registry, known)
    elif isinstance(value, list | tuple):
        for item in value:
            _checked_data(item, scope, registry, known)
    elif isinstance(value, str) and (value == "type" or "://" in value):
        raise _Untrusted(f"its config has {quote(value)}, which is no local file")
    return value


def _says_where(value: Any) -> bool:
    """Whether a setting is more than a flag, a rate, or the choice of the local disk."""
    local = ({"backend": "disk"}, {"backend": "local"})
    return bool(value) and not isinstance(value, int | float) and value not in local


def _registered(kind: Any, scope: str, registries: Sequence[str]) -> Any:
    """Look a type up as a registry would, short of its last resort, which is to import the name."""
    prefix, _, name = str(kind).rpartition(".")
    if (owner := prefix or scope) in _SCOPES:
        for registry in registries:
            found = _entries(owner, registry).get(name) or _entries("mmengine", registry).get(name)
            if found is not None and _UNSAFE_MODULES.search(found.__module__):
                raise _Untrusted(f"its config has {kind}, which may download or evaluate text")
            if found is not None:
                return found
    raise _Untrusted(f"its config has {quote(str(kind))}, which is not a registered type")


@functools.cache
def _entries(scope: str, name: str) -> Mapping[str, Any]:
    try:
        registry = getattr(importlib.import_module(f"{scope}.registry"), name)
    except ImportError:
        raise _Untrusted(f"its config needs {scope}, which cannot be imported") from None
    registry.import_from_location()
    entries: Mapping[str, Any] = registry.module_dict
    return entries
