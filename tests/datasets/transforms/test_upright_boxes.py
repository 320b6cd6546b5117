import math

import numpy as np
import torch

from mmext.datasets.transforms.warp import warp_sample
from mmext.structures import RotatedBoxes


def test_cut_objects_get_an_upright_box_round_their_visible_part():
    side = 10 * math.sqrt(2)
    whole, half, sliver = ([x, 50, side, side, math.pi / 4] for x in (50, 100, -8))
    results = {
        "img": np.zeros((100, 100, 3), np.uint8),
        "gt_bboxes": RotatedBoxes(torch.tensor([whole, half, sliver, [-2, 20, 20, 6, 0]])),
        "gt_bboxes_labels": np.arange(4),
    }
    warp_sample(results, np.eye(2), np.array([50, 50]), (100, 100), 0, 0.25, upright_below=0.9)
    expected = torch.tensor([whole, [95, 50, 10, 20, 0], [1, 50, 2, 4, 0], [4, 20, 8, 6, 0]])
    torch.testing.assert_close(results["gt_bboxes"].tensor, expected, rtol=0, atol=1e-3)
    assert results["gt_ignore_flags"].tolist() == [False, False, True, False]
