"""Launch every kernel on all of its samples, for compute-sanitizer. No reference runs."""

import itertools
import sys

import torch

from mmext import ops
from mmext.ops.runtime.first_use import skip_selfcheck
from mmext.ops.runtime.kernel_check import DTYPES

if __name__ == "__main__":
    device, calls = torch.device(sys.argv[1]), 0
    # Deterministic backward passes are other kernels.
    for deterministic, spec, dtype in itertools.product(
        (False, True), ops.registered_ops(), DTYPES
    ):
        torch.use_deterministic_algorithms(deterministic, warn_only=True)
        with skip_selfcheck():
            for args in spec.samples(dtype, device):
                spec.kernel(*args)
                calls += 1
    torch.get_device_module(device).synchronize()
    print(f"{calls} calls")
