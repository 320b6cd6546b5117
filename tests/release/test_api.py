"""All that a release's api.json lists is still there. Additions are allowed."""

import json
from importlib import import_module
from pathlib import Path

import pytest
import torch

import mmext.ops  # noqa: F401
from mmext import registry
from mmext.apis import find_config
from mmext.cli import main as cli

from .signatures import arguments, breaks

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def api(release):
    return json.loads((release / "api.json").read_text())


def test_every_section_is_checked(api):
    assert set(api) == {"names", "schemas", "registered", "flags", "configs", "tools"}


def _name_breaks(name, released):
    path, _, method = name.partition(":")
    module_name, _, attribute = path.rpartition(".")
    try:
        module = import_module(module_name)
        found = getattr(module, attribute)
        found = getattr(found, method) if method else found
    except (ImportError, AttributeError) as error:
        return [str(error)]
    if attribute not in getattr(module, "__all__", [attribute]):
        return ["it has left __all__"]
    return breaks(released, arguments(found))


def test_names_and_arguments(api):
    broken = {name: _name_breaks(name, released) for name, released in api["names"].items()}
    assert {name: why for name, why in broken.items() if why} == {}


def _schema_breaks(text):
    released = torch._C.parse_schema(text)
    packet = getattr(torch.ops.mmext, released.name.removeprefix("mmext::"), None)
    if packet is None:
        return ["it is gone"]
    current = getattr(packet, released.overload_name or "default")._schema
    fits = current.is_backward_compatible_with(released)
    # torch's own check lets a default change.
    pairs = zip(released.arguments, current.arguments, strict=False)
    same = all(a.default_value == b.default_value for a, b in pairs if a.has_default_value())
    return [] if fits and same else [f"it is now {current}"]


def test_operator_schemas(api):
    assert {text: why for text in api["schemas"] if (why := _schema_breaks(text))} == {}


def test_registry_entries(api):
    entries = [entry.split(":") for entry in api["registered"]]
    for kind, _ in entries:
        getattr(registry, kind).import_from_location()
    # `get` would also find an entry of the same name in MMEngine's registry.
    assert [e for e in entries if e[1] not in getattr(registry, e[0]).module_dict] == []


def test_flags(api):
    (commands,) = (action.choices for action in cli._parser()._actions if action.dest == "command")
    flags = {
        f"{name} {flag}"
        for name, command in commands.items()
        for action in command._actions
        for flag in action.option_strings
    }
    assert set(api["flags"]) - flags == set()


def test_configs(api):
    assert [name for name in api["configs"] if not find_config(name).is_file()] == []


def test_tools(api):
    assert [name for name in api["tools"] if not (ROOT / "tools" / name).is_file()] == []


def _released(a, b=1, *, c=2): ...


@pytest.mark.parametrize(
    ("current", "why"),
    [
        (lambda a, b=1, d=0, *, e=0, c=2, **more: 0, []),
        (lambda a=0, b=1, *, c=2: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda a, d=0, b=1, *, c=2: 0, ["b moved from place 1 to 2"]),
        (lambda a, *, b=1, c=2: 0, ["b was POSITIONAL_OR_KEYWORD and is KEYWORD_ONLY"]),
        (lambda a, b=3, *, c=2: 0, ["the default of b was 1 and is 3"]),
        (lambda a, b, *, c=2: 0, ["the default of b was 1 and is None"]),
        (lambda a, b=1, *, c=2, d: 0, ["d is new and has no default"]),
    ],
)
def test_a_changed_signature_is_noticed(current, why):
    assert breaks(arguments(_released), arguments(current)) == why


@pytest.mark.parametrize("name", ["mmext.gone.nms", "mmext.ops.gone", "mmext.ops.RoIPool:gone"])
def test_a_missing_name_is_noticed(name):
    assert "gone" in _name_breaks(name, [])[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("batched_nms", "gone"),
        ("idxs", "labels"),
        ("float", "int"),
        ("=0", "=1"),
        ("=0", "=0, bool more=False"),
        ("-> Tensor", "-> (Tensor, Tensor)"),
    ],
)
def test_a_changed_schema_is_noticed(old, new):
    schema = str(torch.ops.mmext.batched_nms.default._schema)
    assert not _schema_breaks(schema)
    assert _schema_breaks(schema.replace(old, new))
