"""``make check-install``: install the last commit as users do, and use it outside the checkout.

Each case has a new environment and an empty cache.
"""

import json
import math
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.install.contents import digests, not_shipped
from tests.install.environment import (
    NEWEST_TORCH,
    OLDEST_TORCH,
    ROOT,
    Environment,
    conda_create,
    run,
)
from tests.support.real_data import DATA

ITERATIONS = 10
SHORT = ("--cfg-options", f"train_cfg.max_iters={ITERATIONS}")
CHECKPOINT = f"work_dirs/demo/iter_{ITERATIONS}.pth"
PYTHON_FOR = {OLDEST_TORCH: "3.10", "2.10": "3.12", "2.13": "3.11", NEWEST_TORCH: "3.14"}
FORKS = ("onedl-mmcv", "onedl-mmengine", "onedl-mmdetection")


@pytest.fixture(scope="module")
def commit():
    if run("git", "status", "--porcelain", cwd=ROOT):
        print("The checkout has changes that are not committed. They are not checked.")
    return run("git", "rev-parse", "HEAD", cwd=ROOT).strip()


@pytest.fixture(scope="module")
def clone(commit, tmp_path_factory):
    """Free of the checkout's build products, which could hide a file that is not shipped."""
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", "--no-checkout", ROOT, folder)
    run("git", "checkout", "--quiet", commit, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone):
    if os.environ["WHEEL"]:
        return Path(os.environ["WHEEL"])
    run("make", "wheel", f"CONDA={os.environ['CONDA']}", cwd=clone)
    (built,) = clone.glob("dist/*")
    return built


@pytest.fixture
def env():
    # Not tmp_path, which pytest keeps: an environment with a CUDA torch takes several GB.
    with tempfile.TemporaryDirectory(prefix="mmext-install-") as folder:
        yield Environment(Path(folder))


def test_wheel_contents(env, wheel):
    assert wheel.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    shutil.unpack_archive(wheel, env.work, "zip")
    (library,) = env.work.rglob("*.so*")
    dynamic = run("readelf", "--dynamic", library)
    needed = set(re.findall(r"\(NEEDED\).*\[([\w+-]+)", dynamic))
    assert "libc" in needed
    assert needed <= {"libc", "libm", "libdl", "libpthread", "librt", "ld-linux-x86-64"}
    assert not re.search("RPATH|RUNPATH", dynamic)
    assert architectures(env, library) == {75, 80, 90, 100, 120}
    assert architectures(env, library, "ptx") == {120}


@pytest.mark.parametrize("torch", PYTHON_FOR)
def test_wheel(env, wheel, clone, torch):
    env.create(PYTHON_FOR[torch], torch)
    env.uv_install(f"{wheel}[lite]", f"torch=={torch}")
    env.variables["PATH"] = str(env.prefix / "bin")
    del env.variables["FORCE_CUDA"]
    follow_libgl_remedy(env)
    # pip would have compiled the other packages' bytecode, which uv leaves to their first import.
    env.probe("seconds_to_first_iteration")
    env.run("pip", "uninstall", "--yes", "mmext")
    shutil.rmtree(env.work / "timed")

    start = time.perf_counter()
    env.run("pip", "install", f"{wheel}[lite]")
    install = time.perf_counter() - start
    others, own = map(float, env.probe("seconds_to_first_iteration").split())
    print(
        f"mmext took {install + own:.1f} s: {install:.1f} in pip, and {own:.1f} to the end of the "
        f"demo's first iteration. Importing torch, MMEngine and MMCV took {others:.1f} more."
    )
    use(env, clone, torch)
    assert list(env.cache.rglob("*")) == []


def test_git(env, commit, clone):
    """With the newest Python and torch, on a server without libGL, and then on real images."""
    env.create(PYTHON_FOR[NEWEST_TORCH], NEWEST_TORCH)
    # Some releases of pip refuse a named requirement whose URL has no host.
    url = ROOT.as_uri().replace("file://", "git+file://localhost", 1)
    env.pip_install(f"mmext[lite] @ {url}@{commit}")
    env.break_libgl()
    assert follow_libgl_remedy(env)
    use(env, clone, NEWEST_TORCH)

    if not (DATA / "hit-uav").is_dir():
        pytest.skip(f"The demo ran, but {DATA} has no hit-uav to train on. Set MMEXT_DATA.")
    env.variables["MMEXT_DATA"] = str(DATA)
    config = "mmext::s2anet/s2anet_r18_hituav.py"
    options = (*SHORT, f"default_hooks.logger.interval={ITERATIONS}")
    assert env.probe("train", config, "--work-dir", "real", *options) in ("avx2", "avx512")
    checks = records(env.work / "real", "op_accuracy")
    assert "deform_conv2d" in {line["op"] for line in checks}
    assert all(line["passed"] for line in checks)
    assert records(env.work / "real", "op_profile")
    assert records(env.work / "real", "model_accuracy")
    (log,) = env.work.glob("real/*/*.log")
    assert math.isfinite(float(re.findall(r" loss: (\S+)", log.read_text())[-1]))


def test_clang(env, clone):
    """From the sdist, with no OpenMP library for the compiler."""
    run(sys.executable, "-m", "build", "--sdist", "--outdir", env.work, clone)
    (sdist,) = env.work.glob("*.tar.gz")
    env.create(PYTHON_FOR[OLDEST_TORCH], OLDEST_TORCH)
    env.uv_install(f"{sdist}[lite]", f"torch=={OLDEST_TORCH}")
    env.variables["CXX"] = str(conda_create(env.folder / "clang", "clangxx") / "bin" / "clang++")
    use(env, clone, OLDEST_TORCH)
    (library,) = env.cache.rglob("*.so")
    assert "clang version" in run("readelf", "--string-dump=.comment", library)


