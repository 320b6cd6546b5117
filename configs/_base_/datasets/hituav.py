# Thermal drone images (HIT-UAV), in windows that suit a CPU.
# docs/reference/data.md shows the folders.

data_root = (__import__("os").environ.get("MMEXT_DATA") or "data") + "/hit-uav"
metainfo = dict(classes=("car", "bicycle", "person", "other-vehicle"))

# Small windows, mostly round objects, show the network more objects a second than whole frames do.
train_pipeline = [
    dict(type="mmext.LoadImage"),
    dict(type="mmext.LoadRotatedAnnotations"),
    dict(
        type="mmext.RandomRotatedCrop",
        crop_size=(224, 224),
        scale_range=(0.5, 0.9),
        object_prob=0.7,
        class_weights=[4, 1, 1, 1],
        # The labels give a car that the frame's edge cuts an upright box round what is visible.
        # The window's edge gets the same rule, and so teaches it.
        upright_below=0.9,
        min_visible=0.25,
        border_value=114,
    ),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="mmext.LoadImage"),
    dict(type="Resize", scale_factor=0.75, keep_ratio=True),
    dict(type="mmext.LoadRotatedAnnotations"),
    dict(
        type="PackDetInputs",
        meta_keys=("img_id", "img_path", "ori_shape", "img_shape", "scale_factor"),
    ),
]

# No loader workers: on a small machine they would take cores from the network.
train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    sampler=dict(type="InfiniteSampler", shuffle=True),
    dataset=dict(
        type="mmext.DOTADataset",
        data_root=data_root,
        metainfo=metainfo,
        ann_file="train/labelTxt",
        data_prefix=dict(img_path="train/images"),
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=2,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False),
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
val_evaluator = dict(type="mmext.DOTAMetric")
test_evaluator = val_evaluator
