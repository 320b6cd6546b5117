"""Building and loading the kernels."""

import dataclasses
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mmext import ops
from mmext.ops import build, library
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
    monkeypatch.setattr(build, "source_folder", lambda: source.parents[1])
    monkeypatch.setenv("MMEXT_CACHE", str(tmp_path / "cache"))
    return source


PLAN = [build.Unit("cpu.cpp", ("-O0",))]


def test_many_first_uses_build_once(small_sources, capsys):
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(library.locate, [PLAN] * 4))
    assert path.read_bytes().startswith(b"\x7fELF")
    assert capsys.readouterr().err.count("compiling the operators") == 1


def test_a_change_of_source_flags_compiler_or_torch_builds_anew(small_sources, monkeypatch):
    paths = [library.locate(PLAN), library.locate([build.Unit("cpu.cpp", ("-O1",))])]
    small_sources.write_text("int answer() { return 43; }\n")
    paths.append(library.locate(PLAN))
    monkeypatch.setenv("CXX", f"{build.find_compiler()[0]} -g")
    paths.append(library.locate(PLAN))
    monkeypatch.setattr("torch.__version__", "9.9")
    paths.append(library.locate(PLAN))
    assert len(set(paths)) == 5


def test_torchs_headers_are_found_where_conda_keeps_them(tmp_path, monkeypatch):
    headers = build.torch_headers()
    monkeypatch.setattr(build, "_TORCH", tmp_path / "torch")
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    with pytest.raises(UserError, match=r"headers .* Install torch again"):
        build.torch_headers()
    (tmp_path / "include").symlink_to(headers)
    assert build.torch_headers() == tmp_path / "include"


def test_a_failed_build_shows_why_and_leaves_no_library(small_sources, tmp_path):
    small_sources.write_text("#error planted\n")
    with pytest.raises(UserError, match=r"(?s)could not build.*planted.*Set CXX"):
        library.locate(PLAN)
    assert not list(tmp_path.rglob("*.so"))


def test_a_missing_compiler_gets_the_remedy(small_sources, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=r"needs a C\+\+ compiler.*apt-get install g\+\+"):
        library.locate(PLAN)


def test_a_cached_build_needs_no_compiler(small_sources, monkeypatch):
    built = library.locate(PLAN)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert library.locate(PLAN) == built


def test_a_cache_that_cannot_be_written_gets_the_remedy(small_sources, monkeypatch):
    monkeypatch.setenv("MMEXT_CACHE", str(small_sources))
    with pytest.raises(UserError, match="Set MMEXT_CACHE"):
        library.locate(PLAN)


def test_torch_s_setting_lowers_the_instruction_set_and_openmmlab_is_not_imported():
    printed = python(
        """
        import sys, mmext.ops
        print(mmext.ops.instruction_set(), *{"mmcv", "mmdet", "mmengine"} & set(sys.modules))
        """,
        ATEN_CPU_CAPABILITY="default",
    )
    assert printed == ["baseline"]


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match=r"this CPU has \(baseline"), ops.use_instruction_set("x"):
        pass


@pytest.mark.skipif(
    ops.instruction_sets()[-1] != "avx2", reason="only for a CPU with AVX2 but without AVX-512"
)
def test_the_avx512_variant_built_from_avx2_instructions(tmp_path):
    target = tmp_path / "libmmext-wide.so"
    # Only that variant is under test. The rest compiles several times as fast without optimising.
    *rest, wide = build.units(avx512_on_avx2=True)
    plain = [dataclasses.replace(unit, flags=(*unit.flags, "-O0")) for unit in rest]
    build.compile_library([wide, *plain], target)
    printed = python(f"""
        import sys, pytest, torch
        torch.ops.load_library({str(target)!r})
        options = ["-q", "-p", "no:cacheprovider", "--ignore", {__file__!r}]
        sys.exit(pytest.main([{str(HERE)!r}, "-k", "avx512 and not opcheck", *options]))
    """)
    assert int(printed[printed.index("passed,") - 1]) > 100
