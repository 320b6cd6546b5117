"""Importing this refuses a torch that is too old. One newer than any tested is not refused."""

import torch

from mmext.utils import UserError

LEAST_TORCH = (2, 4)

if tuple(map(int, torch.__version__.split(".")[:2])) < LEAST_TORCH:
    raise UserError(
        f"mmext needs torch {LEAST_TORCH[0]}.{LEAST_TORCH[1]} or later, and this is "
        f"{torch.__version__}. Run `pip install --upgrade torch`."
    )
