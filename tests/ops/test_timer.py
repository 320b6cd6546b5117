"""The timer's logic, on a simulated GPU whose stream runs its work in order."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from mmext.ops.runtime import timer as timer_module
from mmext.ops.runtime.timer import Timer

GPU = torch.device("cuda", 0)
KERNEL, DISPATCH = 5e-6, 40e-6


class Simulation:
    """`now` is the host's clock, and `done` the time at which the stream will be empty."""

    def __init__(self):
        self.now = self.done = 0.0
        self.waits, self.capturing, self.hertz = 0, False, 2e9

    def launch(self, seconds, dispatch=2e-6):
        self.now += dispatch
        self.done = max(self.done, self.now) + seconds

    def time(self, kind="kernel", launches=1):
        timer = Timer(GPU, kind)
        timer.mark()
        for _ in range(launches):
            self.launch(KERNEL, DISPATCH)
        timer.mark()
        return timer

    def drain(self):
        self.now = max(self.now, self.done)


@pytest.fixture
def gpu(monkeypatch):
    gpu = Simulation()

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            gpu.launch(0)
            self.at = gpu.done

        def query(self):
            return self.at <= gpu.now

        def synchronize(self):
            gpu.waits += 1
            gpu.now = max(gpu.now, self.at)

        def elapsed_time(self, end):
            assert end.query()
            return (end.at - self.at) * 1e3

    cuda = SimpleNamespace(
        Event=Event,
        device=nullcontext,
        is_current_stream_capturing=lambda: gpu.capturing,
        _sleep=lambda cycles: gpu.launch(cycles / gpu.hertz),
    )
    assert all(hasattr(torch.cuda, name) for name in vars(cuda))
    monkeypatch.setattr(timer_module, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(timer_module, "time", SimpleNamespace(perf_counter=lambda: gpu.now))
    monkeypatch.setattr(timer_module, "_launch_seconds", {})
    return gpu


@pytest.mark.parametrize("hertz", [1.2e9, 3e9])
@pytest.mark.parametrize("launches", [1, 8])
def test_a_small_kernels_time_is_not_its_dispatch(gpu, launches, hertz):
    gpu.hertz, timers = hertz, []
    for _ in range(3):
        gpu.drain()
        timers.append(gpu.time(launches=launches))
    assert gpu.waits == 0
    assert [timer.ms() for timer in timers] == pytest.approx([launches * KERNEL * 1e3] * 3)
    assert gpu.time(kind=None).ms() > DISPATCH * 1e3


def test_a_hold_is_as_short_as_the_last_launch_allows(gpu):
    gpu.time().ms()
    start = gpu.now
    gpu.time().ms()
    assert gpu.now - start < 3 * DISPATCH


def test_a_call_that_waits_for_the_gpu_does_not_lengthen_its_hold_without_end(gpu):
    for _ in range(10):
        start, timer = gpu.now, Timer(GPU, "nms")
        timer.mark()
        gpu.drain()
        timer.mark()
        assert gpu.now - start < 1.1e-3


def test_a_hold_is_a_delay_only_to_a_busy_gpu(gpu):
    assert gpu.time().delay_ms() == 0
    gpu.launch(5e-3)
    without_hold = gpu.done + KERNEL
    delay = gpu.time().delay_ms()
    assert delay == pytest.approx((gpu.done - without_hold) * 1e3)
    assert delay > DISPATCH * 1e3


def test_no_hold_goes_into_a_graph(gpu):
    gpu.capturing = True
    gpu.time()
    assert gpu.done < 2 * DISPATCH
