"""The allowance for underflow in a compiled MMCV's half-precision kernels."""

import itertools

import pytest
import torch

from mmext import ops
from mmext.compat.mmcv_watch.tolerances import with_tolerances
from mmext.compat.mmcv_watch.underflow import with_underflow
from mmext.ops.runtime.accuracy import check
from mmext.ops.runtime.observers import as_tuple
from tests.compat.mmcv_calls import CALLS, operator

SPECS = {(spec.name, spec.direction): spec for spec in ops.registered_ops()}
BACKWARD = sorted({operator(case) for case in CALLS if (operator(case), "backward") in SPECS})


def roi_align_backward_in_half(grad, rois, size, ratio):
    """Each term is rounded to float16 before it is added, for RoIs inside the map."""
    result = grad.new_zeros(size)
    rows, columns = (range(bins * ratio) for bins in grad.shape[2:])
    for (index, roi), row, column in itertools.product(enumerate(rois.tolist()), rows, columns):
        image, left, top, right, bottom = roi
        y = top + (row + 0.5) * (bottom - top) / len(rows)
        x = left + (column + 0.5) * (right - left) / len(columns)
        for i, j in itertools.product((int(y), int(y) + 1), (int(x), int(x) + 1)):
            weight = (1 - abs(y - i)) * (1 - abs(x - j))
            term = grad[index, :, row // ratio, column // ratio] * weight / ratio**2
            result[int(image), :, i, j] += term
    return result


def test_terms_that_are_rounded_one_by_one_are_no_alarm():
    ours = SPECS["roi_align", "backward"]
    rois = torch.tensor([[0, 1.25, 1.5, 3.5, 3.25]] * 4).half()
    size, grad = [1, 2, 12, 12], torch.full((4, 2, 7, 7), 4e-7).half()
    args = (grad, rois, None, size, False, 1.0, 2, False)
    result = roi_align_backward_in_half(grad, rois, size, 2)
    assert not check(ours, args, result).passed
    assert check(with_underflow(ours), args, result).passed
    result[..., 9, 9] = 1e-6  # No RoI is near.
    assert not check(with_underflow(ours), args, result).passed


@pytest.mark.parametrize("factor", [1, 1e-2])
@pytest.mark.parametrize("name", BACKWARD)
def test_a_fault_in_half_precision_is_still_caught(name, factor):
    spec = with_tolerances(SPECS[name, "backward"])
    for number, (grad, *rest) in enumerate(spec.samples(torch.float16, torch.device("cpu"))):
        args = (grad * factor, *rest)
        right = [output.half() for output in as_tuple(spec.reference(*args))]
        assert check(spec, args, right).passed
        if number == 0:
            assert not check(spec, args, [output * 1.1 for output in right]).passed
