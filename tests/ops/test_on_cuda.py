"""What only a real card can show: streams, graphs, synchronises and very large tensors."""

import pytest
import torch

from mmext import ops
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import as_tuple

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
over_specs = pytest.mark.parametrize(
    "spec", ops.registered_ops(), ids=lambda s: f"{s.name}-{s.direction}"
)


def warmed_up(spec, device="cuda"):
    args = next(iter(spec.samples(torch.float32, torch.device(device))))
    return args, as_tuple(spec.kernel(*args))


@over_specs
def test_a_graph_on_another_stream_replays_it(spec):
    """A capture fails on a synchronise, and leaves out what runs on another stream."""
    args, outputs = warmed_up(spec)
    if "nms" in spec.name:
        pytest.skip("the size of the result needs a synchronise")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = as_tuple(spec.kernel(*args))
    for output in outputs:
        output.fill_(torch.nan if output.is_floating_point() else -7)
    graph.replay()
    assert check(spec, args, outputs).passed


@over_specs
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_it_runs_on_the_device_of_its_arguments(spec):
    args, outputs = warmed_up(spec, "cuda:1")
    assert outputs[0].device.index == 1
    assert check(spec, args, outputs).passed


def test_rotation_does_not_synchronise_after_its_first_call():
    filters = torch.ones(2, 2, 1, 3, 3, device="cuda", requires_grad=True)
    table = ops.rotation_indices(1, 8).cuda()
    ops.active_rotated_filter(filters, table).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        ops.active_rotated_filter(filters, table).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert filters.grad.unique().tolist() == [16]


def test_nms_of_200_000_boxes_needs_little_memory_and_agrees_with_the_cpu():
    corners = torch.randint(3000, (200_000, 2)).float()
    boxes, scores = torch.cat([corners, corners + 40], 1), torch.rand(200_000)
    on_card = boxes.cuda(), scores.cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _, keep = ops.nms(*on_card, 0.1)
    assert torch.cuda.max_memory_allocated() - before < 50e6
    assert torch.equal(keep.cpu(), ops.nms(boxes, scores, 0.1)[1])


def test_results_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB")
    with torch.device("cuda"):
        boxes = torch.rand(47_000, 5) * 100
        last = ops.box_iou_rotated(boxes, boxes)[-1].clone()
        torch.testing.assert_close(last, ops.box_iou_rotated(boxes[-1:], boxes)[0])
        filters, table = torch.randn(4096, 8192, 1, 3, 3).half(), ops.rotation_indices(1, 8)
        last = ops.active_rotated_filter(filters, table)[-8:].clone()
        assert torch.equal(last, ops.active_rotated_filter(filters[-1:], table))
