"""``make check-install``: install the last commit as users do, and use it outside the checkout.

Each case has a new environment and an empty cache, so it compiles the operators once.
"""

import hashlib
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path

import pytest

from tests.install.environment import NEWEST_TORCH, OLDEST_TORCH, Environment, run

ROOT = Path(__file__).resolve().parents[2]
ITERATIONS = 10
# Where each folder of the checkout lands in site-packages.
SHIPPED = {"mmext": "mmext", "csrc": "mmext/csrc", "configs": "mmext/.mim/configs"}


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
    # Not tmp_path, which pytest keeps: an environment with a CUDA torch takes 6 GB.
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
    install_in_venv(env, f"mmext[lite] @ git+{ROOT.as_uri()}@{commit}", os.environ["TORCH"])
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
    assert_everything_shipped(env, clone)
    follow_libgl_remedy(env)
    env.run("mmext", "selfcheck")

    summary = env.run("mmext", "demo", "--cfg-options", f"train_cfg.max_iters={ITERATIONS}")
    assert re.search(r"mAP50 on held-out scenes: [01]\.\d{3}", summary)
    demo = env.work / "work_dirs" / "demo"
    assert list(demo.glob("pictures/*"))
    assert list(demo.rglob("op_report.html"))

    (env.work / "mine.py").write_text("_base_ = 'mmext::s2anet/s2anet_tiny_scenes.py'\n")
    env.variables["MMEXT_DATA"] = str(demo / "data")
    assert "dota/AP50" in env.run("mmext", "test", "mine.py", demo / f"iter_{ITERATIONS}.pth")
    configs = run("git", "ls-files", "*.py", cwd=clone / "configs").splitlines()
    assert int(env.probe("inherit", *configs)) == len(configs) > 0


def assert_everything_shipped(env, clone):
    for source, target in SHIPPED.items():
        assert digests(clone / source).items() - digests(env.site / target).items() == set()
    assert (env.site / "mmext-autoload.pth").is_file()


def digests(folder):
    """Of each file under the folder, by its relative path. Python writes bytecode as it pleases."""
    return {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
