import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from mmext.utils import (
    conv_input_length,
    conv_input_length_range,
    conv_output_length,
    conv_padding,
    deconv_output_length,
)

seeded = settings(max_examples=100, derandomize=True, database=None, deadline=None)
every_padding = pytest.mark.parametrize("padding", ["valid", "same", "full", "causal"])
windows = dict(k=st.integers(1, 5), s=st.integers(1, 5), d=st.integers(1, 3))


def torch_length(length, k, margins, s, d):
    """The length of what torch computes, or None if it refuses."""
    x = F.pad(torch.ones(1, 1, length), margins)
    try:
        return F.conv1d(x, torch.ones(1, 1, k), stride=s, dilation=d).size(-1)
    except RuntimeError:
        return None


@every_padding
@seeded
@given(length=st.integers(1, 30), **windows)
def test_output_length_is_torchs(padding, length, k, s, d):
    expected = torch_length(length, k, conv_padding(length, k, padding, s, d), s, d)
    if expected is None:
        with pytest.raises(ValueError, match="that the kernel spans"):
            conv_output_length(length, k, padding, s, d)
    else:
        assert conv_output_length(length, k, padding, s, d) == expected


@seeded
@given(length=st.integers(1, 30), **windows)
def test_same_adds_the_least_that_gives_the_rounded_up_quotient(length, k, s, d):
    left, right = conv_padding(length, k, "same", s, d)
    assert torch_length(length, k, (left, right), s, d) == math.ceil(length / s)
    assert right == 0 or torch_length(length, k, (left, right - 1), s, d) != math.ceil(length / s)
    assert left >= 0
    assert right - left in (0, 1)
    assert conv_padding(length, k, "same", s, d, extra="left") == (right, left)


@every_padding
@seeded
@given(out=st.integers(1, 12), **windows)
def test_input_lengths_are_all_those_that_give_the_output(padding, out, k, s, d):
    shortest = (k - 1) * d + 1 if padding == "valid" else 1
    found = [n for n in range(shortest, 90) if conv_output_length(n, k, padding, s, d) == out]
    assert list(conv_input_length_range(out, k, padding, s, d)) == found
    if not found:
        with pytest.raises(ValueError, match="output_length must be at least"):
            conv_input_length(out, k, padding, s, d)
        return
    nearest = found[0] if padding == "full" else min(found, key=lambda n: abs(n - out * s))
    for policy, expected in dict(min=found[0], max=found[-1], nearest=nearest).items():
        assert conv_input_length(out, k, padding, s, d, policy=policy) == expected
    assert conv_input_length(out, k, padding, s, d) == nearest
    assert deconv_output_length(out, k, padding, s, d) == nearest
    assert [deconv_output_length(out, k, padding, s, d, n) for n in range(len(found))] == found
    with pytest.raises(ValueError, match="output_padding must be at most"):
        deconv_output_length(out, k, padding, s, d, len(found))


@pytest.mark.parametrize("padding", ["valid", "full"])
@seeded
@given(length=st.integers(13, 30), more=st.integers(0, 4), **windows)
def test_deconv_length_is_torchs(padding, length, more, k, s, d):
    cut, more = (k - 1) * d * (padding == "full"), more % s
    x, weight = torch.ones(1, 1, length), torch.ones(1, 1, k)
    expected = F.conv_transpose1d(x, weight, None, s, cut, more, dilation=d).size(-1)
    assert deconv_output_length(length, k, padding, s, d, more) == expected


def test_known_margins():
    margins = [conv_padding(10, 3, name, 2, 2) for name in ("valid", "same", "full", "causal")]
    assert margins == [(0, 0), (1, 2), (4, 4), (4, 0)]
    assert conv_padding(224, 7, "same", 2) == (2, 3)


def test_lengths_are_exact_python_integers():
    assert conv_output_length(2**60 + 1, 3, "same", 2) == 2**59 + 1
    assert type(conv_output_length(np.int8(127), np.int8(3), "full")) is int


def test_needs_no_torch():
    code = "import sys, mmext.utils; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: conv_padding(0, 3, "same"), "conv_padding: input_length .* at least 1, got 0"),
        (lambda: conv_padding(8, 3, "SAME"), "padding must be one of .*, got 'SAME'"),
        (lambda: conv_padding(8, 3, "same", extra="top"), "extra"),
        (lambda: conv_output_length(8.0, 3, "same"), "input_length must be an integer"),
        (lambda: conv_output_length(8, True, "same"), "kernel_size"),
        (lambda: conv_output_length(8, 3, "same", 0), "stride"),
        (lambda: conv_input_length_range(8, 3, "same", 1, -1), "dilation"),
        (lambda: conv_input_length(None, 3, "same"), "output_length"),
        (lambda: conv_input_length(8, 3, "same", policy="mean"), "policy"),
        (lambda: deconv_output_length(2, 3, "full"), "input_length must be at least 3"),
        (lambda: deconv_output_length(8, 3, "same", 2, output_padding=-1), "output_padding"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
