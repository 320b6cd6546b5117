"""Other tests trust a forked program to begin, end and fail as a new interpreter does."""

import pytest

from tests.support.forked import forked, forked_ranks


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("raise KeyError('planted')", "KeyError: 'planted'"),
        ("raise SystemExit('planted')", "planted"),
        ("print('planted'); raise SystemExit(2)", "planted"),
        ("import os; print('planted', flush=True); os.kill(os.getpid(), 9)", "planted"),
    ],
)
def test_a_failure_is_one(code, said):
    assert said in forked("-c", code, succeeds=False)
    with pytest.raises(AssertionError, match=said):
        forked("-c", code)


def test_it_gets_the_arguments_folder_and_variables_of_the_moment(tmp_path, monkeypatch):
    forked("-c", "pass")
    monkeypatch.setenv("LATER", "set")
    (tmp_path / "beside.py").write_text("WORD = 'found'")
    (tmp_path / "program.py").write_text(
        "import atexit, beside, os, sys\n"
        "atexit.register(print, __name__, beside.WORD, os.environ['LATER'], *sys.argv[1:])"
    )
    for words in (["program.py"], ["-m", "program"]):
        assert forked(*words, 3, cwd=tmp_path) == "__main__ found set 3\n"


def test_programs_share_no_random_numbers():
    code = "import numpy, random, torch; print(random.random(), *numpy.random.rand(1),"
    code += "torch.rand((), dtype=torch.float64).item())"
    assert len({*forked("-c", code).split(), *forked("-c", code).split()}) == 6


def test_a_failing_rank_ends_the_one_that_waits():
    code = "import os, signal; assert os.environ['RANK'] == '0', 'planted'; signal.pause()"
    with pytest.raises(AssertionError, match="planted"):
        forked_ranks("-c", code)
