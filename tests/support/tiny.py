"""A very small S2ANet with both hooks: two epochs of two iterations, randomly augmented."""

from mmext.apis import find_config
from mmext.datasets import SCENE_CLASSES, generate_scenes

TINY = """
_base_ = {bases!r}


def _head():
    return dict(num_classes={count}, in_channels=16, feat_channels=16, stacked_convs=1)


model = dict(
    backbone=dict(
        depth=18, stem_channels=8, base_channels=8, frozen_stages=-1, norm_eval=False, init_cfg=None
    ),
    neck=dict(in_channels=[8, 16, 32, 64], out_channels=16),
    bbox_head_init=_head(),
    bbox_head_refine=_head(),
    test_cfg=dict(score_thr=0.0, max_per_img=10),
)


def _loader(split, *transforms):
    return dict(
        batch_size=2,
        num_workers=0,
        sampler=dict(type="DefaultSampler", shuffle=split == "train"),
        dataset=dict(
            type="mmext.DOTADataset",
            data_root={data!r},
            metainfo=dict(classes={classes!r}),
            ann_file=split + "/labelTxt",
            data_prefix=dict(img_path=split + "/images"),
            test_mode=split != "train",
            pipeline=[
                dict(type="mmext.LoadImage"),
                dict(type="mmext.LoadRotatedAnnotations"),
                *transforms,
            ],
        ),
    )


train_dataloader = _loader(
    "train",
    dict(type="RandomFlip", prob=0.5),
    dict(type="mmext.RandomRotate", prob=0.8),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackDetInputs"),
)
val_dataloader = test_dataloader = _loader(
    "val", dict(type="Resize", scale_factor=1.0), dict(type="PackDetInputs")
)
val_evaluator = test_evaluator = dict(type="mmext.DOTAMetric")
train_cfg = dict(max_epochs=2)
default_hooks = dict(logger=dict(interval=1))
randomness = dict(seed=0)
custom_hooks = [
    dict(type="mmext.OpProfilerHook", interval=1, warmup=0, torch_interval=0, report=False),
    dict(type="mmext.OpAccuracyHook", interval=2, on_failure="raise", report=False),
]
"""


def tiny_config_text(data):
    parts = ["models/s2anet_r50_fpn.py", "schedules/schedule_1x.py", "default_runtime.py"]
    bases = [str(find_config(f"_base_/{part}")) for part in parts]
    return TINY.format(bases=bases, count=len(SCENE_CLASSES), classes=SCENE_CLASSES, data=str(data))


def write_tiny_config(folder):
    generate_scenes(folder / "train", 4, seed=0, size=128)
    generate_scenes(folder / "val", 3, seed=1, size=128)
    path = folder / "tiny.py"
    path.write_text(tiny_config_text(folder))
    return path
