"""A model of a few plain layers, in which a config can plant a fault."""

import torch
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS
from torch import nn

CONFIG = """
custom_imports = dict(imports=["tests.workflows.toy_detector"])
default_scope = "mmengine"
model = dict(type="ComparedToy", fault={fault!r})
train_dataloader = dict(
    batch_size=2,
    sampler=dict(type="DefaultSampler"),
    collate_fn=dict(type="default_collate"),
    dataset=dict(type="ComparedNoise"),
)
"""


def write_config(folder, fault=None, extra=""):
    path = folder / f"{fault}{len(extra)}.py"
    path.write_text(CONFIG.format(fault=fault) + extra)
    return path


@DATASETS.register_module(name="ComparedNoise", force=True)
class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"inputs": torch.randn(3, 16, 16)}


class Conv(nn.Conv2d):
    fault = None

    def forward(self, x):
        if self.fault == "gradient":
            x = x + 1e-3 * (x - x.detach())
        y = super().forward(x)
        if self.fault == "cancelling":
            return (y + 200) - 200
        off = {
            "output": True,
            "float32": y.dtype == torch.float32,
            "compiled": torch.compiler.is_compiling(),
            "device": not y.is_cpu,
        }
        return y * 1.001 if off.get(self.fault) else y * torch.nan if self.fault == "nan" else y


@MODELS.register_module(name="ComparedToy", force=True)
class Toy(BaseModel):
    def __init__(self, fault=None, width=8):
        super().__init__()
        self.first, self.relu = nn.Conv2d(3, width, 3), nn.ReLU(inplace=True)
        self.second, self.dropout = Conv(width, 8, 3), nn.Dropout(0.3)
        self.last = nn.Conv2d(8, 1, 1)
        self.fault = self.second.fault = fault

    def forward(self, inputs, mode):
        x = self.first(inputs + torch.rand_like(inputs))
        self.relu(x)
        x = self.dropout(self.second(x))
        return {"loss": self.last(x * 1.01 if self.fault == "between" else x).square().mean()}
