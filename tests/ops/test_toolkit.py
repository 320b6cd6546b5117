"""Choosing whether, and for which cards, CUDA is built. The toolkit is a script."""

import pytest
import torch

from mmext.ops.build.toolkit import NoToolkitError, find_toolkit, toolkit_for_build
from mmext.ops.runtime import fallback, library
from mmext.utils import UserError


def write_nvcc(folder, release="12.6"):
    script = folder / "bin" / "nvcc"
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text(f"#!/bin/sh\necho 'release {release}, V1' sm_50 sm_75 sm_80 sm_86 sm_90\n")
    script.chmod(0o755)
    return script


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    for name in ("CUDA_PATH", "FORCE_CUDA", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    return write_nvcc(tmp_path)


def codes():
    return [flag.split("code=")[-1] for flag in find_toolkit().architecture_flags()]


def test_by_default_every_card_of_the_toolkit_is_served(nvcc):
    assert codes() == ["sm_75", "sm_80", "sm_90", "compute_90"]


@pytest.mark.parametrize("cards", ["7.5;9.0+PTX", "7.5 9.0+PTX", "7.5;Hopper"])
def test_the_list_of_cards_is_honoured(nvcc, monkeypatch, cards):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", cards)
    assert codes() == ["sm_75", "sm_90", "compute_90"]


def test_a_wrong_list_of_cards_is_refused(nvcc, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "fast")
    with pytest.raises(UserError, match=r"cannot read TORCH_CUDA_ARCH_LIST='fast'.*Write it as"):
        codes()


def test_the_nvcc_from_pypi_comes_after_cuda_home_and_before_path(nvcc, tmp_path, monkeypatch):
    from_pypi = write_nvcc(tmp_path / "site" / "nvidia" / "cu13", "13.0")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PATH", str(nvcc.parent))
    assert find_toolkit().nvcc == str(nvcc)
    monkeypatch.delenv("CUDA_HOME")
    assert find_toolkit().nvcc == str(from_pypi)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda nvcc: write_nvcc(nvcc.parents[1], "10.2"), "not of CUDA 11 or later"),
        (lambda nvcc: nvcc.unlink(), "There is no .*nvcc. Set CUDA_HOME"),
        (lambda nvcc: nvcc.write_text("#!/bin/sh\nexit 1"), "does not run .* CUDA_HOME"),
    ],
)
def test_an_unusable_toolkit_is_left_out_unless_forced(nvcc, monkeypatch, spoil, message):
    spoil(nvcc)
    assert toolkit_for_build(torch_has_cuda=True) is None
    monkeypatch.setenv("FORCE_CUDA", "1")
    with pytest.raises(UserError, match=message):
        toolkit_for_build(torch_has_cuda=True)


def test_a_torch_without_cuda_gets_no_cuda_kernels_unless_forced(nvcc, monkeypatch):
    assert toolkit_for_build(torch_has_cuda=True) is not None
    assert toolkit_for_build(torch_has_cuda=False) is None
    monkeypatch.setenv("FORCE_CUDA", "1")
    assert toolkit_for_build(torch_has_cuda=False) is not None


def test_it_can_be_turned_off(nvcc, monkeypatch):
    monkeypatch.setenv("FORCE_CUDA", "0")
    with pytest.raises(NoToolkitError, match="FORCE_CUDA=0"):
        find_toolkit()


def test_each_reason_for_a_gpu_without_kernels_has_its_remedy(nvcc, monkeypatch):
    def why():
        return fallback.why_no_kernels.__wrapped__(torch.device("cuda", 0))

    nvcc.unlink()
    monkeypatch.setattr(library, "HAS_GPU_KERNELS", False)
    assert "built without its CUDA kernels. There is no" in why()
    monkeypatch.setattr(library, "HAS_GPU_KERNELS", True)
    monkeypatch.setattr(library, "gpu_problem", lambda device: None)
    assert why() is None
    monkeypatch.setattr(library, "gpu_problem", lambda device: "the driver is old")
    assert "the driver is old. Update the driver" in why()
    monkeypatch.setattr("torch.version.hip", "6.2")
    assert "ROCm" in why()
