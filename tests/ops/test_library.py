"""Building and loading the kernels."""

import dataclasses
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mmext import ops
from mmext.ops.build import cache, compiler
from mmext.utils import UserError

HERE = Path(__file__).parent


def python(code, **env):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(
        command, env={**os.environ, **env}, cwd=HERE.parents[1], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout.split()


@pytest.fixture
def small_sources(tmp_path, monkeypatch):
    """A source tree that builds in an instant, and an empty cache."""
    source = tmp_path / "a folder's csrc" / "thing" / "cpu.cpp"
    source.parent.mkdir(parents=True)
    source.write_text("int answer() { return 42; }\n")
    monkeypatch.setattr(compiler, "source_folder", lambda: source.parents[1])
    monkeypatch.setenv("MMEXT_CACHE", str(tmp_path / "cache"))
    return source


PLAN = [compiler.Unit("cpu.cpp", ("-O0",))]


def test_many_first_uses_build_once(small_sources, capsys):
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(cache.cached_library, [PLAN] * 4))
    assert path.read_bytes().startswith(b"\x7fELF")
    assert capsys.readouterr().err.count("compiling the operators") == 1


def test_a_change_of_source_flags_or_compiler_builds_anew_and_one_of_torch_does_not(
    small_sources, monkeypatch
):
    paths = [cache.cached_library(PLAN), cache.cached_library([compiler.Unit("cpu.cpp", ("-O1",))])]
    small_sources.write_text("int answer() { return 43; }\n")
    paths.append(cache.cached_library(PLAN))
    monkeypatch.setenv("CXX", f"{compiler.find_compiler()[0]} -g")
    paths.append(cache.cached_library(PLAN))
    monkeypatch.setattr("torch.__version__", "9.9")
    paths.append(cache.cached_library(PLAN))
    assert len(set(paths)) == 4
    assert paths[-1] == paths[-2]


def test_a_failed_build_shows_the_cause_and_names_its_log(small_sources, tmp_path):
    small_sources.write_text("".join(f"#error planted {i}\n" for i in range(50)))
    with pytest.raises(UserError, match=r"(?s)could not build.*planted 0.*Set CXX") as caught:
        cache.cached_library(PLAN)
    assert len(str(caught.value).splitlines()) <= 6
    log = Path(re.search("The full log is (.*)", str(caught.value))[1])
    assert "planted 49" in log.read_text()
    log.unlink()
    assert not list(tmp_path.rglob("*.so"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_killed_build_leaves_no_compiler_running(tmp_path, how):
    # As g++ does, this one leaves the work to a child.
    script, started = tmp_path / "c++", tmp_path / "started"
    script.write_text(f"#!/bin/sh\nsleep 120 & echo $$ $! >> '{started}'\nwait\n")
    script.chmod(0o755)
    started.touch()
    settings = {"CXX": str(script), "MMEXT_CACHE": str(tmp_path), "FORCE_CUDA": "0"}
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import mmext.ops"
    )
    command, environment = [sys.executable, "-c", code], os.environ | settings
    with subprocess.Popen(command, env=environment, cwd=HERE.parents[1]) as process:
        wait_until(lambda: len(started.read_text().splitlines()) == len(compiler.units()))
        assert all(map(is_running, started.read_text().split()))
        process.send_signal(how)
    wait_until(lambda: not any(map(is_running, started.read_text().split())))


def test_a_missing_compiler_gets_the_remedy(small_sources, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=r"needs a C\+\+ compiler.*apt-get install g\+\+"):
        cache.cached_library(PLAN)


def test_a_cached_build_needs_no_compiler(small_sources, monkeypatch):
    built = cache.cached_library(PLAN)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cache.cached_library(PLAN) == built


def test_a_cache_that_cannot_be_written_gets_the_remedy(small_sources, monkeypatch):
    monkeypatch.setenv("MMEXT_CACHE", str(small_sources))
    with pytest.raises(UserError, match="Set MMEXT_CACHE"):
        cache.cached_library(PLAN)


def test_torch_s_setting_lowers_the_instruction_set_and_openmmlab_is_not_imported():
    printed = python(
        """
        import sys, mmext.ops
        print(mmext.ops.instruction_set(), *{"mmcv", "mmdet", "mmengine"} & set(sys.modules))
        """,
        ATEN_CPU_CAPABILITY="default",
    )
    assert printed == ["baseline"]


def test_kernels_run_on_torchs_own_threads_and_on_as_many():
    printed = python(
        """
        import glob, torch, mmext.ops
        def busy_threads():
            stats = (open(path).read() for path in glob.glob("/proc/self/task/*/stat"))
            return {stat.split()[0]: int(stat.split()[13]) for stat in stats}
        boxes = torch.rand(2000, 5) + 1
        for count in (1, 3):
            torch.set_num_threads(count)
            torch.ones(1 << 20).sum()
            before = busy_threads()
            for _ in range(10):
                mmext.ops.box_iou_rotated(boxes, boxes)
            after = busy_threads()
            print(after.keys() == before.keys(), sum(after[t] > before[t] for t in before))
        """,
        OMP_WAIT_POLICY="passive",
        OPENBLAS_NUM_THREADS="1",
    )
    assert printed == ["True", "1", "True", "3"]


@pytest.mark.parametrize(("version", "verdict"), [("2.3.1+cpu", "needs"), ("3.0.0a0+git1", "runs")])
def test_only_a_torch_that_is_too_old_is_refused(version, verdict):
    printed = python(f"""
        import torch
        from mmext.utils import UserError
        torch.__version__ = {version!r}
        try:
            import mmext.ops
            print("mmext runs")
        except UserError as error:
            print(error)
    """)
    assert printed[:2] == ["mmext", verdict]


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match=r"this CPU has \(baseline"), ops.use_instruction_set("x"):
        pass


@pytest.mark.skipif(
    ops.instruction_sets()[-1] != "avx2", reason="only for a CPU with AVX2 but without AVX-512"
)
def test_the_avx512_variant_built_from_avx2_instructions(tmp_path):
    target = tmp_path / "libmmext-wide.so"
    # Only that variant is under test. The rest compiles several times as fast without optimising.
    *rest, wide = compiler.units(avx512_on_avx2=True)
    plain = [dataclasses.replace(unit, flags=(*unit.flags, "-O0")) for unit in rest]
    compiler.compile_library([wide, *plain], target)
    printed = python(f"""
        import os, sys, pytest
        os.environ["MMEXT_LIBRARY"] = {str(target)!r}
        options = ["-q", "-p", "no:cacheprovider", "--ignore", {__file__!r}]
        sys.exit(pytest.main([{str(HERE)!r}, "-k", "avx512 and not opcheck", *options]))
    """)
    assert int(printed[printed.index("passed,") - 1]) > 100
