# A registry never searches a sibling scope, so mmext's own types carry the prefix `mmext.`.
default_scope = "mmdet"

default_hooks = dict(
    timer=dict(type="IterTimerHook"),
    logger=dict(type="LoggerHook", interval=50),
    param_scheduler=dict(type="ParamSchedulerHook"),
    checkpoint=dict(type="CheckpointHook", interval=1, max_keep_ckpts=3),
    sampler_seed=dict(type="DistSamplerSeedHook"),
    visualization=dict(type="DetVisualizationHook"),
)

env_cfg = dict(
    cudnn_benchmark=False,
    # This turns off OpenCV's own thread pool, which does not survive a fork. torch keeps its own.
    mp_cfg=dict(mp_start_method="fork", opencv_num_threads=0),
    # With no GPU, mmext's commands use gloo.
    dist_cfg=dict(backend="nccl"),
)

vis_backends = [dict(type="LocalVisBackend")]
# It has no `name`: a named one is shared by all the runs of a process, and so is its folder.
visualizer = dict(type="mmext.RotatedVisualizer", vis_backends=vis_backends)
log_processor = dict(type="LogProcessor", window_size=50, by_epoch=True)

log_level = "INFO"
load_from = None
resume = False
