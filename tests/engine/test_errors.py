import pytest
from torch.utils.data import DataLoader

from mmext.engine.errors import user_message
from mmext.utils import UserError

MESSAGE = "a.txt, line 3: too few numbers.\nMend the line."


def raised(function):
    try:
        function()
    except Exception as error:
        return error
    pytest.fail("nothing was raised")


def fail():
    raise UserError(MESSAGE)


def fail_with_cause():
    try:
        float("x")
    except ValueError as error:
        raise UserError(MESSAGE) from error


def fail_wrapped():
    try:
        fail()
    except UserError as error:
        raise RuntimeError("could not build") from error


def fail_reworded():
    try:
        fail()
    except UserError as error:
        raise TypeError(f"{error} in some hook") from None


def fail_twice():
    try:
        fail()
    except UserError:
        [].pop()


class Failing:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.function()


@pytest.mark.parametrize("function", [fail, fail_with_cause, fail_wrapped, fail_reworded])
def test_the_message_is_found_under_wrappers(function):
    assert user_message(raised(function)) == MESSAGE


@pytest.mark.parametrize("function", [fail, fail_with_cause, fail_wrapped])
def test_the_message_is_found_in_a_workers_traceback(function):
    loader = DataLoader(Failing(function), num_workers=1, multiprocessing_context="fork")
    batches = iter(loader)
    error = raised(lambda: next(batches))
    batches._shutdown_workers()  # The garbage collector would wait five seconds for them.
    assert user_message(error) == MESSAGE


@pytest.mark.parametrize("function", [fail_twice, lambda: {}["key"], lambda: __import__("no_such")])
def test_a_bug_keeps_its_traceback(function):
    assert user_message(raised(function)) is None


def test_a_missing_libgl_gets_the_remedy():
    error = ImportError("libGL.so.1: cannot open shared object file: No such file or directory")
    assert "opencv-python-headless" in user_message(error)
