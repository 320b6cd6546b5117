import doctest

import pytest

from mmext import datasets

WITH_EXAMPLES = [
    name for name in datasets.__all__ if "Example:" in (getattr(datasets, name).__doc__ or "")
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_in_the_docstring(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = getattr(datasets, name)
    example = doctest.DocTestParser().get_doctest(public.__doc__, {name: public}, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted
    assert not failed
