"""The way from torch.ops.mmext to a kernel, and its short cuts."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mmext import ops
from mmext.ops.runtime.observers import observing

BOXES = torch.tensor([[0.0, 0, 4, 2, 0.3], [0, 0, 4, 2, 0.4], [9, 9, 1, 1, 0]])


class Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))


def short_cut_calls():
    filters = torch.ones(1, 1, 1, 3, 3, requires_grad=True)
    ops.active_rotated_filter(filters, ops.rotation_indices(1, 2)).sum().backward()
    return ops.prior_box((2, 2), (8, 8), [2.0])[0]


def test_no_short_cut_hides_a_call_from_a_mode_or_an_observer():
    first, calls = short_cut_calls(), []
    assert torch.equal(short_cut_calls(), first)
    with Noting() as mode:
        short_cut_calls()
    with observing(calls.append):
        short_cut_calls()
    names = [call.spec.kernel.name() for call in calls]
    assert len(names) == 3
    assert [name for name in mode.names if name.startswith("mmext::")] == names


def test_a_graph_that_breaks_at_an_operator_does_not_take_in_its_kernel():
    seen = []

    def backend(graph, inputs):
        seen.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    def best(boxes):
        return ops.nms_rotated(boxes * 2, boxes[:, 4], 0.5)[1] + 1

    assert torch.compile(best, backend=backend)(BOXES).tolist() == [2, 3]
    assert any("mul" in target for target in seen)
    assert not [target for target in seen if "empty" in target or "resize" in target]


def test_a_sparse_tensor_is_refused():
    with pytest.raises(NotImplementedError, match=r"box_iou_rotated has no kernel for .*sparse"):
        ops.box_iou_rotated(BOXES.to_sparse(), BOXES)