def test_cuda(env, clone):
    """The extra's nvcc builds the kernels, with no other on PATH."""
    env.create(PYTHON_FOR[NEWEST_TORCH], NEWEST_TORCH)
    env.pip_install(f"{clone}[cuda]")
    assert_torch_is(env, NEWEST_TORCH)
    folders = env.variables["PATH"].split(os.pathsep)
    env.variables["PATH"] = os.pathsep.join(f for f in folders if not Path(f, "nvcc").exists())
    del env.variables["FORCE_CUDA"]
    env.variables["TORCH_CUDA_ARCH_LIST"] = "7.5"
    env.run("mmext", "selfcheck")
    (library,) = env.cache.rglob("*.so")
    assert architectures(env, library) == {75}
    (nvcc,) = env.site.glob("nvidia/*/bin/nvcc")
    (release,) = re.findall(r"release [\d.]+, V[\d.]+", run(nvcc, "--version"))
    run(env.folder / "cuobjdump/bin/cuobjdump", "--extract-elf", "all", library, cwd=env.work)
    assert release.encode() in next(env.work.glob("*.cubin")).read_bytes()


def test_uv(env, clone):
    env.create("3.13", NEWEST_TORCH)
    env.uv_install(f"{clone}[lite]")
    use(env, clone, NEWEST_TORCH)


def test_forks(env, clone):
    """OneDL's forks own the folders mmcv, mmengine and mmdet under other names."""
    env.create("3.13", NEWEST_TORCH)
    # To keep the newest NumPy, uv would go back to a numba that builds on no current Python.
    env.uv_install(*FORKS, "numba>=0.61")
    folders = [env.site / name for name in ("mmcv", "mmengine", "mmdet")]
    files = list(map(digests, folders))
    assert all(files)
    env.pip_install(clone)
    use(env, clone, NEWEST_TORCH)
    assert list(map(digests, folders)) == files


def test_mmcv(env, clone):
    """Beside a compiled MMCV on a server without libGL, with the operators built by pip."""
    mmcv = f"mmcv={os.environ['MMCV']}=cpu*"
    conda_create(env.prefix, "python=3.11", mmcv, "pip", "setuptools>=77")
    env.pip_install("opencv-python-headless", "matplotlib")
    env.break_libgl()
    files, results = digests(env.site), env.probe("mmcv_results")
    assert any(name.startswith("mmcv/_ext.") for name in files)

    def assert_unharmed(*import_first):
        now = digests(env.site)
        assert [name for name in files if now.get(name) != files[name]] == []
        assert [name for name in now if name.startswith("mmcv/") and name not in files] == []
        assert env.probe("mmcv_results", *import_first) == results

    torch = env.probe("torch_version")
    env.pip_install("--no-build-isolation", f"{clone}[mmdet]")
    assert_unharmed()
    use(env, clone, torch)
    assert list(env.cache.rglob("*.so")) == []
    assert_unharmed("mmext.registry", "mmext.ops", "mmext.models", "mmext.hooks")
    env.run("pip", "uninstall", "--yes", "mmext")
    assert [*env.site.glob("*mmext*"), *env.prefix.glob("bin/mmext")] == []
    assert_unharmed()
    print(f"Unchanged: {len(files)} files, and MMCV's {results}")


def assert_torch_is(env, torch):
    assert env.probe("torch_version") in (torch, f"{torch}.0")


def architectures(env, library, kind="elf"):
    tools = env.folder / "cuobjdump"
    if not tools.exists():
        conda_create(tools, "cuda-cuobjdump")
    listing = run(tools / "bin" / "cuobjdump", f"--list-{kind}", library)
    return set(map(int, re.findall(r"sm_(\d+)", listing)))


def records(work_dir, name):
    (path,) = work_dir.rglob(f"{name}.jsonl")
    return list(map(json.loads, path.read_text().splitlines()))


def follow_libgl_remedy(env):
    """If OpenCV cannot be imported, run what the demo says to run. Returns whether it had to."""
    if "Error" not in env.run("python", "-c", "import cv2", status=None):
        return False
    message = env.run("mmext", "demo", status=1)
    assert "Traceback" not in message
    (remedy,) = re.findall(r"Run `(pip .*)`", message)
    for command in remedy.split("&&"):
        env.run(*shlex.split(command))
    return True


def use(env, clone, torch):
    assert_torch_is(env, torch)
    assert not_shipped(clone, env.site) == []
    follow_libgl_remedy(env)
    env.run("mmext", "selfcheck")

    summary = env.run("mmext", "demo", *SHORT)
    assert re.search(r"mAP50 on held-out scenes: [01]\.\d{3}", summary)
    demo = env.work / "work_dirs" / "demo"
    assert list(demo.glob("pictures/*"))
    assert list(demo.rglob("op_report.html"))

    (env.work / "mine.py").write_text("_base_ = 'mmext::s2anet/s2anet_tiny_scenes.py'\n")
    env.variables["MMEXT_DATA"] = str(demo / "data")
    assert "dota/AP50" in env.run("mmext", "test", "mine.py", CHECKPOINT)
    assert list(env.work.glob("work_dirs/mine/**/errors.html"))
    configs = run("git", "ls-files", "*.py", cwd=clone / "configs").splitlines()
    assert int(env.probe("inherit", *configs)) == len(configs) > 0
