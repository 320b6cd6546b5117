"""What a run is made of: its config, runner, loops, checkpoints, random state and ranks."""

from typing import TYPE_CHECKING

from mmext.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from .checkpoint.fit import load_weights
    from .checkpoint.hook import CheckpointHook, ResumeStateHook
    from .checkpoint.mmengine_io import safe_checkpoints
    from .eval_loops import WholeBatchTestLoop, WholeBatchValLoop
    from .runner import Runner
    from .train_loops import ResumableEpochLoop, ResumableIterLoop

__all__ = [
    "CheckpointHook",
    "ResumableEpochLoop",
    "ResumableIterLoop",
    "ResumeStateHook",
    "Runner",
    "WholeBatchTestLoop",
    "WholeBatchValLoop",
    "load_weights",
    "safe_checkpoints",
]

# Imported at first use, since some modules of this package must load without torch.
__getattr__ = lazy_exports(
    __name__,
    {
        "CheckpointHook": ".checkpoint.hook",
        "ResumableEpochLoop": ".train_loops",
        "ResumableIterLoop": ".train_loops",
        "ResumeStateHook": ".checkpoint.hook",
        "Runner": ".runner",
        "WholeBatchTestLoop": ".eval_loops",
        "WholeBatchValLoop": ".eval_loops",
        "load_weights": ".checkpoint.fit",
        "safe_checkpoints": ".checkpoint.mmengine_io",
    },
)
