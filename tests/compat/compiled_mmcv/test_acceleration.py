"""Running a compiled MMCV's operators on mmext's kernels."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from mmext.compat import accelerate, undo_accelerate
from mmext.compat.compiled_mmcv.wrappers import compiled_extension, operator_of
from mmext.compat.mmcv_ext import supply
from mmext.compat.mmcv_watch import watch_mmcv
from mmext.utils import UserError
from tests.compat.mmcv_calls import CALLS, Pooled, names, operator, run, watched
from tests.hooks.toy import make_runner, read_log, read_records


@pytest.fixture
def log(monkeypatch):
    lines = []
    monkeypatch.setattr("mmengine.logging.print_log", lambda line, logger: lines.append(line))
    return lines


def seen(case):
    with watched() as calls:
        run(case)
    return names(calls)


@pytest.mark.parametrize("case", CALLS)
def test_each_call_is_mmexts_and_is_seen_once(extension, case):
    with accelerate():
        ours = seen(case)
    assert set(ours) == {operator(case)}
    assert [f"mmcv.{name}" for name in ours] == seen(case)


def test_a_maximum_that_mmcv_sampled_just_above_the_map_keeps_its_gradient(extension):
    one, grad = torch.ones(1, 1, 1, 1), torch.zeros(1, 1, 2, 2)
    settings = {"spatial_scale": 1.0, "sampling_ratio": 1, "pool_mode": 0, "aligned": True}
    with accelerate():
        extension.roi_align_backward(one, torch.zeros(1, 5), -one / 2, one, grad, **settings)
    assert grad.flatten().tolist() == [0, 1, 0, 0]


def test_handles_and_watching_end_in_any_order(extension, log):
    before = dict(vars(extension))
    first = accelerate(["nms", "deform_conv2d"])
    assert "tensors: deform_conv2d, nms." in log[0]
    with watch_mmcv():
        second = accelerate(["nms"])
        assert seen("roi_align") == ["mmcv.roi_align"] * 2
        assert seen("deform_conv2d") == ["deform_conv2d"] * 3
        first.undo()
        first.undo()
        assert seen("deform_conv2d") == ["mmcv.deform_conv2d"] * 3
    assert seen("nms") == second.operators == ["nms"]
    undo_accelerate()
    assert vars(extension) == before


def test_a_device_without_mmexts_kernels_stays_with_mmcv(extension):
    extension.nms = lambda *args, **keywords: "MMCV's"
    with accelerate():
        assert extension.nms(torch.empty(0, 4, device="meta")) == "MMCV's"


LEFT = [
    "active_rotated_filter",
    "diff_iou_rotated_2d",
    "ms_deform_attn",
    "points_in_polygons",
    "roi_pool",
]


def on_gpu(**options):
    """A tensor that has no values, which takes no GPU."""
    with FakeTensorMode():
        return torch.empty(2, 3, 4, 5, device="cuda", **options)


@pytest.fixture
def left_with_mmcv(extension, monkeypatch):
    """Gives the operators that MMCV runs for some arguments, where mmext has CUDA kernels."""
    functions = [name for name in supply.FUNCTIONS if name not in supply.NOT_ROUTED]
    for name in functions:
        setattr(extension, name, lambda *_: True)
        monkeypatch.setitem(supply.FUNCTIONS, name, lambda *_: False)
    monkeypatch.setattr(supply, "kernels", lambda: SimpleNamespace(has_cuda_kernels=lambda: True))

    def left(*args):
        answers = {(operator_of(name), getattr(extension, name)(*args)) for name in functions}
        assert len(dict(answers)) == len(answers), "an operator's passes were parted"
        return sorted(name for name, is_mmcvs in answers if is_mmcvs)

    return left


def test_on_cuda_the_slower_operators_stay_with_mmcv_and_are_logged(left_with_mmcv, log):
    with accelerate() as handle:
        assert left_with_mmcv(on_gpu(), 7) == handle.left_on_cuda == LEFT
        assert left_with_mmcv(torch.empty(0)) == []
    assert f"{', '.join(LEFT)}. Name one" in log[1]


def test_on_cuda_an_operator_that_is_named_is_routed(left_with_mmcv, log):
    with accelerate(LEFT):
        assert not set(left_with_mmcv(on_gpu())) & set(LEFT)
    assert len(log) == 1
    for first, second in ((None, ["roi_pool"]), (["roi_pool"], None)):
        with accelerate(first), accelerate(second):
            assert left_with_mmcv(on_gpu()) == LEFT[:-1]


def test_on_cuda_a_call_that_mmcvs_kernels_do_not_suit_is_routed(left_with_mmcv):
    with accelerate():
        assert left_with_mmcv(on_gpu(), on_gpu(memory_format=torch.channels_last)) == []
        assert left_with_mmcv(on_gpu(dtype=torch.bfloat16)) == []
        torch.use_deterministic_algorithms(True)
        try:
            assert left_with_mmcv(on_gpu()) == []
        finally:
            torch.use_deterministic_algorithms(False)


def test_with_mmcv_lite_it_says_that_there_is_nothing_to_do(log):
    if compiled_extension(load=True) is not None:
        pytest.skip("a compiled MMCV is installed")
    with accelerate() as handle:
        assert handle.operators == []
    assert "nothing to do" in log[0]


@pytest.mark.parametrize(
    ("operators", "message"),
    [
        ("nms", "must be a list"),
        (3, "must be a list"),
        (["roi"], "named 'roi'. It has .*roi_align"),
    ],
)
def test_a_wrong_choice_is_refused(operators, message):
    with pytest.raises(UserError, match=message):
        accelerate(operators)


def test_a_config_asks_for_it_for_the_length_of_a_run(extension, tmp_path):
    before = dict(vars(extension))
    hooks = [{"type": "mmext.OpProfilerHook"}, {"type": "mmext.AccelerateHook"}]
    runner = make_runner(tmp_path, hooks, epochs=1, model=Pooled())
    runner.train()
    timed = {r["op"] for r in read_records(runner.log_dir, "op_profile")}
    assert timed == {"deform_conv2d", "roi_align", "mmcv.nms_match"}
    assert "mmext now runs these of MMCV's operators" in read_log(runner)
    assert vars(extension) == before
