"""Operator tests run on each back end: every instruction set of the CPU, and a GPU if there is one.

They need only torch and pytest, so that they run on a bare GPU box. The one oracle that needs more,
shapely, is skipped without it.
"""

import ast
import contextlib
import zipfile
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from mmext import ops

DATA = Path(__file__).parents[1] / "data"
TYPES = {
    "f4": torch.float32,
    "f8": torch.float64,
    "i4": torch.int32,
    "i8": torch.int64,
    "b1": torch.bool,
}


@pytest.fixture(params=[*ops.instruction_sets(), *["cuda"] * torch.cuda.is_available()])
def device(request):
    """The back end's device. While the test runs, new tensors are made there."""
    on_gpu = request.param == "cuda"
    with torch.device("cuda") if on_gpu else ops.use_instruction_set(request.param):
        yield torch.device("cuda" if on_gpu else "cpu")


def read_npy(raw):
    """An array of format 1.0, as a tensor. A single value comes as Python's own."""
    start = 10 + int.from_bytes(raw[8:10], "little")
    header = ast.literal_eval(raw[10:start].decode())
    assert raw[:8] == b"\x93NUMPY\x01\x00"
    assert not header["fortran_order"]
    kind, shape = header["descr"][1:], header["shape"]
    if kind.startswith("U"):
        return raw[start:].decode("utf-32-le")
    if 0 in shape:
        return torch.empty(shape, dtype=TYPES[kind])
    values = torch.frombuffer(bytearray(raw[start:]), dtype=TYPES[kind]).view(shape)
    return values if shape else values.item()


@pytest.fixture
def golden(device):
    """golden[operator][case][argument], from the recorded answers."""
    answers = defaultdict(lambda: defaultdict(dict))
    for peer in ("mmcv", "paddle", "torchvision"):
        with zipfile.ZipFile(DATA / f"{peer}.npz") as archive:
            for name in archive.namelist():
                operator, case, argument = name.removesuffix(".npy").split("/")
                value = read_npy(archive.read(name))
                answers[operator][case][argument] = (
                    value.to(device) if torch.is_tensor(value) else value
                )
    return dict(answers)


@pytest.fixture
def with_threads():
    """Runs a function on so many CPU threads. A GPU is asked to be deterministic instead."""

    def run(count, function):
        with contextlib.ExitStack() as undo:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            undo.callback(torch.use_deterministic_algorithms, False)
            torch.set_num_threads(count)
            torch.use_deterministic_algorithms(True)
            return function()

    return run


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
