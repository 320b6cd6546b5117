"""Time deformable attention at DINO's sizes beside MMCV's plain-torch form, and measure its memory.

Both sides are called as MMCV's module calls them on a CPU, and their results are compared first.
The exit status is 1 if a row is under 5 times as fast, or takes over a quarter of the memory.
"""

import argparse
import inspect
import statistics
import sys

import torch
from losses import difference, milliseconds

from mmext.benchmark.memory import peak_memory
from mmext.benchmark.worker.job import OpJob, Run, flatten, make_torch_run
from mmext.benchmark.workloads import attention_inputs
from mmext.compat import accelerate, install_mmcv_ext
from mmext.ops.runtime.kernel_check import describe_device
from mmext.ops.specs.samples import Draw

SPEED_UP, MEMORY_SHARE = 5, 0.25
CPU = torch.device("cpu")


def flat(run: Run) -> Run:
    return lambda: [tensor.detach() for tensor in flatten(run())]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2)
    parser.add_argument("--size", type=int, nargs=2, default=(800, 1333), metavar=("H", "W"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    install_mmcv_ext()
    accelerate(["ms_deform_attn"])
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch as routed

    torch.set_num_threads(args.threads)
    print(f"torch {torch.__version__}, {describe_device(CPU)}, threads: {args.threads}\n")
    print(
        "| Part | Passes | mmext, ms | Plain torch, ms | Times as fast | Range | mmext, MB "
        "| Of which results | Plain torch, MB | Difference |\n| --- | --- |" + " ---: |" * 8
    )
    met = True
    for part in ("encoder", "decoder"):
        inputs = attention_inputs(Draw(torch.float32, CPU), part, args.images, *args.size)
        for passes in ("forward", "both"):
            job = OpJob("ms_deform_attn", [(*inputs[:2], *inputs[3:])], {}, passes, (0, 2, 3))
            sides = [flat(make_torch_run(side, job)) for side in (routed, inspect.unwrap(routed))]
            gap = difference(*sides)
            (peak, beyond), (plain_peak, _) = (peak_memory(side, CPU) for side in sides)
            if peak is None or beyond is None or plain_peak is None:
                parser.error("Measuring the memory takes Linux and glibc.")
            turns = [[milliseconds(side, CPU, 0.1) for side in sides] for _ in range(args.rounds)]
            ours, plain = map(statistics.median, zip(*turns, strict=True))
            ratios = [slow / fast for fast, slow in turns]
            met &= plain / ours >= SPEED_UP and peak <= MEMORY_SHARE * plain_peak and gap < 1e-3
            print(
                f"| {part.title()} | {passes} | {ours:.1f} | {plain:.0f} | **{plain / ours:.1f}** "
                f"| {min(ratios):.1f} to {max(ratios):.1f} | {peak / 1e6:.0f} "
                f"| {(peak - beyond) / 1e6:.0f} | {plain_peak / 1e6:.0f} | {gap:.0e} |"
            )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
