import math

import pytest
import torch

from mmext.ops import prior_box

pytestmark = pytest.mark.usefixtures("device")

SETTINGS = {"featmap_size": (2, 3), "image_size": (20, 30), "min_sizes": [4]}


def test_golden(golden, device):
    total = 0
    for name, case in golden["prior_box"].items():
        settings = {k: v.tolist() if isinstance(v, torch.Tensor) else v for k, v in case.items()}
        del settings["boxes"], settings["variances"]
        settings |= {step: settings[step] or None for step in ("step_w", "step_h")}
        boxes, variances = prior_box(**settings, device=device)
        torch.testing.assert_close(boxes, case["boxes"], rtol=0, atol=3e-7)
        assert torch.equal(variances, case["variances"])
        total += boxes.numel() // 4 if name.startswith("ssd300") else 0
    assert total == 8732


def test_a_map_with_no_cells(device):
    boxes, variances = prior_box((3, 0), (20, 30), [4], aspect_ratios=[2], flip=True, device=device)
    assert boxes.shape == variances.shape == (3, 0, 3, 4)


def test_a_large_map_on_any_thread_count(with_threads, device):
    one, many = (
        with_threads(n, lambda: prior_box((201, 150), (402, 300), [2], device=device))
        for n in (1, 3)
    )
    torch.testing.assert_close(one, many, rtol=0, atol=0)
    assert many[0][-1, -1, 0].tolist() == pytest.approx([298 / 300, 400 / 402, 1, 1])


def test_hundreds_of_priors_to_a_cell(device):
    sizes = torch.arange(1.0, 501)
    boxes, _ = prior_box((2, 1), (1000, 1000), sizes.tolist(), device=device)
    torch.testing.assert_close(boxes[1, 0, :, 3], 0.75 + sizes / 2000)


def test_the_meta_device():
    assert prior_box(**SETTINGS, device="meta")[0].is_meta


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("featmap_size", (-1, 3)),
        ("featmap_size", (3,)),
        ("featmap_size", (2**31, 2**31)),
        ("image_size", (0, 3)),
        ("min_sizes", []),
        ("min_sizes", [math.inf]),
        ("max_sizes", [4]),
        ("max_sizes", [5, 6]),
        ("max_sizes", [math.nan]),
        ("aspect_ratios", []),
        ("aspect_ratios", [0]),
        ("variance", [0.1]),
        ("variance", [0.1, 0.1, 0.2, -0.2]),
        ("step_w", 0),
        ("step_h", math.nan),
        ("offset", math.inf),
    ],
)
def test_refusals(argument, value):
    with pytest.raises(ValueError, match=f"prior_box: .*{argument} must be .*, got "):
        prior_box(**{**SETTINGS, argument: value})
