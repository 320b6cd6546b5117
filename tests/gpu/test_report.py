"""``make check-gpu``'s report, exit status and kit, on parts that are made up."""

import sys
import zipfile

import pytest

from tests.gpu import check, kernels, kit, runs
from tests.gpu.box import Box
from tests.gpu.report import CannotRun, Failure, NotApplicable


def running(code):
    """A part whose one check is a Python program."""
    return lambda box: [("program", lambda: box.python("-S", "-c", code).strip())]


def raising(error):
    def fail():
        raise error

    return lambda box: [("first", fail), ("second", lambda: "it ran")]


GOOD = running("print('all is well')")
BAD = running("print('wrong by 3'); raise SystemExit(5)")


@pytest.fixture
def check_gpu(tmp_path, monkeypatch):
    """Runs the command on the given parts, and returns its status and the report."""
    monkeypatch.setattr(check, "FOLDER", tmp_path)
    monkeypatch.setattr(kit, "FOLDER", tmp_path / "kit")
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words, device="cpu", **parts):
        monkeypatch.setattr(check, "PARTS", {"build": GOOD, **parts})
        status = check.main([*words, "--device", device])
        return status, (tmp_path / device / "report.md").read_text()

    return run


def verdict(report):
    return report.splitlines()[1].rpartition(": ")[2]


def test_a_rehearsal_that_passes_says_that_it_is_one(check_gpu):
    status, report = check_gpu(one=GOOD)
    assert (status, verdict(report)) == (0, "passed")
    assert "REHEARSAL" in report
    assert "program: all is well" in report


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (BAD, "exit status 5\n      wrong by 3"),
        (raising(Failure("too low")), "first: FAILED: too low\n  second: it ran"),
        (raising(KeyError("rows")), "KeyError: 'rows'"),
    ],
)
def test_a_failing_part_fails_and_the_others_still_run(check_gpu, part, cause):
    status, report = check_gpu(one=part, two=GOOD)
    assert (status, verdict(report)) == (1, "FAILED")
    assert "one: FAILED" in report
    assert cause in report
    assert "two: passed" in report


def test_a_part_that_overruns_is_stopped(check_gpu):
    hanging = running("import time; time.sleep(600)")
    status, report = check_gpu("--minutes", "0.002", build=hanging)
    assert status == 1
    assert "FAILED: the part reached its limit" in report


@pytest.mark.parametrize("part", [raising(CannotRun("no tool")), lambda box: []])
def test_a_part_that_cannot_run_has_not_passed(check_gpu, part):
    status, report = check_gpu(one=part)
    assert (status, verdict(report)) == (1, "INCOMPLETE")
    assert "one: NOT RUN" in report


def test_a_part_that_does_not_apply_proves_nothing_alone(check_gpu):
    part = raising(NotApplicable("no MMCV"))
    status, report = check_gpu(one=part)
    assert status == 0
    assert "one: not applicable" in report
    assert check_gpu("one", one=part)[0] == 1


def test_nothing_runs_after_a_failed_build(check_gpu):
    status, report = check_gpu("one", build=BAD, one=GOOD)
    assert status == 1
    assert "one: NOT RUN\n  all checks: NOT RUN: the build failed" in report


def test_nothing_passes_without_a_gpu(check_gpu, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    status, report = check_gpu(device="cuda", one=GOOD)
    assert status == 1
    assert "sees no GPU" in report
    assert "passed" not in report


def test_parts_that_run_alone_add_up_until_the_code_changes(check_gpu, monkeypatch):
    parts = {"one": GOOD, "two": GOOD}
    status, report = check_gpu("one", **parts)
    assert (status, verdict(report)) == (0, "INCOMPLETE")
    assert verdict(check_gpu("two", **parts)[1]) == "passed"
    monkeypatch.setattr(check, "describe_code", lambda: "other code")
    report = check_gpu("two", **parts)[1]
    assert "one: NOT RUN\n  all checks: NOT RUN: the code or the machine has changed" in report


def test_an_interrupted_part_loses_its_earlier_pass(check_gpu):
    check_gpu(one=GOOD)
    with pytest.raises(KeyboardInterrupt):
        check_gpu(one=raising(KeyboardInterrupt()))
    assert "one: FAILED" in check_gpu("build", one=GOOD)[1]


@pytest.mark.parametrize(
    ("printed", "status", "error"),
    [
        ("9 calls\n========= ERROR SUMMARY: 10 errors", 0, Failure),
        ("9 calls\n========= ERROR SUMMARY: 1 error", 1, Failure),
        ("========= ERROR SUMMARY: 0 errors", 0, Failure),
        ("========= Error: Device not supported.", 1, CannotRun),
        ("9 calls\n========= ERROR SUMMARY: 0 errors", 0, None),
    ],
)
def test_the_sanitizer_must_see_calls_and_no_error(tmp_path, printed, status, error):
    program = tmp_path / "compute-sanitizer"
    program.write_text(f"#!/bin/sh\necho '{printed}'\nexit {status}\n")
    program.chmod(0o755)
    box = Box("cuda", tmp_path / "part", {"PATH": str(tmp_path)}, 1)
    memcheck = dict(kernels.sanitizer(box))["memcheck"]
    if error is None:
        assert memcheck() == "0 errors in 9 calls"
    else:
        with pytest.raises(error):
            memcheck()


def test_the_demo_is_held_to_its_map(tmp_path):
    box = Box("cuda", tmp_path / "part", {}, 1)
    ((_, score),) = runs.demo(box)
    box.mmext = lambda *words: "mAP50 on held-out scenes: 0.880 (the same"
    assert score().startswith("0.880")
    box.mmext = lambda *words: "mAP50 on held-out scenes: 0.690 (the same"
    with pytest.raises(Failure, match="is the least"):
        score()


def test_the_kit_gives_only_what_is_missing_and_fits(tmp_path):
    wheels = {"absent": "py3-none-any", "mmcv_lite": "py3-none-any", "foreign": "cp27-none-win32"}
    for name, tag in wheels.items():
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-{tag}.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    assert kit.unpack(tmp_path, tmp_path / "site") == ["absent 1.0"]
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["absent.py"]
