"""What only the CUDA back end does. test_on_host.py runs these, in order, in one fresh process."""

import ctypes
import os
from pathlib import Path

import pytest
import torch

from mmext import ops
from mmext.ops.runtime import first_use, library
from mmext.ops.runtime.observers import observing
from mmext.ops.runtime.registry import spec_of

SHIM = library.LIBRARY
SHIM.shim_launches.restype = ctypes.c_int64
BOXES = torch.tensor([[0.0, 0, 4, 2, 0.3]])


def launches(function, *args, **options):
    before = SHIM.shim_launches()
    function(*args, **options)
    return SHIM.shim_launches() - before


def proved():
    return {path.name for path in Path(os.environ["MMEXT_CACHE"]).glob("proved/*/*")}


@pytest.fixture
def capturing():
    SHIM.shim_set_capturing(True)
    yield
    SHIM.shim_set_capturing(False)


def test_nothing_is_proved_or_read_during_graph_capture(capturing):
    assert launches(ops.box_iou_rotated, BOXES, BOXES) == 2
    unread = ops.rotation_indices(1, 2) * 100
    assert ops.active_rotated_filter(torch.ones(1, 1, 1, 3, 3), unread).isnan().all()
    assert not proved()


def test_nothing_is_proved_inside_compiled_code():
    compiled = torch.compile(ops.box_iou_rotated, backend="aot_eager", fullgraph=True)
    with pytest.warns(UserWarning, match="mmext selfcheck"):
        assert launches(compiled, BOXES, BOXES) == 2
    assert not proved()


def test_the_first_use_proves_a_kernel_once_unseen_by_observers_and_the_generator():
    calls, state = [], torch.get_rng_state()
    with observing(calls.append):
        assert launches(ops.box_iou_rotated, BOXES, BOXES) > 2
        assert launches(ops.box_iou_rotated, BOXES, BOXES) == 2
    assert len(calls) == 2
    assert proved() == {"box_iou_rotated-forward"}
    assert torch.equal(torch.get_rng_state(), state)


def test_a_later_process_would_not_repeat_it():
    spec = spec_of(torch.ops.mmext.box_iou_rotated.default)
    assert launches(first_use.selfcheck_kernel, spec, torch.device("cpu")) == 0


def test_deterministic_mode_is_proved_apart():
    torch.use_deterministic_algorithms(True)
    try:
        assert launches(ops.box_iou_rotated, BOXES, BOXES) > 2
    finally:
        torch.use_deterministic_algorithms(False)
    assert "box_iou_rotated-forward-deterministic" in proved()


def test_the_setting_turns_it_off(monkeypatch):
    monkeypatch.setenv("MMEXT_NO_SELFCHECK", "1")
    assert launches(ops.prior_box, (3, 3), (9, 9), [2], [4], [2, 3]) == 1


def test_a_backward_kernel_is_proved_in_the_middle_of_a_backward_pass():
    filters = torch.ones(1, 1, 1, 3, 3, requires_grad=True)
    with torch.autocast("cpu"):
        ops.active_rotated_filter(filters, ops.rotation_indices(1, 8)).sum().backward()
    assert "active_rotated_filter-backward" in proved()
    assert filters.grad.unique().tolist() == [8]


def test_empty_input_launches_nothing():
    none = torch.ones(0, 2, 3, 3, requires_grad=True)
    with first_use.skip_selfcheck():
        assert not launches(ops.box_iou_rotated, BOXES, BOXES[:0])
        assert not launches(ops.nms_rotated, BOXES[:0], torch.ones(0), 0.5)
        assert not launches(ops.prior_box, (0, 3), (9, 9), [2])
        assert not launches(
            lambda: ops.deform_conv2d(none, none, torch.ones(1, 2, 1, 1)).sum().backward()
        )


@pytest.mark.parametrize(("layer", "expected"), [(ops.RoIAlign(2), 2), (ops.RoIPool(2), 1)])
def test_all_levels_of_a_planar_pyramid_are_read_in_place_by_one_kernel(layer, expected):
    """RoIAlign has a launch before it, to place the RoIs."""
    inputs, rois = [torch.ones(1, 3, 40, 40)] * 4, torch.tensor([[0.0, 0, 0, 4, 4]] * 4)
    with first_use.skip_selfcheck(), torch.profiler.profile(profile_memory=True) as profile:
        count = launches(ops.multilevel_roi_extract, inputs, rois, torch.arange(4), [layer] * 4)
    assert count == expected
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < inputs[0].nbytes


def test_an_index_table_is_read_once_for_each_version():
    filters, table = torch.ones(1, 1, 1, 3, 3), ops.rotation_indices(1, 2)
    assert ops.active_rotated_filter(filters, table).sum() == 18
    # This write leaves the version alone. That no error follows shows that the host did not look.
    table.data[0, 0, 0, 0] = 2**30
    assert ops.active_rotated_filter(filters, table).isnan().sum() == 1
    table[0, 0, 0, 0] = 10
    with pytest.raises(ValueError, match="got 10 in column 0"):
        ops.active_rotated_filter(filters, table)
