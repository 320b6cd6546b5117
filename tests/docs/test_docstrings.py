"""The docstrings of all public names."""

import dataclasses
import doctest
import inspect
import re
import sys
from collections.abc import Iterator
from typing import NoReturn

import pytest

from tests.docs.public_api import is_ours, public_objects

PUBLIC = public_objects()
# The last is a context manager that gives nothing to `as`.
_NO_VALUE = (None, "None", NoReturn, Iterator[None])


def _examples(name):
    """The doctest of a public name. As usual, it sees the names of its own module."""
    thing = PUBLIC[name]
    names = vars(sys.modules[thing.__module__]).copy()
    return doctest.DocTestParser().get_doctest(thing.__doc__ or "", names, name, None, 0)


def _runs(example):
    return not example.options.get(doctest.SKIP)


@pytest.mark.parametrize("name", [n for n in PUBLIC if any(map(_runs, _examples(n).examples))])
def test_an_example_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=flags)
    assert not runner.run(_examples(name), out=report.append).failed, "".join(report)


def _section(text, *titles):
    """The indented lines under the Google-style sections with these titles."""
    return "".join(re.findall(rf"^(?:{'|'.join(titles)}):\n((?: .*\n|\n)+)", text + "\n", re.M))


def _gaps(thing):
    """The arguments that a docstring's ``Args`` leaves out, and ``Returns`` if that is missing."""
    # A method without a docstring has that of the method which it overrides.
    text, function = inspect.getdoc(thing) or "", thing
    if inspect.isclass(thing):
        function = thing.__new__ if issubclass(thing, tuple) else thing.__init__
        if not (is_ours(function) or issubclass(thing, tuple) or dataclasses.is_dataclass(thing)):
            return []
        text += "\n" + inspect.cleandoc(function.__doc__ or "")
    signature = inspect.signature(function)
    # A record's arguments are its attributes.
    is_record = inspect.isclass(thing) and (
        dataclasses.is_dataclass(thing) or issubclass(thing, tuple)
    )
    listed = _section(text, "Args", *(["Attributes"] if is_record else []))
    described = {"self", "cls", "_cls", *re.findall(r"^    \**(\w+)(?: \(.*?\))?:", listed, re.M)}
    gaps = [name for name in signature.parameters if name not in described]
    returns = signature.return_annotation not in _NO_VALUE
    if returns and not inspect.isclass(thing) and not _section(text, "Returns", "Yields"):
        gaps.append("Returns")
    return gaps


def test_arguments_and_results_are_described():
    gaps = [f"{name}: {', '.join(found)}" for name in PUBLIC if (found := _gaps(PUBLIC[name]))]
    assert not gaps, "These docstrings need Args or Returns:\n" + "\n".join(gaps)


def test_a_gap_is_noticed():
    def function(boxes, mode, **more) -> int:
        """It names ``mode`` and what it returns in passing.

        Args:
            boxes: Described.
                mode: Only a continuation line.

        Raises:
            more: In another section.
        """

    assert _gaps(function) == ["mode", "more", "Returns"]
    assert _gaps(dataclasses.make_dataclass("Record", ["size"])) == ["size"]
    assert {"mmext.ops.nms", "mmext.structures.RotatedBoxes.flip_"} <= PUBLIC.keys()
