import numpy as np
import pytest
import torch
from mmcv.transforms import RandomResize

from mmext.datasets import RandomRotate, RandomRotatedCrop
from mmext.structures import RotatedBoxes
from mmext.utils import UserError

# isort: split
# MMDetection imports only after mmext has supplied mmcv._ext.
from mmdet.datasets.transforms import PackDetInputs, Pad, RandomCrop, RandomFlip, Resize

BOXES = [[60, 50, 60, 18, 0.5], [140, 60, 44, 16, -1.1], [95, 115, 50, 20, 2.8]]


def inside(box, shape):
    """The pixels whose centres lie in the box."""
    cx, cy, w, h, angle = box
    y, x = np.mgrid[: shape[0], : shape[1]] + 0.5
    along = (x - cx) * np.cos(angle) + (y - cy) * np.sin(angle)
    across = (y - cy) * np.cos(angle) - (x - cx) * np.sin(angle)
    return (abs(along) < w / 2) & (abs(across) < h / 2)


def sample(boxes=BOXES, labels=(0, 1, 2), shape=(160, 200)):
    """Each class is painted in a channel of its own."""
    image = np.zeros((*shape, 3), np.uint8)
    for box, label in zip(boxes, labels, strict=True):
        image[inside(box, shape), label] = 255
    return {
        "img": image,
        "img_shape": shape,
        "gt_bboxes": RotatedBoxes(torch.tensor(boxes, dtype=torch.float32).reshape(-1, 5)),
        "gt_bboxes_labels": np.array(labels, np.int64),
        "gt_ignore_flags": np.zeros(len(labels), bool),
    }


@pytest.fixture(autouse=True)
def _seed():
    np.random.seed(0)


STEPS = {
    **{way: RandomFlip(prob=1.0, direction=way) for way in ("horizontal", "vertical", "diagonal")},
    "resize": Resize(scale=(333, 333), keep_ratio=True),
    "random resize": RandomResize(
        (200, 160), ratio_range=(0.8, 2), resize_type=Resize, keep_ratio=True
    ),
    "crop": RandomCrop((130, 120)),
    "pad": Pad(size=(256, 224)),
    "rotate": RandomRotate(prob=1),
    "window": RandomRotatedCrop((128, 96), scale_range=(0.5, 2)),
}


@pytest.mark.parametrize("name", STEPS)
def test_boxes_stay_on_the_painted_pixels(name):
    checked = 0
    for _ in range(24):
        packed = PackDetInputs()(STEPS[name](sample()))
        image, truth = packed["inputs"].numpy() / 255, packed["data_samples"].gt_instances
        assert isinstance(truth.bboxes, RotatedBoxes)
        assert tuple(packed["data_samples"].img_shape) == image.shape[1:]
        for box, label in zip(truth.bboxes.tensor.tolist(), truth.labels, strict=True):
            paint, mask = image[label], inside(box, image.shape[1:])
            assert (mask & (paint > 0.5)).sum() / (mask | (paint > 0.5)).sum() > 0.88
            if paint.sum() == paint[1:-1, 1:-1].sum():
                # The overlap would not show a slip of half a pixel; the centre of mass does.
                y, x = np.mgrid[: len(paint), : paint.shape[1]] + 0.5
                centre = [np.average(x, weights=paint), np.average(y, weights=paint)]
                np.testing.assert_allclose(centre, box[:2], atol=0.1)
                checked += 1
    assert checked >= 6


@pytest.mark.parametrize("turns", [1, 2, 3, -1])
def test_quarter_turns_copy_pixels_clockwise(turns):
    image = np.random.randint(256, size=(33, 33, 3), dtype=np.uint8)
    turned = RandomRotate(prob=1, angles=[90 * turns])({"img": image})["img"]
    assert np.array_equal(turned, np.rot90(image, -turns))


def test_a_quarter_turn_of_an_odd_shape_blurs_nothing():
    result = RandomRotate(prob=1, angles=[90])(sample(shape=(161, 200)))
    box = result["gt_bboxes"].tensor[0].tolist()
    assert np.array_equal(result["img"][..., 0], 255 * inside(box, (161, 200)))
    np.testing.assert_allclose(result["homography_matrix"] @ [60, 50, 1], [*box[:2], 1])


