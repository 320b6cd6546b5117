"""A detector that needs no training, its config, and images for it."""

import os

import cv2
import numpy as np
import torch
from mmengine.model import BaseModel
from mmengine.structures import InstanceData

from mmext.structures import boxes_to_corners

CLASSES = ("oil tank", "ship")
CONFIG = """
default_scope = "mmdet"
model = dict(type="BrightShapes", num_classes=2)
test_dataloader = dict(dataset=dict(type={dataset!r}, data_root="nowhere", pipeline=[
    dict(type="mmext.LoadImage"), *{steps!r},
    dict(type="LoadAnnotations"), dict(type="PackDetInputs")
]))
"""
FIXED = [{"type": "Resize", "scale": (256, 256), "keep_ratio": True}]
HALVED = [{"type": "Resize", "scale_factor": 0.5, "keep_ratio": True}]


class BrightShapes(BaseModel):
    """A detector that needs no training: it boxes each white patch, or what it sees of one."""

    def __init__(self, num_classes):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))
        self.shapes, self.batches = [], []

    def forward(self, inputs, data_samples, mode):
        self.batches.append(len(inputs))
        for image, sample in zip(inputs, data_samples, strict=True):
            self.shapes.append(tuple(image.shape[1:]))
            sample.pred_instances = self.find(image, sample.scale_factor[0])
        return data_samples

    def find(self, image, scale):
        mask = (image[0] > 127).numpy().astype(np.uint8)
        contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        fits = map(cv2.minAreaRect, contours)
        boxes = [[x + 0.5, y + 0.5, w + 1, h + 1, np.radians(a)] for (x, y), (w, h), a in fits]
        boxes = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 5)
        boxes[:, :4] /= scale
        return InstanceData(
            bboxes=boxes,
            scores=torch.full([len(boxes)], 0.75),
            labels=torch.zeros(len(boxes), dtype=torch.long),
        )


def scene(size, boxes=((40, 30, 30, 10, 0.5),), path=None):
    image = np.zeros((*size[::-1], 3), np.uint8)
    for corners in boxes_to_corners(torch.tensor(boxes, dtype=torch.float32)).numpy():
        cv2.fillPoly(image, [((corners - 0.5) * 16).astype(np.int32)], (255,) * 3, shift=4)
    if path is not None:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "wb") as file:
            file.write(cv2.imencode(os.path.splitext(path)[1], image)[1])
    return image
