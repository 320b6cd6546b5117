"""How each peer does a job. Conventions are converted before the clock starts."""

import importlib
import sys
from functools import partial
from typing import Any

from .job import GRADIENT_PERIOD, OpJob, Run, grad_output_of, make_torch_run
from .wire import Array, from_torch, to_torch


class Unsupported(Exception):
    """The peer has no such operator, or not for this device or type."""


class TorchLibrary:
    """A library of operators on torch's tensors."""

    ops: Any
    version: str

    def __init__(self, device: str) -> None:
        import torch

        self.torch, self.device = torch, torch.device(device)
        torch.empty(1, device=device)

    def prepare(self, job: OpJob, threads: int) -> Run:
        self.torch.set_num_threads(threads)
        calls = [
            [to_torch(arg, self.device) if isinstance(arg, Array) else arg for arg in args]
            for args in job.calls
        ]
        return make_torch_run(*self.translate(job._replace(calls=calls)))

    def translate(self, job: OpJob) -> tuple[Any, OpJob]:
        """The library's function, and the job in that function's terms."""
        if not hasattr(self.ops, job.operator):
            raise Unsupported
        return getattr(self.ops, job.operator), job

    def wait(self) -> None:
        if self.device.type == "cuda":
            self.torch.cuda.synchronize(self.device)

    def export(self, results: list[Any]) -> list[Array]:
        return [from_torch(tensor) for tensor in results]


class MMCV(TorchLibrary):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        import mmcv.ops

        if "mmext" in mmcv.ops.get_compiler_version():
            raise ImportError("this is mmcv-lite on mmext's own kernels, not a compiled MMCV")
        self.ops = mmcv.ops
        self.version = f"{mmcv.__version__} on torch {self.torch.__version__}"

    def translate(self, job: OpJob) -> tuple[Any, OpJob]:
        if job.options:
            raise Unsupported(f"it has no {', '.join(job.options)} option")
        return super().translate(job)


class Release(TorchLibrary):
    """Another installation of mmext, to see what a change did."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.ops = importlib.import_module("mmext.ops")
        self.version = f"mmext {sys.modules['mmext'].__version__} on torch {self.torch.__version__}"


class Torchvision(TorchLibrary):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        import torchvision

        self.ops = torchvision.ops
        self.version = f"{torchvision.__version__} on torch {self.torch.__version__}"

    def translate(self, job: OpJob) -> tuple[Any, OpJob]:
        ops, args = self.ops, job.calls[0]

        def call(function: Any, *args: Any, **options: Any) -> tuple[Any, OpJob]:
            return function, job._replace(calls=[args], options=options)

        def modulated(input: Any, offset: Any, mask: Any, *rest: Any) -> Any:
            return ops.deform_conv2d(input, offset, *rest, mask=mask)

        def with_scores(boxes: Any, scores: Any, keep: Any) -> Any:
            return self.torch.cat([boxes[keep], scores[keep, None]], 1), keep

        match job.operator:
            case "box_iou_rotated":
                return call(ops.box_iou, *map(self._in_degrees, args), fmt="cxcywhr")
            case "deform_conv2d":
                return call(ops.deform_conv2d, *args[:3], None, *args[3:])
            case "modulated_deform_conv2d":
                return call(modulated, *args)
            case "roi_pool" if job.options == {"convention": "torchvision"}:
                return call(ops.roi_pool, *args)
            case "roi_align":
                return call(ops.roi_align, *args, aligned=True)
            # mmext gathers the kept boxes too, so the same is asked of the peer.
            case "nms":
                return call(lambda *a: with_scores(a[0], a[1], ops.nms(*a)), *args)
            case "batched_nms":
                plain = (*args[:3], args[3]["iou_threshold"])
                return call(lambda *a: with_scores(a[0], a[1], ops.batched_nms(*a)), *plain)
            case "sigmoid_focal_loss":
                logits, labels, gamma, alpha, _, reduction = args
                ones = self.torch.nn.functional.one_hot(labels, logits.shape[1] + 1)[:, :-1]
                return call(
                    ops.sigmoid_focal_loss, logits, ones.to(logits), alpha, gamma, reduction
                )
        raise Unsupported

    def _in_degrees(self, boxes: Any) -> Any:
        """torchvision's angles are also counter-clockwise."""
        return self.torch.cat([boxes[:, :4], -boxes[:, 4:].rad2deg()], 1)


