"""Choosing whether, and for which cards, CUDA is built. The toolkit is a script."""

import pytest
import torch

from mmext import ops
from mmext.ops.toolkit import NoToolkitError, find_toolkit, toolkit_for_build
from mmext.utils import UserError


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    """CUDA 12.8 in CUDA_HOME, beside a torch for 12.6."""
    script = tmp_path / "bin" / "nvcc"
    script.parent.mkdir()
    script.write_text("#!/bin/sh\necho 'release 12.8, V12.8.61' sm_50 sm_75 sm_80 sm_100\n")
    script.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr("torch.version.cuda", "12.6")
    for name in ("FORCE_CUDA", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    return script


def test_by_default_the_cards_are_those_of_both_torch_and_the_toolkit(nvcc, monkeypatch):
    flags = "sm_50 sm_80 sm_100 sm_120"
    monkeypatch.setattr("torch._C._cuda_getArchFlags", lambda: flags, raising=False)
    assert toolkit_for_build().architecture_flags() == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_100,code=sm_100",
        "-gencode=arch=compute_100,code=compute_100",
    ]


def test_the_list_of_cards_is_honoured(nvcc, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5;9.0+PTX")
    codes = {flag.split("code=")[-1] for flag in find_toolkit().architecture_flags()}
    assert codes == {"sm_75", "sm_90", "compute_90"}
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "fast")
    with pytest.raises(UserError, match=r"cannot read TORCH_CUDA_ARCH_LIST='fast'.*Write it as"):
        find_toolkit().architecture_flags()


@pytest.mark.parametrize(
    ("torch_for", "spoil", "message"),
    [
        (None, lambda nvcc: None, "has no CUDA support. Install a CUDA build"),
        ("13.0", lambda nvcc: None, "is of CUDA 12.8, but torch .* is for 13.0. Install a CUDA 13"),
        ("12.6", lambda nvcc: nvcc.unlink(), "There is no .*nvcc. Install a CUDA 12"),
        ("12.6", lambda nvcc: nvcc.write_text("#!/bin/sh\nexit 1"), "does not run .* CUDA_HOME"),
    ],
)
def test_an_unusable_toolkit_is_left_out_unless_forced(
    nvcc, monkeypatch, torch_for, spoil, message
):
    monkeypatch.setattr("torch.version.cuda", torch_for)
    spoil(nvcc)
    assert toolkit_for_build() is None
    monkeypatch.setenv("FORCE_CUDA", "1")
    with pytest.raises(UserError, match=message):
        toolkit_for_build()


def test_it_can_be_turned_off(nvcc, monkeypatch):
    monkeypatch.setenv("FORCE_CUDA", "0")
    with pytest.raises(NoToolkitError, match="FORCE_CUDA=0"):
        find_toolkit()


@pytest.mark.skipif(torch.ops.mmext.has_cuda_kernels(), reason="this build has the kernels")
def test_a_gpu_call_without_kernels_gets_the_cause_and_the_remedy(nvcc, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", "13.0")
    with pytest.raises(UserError, match=r"prior_box was called on cuda.*12\.8.*Install a CUDA 13"):
        ops.prior_box((2, 2), (8, 8), [2], device="cuda")
