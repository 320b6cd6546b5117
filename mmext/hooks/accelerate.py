"""The hook that runs a compiled MMCV's operators on mmext's kernels."""

from collections.abc import Sequence

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.compat.compiled_mmcv.acceleration import Acceleration, accelerate
from mmext.registry import HOOKS


@HOOKS.register_module()
class AccelerateHook(Hook):
    """Calls :func:`mmext.compat.accelerate` when a run begins, and undoes it when the run ends.

    MMEngine calls no hook after an error. :func:`mmext.compat.undo_accelerate` serves a program
    that goes on from there.

    Args:
        operators: Names such as ``'roi_align'``. By default, those that ``accelerate`` chooses.
    """

    priority = "HIGHEST"

    def __init__(self, *, operators: Sequence[str] | None = None) -> None:
        self.operators = operators
        self._acceleration: Acceleration | None = None

    def before_run(self, runner: Runner) -> None:
        """Replace MMCV's kernels with mmext's.

        Args:
            runner: MMEngine's runner.
        """
        self.after_run(runner)  # The last run may have ended in an error.
        self._acceleration = accelerate(self.operators)

    def after_run(self, runner: Runner) -> None:
        """Restore MMCV's kernels.

        Args:
            runner: MMEngine's runner.
        """
        if self._acceleration is not None:
            self._acceleration.undo()
