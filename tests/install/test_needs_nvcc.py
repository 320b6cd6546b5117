"""``make demo`` installs nvcc only where that puts a GPU to use."""

import subprocess

import pytest

from tests.install.environment import ROOT

NEW = "echo 580.65.06; echo 580.65.06"


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def ask(folder, nvidia_smi, **variables):
    if nvidia_smi:
        write_program(folder / "bin/nvidia-smi", nvidia_smi)
    command = [ROOT / "tools/needs_nvcc.sh", folder / "venv", folder / "cuda"]
    variables["PATH"] = str(folder / "bin")
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def test_a_gpu_without_a_toolkit_needs_it(tmp_path):
    done = ask(tmp_path, NEW)
    assert done.returncode == 0
    assert "nvcc is installed from PyPI" in done.stdout


@pytest.mark.parametrize("nvidia_smi", [None, "echo NVIDIA-SMI has failed; exit 9", "true"])
def test_a_machine_without_a_working_gpu_does_not(tmp_path, nvidia_smi):
    done = ask(tmp_path, nvidia_smi)
    assert (done.returncode, done.stdout, done.stderr) == (1, "", "")


@pytest.mark.parametrize("place", [".", "cuda", "venv/lib/python3.14/site-packages/nvidia/cu13"])
def test_a_machine_with_a_toolkit_does_not(tmp_path, place):
    write_program(tmp_path / place / "bin/nvcc", "true")
    assert ask(tmp_path, NEW).returncode == 1


@pytest.mark.parametrize("setting", [{"FORCE_CUDA": "0"}, {"CUDA_HOME": "/opt/cuda"}])
def test_the_users_own_setting_is_left_to_decide(tmp_path, setting):
    assert ask(tmp_path, NEW, **setting).returncode == 1


def test_a_driver_too_old_for_it_is_named_with_the_remedy(tmp_path):
    done = ask(tmp_path, "echo 575.57.08")
    assert done.returncode == 1
    assert "driver is 575, and CUDA 13 needs 580" in done.stderr
    assert "\n## With a GPU\n" in (ROOT / "docs/getting_started/install.md").read_text()
