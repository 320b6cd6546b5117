"""Outside ``compat``, nothing is assigned to another package's modules and classes."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "mmext"


def foreign_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                if getattr(node, "module", alias.name).partition(".")[0] != "mmext":
                    yield alias.asname or alias.name.partition(".")[0]


def altered(tree):
    """The dotted name of each attribute that is set or deleted. ``*`` is one chosen at run time."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                yield ast.unparse(node)
            case ast.Call(func=ast.Name(id="setattr" | "delattr"), args=[owner, name, *_]):
                yield f"{ast.unparse(owner)}.{name.value if type(name) is ast.Constant else '*'}"
            case (
                ast.Subscript(value=namespace, ctx=ast.Store() | ast.Del())
                | ast.Attribute(value=namespace, attr="update" | "pop" | "setdefault")
            ):
                match namespace:
                    case ast.Call(ast.Name("vars"), [owner]) | ast.Attribute(owner, "__dict__"):
                        yield f"{ast.unparse(owner)}.*"


def offences(source, *, in_compat=False):
    tree = ast.parse(source)
    foreign = set() if in_compat else set(foreign_names(tree))
    return [
        name
        for name in altered(tree)
        # What a call returns is the caller's own.
        if name.endswith(".__class__") or (name.partition(".")[0] in foreign and "(" not in name)
    ]


def test_only_compat_alters_another_package_and_nothing_changes_its_class():
    found = [
        f"{file.relative_to(PACKAGE)}: {name}"
        for file in PACKAGE.rglob("*.py")
        for name in offences(file.read_bytes(), in_compat=PACKAGE / "compat" in file.parents)
    ]
    assert found == [], "Add a row to mmext/compat/patch_table.py, or use convert_layer."


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import torch.fx\ntorch.fx.config.on = 1", ["torch.fx.config.on"]),
        ("from mmengine import Config as C\na, C.load = 1, 2", ["C.load"]),
        ("def f():\n import mmcv\n del mmcv.ops", ["mmcv.ops"]),
        ("import torch\nsetattr(torch, name, 1)", ["torch.*"]),
        ("import torch\nvars(torch).update(a=1)\ntorch.__dict__['b'] = 1", ["torch.*"] * 2),
        ("a.__class__ = A\nsetattr(b, '__class__', B)", ["a.__class__", "b.__class__"]),
        ("import os\nfrom mmext import a\nfrom . import b\na.x = b.x = os.environ['X'] = 1", []),
    ],
)
def test_an_offence_is_noticed(source, names):
    assert offences(source) == names
