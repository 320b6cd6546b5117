"""The least precision of box arithmetic."""

import torch
from mmdet.structures.bbox import BaseBoxes, get_box_tensor
from torch import Tensor


def to_float32(values: Tensor | BaseBoxes) -> Tensor:
    """Upcast to float32, keeping float64. In bfloat16 a coordinate of 1000 is off by up to 2."""
    tensor = get_box_tensor(values)
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
