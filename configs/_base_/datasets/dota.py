# DOTA 1.0 as the published recipes use it: cut into tiles of 1024 px that overlap by 200 px.
# docs/how_to/dota.md shows the folders.

# MMEngine's own syntax for environment variables pastes the value into this file's source, where
# a quote or a backslash breaks it. An import statement can make it take the file for a lazy config.
data_root = (__import__("os").environ.get("MMEXT_DATA") or "data") + "/dota"

train_pipeline = [
    dict(type="mmext.LoadImage"),
    dict(type="mmext.LoadRotatedAnnotations"),
    dict(type="Resize", scale=(1024, 1024), keep_ratio=True),
    dict(type="RandomFlip", prob=0.75, direction=["horizontal", "vertical", "diagonal"]),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="mmext.LoadImage"),
    dict(type="Resize", scale=(1024, 1024), keep_ratio=True),
    # After Resize, because detections are scored in the original image's pixels.
    dict(type="mmext.LoadRotatedAnnotations"),
    dict(
        type="PackDetInputs",
        meta_keys=("img_id", "img_path", "ori_shape", "img_shape", "scale_factor"),
    ),
]

train_dataloader = dict(
    batch_size=2,
    num_workers=2,
    persistent_workers=True,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(
        type="mmext.DOTADataset",
        data_root=data_root,
        ann_file="trainval/labelTxt",
        data_prefix=dict(img_path="trainval/images"),
        filter_cfg=dict(filter_empty_gt=True),
        pipeline=train_pipeline,
    ),
)

# The recipe trains on every labelled image, so this score only shows that training works.
val_dataloader = dict(
    batch_size=1,
    num_workers=2,
    persistent_workers=True,
    drop_last=False,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="mmext.DOTADataset",
        data_root=data_root,
        ann_file="trainval/labelTxt",
        data_prefix=dict(img_path="trainval/images"),
        test_mode=True,
        pipeline=test_pipeline,
    ),
)
val_evaluator = dict(type="mmext.DOTAMetric")

# Published scores come from DOTA's server. docs/how_to/dota.md shows how to write a submission.
test_dataloader = val_dataloader
test_evaluator = val_evaluator

# The model learns from tiles at the images' own resolution, so `mmext detect` resizes nothing.
detect_cfg = dict(scale=1.0)
