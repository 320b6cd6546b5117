import pytest
import torch

from mmext.ops import active_rotated_filter, rotation_indices

pytestmark = pytest.mark.usefixtures("device")


def test_golden(golden):
    for case in golden["active_rotated_filter"].values():
        planes, size, _, rotations = case["indices"].shape
        assert torch.equal(rotation_indices(planes, rotations, size), case["indices"])
        filters = case["input"].clone().requires_grad_()
        output = active_rotated_filter(filters, case["indices"])
        output.backward(case["grad_output"])
        assert torch.equal(output, case["output"])
        torch.testing.assert_close(filters.grad, case["grad_input"], rtol=0, atol=2e-6)


def test_a_quarter_turn_is_clockwise():
    filters = torch.randn(1, 1, 1, 3, 3)
    copies = active_rotated_filter(filters, rotation_indices(1, 4))
    assert torch.equal(copies[1, 0], filters[0, 0, 0].rot90(-1))


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(torch.float16, torch.int16), (torch.float32, torch.int32), (torch.float64, torch.int64)],
)
@pytest.mark.parametrize("planes", [1, 128])
def test_every_bit_pattern_is_moved_unchanged(dtype, bits, planes, with_threads):
    limits = torch.iinfo(bits)
    raw = torch.randint(limits.min, limits.max, (5, 1024 // planes, planes, 3, 3), dtype=bits)
    indices = rotation_indices(planes, 8)
    copies = with_threads(3, lambda: active_rotated_filter(raw.view(dtype), indices))
    copies = copies.view(bits).view(5, 8, -1, planes * 9)
    for rotation, column in enumerate(indices.view(-1, 8).T):
        assert torch.equal(copies[:, rotation, :, column - 1], raw.flatten(2))


def test_the_gradient_does_not_depend_on_the_thread_count(with_threads):
    filters = torch.randn(7, 131, 4, 3, 3, requires_grad=True)
    copies = active_rotated_filter(filters, rotation_indices(4, 8))

    def gradient():  # Each filter's copies have the filter's own values.
        return torch.autograd.grad(copies, filters, copies.detach(), retain_graph=True)[0]

    one, many = with_threads(1, gradient), with_threads(3, gradient)
    assert torch.equal(one, many)
    torch.testing.assert_close(one, 8 * filters.detach())


def test_an_expanded_gradient():
    filters = torch.randn(2, 3, 1, 3, 3, requires_grad=True)
    active_rotated_filter(filters, rotation_indices(1, 8)).sum().backward()
    assert torch.equal(filters.grad, torch.full_like(filters, 8))


def table_with(value):
    table = rotation_indices(1, 8)
    table[0, 0, 0, 3] = value
    return table


@pytest.mark.parametrize(
    ("shape", "indices", "message"),
    [
        ((2, 2, 1, 3, 1), rotation_indices(1, 8), "input must be a square filter"),
        ((0, 2, 1, 3, 3), rotation_indices(1, 8), "input must be not empty"),
        ((2, 2, 2, 3, 3), rotation_indices(1, 8), r"first three of indices, \[1, 3, 3\], got \[2,"),
        ((2, 2, 1, 3, 3), rotation_indices(1, 8).long(), "indices must be int32, got torch.int64"),
        ((2, 2, 1, 5, 5), torch.ones(1, 5, 5, 8).int(), "must be 1 or 3, got 5"),
        ((2, 2, 3, 3, 3), torch.ones(3, 3, 3, 8).int(), "a power of two up to 128, got 3"),
        ((2, 2, 1, 3, 3), torch.ones(1, 3, 3, 3).int(), "must be 1, 2, 4 or 8, got 3"),
        ((2, 2, 1, 3, 3), table_with(0), r"permutation of 1\.\.9, got 0 in column 3"),
        ((2, 2, 1, 3, 3), table_with(10), r"permutation of 1\.\.9, got 10 in column 3"),
        ((2, 2, 1, 3, 3), table_with(5), r"permutation of 1\.\.9, got 5 twice in column 3"),
    ],
)
def test_refusals(shape, indices, message, device):
    with pytest.raises((ValueError, TypeError), match=f"active_rotated_filter: .*{message}"):
        active_rotated_filter(torch.ones(shape), indices.to(device))


def test_rotation_indices_names_a_bad_size():
    with pytest.raises(ValueError, match=r"rotations must be one of \(1, 2, 4, 8\), got 6"):
        rotation_indices(1, 6)


def test_torchs_profiler_lists_a_tracked_call_once():
    filters, indices = torch.ones(2, 2, 1, 3, 3, requires_grad=True), rotation_indices(1, 8)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        active_rotated_filter(filters, indices)
    names = [event.name for event in profile.events()]
    assert names.count("mmext::active_rotated_filter") == 1
