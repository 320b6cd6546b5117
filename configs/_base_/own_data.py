# The base of configs that earlier releases' `mmext check-data --write-config` wrote: a small S2ANet
# on a pretrained ResNet-18, and a short run. Those that it writes now build on recipe.py.

_base_ = ["models/s2anet_small_fpn.py", "short_run.py"]

channels_last = True

# No loader workers: on a small machine they would take cores from the network.
train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    sampler=dict(type="InfiniteSampler", shuffle=True),
    dataset=dict(type="mmext.OrientedDataset"),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(type="mmext.OrientedDataset", test_mode=True),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="mmext.DOTAMetric")
test_evaluator = val_evaluator

optim_wrapper = dict(optimizer=dict(lr=1e-3))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=50),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
