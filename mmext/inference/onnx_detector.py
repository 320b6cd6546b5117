"""An exported ONNX file in the place of a torch detector."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from mmengine.model import BaseModel
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F

from mmext.datasets.messages import warn
from mmext.engine.checkpoint.classes import matched_labels, names_to_match
from mmext.engine.checkpoint.exported import checkpoint_meta
from mmext.models.heads.postprocess import Postprocess, final_boxes
from mmext.registry import MODELS
from mmext.utils import UserError

from .runtimes import level_sizes, open_session, read_metadata


@MODELS.register_module()
class OnnxDetector(BaseModel):
    """Runs a file of ``mmext export`` on a CPU. Its ``test_step`` is as the torch model's.

    Args:
        path: The ONNX file.
        runtime: ``'onnxruntime'`` or ``'openvino'``.
        test_cfg: Replaces the file's. A file with NMS inside has its own built in.

    Attributes:
        classes: The class names, by label.
        input_size: The ``(width, height)`` that the file takes, or None if it takes any.
        most_objects: The most that a file with NMS finds in one input, or None.
    """

    def __init__(
        self, path: str, runtime: str = "onnxruntime", test_cfg: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.path, self.runtime = path, runtime
        self._info = info = read_metadata(path)
        self.classes = tuple(info["classes"])
        self.input_size = None if info.get("dynamic") else (info["width"], info["height"])
        self.test_cfg = None if info.get("nms") else test_cfg or stored_test_cfg(info)
        self.most_objects = info["test_cfg"].get("max_per_img") if info.get("nms") else None
        Postprocess.from_config(self.test_cfg)  # A mistake should show now.
        self._session = open_session(path, runtime)
        self._labels = torch.arange(len(self.classes))
        self._warned_of_size = False

    def follow(self, dataset: Any) -> None:
        """Give a data set's labels from now on.

        Args:
            dataset: The built data set. Its classes are matched to the file's by name.
        """
        wanted = names_to_match({"meta": checkpoint_meta(self._info)}, dataset)
        self._labels = torch.tensor(matched_labels(self.classes, wanted or self.classes))

    def forward(
        self, inputs: Sequence[Tensor], data_samples: Any = None, mode: str = "predict"
    ) -> Any:
        """Find the objects in a batch.

        Args:
            inputs: ``[C, H, W]`` images, as the test pipeline gives them.
            data_samples: Each image's ``DetDataSample``.
            mode: Only ``'predict'``.

        Returns:
            ``data_samples``, with ``pred_instances`` in the pixels of the images before resizing.
        """
        if mode != "predict":
            raise UserError(f"{self.path} can only predict. Train from a checkpoint.")
        images = [self._fitted(image) for image in inputs]
        width, height = self.input_size or (max(one.size(d) for one in images) for d in (2, 1))
        colour = torch.tensor(self._info["pad_colour"], dtype=torch.float32)
        batch = colour.view(-1, 1, 1).repeat(len(images), 1, height, width)
        for canvas, image in zip(batch, images, strict=True):
            canvas[:, : image.size(1), : image.size(2)] = image
        outputs = [torch.from_numpy(one) for one in self._session(batch.numpy())]
        for sample, given, image, *rows in zip(data_samples, inputs, images, *outputs, strict=True):
            x, y = sample.get("scale_factor", (1, 1))
            factor = x * image.size(2) / given.size(2), y * image.size(1) / given.size(1)
            sample.pred_instances = self._detections(rows, (height, width), image, factor)
        return data_samples

    def _fitted(self, image: Tensor) -> Tensor:
        channels, height, width = image.shape
        if channels != self._info["channels"]:
            raise UserError(
                f"{self.path} takes {self._info['channels']} channels, and the test pipeline gives "
                f"{channels}. Use the config that it was exported with."
            )
        most = self.input_size or (width, height)
        scale = min(most[0] / width, most[1] / height)
        if scale >= 1:
            return image
        if not self._warned_of_size:
            self._warned_of_size = True
            warn(
                f"{self.path} takes {most[0]}x{most[1]} pixels, so an input of {width}x{height} is "
                "shrunk to fit. To avoid that, export with --dynamic or a larger --size."
            )
        size = [max(round(side * scale), 1) for side in (height, width)]
        return F.interpolate(image[None].float(), size, mode="bilinear")[0]

    def _detections(
        self, rows: Sequence[Tensor], size: Sequence[int], image: Tensor, factor: Sequence[float]
    ) -> InstanceData:
        """Turn the outputs for one image, which was padded to ``(height, width)``, into objects."""
        info, postprocess = self._info, Postprocess.from_config(self.test_cfg)
        if info.get("nms"):
            boxes, scores, labels = (one[rows[2] >= 0] for one in rows)
        else:
            cells, labels = postprocess.candidates(rows[1], level_sizes(info, *size))
            boxes, scores = rows[0][cells], rows[1][cells, labels]
        kept, horizontal = self._labels[labels] >= 0, info["angle_version"] == "horizontal"
        # The torch model never sees the padding that only fills the file's size.
        for centres, side, padded in zip(boxes.T, image.shape[:0:-1], size[::-1], strict=False):
            if (seen := side + -side % info.get("pad_size_divisor", 1)) < padded:
                kept &= centres <= seen
        boxes, scores, labels = boxes[kept], scores[kept], labels[kept]

        heading = torch.tensor(info.get("heading_labels", ()), dtype=torch.long)
        if horizontal:
            boxes = _cut_at_padding(boxes, image.shape[1:], size)
            boxes = boxes / torch.tensor([*factor, *factor, 1])
        else:
            headed = torch.isin(labels, heading) if len(heading) else None
            boxes = final_boxes(boxes, "le90", {"scale_factor": factor}, headed)
        found = postprocess.detections(boxes, scores, labels, with_nms=not info.get("nms"))
        found.labels = self._labels[found.labels]
        if horizontal:
            found.bboxes = bbox_cxcywh_to_xyxy(found.bboxes[:, :4])
        if len(heading):
            found.set_metainfo({"heading_labels": tuple(self._labels[heading].tolist())})
        return found


def _cut_at_padding(boxes: Tensor, image: Sequence[int], padded: Sequence[int]) -> Tensor:
    """End upright boxes at the image's edge, as torch does. The file knows only its input's."""
    for axis, side, full in zip((1, 0), image, padded, strict=True):
        if side < full:
            half = boxes[:, axis + 2] / 2
            low, high = ((boxes[:, axis] + way * half).clamp(max=side) for way in (-1, 1))
            boxes[:, axis], boxes[:, axis + 2] = (low + high) / 2, high - low
    return boxes


def stored_test_cfg(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Give an ONNX file's ``test_cfg`` in MMDetection's form."""
    settings = dict(metadata["test_cfg"])
    nms = {key: settings.pop(key) for key in ("iou_threshold", "class_agnostic") if key in settings}
    return {**settings, "nms": nms}
