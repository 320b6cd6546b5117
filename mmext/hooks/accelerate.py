"""The hook that runs a compiled MMCV's operators on mmext's kernels, and accelerates the model."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.compat.compiled_mmcv.acceleration import accelerate
from mmext.compat.releases import mmcv_is_lite
from mmext.registry import HOOKS
from mmext.utils.arguments import Arguments


@HOOKS.register_module()
class AccelerateHook(Hook):
    """Calls :func:`mmext.compat.accelerate` when a run begins, and undoes it when the run ends.

    MMEngine calls no hook after an error. :func:`mmext.compat.undo_accelerate` serves a program
    that goes on from there.

    Args:
        operators: Names such as ``'roi_align'``. By default, those that ``accelerate`` chooses.
        model: Whether to call :func:`mmext.engine.accelerate_model` too, and undo that likewise.
        skip: Names of that function's measures not to apply.
    """

    priority = "HIGHEST"

    def __init__(
        self,
        *,
        operators: Sequence[str] | None = None,
        model: bool = False,
        skip: Sequence[str] = (),
    ) -> None:
        self.operators, self.skip = operators, skip
        self.model = Arguments(self).boolean("model", model)
        self._undo = ExitStack()
        self._of_model: Any = None

    def before_run(self, runner: Runner) -> None:
        """Replace MMCV's kernels with mmext's, and accelerate the model.

        Args:
            runner: MMEngine's runner.
        """
        self.after_run(runner)  # The last run may have ended in an error.
        if self.operators is not None or not (self.model and mmcv_is_lite()):
            self._undo.enter_context(accelerate(self.operators))
        if self.model:
            from mmext.engine import accelerate_model  # This needs MMDetection.

            self._of_model = accelerate_model(runner.model, skip=self.skip)
            self._undo.callback(self._of_model.undo)

    def after_run(self, runner: Runner) -> None:
        """Restore MMCV's kernels and the model.

        Args:
            runner: MMEngine's runner.
        """
        self._undo.close()

    def _before_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, mode: str = "train"
    ) -> None:
        if self._of_model is not None:
            self._of_model._check_ahead(data_batch, training=mode == "train")
