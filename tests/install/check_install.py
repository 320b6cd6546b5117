"""``make check-install``: install the last commit as users do, and use it outside the checkout.

Each case has a new environment and an empty cache, so it compiles the operators once.
"""

import os
import re
import shlex
import sys
import tempfile
from pathlib import Path

import pytest

from tests.install.contents import digests, not_shipped
from tests.install.environment import NEWEST_TORCH, OLDEST_TORCH, Environment, run

ROOT = Path(__file__).resolve().parents[2]
ITERATIONS = 10
CHECKPOINT = f"work_dirs/demo/iter_{ITERATIONS}.pth"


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
def dist(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, clone, cwd=folder)
    return folder


@pytest.fixture
def env():
    # Not tmp_path, which pytest keeps: an environment with a CUDA torch takes several GB.
    with tempfile.TemporaryDirectory(prefix="mmext-install-") as folder:
        yield Environment(Path(folder))


def test_wheel(env, dist, clone):
    (wheel,) = dist.glob("*-py3-none-any.whl")
    install_in_venv(env, f"{wheel}[lite]", NEWEST_TORCH)
    use(env, clone)


def test_sdist(env, dist, clone):
    (sdist,) = dist.glob("*.tar.gz")
    install_in_venv(env, f"{sdist}[lite]", OLDEST_TORCH)
    use(env, clone)


def test_git(env, commit, clone):
    # The pip that comes with Python 3.11 refuses a named requirement whose URL has no host.
    url = ROOT.as_uri().replace("file://", "git+file://localhost", 1)
    install_in_venv(env, f"mmext[lite] @ {url}@{commit}", os.environ["TORCH"])
    env.break_libgl()
    assert follow_libgl_remedy(env)
    use(env, clone)


def test_mmcv(env, clone):
    """Beside a compiled MMCV on a server without libGL, with the operators built by pip."""
    conda = os.environ["CONDA"]
    assert conda, "The prebuilt MMCV comes from conda-forge. Install micromamba, mamba or conda."
    channel = ["--override-channels", "--channel", "conda-forge"]
    packages = ["python=3.11", f"mmcv={os.environ['MMCV']}=cpu*", "pip", "setuptools>=77"]
    run(conda, "create", "--yes", "--quiet", "--prefix", env.prefix, *channel, *packages)
    env.pip_install("opencv-python-headless", "matplotlib")
    env.break_libgl()
    files, results = digests(env.site), env.probe("mmcv_results")
    assert any(name.startswith("mmcv/_ext.") for name in files)

    def assert_unharmed(*import_first):
        now = digests(env.site)
        assert [name for name in files if now.get(name) != files[name]] == []
        assert [name for name in now if name.startswith("mmcv/") and name not in files] == []
        assert env.probe("mmcv_results", *import_first) == results

    env.pip_install("--no-build-isolation", clone)
    assert_unharmed()
    use(env, clone)
    assert list(env.cache.rglob("*.so")) == []
    assert_unharmed("mmext.registry", "mmext.ops", "mmext.models", "mmext.hooks")
    env.run("pip", "uninstall", "--yes", "mmext")
    assert [*env.site.glob("*mmext*"), *env.prefix.glob("bin/mmext")] == []
    assert_unharmed()
    print(f"Unchanged: {len(files)} files, and MMCV's {results}")


def install_in_venv(env, requirement, torch):
    run(os.environ["PYTHON"], "-m", "venv", env.prefix)
    env.pip_install(requirement, f"torch=={torch}")
    assert env.probe("torch_version") in (torch, f"{torch}.0")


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


def use(env, clone):
    assert not_shipped(clone, env.site) == []
    follow_libgl_remedy(env)
    env.run("mmext", "selfcheck")

    summary = env.run("mmext", "demo", "--cfg-options", f"train_cfg.max_iters={ITERATIONS}")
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
