import math

import pytest
import torch

from mmext.ops import gaussian_box_loss, task_aligned_assign
from mmext.ops.runtime.accuracy import check, pair_with_reference
from mmext.ops.runtime.library import on_gpu
from mmext.ops.runtime.observers import observing

pytestmark = pytest.mark.usefixtures("device")


def fresh_head(side=64, images=1):
    """The points of a map of stride 8, with the same logits and 32 px square at each."""
    steps = torch.arange(4.0, side, 8)
    points = torch.cartesian_prod(steps, steps).flip(1)
    boxes = torch.cat([points, torch.tensor([32.0, 32, 0]).expand(len(points), 3)], 1)
    return points, torch.full((images, len(points), 2), -4.6), boxes.repeat(images, 1, 1)


def assign(head, *images, **options):
    """The results for each image's objects, all of class 1, held to the reference."""
    objects = [torch.as_tensor(boxes, dtype=torch.float32).view(-1, 5) for boxes in images]
    labels, calls = [torch.ones(len(boxes), dtype=torch.int64) for boxes in objects], []
    with observing(calls.append):
        results = task_aligned_assign(*head, objects, labels, **options)
    (call,) = calls
    result = check(call.spec, call.args, call.outputs)
    assert result.passed, result
    return results


def places(match, number):
    return (match[0] == number).nonzero().squeeze(1).tolist()


def test_the_best_fits_inside_are_picked_and_scaled_to_the_best_overlap():
    points, logits, boxes = fresh_head()
    box = torch.tensor([[28.0, 28, 40, 4, math.pi / 4]])
    logits[0, [18, 27, 36, 28], 1] = torch.tensor([2.0, -1, 1, 9])
    logits[0, 27, 0] = 9
    match, quality = assign((points, logits, boxes), box, topk=2, alpha=0.5, beta=1.5, min_size=0)
    # 18, 27 and 36 lie along the box, and 28 beside it.
    assert places(match, 1) == [18, 36]
    overlap = 1 - gaussian_box_loss(boxes[0, [18, 36]], box.expand(2, 5))
    fit = logits[0, [18, 36], 1].sigmoid() ** 0.5 * overlap**1.5
    torch.testing.assert_close(quality[0, [18, 36]], fit / fit.max() * overlap.max())
    assert quality.count_nonzero() == 2


def test_ties_go_to_the_first_anchors_and_the_first_object():
    match, _ = assign(fresh_head(), [[32, 32, 30, 30, 0]] * 2, topk=3)
    # The second object is then rescued, with the best of the three.
    assert (places(match, 1), places(match, 2)) == ([28, 35], [27])


@pytest.mark.parametrize(("min_size", "expected"), [(16, [9, 10, 17, 18]), (0, [10])])
def test_an_object_between_the_points_gets_positives(min_size, expected):
    match, quality = assign(fresh_head(), [[17, 15, 0.5, 0.2, 0]], min_size=min_size)
    assert places(match, 1) == expected
    assert quality[0, expected].min() > 0


def test_a_tiny_object_on_a_large_one_is_not_crowded_out():
    match, quality = assign(fresh_head(), [[32, 32, 32, 32, 0], [31, 31, 2, 2, 0]])
    assert places(match, 2) == [27]
    assert len(places(match, 1)) == 12
    assert quality[0, 27] > 0


def test_no_object_loses_its_only_anchor():
    match, _ = assign(fresh_head(), [[20, 20, 2, 2, 0], [20, 20, 3, 3, 0]], min_size=0)
    assert (places(match, 1), places(match, 2)) == ([], [18])


def test_unusable_anchors_are_left_out_and_not_the_nearest():
    usable = torch.ones(2, 64, dtype=torch.bool)
    usable[0, 18] = usable[1] = False
    box = [[21, 20, 3, 3, 0]]
    match, _ = assign(fresh_head(images=2), box, box, min_size=0, usable=usable)
    assert places(match, 1) == [19]
    assert torch.equal(match == -1, ~usable)


def test_broken_objects_get_nothing():
    broken = [
        [20, 20, 0, 9, 0],
        [20, 20, -9, 9, 0],
        [math.nan, 20, 9, 9, 0],
        [9, 9, math.inf, 9, 0],
    ]
    match, _ = assign(fresh_head(), [*broken, [20, 20, 9, 9, 0]])
    assert match.unique().tolist() == [0, 5]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38, 0])
@pytest.mark.parametrize("place", range(3))
def test_a_diverged_head_gets_finite_targets(place, value):
    head = list(fresh_head())
    head[place] = head[place].masked_fill(torch.rand(head[place].shape) < 0.4, value)
    match, quality = assign(head, [[20, 20, 30, 9, 1], [47, 49, 1, 1, 0]], min_size=0)
    assert match.unique().tolist() == [0, 1, 2]
    assert ((quality >= 0) & (quality <= 1)).all()


def crowd(count, side):
    return torch.rand(count, 5) * torch.tensor([side, side, 40, 12, 6]) + 0.1


def test_more_images_than_one_launch_takes():
    images = [crowd(image % 3, 24) for image in range(67)]
    match, _ = assign(fresh_head(24, 67), *images, topk=2)
    assert match.amax(1).tolist() == [len(boxes) for boxes in images]


def test_several_threads_give_the_same_bits(with_threads):
    head, objects = fresh_head(128), crowd(70, 128)
    results = [with_threads(n, lambda: assign(head, objects)) for n in (1, 3)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(results[0][0].unique()) == 71


def test_several_large_images_are_checked_one_at_a_time():
    calls = []
    with observing(calls.append):
        assign(fresh_head(512, 3), *(crowd(count, 512) for count in (9, 14, 5)))
    call = calls[0]
    assert pair_with_reference(call.spec, call.args, call.outputs, seed=0)[0].actual.shape[0] == 1
    assert not check(call.spec, call.args, (call.outputs[0], call.outputs[1] * 1.001)).passed


def test_no_images_and_no_objects():
    assert assign(fresh_head(images=0))[0].shape == (0, 64)
    assert not any(result.any() for result in assign(fresh_head(), []))


@pytest.mark.parametrize("label", [-1, 2])
def test_a_label_out_of_range_is_never_read(label):
    args = (*fresh_head(), [torch.tensor([[20.0, 20, 9, 9, 0]])], [torch.tensor([label])])
    if on_gpu(args[0]):
        assert not task_aligned_assign(*args)[0].any()
    else:
        with pytest.raises(ValueError, match=f"below the number of classes, 2, got {label}"):
            task_aligned_assign(*args)


@pytest.mark.parametrize(
    "wrong", [{"topk": 0}, {"topk": 257}, {"alpha": -1}, {"beta": math.nan}, {"min_size": math.inf}]
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(ValueError, match=f"task_aligned_assign: {next(iter(wrong))} must be"):
        assign(fresh_head(), [], **wrong)


def test_labels_must_pair_with_each_images_objects():
    objects, labels = [torch.ones(2, 5), torch.ones(1, 5)], [torch.ones(1), torch.ones(2)]
    with pytest.raises(ValueError, match=r"got \[\[2, 5\], \[1, 5\]\] and \[\[1\], \[2\]\]"):
        task_aligned_assign(*fresh_head(images=2), objects, labels)
