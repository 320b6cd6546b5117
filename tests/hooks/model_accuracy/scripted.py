"""A detector whose accuracy follows a script, on a real assigner, data set and pipeline."""

import random
import uuid

import numpy as np
import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner
from mmengine.structures import InstanceData

from mmext.datasets import SCENE_CLASSES

# isort: split
from mmdet.models.task_modules import MaxIoUAssigner

from mmext.structures import boxes_to_corners, corners_to_boxes

LOAD, LABELS = {"type": "mmext.LoadImage"}, {"type": "mmext.LoadRotatedAnnotations"}
HALVE, PACK = {"type": "Resize", "scale_factor": 0.5}, {"type": "PackDetInputs"}
_ROTATED_IOU = {"type": "mmext.RBboxOverlaps2D"}
FLIP = {"type": "RandomFlip", "prob": 0.5}


def _turned(boxes, angles):
    return torch.cat([boxes[:, :4], boxes[:, 4:] + angles], dim=1)


# What each state makes of an image's true boxes and labels. Its boxes are 3 to 5 times as long
# as wide.
STATES = {
    "right": lambda boxes, labels: (boxes, labels),
    "faint": lambda boxes, labels: (boxes, labels),
    "blind": lambda boxes, labels: (boxes[:0], labels[:0]),
    "astray": lambda boxes, labels: (boxes + torch.tensor([500, 0, 0, 0, 0]), labels),
    "not finite": lambda boxes, labels: (boxes * torch.nan, labels),
    "confused": lambda boxes, labels: (boxes, (labels + 1) % 3),
    "one unseen": lambda boxes, labels: (boxes[labels != 1], labels[labels != 1]),
    "one confused": lambda boxes, labels: (boxes, labels.where(labels != 1, 2)),
    "one loose": lambda boxes, labels: (
        boxes.where(labels[:, None] != 1, boxes * torch.tensor([1, 1, 1.7, 1.7, 1])),
        labels,
    ),
    "crosswise": lambda boxes, labels: (_turned(boxes, torch.pi / 2), labels),
    "askew": lambda boxes, labels: (_turned(boxes, 0.9), labels),
    "shrunk": lambda boxes, labels: (boxes * torch.tensor([0.5, 0.5, 0.5, 0.5, 1]), labels),
    "corners": lambda boxes, labels: (boxes_to_corners(boxes).flatten(1), labels),
    "upright": lambda boxes, labels: (torch.cat(boxes_to_corners(boxes).aminmax(dim=1), 1), labels),
}


class Scripted(BaseModel):
    """`script` maps a number of steps to the state that holds from then on.

    Every pass draws from all random generators, and training has batch norm and dropout.
    """

    def __init__(self, root, script=None, *, anchor=24.0, min_pos_iou=0.1):
        super().__init__()
        self.root, self.script = root, script or {0: "right"}
        self.net = torch.nn.Sequential(
            torch.nn.Conv2d(3, 2, 8, 8), torch.nn.BatchNorm2d(2), torch.nn.Dropout()
        )
        self.register_buffer("steps", torch.tensor(0))
        self.test_cfg = {"score_thr": 0.05}
        self.assigner = MaxIoUAssigner(0.5, 0.4, min_pos_iou, iou_calculator=_ROTATED_IOU)
        centres = torch.cartesian_prod(*[torch.arange(4.0, 96, 8)] * 2)
        self.anchors = torch.cat([centres, torch.tensor([[anchor, anchor, 0]] * 144)], dim=1)
        self.matches, self.scored = [], []

    def forward(self, inputs, data_samples, mode):
        noise = torch.rand(()) + np.random.rand() + random.random()
        features = self.net(torch.stack(inputs).float() / 255)
        if mode == "predict":
            return [self._detect(sample) for sample in data_samples]
        self.steps += 1
        for sample in data_samples:
            result = self.assigner.assign(InstanceData(priors=self.anchors), sample.gt_instances)
            self.matches.append((result.num_gts, result.gt_inds))
        return {"loss": (features.float() - noise / 100).square().mean()}

    def _detect(self, sample):
        state = self.script[max(step for step in self.script if step <= self.steps)]
        if state == "failing":
            raise RuntimeError("out of memory")
        self.scored.append(sample)
        boxes, labels = STATES[state](*read_labels(sample.img_path))
        scores = torch.full([len(labels)], 0.03 if state == "faint" else 0.9)
        found = InstanceData(bboxes=boxes, labels=labels, scores=scores)
        sample.pred_instances = found[scores > self.test_cfg["score_thr"]]
        return sample


def read_labels(image_path):
    with open(image_path.replace("images", "labelTxt").replace(".png", ".txt")) as file:
        rows = [line.split() for line in file]
    corners = torch.tensor([[float(word) for word in row[:8]] for row in rows]).view(-1, 4, 2)
    labels = torch.tensor([SCENE_CLASSES.index(row[8]) for row in rows], dtype=torch.long)
    return corners_to_boxes(corners), labels


def dataset(root, split, pipeline, **settings):
    return {
        "type": "mmext.DOTADataset",
        "data_root": str(root),
        "metainfo": {"classes": SCENE_CLASSES},
        "ann_file": f"{split}/labelTxt",
        "data_prefix": {"img_path": f"{split}/images"},
        "test_mode": split != "train",
        "pipeline": pipeline,
        "serialize_data": False,  # That collects garbage, which takes longer than a whole run.
        **settings,
    }


class _QuickRunner(Runner):
    def _log_env(self, env_cfg):
        """Describing the machine starts other programs, and takes longer than these runs."""


def make_runner(work_dir, model, hook, *, iters=6, train=None, val=True, hooks=(), **settings):
    """`hook` holds ModelAccuracyHook's settings, or is None. Validation itself never runs."""
    root = getattr(model, "module", model).root

    def loader(data, sampler):
        return {"batch_size": 4, "sampler": {"type": sampler}, "dataset": data}

    if val:
        data = dataset(root, "val", [LOAD, HALVE, LABELS, PACK]) if val is True else val
        settings.update(val_dataloader=loader(data, "DefaultSampler"), val_cfg={}, val_evaluator=[])
    defaults = {
        "train_cfg": {"by_epoch": False, "max_iters": iters, "val_begin": 1000},
        "optim_wrapper": {"optimizer": {"type": "SGD", "lr": 0.01}},
        "default_hooks": {
            "logger": {"type": "LoggerHook", "interval": 1},
            "checkpoint": {"type": "CheckpointHook", "by_epoch": False, "interval": 4},
        },
        "log_processor": {"by_epoch": False},
    }
    watcher = {"type": "mmext.ModelAccuracyHook", "interval": 2, "report": False}
    watching = [] if hook is None else [{**watcher, **hook}]
    data = train or dataset(root, "train", [LOAD, LABELS, FLIP, PACK])
    # An iteration-based loop sleeps for two seconds whenever its loader ends.
    by_epoch = settings.get("train_cfg", {}).get("by_epoch")
    return _QuickRunner(
        model=model,
        work_dir=str(work_dir),
        train_dataloader=loader(data, "DefaultSampler" if by_epoch else "InfiniteSampler"),
        custom_hooks=[*hooks, *watching],
        default_scope="mmdet",
        randomness={"seed": 0},
        experiment_name=uuid.uuid4().hex,
        **{**defaults, **settings},
    )
