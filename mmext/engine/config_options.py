"""``--cfg-options``: reading its words, and finding the overrides that nothing would read.

A config's parts go to constructors, which refuse a key that they do not know. That leaves the
top level, and the dicts in which a model or a runner only looks keys up.
"""

import argparse
import difflib
import importlib.util
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.config import Config, DictAction

from mmext.utils import UserError
from mmext.utils.text import format_names

# What MMEngine's runners, MMDetection and mmext read at the top level.
TOP_LEVEL = (
    *("model", "data_preprocessor", "optim_wrapper", "param_scheduler", "auto_scale_lr"),
    *("train_dataloader", "val_dataloader", "test_dataloader", "val_evaluator", "test_evaluator"),
    *("train_cfg", "val_cfg", "test_cfg", "default_hooks", "custom_hooks", "visualizer"),
    *("work_dir", "experiment_name", "load_from", "resume", "randomness", "default_scope"),
    *("launcher", "env_cfg", "log_level", "log_processor", "runner_type", "strategy", "compile"),
    *("model_wrapper_cfg", "find_unused_parameters", "sync_bn", "activation_checkpointing"),
    *("efficient_conv_bn_eval", "channels_last", "check_data"),
)
_LOOKED_UP = {
    "auto_scale_lr": ("enable", "base_batch_size"),
    "env_cfg": ("cudnn_benchmark", "mp_cfg", "dist_cfg", "resource_limit"),
}
# Worth naming as the key that was meant, even where the config does not set them.
_USUAL = ("randomness.seed", "randomness.deterministic")
_INNER_SPACES = re.compile(r"(?<=[^\s,=(\[]) +(?=[^\s,)\]])")


def parse_cfg_options(pairs: Sequence[str]) -> dict[str, Any]:
    """Turn the words after ``--cfg-options`` into values, by MMEngine's rules.

    Those would also drop the spaces inside a path or a name, which are kept.
    """
    parsed = argparse.Namespace(options={})
    action = DictAction([], "options")
    for pair in pairs:
        key, equals, value = pair.partition("=")
        # No word of a command line can hold a NUL.
        value = _INNER_SPACES.sub(lambda spaces: "\0" * len(spaces[0]), value)
        try:
            action(argparse.ArgumentParser(), parsed, [key + equals + value])
        except (ValueError, AssertionError) as error:
            raise UserError(
                f"Cannot read {pair!r} in --cfg-options. Write KEY=VALUE, with no spaces and "
                "with every bracket closed, and put CONFIG and CHECKPOINT before --cfg-options."
            ) from error
    return {key: _with_spaces(value) for key, value in parsed.options.items()}


def _with_spaces(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_with_spaces, value))
    return value.replace("\0", " ") if isinstance(value, str) else value


def unread_options(cfg: Config, options: Mapping[str, Any], *, testing: bool) -> list[str]:
    """A warning for each override that would change nothing.

    Args:
        cfg: The config, before the overrides.
        options: The overrides, by dotted key.
        testing: Whether the run is a test, which reads no validation settings.
    """
    values = dict(flattened(cfg.to_dict()))
    # A model or a dict that is given anew has keys that this config cannot tell of.
    replaced = tuple(key.rpartition(".")[0] for key in options if key.endswith("._delete_"))
    replaced += ("model.",) * ("model.type" in options)
    warnings = []
    for key in options:
        top, _, rest = key.partition(".")
        reason = ""
        if top not in TOP_LEVEL:
            if _is_in_source(rf"(?:runner|self)\.cfg\W+(?:get\W+)?{re.escape(top)}\b", values):
                continue
            if top in values and top != "custom_imports":
                reason = f" The config had already put the value of {top} where it uses it."
            meant = _meant(key, values)
        elif testing and top in ("val_dataloader", "val_evaluator"):
            meant = ["test" + key.removeprefix("val")]
            if meant[0] in options:
                continue
        elif top in _LOOKED_UP and rest:
            name = rest.partition(".")[0]
            if name in (*_LOOKED_UP[top], "_delete_"):
                continue
            meant = [f"{top}.{one}" for one in difflib.get_close_matches(name, _LOOKED_UP[top], 1)]
        elif key.startswith(replaced) or (found := _unread_in_model(key, values)) is None:
            continue
        else:
            meant = found
        remedy = f"Did you mean {format_names(meant, 4)}?" if meant else "Check its name."
        warnings.append(f"Nothing reads {key}, which --cfg-options sets.{reason} {remedy}")
    return warnings


