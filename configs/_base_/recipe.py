# What the configs of `mmext check-data --write-config` share: an OBBNet on a pretrained ResNet,
# and a short run. They add the classes, the data sets, the pipelines and the run's length.

_base_ = ["models/obbnet_r18.py", "short_run.py"]

channels_last = True

# No loader workers: on a small machine they would take cores from the network.
train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    sampler=dict(type="InfiniteSampler", shuffle=True),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="mmext.DOTAMetric")
test_evaluator = val_evaluator

param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=50),
    dict(type="CosineAnnealingLR", by_epoch=False, eta_min_ratio=0.05),
]
default_hooks = dict(checkpoint=dict(interval=1000))
custom_hooks = [
    dict(type="mmext.OpProfilerHook"),
    dict(type="mmext.OpAccuracyHook"),
    dict(type="mmext.ModelAccuracyHook"),
    # The checkpoints get an average of the last 400 steps' weights, or of fewer in a short run.
    dict(
        type="EMAHook",
        ema_type="ExpMomentumEMA",
        momentum=0.01,
        gamma=200,
        interval=4,
        update_buffers=True,
    ),
]
