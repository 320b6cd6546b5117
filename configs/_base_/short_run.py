# A run of minutes, counted in iterations, with mmext's hooks. It takes the place of a schedule
# and of default_runtime.py.

_base_ = ["default_runtime.py"]

# Validation also runs after the last iteration.
train_cfg = dict(type="IterBasedTrainLoop", max_iters=1000, val_interval=1000)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")

optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=2e-3, weight_decay=0.05, fused=True),
    paramwise_cfg=dict(norm_decay_mult=0, bias_decay_mult=0),
    clip_grad=dict(max_norm=10),
)
# With no end of its own, the decay follows train_cfg.max_iters.
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", by_epoch=False),
]

default_hooks = dict(checkpoint=dict(by_epoch=False, interval=400))
log_processor = dict(by_epoch=False)
custom_hooks = [
    dict(type="mmext.OpProfilerHook"),
    dict(type="mmext.OpAccuracyHook"),
    dict(type="mmext.ModelAccuracyHook"),
]
randomness = dict(seed=0)
