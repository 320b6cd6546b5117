"""The public functions, classes and methods, whose docstrings are the API reference."""

import inspect
import json
from importlib import import_module
from pathlib import Path

import mmext

PACKAGE = Path(mmext.__file__).parent
RELEASES = sorted(Path(__file__).parents[1].glob("data/released/*/api.json"))


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] == "mmext"


def _exported_names():
    """The names in each package's ``__all__``, and the deeper paths that were released."""
    for file in sorted(PACKAGE.rglob("__init__.py"), key=lambda file: (len(file.parts), file)):
        if "__all__" in file.read_text():
            package = ".".join(file.parent.relative_to(PACKAGE.parent).parts)
            yield from (f"{package}.{name}" for name in import_module(package).__all__)
    for file in RELEASES:
        yield from (name for name in json.loads(file.read_text())["names"] if ":" not in name)


def _methods(cls):
    """The public methods that mmext defines for a class, inherited ones too."""
    fields = getattr(cls, "__dataclass_fields__", ())  # A field's default may be a function.
    for owner in filter(is_ours, cls.__mro__):
        for name, member in vars(owner).items():
            # Only torch calls `extra_repr`, to print a module.
            public = name == "__call__" or not (name.startswith("_") or name == "extra_repr")
            if public and name not in fields and inspect.getattr_static(cls, name) is member:
                yield name, getattr(cls, name)


def public_objects():
    """Each function, class and method once, by the first name under which it is found."""
    names = {}
    for name in _exported_names():
        module, _, attribute = name.rpartition(".")
        thing = getattr(import_module(module), attribute)
        if inspect.isclass(thing) or inspect.isroutine(thing):
            names.setdefault(thing, name)
        if inspect.isclass(thing):
            for method_name, method in _methods(thing):
                if inspect.isfunction(method) or inspect.ismethod(method):
                    names.setdefault(method, f"{name}.{method_name}")
    return {name: thing for thing, name in names.items() if is_ours(thing)}