class Paddle:
    _ON_TENSORS = ("deform_conv2d", "modulated_deform_conv2d", "roi_pool", "roi_align", "nms")

    def __init__(self, device: str) -> None:
        import paddle

        paddle.set_device(device.replace("cuda", "gpu"))
        self.paddle, self.version, self.on_gpu = paddle, paddle.__version__, device != "cpu"
        self._order: Any = None

    def prepare(self, job: OpJob, threads: int) -> Run:
        paddle, ops = self.paddle, self.paddle.vision.ops
        paddle.base.core.set_num_threads(threads)
        self._order = None
        if job.operator == "prior_box":
            calls = []
            for cells, pixels, *settings, step_w, step_h, offset, order in job.calls:
                maps = [paddle.zeros([1, 1, *size]) for size in (cells, pixels)]
                calls.append([*maps, *settings, [step_w, step_h], offset, order])
            return lambda: [ops.prior_box(*args) for args in calls]

        if job.operator not in self._ON_TENSORS:
            raise Unsupported
        arrays = [arg for arg in job.calls[0] if isinstance(arg, Array)]
        if any(array.channels_last or array.dtype == "bfloat16" for array in arrays):
            raise Unsupported("it is not given channels-last or bfloat16 tensors")
        args = [paddle.to_tensor(a.values) if isinstance(a, Array) else a for a in job.calls[0]]
        match job.operator:
            case "deform_conv2d":
                run = partial(ops.deform_conv2d, *args[:3], None, *args[3:])
            case "modulated_deform_conv2d":
                run = partial(ops.deform_conv2d, *args[:2], *args[3:], mask=args[2])
            case "roi_pool" | "roi_align":
                # Paddle takes the RoIs image by image.
                images = args[1][:, 0].astype("int64")
                self._order = paddle.argsort(images, stable=True)
                counts = paddle.bincount(images, minlength=len(args[0])).astype("int32")
                boxes = args[1][self._order][:, 1:].contiguous()
                run = partial(getattr(ops, job.operator), args[0], boxes, counts, *args[2:])
            case _:
                run = partial(self._nms, *args)
        return self._with_gradients(run, [args[i] for i in job.leaves], job.passes)

    def _nms(self, boxes: Any, scores: Any, threshold: float) -> Any:
        keep = self.paddle.vision.ops.nms(boxes, threshold, scores)
        return self.paddle.concat([boxes[keep], scores[keep].unsqueeze(1)], 1), keep

    def _with_gradients(self, run: Run, leaves: list[Any], passes: str) -> Run:
        if passes == "forward":
            return run
        for leaf in leaves:
            leaf.stop_gradient = False
        output = run()
        steps = self.paddle.arange(output.size).reshape(output.shape) % GRADIENT_PERIOD
        grad = grad_output_of(steps.astype(output.dtype))
        grad = grad if self._order is None else grad[self._order]

        def both() -> Any:
            fresh = run()
            return fresh, self.paddle.grad(fresh, leaves, grad)

        return both

    def wait(self) -> None:
        if self.on_gpu:
            self.paddle.device.synchronize()

    def export(self, results: list[Any]) -> list[Array]:
        arrays = [tensor.numpy() for tensor in results]
        if self._order is not None:
            arrays[0] = arrays[0][self._order.numpy().argsort()]
        return [Array(values, values.dtype.name) for values in arrays]


LIBRARIES: dict[str, Any] = {
    "mmcv": MMCV,
    "torchvision": Torchvision,
    "paddle": Paddle,
    "release": Release,
}
