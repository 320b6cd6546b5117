"""The docstrings of all public names."""

import doctest
import sys

import pytest

from tests.docs.public_api import public_objects

PUBLIC = public_objects()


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
