from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

from mmext import ops

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(params=ops.instruction_sets())
def isa(request):
    with ops.use_instruction_set(request.param):
        yield request.param


@pytest.fixture(scope="session")
def golden():
    """golden[operator][case][argument]: arrays as tensors, single values as Python's."""
    answers = defaultdict(lambda: defaultdict(dict))
    for path in DATA.glob("*.npz"):
        for key, value in np.load(path).items():
            operator, case, argument = key.split("/")
            answers[operator][case][argument] = torch.tensor(value) if value.ndim else value.item()
    return dict(answers)


@pytest.fixture
def with_threads():
    before = torch.get_num_threads()

    def run(count, function):
        torch.set_num_threads(count)
        return function()

    yield run
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
