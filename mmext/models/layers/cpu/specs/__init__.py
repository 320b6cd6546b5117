"""The specs by which the hooks time and check the layers' kernels."""

from mmext.ops.runtime.registry import register_internal

from .channelwise import BATCH_NORM, BATCH_NORM_BACKWARD, MAX_POOL, RELU_BACKWARD
from .convolutions import BACKWARD, FORWARD, SPARSE_BACKWARD

ALL = (
    *FORWARD.values(),
    *BACKWARD.values(),
    SPARSE_BACKWARD,
    BATCH_NORM,
    BATCH_NORM_BACKWARD,
    RELU_BACKWARD,
    MAX_POOL,
)
register_internal(*ALL)
