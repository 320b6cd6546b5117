"""What is read from records, sound and damaged, and from which folders."""

import math
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmext.engine import safe_checkpoints
from mmext.hooks import OpProfilerHook
from mmext.hooks.report import bins, events
from mmext.hooks.report.roofline import Point
from mmext.hooks.report.run import read_run
from mmext.hooks.report.timing import STEP, UNRECORDED
from mmext.utils import UserError
from tests.hooks.report.runs import call, check, event, score, step, write_run
from tests.hooks.toy import make_runner


def sampled(run):
    return [one.middle for one in run.timings["train"].bins.series(STEP)]


def test_means_count_every_rank_and_iterations_without_calls(tmp_path):
    write_run(tmp_path, op_profile=[call(1)], step_profile=[step(1), step(2, operators_ms=0.0)])
    slow = [step(i, step_ms=30.0, operators_ms=5.0) for i in (1, 2)]
    write_run(tmp_path, rank=1, op_profile=[call(i, ms=5.0) for i in (1, 2)], step_profile=slow)
    timing = read_run(tmp_path).timings["train"]
    assert (timing.iterations, timing.step_ms, timing.iteration_ms) == (4, 20.0, 25.0)
    assert timing.operators() == {"conv": 3.0}
    assert [totals.operators_ms for totals in timing.ranks.values()] == [2.0, 10.0]


def test_records_without_step_lines_count_each_step_once(tmp_path):
    batches = [call(1, phase="val", train_iter=done) for done in (5, 5, 10)]
    write_run(tmp_path, op_profile=[call(1), call(1, op="iou"), call(2, step_ms=20.0), *batches])
    timings = read_run(tmp_path).timings
    assert timings["train"].other_parts(timings["train"].detail) == {"rest of the step": 12.0}
    assert timings["val"].operators() == {"conv": 3.0}


def test_the_peaks_follow_from_the_efficiencies(tmp_path):
    slower = call(2, ms=8.0, io_efficiency=0.025, compute_efficiency=0.0625)
    timing = read_run(write_run(tmp_path, op_profile=[call(1), slower])).timings["train"]
    (work,) = timing.means(lambda place: place).values()
    assert Point.of(work) == pytest.approx((5.0, 4.0, 40.0, 20.0))


@pytest.mark.parametrize(
    ("fields", "error", "share"),
    [
        ({"error": 5e-6}, 5e-6, 0.5),
        ({"error": None}, math.inf, math.inf),
        ({}, 2e-7, 0.02),
        ({"diff1": None}, math.inf, math.inf),
        ({"op": "box_iou_rotated"}, 3e-6, 0.3),
        ({"threshold": 0.0}, 3e-6, math.inf),
        ({"threshold": 0.0, "error": 0.0}, 0.0, 0.0),
    ],
)
def test_the_error_that_was_held_against_the_threshold(tmp_path, fields, error, share):
    checks = read_run(write_run(tmp_path, op_accuracy=[check(1, **fields)])).checks
    (((op, _, _), tally),) = checks.tallies.items()
    assert (tally.error, checks.bins.series(op)[0].highest) == pytest.approx((error, share))


def test_a_run_killed_at_any_byte_keeps_parts_that_sum_to_the_iteration(tmp_path):
    calls = [call(i, op=op, ms=1.0) for i in (1, 2) for op in ("conv", "iou")]
    write_run(tmp_path, op_profile=calls, step_profile=[step(1), step(2)])
    for path in list(tmp_path.iterdir()):
        whole = path.read_bytes()
        for size in range(whole.index(b"\n") + 2, len(whole), 13):
            path.write_bytes(whole[:size])
            run = read_run(tmp_path)
            timing = run.timings["train"]
            others = timing.other_parts(timing.detail)
            assert sum((timing.operators() | others).values()) == pytest.approx(15.0)
            if b"\n" not in whole[size - 1 : size + 1]:
                (note,) = run.notes
                assert f"{path.name} is cut short" in note
                assert (UNRECORDED in others) == (path.name == "op_profile.jsonl")
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"version":1,"iter', "it is not JSON"),
        (b"\xff\x00\x00", "it is not JSON"),
        (b"{},{}", "it is not JSON"),
        (b"[1]", "it is not a JSON object"),
        (b'{"version":1,"iter":2,"phase":"train"}', "its field metrics is missing"),
        (b'{"version":1,"iter":"2","phase":"train","metrics":{}}', "its field iter is of type str"),
        (b'{"version":1,"iter":2,"phase":"train","metrics":{"a":[]}}', "its field metrics holds"),
    ],
)
def test_a_damaged_line_is_named_and_the_rest_is_read(tmp_path, line, reason):
    write_run(tmp_path, model_accuracy=[score(1, mAP=0.1)])
    with (tmp_path / "model_accuracy.jsonl").open("ab") as file:
        file.write(2 * (line + b"\n"))
    run = read_run(write_run(tmp_path, model_accuracy=[score(3, mAP=0.3)]))
    assert run.scores.latest == {"mAP": 0.3}
    (note,) = run.notes
    assert f"2 damaged line(s) of {tmp_path.name}/model_accuracy.jsonl" in note
    assert f"line 2: {reason}" in note


