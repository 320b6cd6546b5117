"""A compiled MMCV's answers to the calls of ``mmcv_calls``. Run this beside one to record them."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from mmext.compat.compiled_mmcv.wrappers import compiled_extension
from tests.compat.mmcv_calls import CALLS, run, watched

FILE = Path(__file__).parents[1] / "data/mmcv_calls.npz"


def load():
    """By case: what ``run`` gave, and then the outputs of each call that was watched."""
    answers = defaultdict(lambda: defaultdict(list))
    with np.load(FILE) as arrays:
        for key, array in arrays.items():
            case, group, _ = key.split("/")
            answers[case][group].append(torch.from_numpy(array))
    return {case: list(groups.values()) for case, groups in answers.items()}


def record():
    assert compiled_extension(load=True), "This needs a compiled MMCV."
    arrays = {}
    for case in CALLS:
        with suppress(pytest.skip.Exception), watched() as calls:  # Some have no CPU kernel.
            for group, tensors in enumerate([run(case), *(call.outputs for call in calls)]):
                arrays |= {f"{case}/{group}/{i}": t.detach().numpy() for i, t in enumerate(tensors)}
    np.savez_compressed(FILE, **arrays)


if __name__ == "__main__":
    record()
