import threading

import pytest
import torch

from mmext import ops
from mmext.ops.runtime import registry
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import observing

BOXES = torch.tensor([[0.0, 0, 4, 2, 0.3]])


def rotate(filters, indices):
    return ops.active_rotated_filter(filters, indices).square().sum()


@pytest.mark.parametrize("compiled", [False, True])
def test_both_passes_are_seen_and_can_be_checked_on_the_spot(compiled):
    function = torch.compile(rotate, backend="aot_eager", fullgraph=True) if compiled else rotate
    filters, seen = torch.randn(2, 2, 1, 3, 3, requires_grad=True), []

    def observer(call):
        seen.append((call.spec.direction, check(call.spec, call.args, call.outputs).passed))
        assert call.timer.ms() > 0

    with observing(observer):
        function(filters, ops.rotation_indices(1, 8)).backward()
    assert seen == [("forward", True), ("backward", True)]


def test_other_threads_are_seen():
    calls = []
    with observing(calls.append):
        thread = threading.Thread(target=ops.box_iou_rotated, args=(BOXES, BOXES))
        thread.start()
        thread.join()
    assert [call.spec.name for call in calls] == ["box_iou_rotated"]


def test_errors_keep_their_type_and_leave_observation_working():
    def failing(call):
        raise KeyError("from the observer")

    calls = []
    with observing(calls.append):
        with pytest.raises(KeyError, match="from the observer"), observing(failing):
            ops.box_iou_rotated(BOXES, BOXES)
        with pytest.raises(ValueError, match="bboxes2 must be"):
            ops.box_iou_rotated(BOXES, BOXES[0])
        ops.box_iou_rotated(BOXES, BOXES)
    assert len(calls) == 2


def test_a_user_s_own_operator(monkeypatch):
    monkeypatch.setattr(registry, "_SPECS", {})
    spec = ops.OpSpec(
        "double",
        kernel=lambda x: x + x,
        reference=lambda x: 2 * x,
        cost=lambda x: ops.Cost(2 * x.nbytes, x.numel()),
        samples=lambda dtype, device: [(torch.ones(3, dtype=dtype, device=device),)],
    )
    double, calls = ops.register_op(spec), []
    with observing(calls.append):
        assert double(torch.ones(1)).item() == 2
    assert check(spec, calls[0].args, calls[0].outputs).passed
    with pytest.raises(ValueError, match="'double' already has a forward spec"):
        ops.register_op(spec)
