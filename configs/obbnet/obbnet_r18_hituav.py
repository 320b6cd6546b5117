# Thermal drone images (HIT-UAV), in half an hour on one core: what `mmext check-data` writes for
# them. docs/reference/data.md shows the folders.

_base_ = ["../_base_/recipe.py"]

data_root = (__import__("os").environ.get("MMEXT_DATA") or "data") + "/hit-uav"
metainfo = dict(classes=("bicycle", "car", "other-vehicle", "person"))

model = dict(
    data_preprocessor=dict(pad_size_divisor=16),
    bbox_head=dict(num_classes=4, stacked_convs=1),
)
train_cfg = dict(max_iters=7660, val_interval=7660)

train_pipeline = [
    dict(type="mmext.LoadImage"),
    dict(type="mmext.LoadRotatedAnnotations"),
    dict(
        type="mmext.RandomRotatedCrop",
        crop_size=160,
        scale_range=(0.561, 1.33),
        # The camera is tilted, so people stand upright.
        rotate_prob=0.3,
        quarter_turns=False,
        object_prob=0.8,
        class_weights=(1.3, 1.0, 3.0, 2.6),
        # The labels give an object that the frame's edge cuts an upright box.
        upright_below=0.9,
        min_visible=0.25,
        border_value=114,
    ),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="mmext.LoadImage"),
    dict(type="Resize", scale_factor=0.875, keep_ratio=True),
    dict(type="mmext.LoadRotatedAnnotations"),
    dict(type="PackDetInputs"),
]

train_dataloader = dict(
    batch_size=5,
    dataset=dict(
        type="ClassBalancedDataset",
        oversample_thr=1.0,
        dataset=dict(
            type="mmext.DOTADataset",
            data_root=data_root,
            metainfo=metainfo,
            ann_file="train/labelTxt",
            data_prefix=dict(img_path="train/images"),
            pipeline=train_pipeline,
        ),
    ),
)
val_dataloader = dict(
    dataset=dict(
        type="mmext.DOTADataset",
        data_root=data_root,
        metainfo=metainfo,
        ann_file="val/labelTxt",
        data_prefix=dict(img_path="val/images"),
        test_mode=True,
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader
