"""What a run is made of: its config, runner, loops, checkpoints, random state and ranks."""

from typing import TYPE_CHECKING

from mmext.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from .acceleration.model import accelerate_model
    from .checkpoint.fit import load_weights
    from .checkpoint.mmengine_io import safe_checkpoints
    from .runner import Runner
    from .train_loops import ResumableEpochLoop, ResumableIterLoop

__all__ = [
    "ResumableEpochLoop",
    "ResumableIterLoop",
    "Runner",
    "accelerate_model",
    "load_weights",
    "safe_checkpoints",
]

# Imported at first use, since some modules of this package must load without torch.
__getattr__ = lazy_exports(
    __name__,
    {
        ".acceleration.model": ["accelerate_model"],
        ".checkpoint.fit": ["load_weights"],
        ".checkpoint.mmengine_io": ["safe_checkpoints"],
        ".runner": ["Runner"],
        ".train_loops": ["ResumableEpochLoop", "ResumableIterLoop"],
    },
)
