"""A data set with a slow transform. Spawned workers import this, so it imports little."""

import random
import time

import torch
from mmengine.dataset import BaseDataset


class Noise:
    def __call__(self, results):
        return {"inputs": torch.randn(2, 8, 8) + random.random()}


class Slow:
    def __call__(self, results):
        time.sleep(0.02)
        return results


def keep(results):
    return results


class Images(BaseDataset):
    def __init__(self):
        super().__init__(pipeline=[Noise(), Slow(), keep], serialize_data=False)

    def load_data_list(self):
        return [{} for _ in range(6)]
