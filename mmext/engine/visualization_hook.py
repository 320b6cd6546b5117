"""The hook behind ``--show-dir``, for images that ``mmext.LoadImage`` reads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmdet.engine import hooks

from mmext.datasets.transforms.loading import image_loaders
from mmext.registry import HOOKS


@HOOKS.register_module()
class DetVisualizationHook(hooks.DetVisualizationHook):
    """MMDetection's hook, drawing on the bands and the stretch that the model saw.

    That hook decodes each file again with OpenCV, which misreads or refuses many TIFFs. The
    commands put this one in its place where it draws, and a pipeline has ``mmext.LoadImage``.
    """

    def after_val_iter(
        self, runner: Any, batch_idx: int, data_batch: Any, outputs: Sequence[Any]
    ) -> None:
        if not (self.draw and (loaders := image_loaders(runner.val_dataloader.dataset))):
            super().after_val_iter(runner, batch_idx, data_batch, outputs)
        elif (step := runner.iter + batch_idx) % self.interval == 0:
            self._draw(loaders[0], outputs[0], "val_img", step, None)

    def after_test_iter(
        self, runner: Any, batch_idx: int, data_batch: Any, outputs: Sequence[Any]
    ) -> None:
        if not (self.draw and (loaders := image_loaders(runner.test_dataloader.dataset))):
            super().after_test_iter(runner, batch_idx, data_batch, outputs)
            return
        for sample in outputs:
            self._test_index += 1
            file = None
            if self.test_out_dir is not None:
                folder = Path(runner.work_dir, runner.timestamp, self.test_out_dir)
                folder.mkdir(parents=True, exist_ok=True)
                file = str(folder / Path(sample.img_path).name)
            self._draw(loaders[0], sample, "test_img", self._test_index, file)

    def _draw(self, loader: Any, sample: Any, name: str, step: int, file: str | None) -> None:
        self._visualizer.add_datasample(
            Path(sample.img_path).name if self.show else name,
            loader({"img_path": sample.img_path})["img"][..., 2::-1].copy(),
            data_sample=sample,
            show=self.show,
            wait_time=self.wait_time,
            pred_score_thr=self.score_thr,
            out_file=file,
            step=step,
        )