def _unread_in_model(key: str, values: Mapping[str, Any]) -> list[str] | None:
    """The keys meant by a new one in a model's ``train_cfg`` or ``test_cfg``, if it is unread."""
    parts = key.split(".")
    new = next((n for n in range(1, len(parts) + 1) if ".".join(parts[:n]) not in values), 0)
    if not new or parts[0] != "model" or not {"train_cfg", "test_cfg"} & {*parts[: new - 1]}:
        return None
    parent, name = ".".join(parts[: new - 1]), parts[new - 1]
    if not isinstance(values[parent], dict) or "type" in values[parent]:
        return None
    inside = {path: value for path, value in values.items() if path.startswith(f"{parent}.")}
    # As `score_thr` for `rcnn.score_thr`: some other model does read that name there.
    if deeper := [path for path in inside if path.endswith(f".{name}")]:
        return deeper
    packages = ("mmext", "mmdet", values.get("default_scope"))
    if _is_in_source(rf"[.'\"]{re.escape(name)}\b", values, *(f"{one}.models" for one in packages)):
        return None
    return _similar(name, list(inside))


def _meant(key: str, values: Mapping[str, Any]) -> list[str]:
    """The keys that take effect, and that an unknown top-level one may stand for."""
    read = [*(path for path in values if path.partition(".")[0] in TOP_LEVEL), *_USUAL]
    read = list(dict.fromkeys(read))
    parts = key.split(".")
    top, rest = parts[0], key.removeprefix(parts[0])
    if named := [path for path in read if path.endswith(f".{key}")]:
        return named
    helper = values.get(top)
    if helper and helper is not True:
        copies = [path + rest for path in read if values.get(path) == helper]
        if copies:
            return copies
    if close := difflib.get_close_matches(top, TOP_LEVEL, 1, 0.8):
        return [close[0] + rest]
    return _similar(parts[-1], read)


def _similar(name: str, paths: Sequence[str]) -> list[str]:
    """The paths whose last part is most like ``name``."""
    close = difflib.get_close_matches(name, {path.rpartition(".")[2] for path in paths}, 1, 0.7)
    return [path for path in paths if path.rpartition(".")[2] in close]


def flattened(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value at any depth, dicts and lists too, by its dotted key."""
    if isinstance(tree, dict | list | tuple):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield f"{prefix}{key}", value
            yield from flattened(value, f"{prefix}{key}.")


def _is_in_source(pattern: str, values: Mapping[str, Any], *modules: str) -> bool:
    """Whether these modules, or the user's own that the config names, have the pattern."""
    own = [
        value.rpartition(".")[0] if path.endswith("type") else value
        for path, value in values.items()
        if isinstance(value, str) and path.endswith("type") | path.startswith("custom_imports.")
    ]
    # A scope, as in `mmdet.FPN`, is no code of the user's.
    own = [name for name in own if not re.fullmatch(r"(mm[a-z0-9]+)?", name)]
    files = (file for name in {*modules, *own} for file in _source_files(name))
    return any(re.search(pattern.encode(), file.read_bytes()) for file in files)


def _source_files(module: str) -> Iterator[Path]:
    """A module's file, or all of a package's. Nothing is imported."""
    package, *inner = module.split(".")
    with suppress(ValueError):  # A module that was made at run time has no spec.
        spec = importlib.util.find_spec(package)
        if spec is None:
            return
        roots = spec.submodule_search_locations or [str(spec.origin).removesuffix(".py")]
        for root in roots:
            place = Path(root, *inner)
            yield from filter(Path.is_file, [Path(f"{place}.py"), *place.rglob("*.py")])
