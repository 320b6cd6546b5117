import pytest
import torch

from mmext.compat.torch_versions import force_eager, torch_before


@pytest.mark.parametrize(
    ("version", "before"),
    [("2.5.1+cu124", True), ("2.6.0a0+git1234", False), ("2.6.0", False), ("2.16.0", False)],
)
def test_releases_are_compared_as_numbers(version, before, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    assert torch_before("2.6") is before


def test_a_compiled_function_runs_its_python_in_the_block_and_only_there():
    # The backend's answer tells compiled code from Python.
    double = torch.compile(lambda x: x * 2, backend=lambda graph, inputs: lambda x: (x * 0,))
    one = torch.ones(1)
    with force_eager():
        assert double(one) == 2
    assert double(one) == 0
    with force_eager():
        assert double(one) == 2
    assert double(one) == 0