def test_a_newer_version_is_refused(tmp_path):
    write_run(tmp_path, events=[{"version": 2}])
    with pytest.raises(UserError, match=r"events.jsonl has records of version 2.*Upgrade mmext"):
        read_run(tmp_path)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 900), st.integers(1, 1000), st.randoms(use_true_random=False))
def test_bins_keep_the_sum_and_the_peak(count, stride, random):
    series, peak = bins.Bins(), random.randrange(count)
    for index in [*range(0, count, 2), *range(1, count, 2)]:
        series.add("x", index * stride, 7.0 if index == peak else 1.0)
    found = series.series("x")
    assert min(count, bins.MOST_BINS // 2) <= len(found) <= bins.MOST_BINS
    assert sum(one.total for one in found) == count + 6
    (highest,) = [one for one in found if one.highest == 7.0]
    assert abs(highest.middle - peak * stride) < series.width


def test_memory_does_not_grow_with_the_run(tmp_path, monkeypatch):
    # So that the short run, too, fills its batches of lines.
    monkeypatch.setattr("mmext.hooks.report.lines._BATCH_BYTES", 1024)

    def peak(count):
        steps = range(1, count + 1)
        folder = write_run(
            tmp_path / str(count),
            op_profile=[call(i, shapes=[[i, 5]]) for i in steps],
            step_profile=map(step, steps),
            op_accuracy=map(check, steps),
            model_accuracy=[score(i, mAP=0.5) for i in steps],
            events=[event(i, "warning", f"At {i}.", layer=f"layer{i}") for i in steps],
        )
        tracemalloc.start()
        try:
            read_run(folder)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(100)  # The first reading also compiles patterns and fills caches.
    assert peak(2040) < 1.2 * peak(255)


def test_a_flood_of_events_keeps_the_earliest_and_every_kind(tmp_path):
    flood = [event(i, "op_mismatch", layer=f"layer{i % 50}") for i in range(10, 210)]
    write_run(tmp_path, events=[*flood, event(300, "not_finite"), event(301, "novel")])
    found = read_run(write_run(tmp_path, rank=1, events=[event(3, "op_mismatch")])).events
    failures = found.groups(failures=True)
    assert (len(failures), found.count(failures=True)) == (events.MOST_GROUPS + 1, 202)
    assert [(g.iteration, g.rank, g.count, g.last) for g in failures[:2]] == [
        (3, 1, 1, 3),
        (10, 0, 4, 160),
    ]
    assert failures[-1].first["kind"] == "not_finite"
    assert [group.first["kind"] for group in found.groups(failures=False)] == ["novel"]


def test_only_events_with_the_same_words_are_repeats(tmp_path):
    messages = ["Off by 1.5e-03 at 1.", "Off by 2.0e+01 at 20.", "A label is bad."]
    write_run(tmp_path, events=[event(1, "not_finite", text, layer="neck") for text in messages])
    groups = read_run(tmp_path).events.groups(failures=True)
    assert [(g.first["message"], g.count) for g in groups] == [(messages[0], 2), (messages[2], 1)]


def test_a_warning_that_stopped_the_run_is_a_failure(tmp_path):
    write_run(tmp_path, events=[event(5, "collapse"), event(5, "stopped", cause="collapse")])
    groups = read_run(tmp_path).events.groups(failures=True)
    assert [group.first["kind"] for group in groups] == ["collapse", "stopped"]


def test_a_work_folder_stands_for_its_newest_run_with_records(tmp_path):
    write_run(tmp_path / "20260102_000000", op_profile=[call(7)])
    write_run(tmp_path / "20260101_000000", op_profile=[call(1)])
    write_run(tmp_path / "20260103_000000")
    run = read_run(tmp_path)
    assert sampled(run) == [7]
    assert run.notes == [
        f"Took 20260102_000000, the newest of 2 log folders with records in {tmp_path}."
    ]


@pytest.mark.parametrize("by_epoch", [True, False])
def test_a_resumed_run_is_joined_to_the_run_that_it_resumed(tmp_path, by_epoch):
    def train(name, iterations, **settings):
        length = {"max_epochs": iterations // 3} if by_epoch else {"max_iters": iterations}
        saving = {"type": "CheckpointHook", "by_epoch": by_epoch, "interval": 1 if by_epoch else 3}
        runner = make_runner(
            tmp_path / name,
            [OpProfilerHook(interval=1, warmup=0, report=False)],
            train_cfg={"by_epoch": by_epoch, **length, "val_interval": 100},
            default_hooks={"checkpoint": saving},
            **settings,
        )
        with safe_checkpoints():
            runner.train()
        # Runs that start in one second would share a log folder.
        work.mkdir(exist_ok=True)
        return (tmp_path / name / runner.timestamp).rename(work / name)

    work = tmp_path / "work"
    train("1", 6)
    write_run(work / "2", op_profile=[call(1, op="unrelated")])
    checkpoint = tmp_path / "1" / ("epoch_1.pth" if by_epoch else "iter_3.pth")
    resumed = train("3", 9, resume=True, load_from=str(checkpoint))

    run = read_run(work)
    assert sampled(run) == list(range(1, 10))
    assert run.timings["train"].iterations == 9
    assert "unrelated" not in run.timings["train"].operators()
    assert run.notes[1:] == ["3 resumed 1, whose records are included up to iteration 3."]
    alone = read_run(resumed)
    assert sampled(alone) == list(range(4, 10))
    assert "resumed after iteration 3" in alone.notes[0]