def test_angles_follow_the_arguments():
    step = RandomRotate(prob=0.7, angle_range=(5, 10), angles=[0, 45])
    box = [[16, 16, 9, 3, 0]]
    angles = np.degrees(
        [step(sample(box, [0], (32, 32)))["gt_bboxes"].tensor[0, 4].item() for _ in range(200)]
    )
    counts = np.histogram(angles, [0, 1e-6, 5, 10, 50, 55])[0]
    np.testing.assert_allclose(counts, [60, 0, 70, 0, 70], rtol=0.25)


def test_objects_that_turn_out_of_the_image_are_ignored_or_dropped():
    boxes = [[10, 50, 10, 6, 0], [45, 50, 30, 6, 0], [100, 50, 30, 6, 0]]
    result = RandomRotate(prob=1, angles=[90])(sample(boxes, shape=(100, 200)))
    assert result["gt_bboxes_labels"].tolist() == [1, 2]
    assert result["gt_ignore_flags"].tolist() == [True, False]


def test_the_window_ignores_objects_that_are_mostly_cut_off():
    step = RandomRotatedCrop(80, min_visible=0.7, object_prob=0)
    seen = set()
    for _ in range(40):
        result = step(sample())
        for label, box in enumerate(BOXES):
            share = result["img"][..., label].sum() / 255 / (box[2] * box[3])
            flags = result["gt_ignore_flags"][result["gt_bboxes_labels"] == label].tolist()
            if share > 0.02 and abs(share - 0.7) > 0.03:
                assert flags == [share < 0.7]
            seen.add(tuple(flags))
    assert seen == {(), (False,), (True,)}


@pytest.mark.parametrize(("weights", "expected"), [(None, 0.5), ((1, 4), 0.8), ((1, 0), 0)])
def test_the_class_is_drawn_before_the_object(weights, expected):
    boxes = [[8, 8, 12, 4, 0], [92, 8, 12, 4, 0], [8, 92, 12, 4, 1], [92, 92, 12, 4, 1]]
    source = sample(boxes, (0, 0, 0, 1), (100, 100))
    step = RandomRotatedCrop(24, object_prob=1, class_weights=weights, min_visible=1)
    results = [step(dict(source)) for _ in range(200)]
    assert all(result["gt_ignore_flags"].tolist() == [False] for result in results)
    share = np.mean([result["gt_bboxes_labels"][0] for result in results])
    assert share == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize("scale", [0.25, 0.45, 0.5, 0.55])
def test_shrinking_does_not_alias(scale):
    stripes = np.tile(np.array([0, 254], np.uint8), (400, 200))
    step = RandomRotatedCrop(48, scale_range=(scale, scale))
    for _ in range(8):
        # Sampling without the filter gives anything from 0 to 254.
        assert np.abs(step({"img": stripes})["img"][1:-1, 1:-1] - 127.0).max() < 16


def test_windows_repeat_with_the_seed_and_take_all_eight_symmetries():
    image = np.arange(16, dtype=np.uint8).reshape(4, 4)

    def windows():
        np.random.seed(3)
        step = RandomRotatedCrop(4, rotate_prob=0)
        return [step({"img": image})["img"].tobytes() for _ in range(60)]

    assert windows() == windows()
    turned = {np.rot90(side, k).tobytes() for side in (image, image.T) for k in range(4)}
    assert set(windows()) == turned
    upright = RandomRotatedCrop(4, rotate_prob=0, quarter_turns=False)
    seen = {upright({"img": image})["img"].tobytes() for _ in range(30)}
    assert seen == {image.tobytes(), image[:, ::-1].tobytes()}


@pytest.mark.parametrize("step", [RandomRotate(prob=1), RandomRotatedCrop(300, object_prob=1)])
def test_an_image_without_objects(step):
    packed = PackDetInputs()(step(sample([], [])))
    assert packed["data_samples"].gt_instances.bboxes.shape == (0, 5)


@pytest.mark.parametrize(
    ("step", "arguments"),
    [
        (RandomRotate, {"prob": 50}),
        (RandomRotate, {"angles": 90}),
        (RandomRotate, {"angle_range": (10, -10)}),
        (RandomRotatedCrop, {"crop_size": (64, 0)}),
        (RandomRotatedCrop, {"crop_size": 64, "scale_range": (0, 1)}),
        (RandomRotatedCrop, {"crop_size": 64, "class_weights": {"car": 1}}),
        (RandomRotatedCrop, {"crop_size": 64, "class_weights": [1], "object_prob": 1}),
    ],
)
def test_bad_arguments_are_named(step, arguments):
    with pytest.raises(UserError, match=f"{step.__name__}: ({'|'.join(arguments)}) must be"):
        step(**arguments)(sample())
