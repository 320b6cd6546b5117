"""For two ranks: a run in the folder argv[1], in which rank 1's forward pass is slow."""

import sys
import time

from mmengine.model import MMDistributedDataParallel
from torch import distributed

from tests.hooks.toy import Toy, make_runner


class Late(Toy):
    def forward(self, inputs, mode):
        time.sleep(0.15 * distributed.get_rank())
        return super().forward(inputs, mode)


distributed.init_process_group("gloo")
hook = {"type": "mmext.OpProfilerHook", "interval": 1, "torch_interval": 0, "report": False}
model = MMDistributedDataParallel(module=Late())
make_runner(sys.argv[1], [hook], epochs=3, model=model, launcher="pytorch").train()
distributed.destroy_process_group()
