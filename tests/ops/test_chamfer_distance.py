import math

import pytest
import torch

from mmext.ops import chamfer_distance
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import observing

pytestmark = pytest.mark.usefixtures("device")


def listed(first, second, dtype=torch.float32):
    sets = (torch.tensor(points, dtype=dtype).view(1, -1, 2) for points in (first, second))
    return [result[0].tolist() for result in chamfer_distance(*sets)]


def test_distances_are_squared_and_the_first_of_a_tie_wins():
    results = listed([[0, 0], [5, 4]], [[9, 9], [3, 4], [-4, 3]])
    assert results == [[25, 4], [41, 4, 25], [1, 1], [1, 1, 0]]


def test_far_points_are_found_and_half_precision_does_not_overflow():
    assert listed([[0, 0]], [[0, 2**21], [2**20, 0]])[::2] == [[2**40], [1]]
    assert listed([[0, 0]], [[1000, 0]], torch.float16)[0] == [1e6]


def test_a_nan_shows():
    distances, _, indices, _ = listed([[0, 0]], [[1, 0], [math.nan, 0], [0, 0]])
    assert math.isnan(distances[0])
    assert indices == [1]


def test_an_empty_set_is_infinitely_far_and_gives_no_gradient():
    assert listed([[1, 2]], []) == [[math.inf], [], [-1], []]
    points = torch.ones(1, 2, 2, requires_grad=True)
    chamfer_distance(points, torch.ones(1, 0, 2))[0].sum().backward()
    assert not points.grad.any()


def test_a_large_call_is_checked_and_repeats_on_several_threads(with_threads):
    sets, calls = [torch.randn(700, count, 2, requires_grad=True) for count in (41, 37)], []

    def both_passes():
        results = chamfer_distance(*sets)
        return *results, *torch.autograd.grad(results[0].sum() - results[1].sum(), sets)

    with observing(calls.append):
        first = with_threads(1, both_passes)
    assert all(map(torch.equal, first, with_threads(3, both_passes)))
    assert [check(call.spec, call.args, call.outputs).passed for call in calls] == [True, True]
    torch.testing.assert_close(
        first[0].sqrt(), (sets[0][:, :, None] - sets[1][:, None]).norm(dim=3).amin(2)
    )
    assert not check(calls[0].spec, calls[0].args, (*first[:3], first[3] * 0)).passed
