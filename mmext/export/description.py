"""What is exported of a model, and the metadata that tells a reader of it."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmext import __version__
from mmext.inference.runtimes import level_sizes
from mmext.models.dense_prediction import DensePrediction
from mmext.utils import UserError

from .check import check_dense_prediction, generated_images, reference
from .network import HORIZONTAL, ExportableDetector, convention_of
from .preprocessing import ExportInput
from .protocol import postprocess_of

FORMAT_VERSION = 1
# A file with NMS has other outputs, which a reader of version 1 would misread.
NMS_FORMAT_VERSION = 2


@dataclass(frozen=True)
class Description:
    """A model that is ready to be traced.

    Attributes:
        network: What is traced.
        metadata: That of the file without NMS.
        shape: ``[C, H, W]`` of an image.
        other_shape: If the size is dynamic, the one at which it is traced and checked too.
        notes: What was chosen for the user, and what the file leaves to them.
    """

    network: ExportableDetector
    metadata: dict[str, Any]
    shape: tuple[int, int, int]
    other_shape: tuple[int, int, int] | None
    notes: tuple[str, ...]


def describe(
    model: Any, classes: Sequence[str], images: ExportInput, *, dynamic: bool, opset: int | None
) -> Description:
    """Run a model to learn what its file will hold, or raise :class:`UserError`."""
    network, postprocess = ExportableDetector(model), postprocess_of(model)
    weights = getattr(model, "backbone", model).parameters()
    channels = next(weight for weight in weights if weight.dim() == 4).size(1)
    width, height = images.size
    shape, notes = (channels, height, width), images.notes
    other_shape = None
    if dynamic:
        # At a multiple of any usual stride, since the model may take no other size.
        strides = _prediction(model, (channels, 384, 384)).strides
        # Every level has several rows and columns, and neither side is a multiple of the padding.
        other_shape = (channels, 2 * max(strides) + 69, 3 * max(strides) + 75)
        if not _runs(model, other_shape):
            divisor = math.lcm(model.data_preprocessor.pad_size_divisor, max(strides))
            model.data_preprocessor.pad_size_divisor = divisor
            network = ExportableDetector(model)
            notes += (f"The model does not take every size, so the file pads to {divisor}.",)
    dense = _prediction(model, shape)
    check_dense_prediction(model, generated_images(1, shape), dense)
    if dense.score_factors is not None:
        postprocess = dataclasses.replace(postprocess, score_thr=0)  # See `file_scores`.
    metadata = {
        "format_version": FORMAT_VERSION,
        "mmext_version": __version__,
        "classes": list(classes[: dense.scores.size(2)]),
        "angle_version": convention_of(dense),
        "width": width,
        "height": height,
        "channels": channels,
        "scale_factor": images.scale_factor,
        "pad_colour": network.pad_colour(channels),
        "pad_size_divisor": model.data_preprocessor.pad_size_divisor,
        "level_sizes": list(dense.level_sizes),
        "strides": list(dense.strides),
        "test_cfg": dataclasses.asdict(postprocess),
        "dynamic": dynamic,
        "nms": False,
    }
    if opset is not None:
        metadata["opset"] = opset
    if dense.heading_labels:
        metadata["heading_labels"] = list(dense.heading_labels)
    if images.load_image:
        metadata["load_image"] = json.loads(json.dumps(images.load_image))  # As the file has it.
    if other_shape is not None:
        metadata["boxes_per_cell"] = _boxes_per_cell(model, metadata, other_shape)
    return Description(network, metadata, shape, other_shape, notes)


def with_nms(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Give the metadata of the same file with NMS, or raise :class:`UserError`."""
    if metadata["test_cfg"]["max_per_img"] <= 0:
        raise UserError(
            "With --nms the outputs have a row for each of test_cfg.max_per_img detections, but "
            "the config sets no limit. Pass --cfg-options model.test_cfg.max_per_img=2000."
        )
    convention = HORIZONTAL if metadata["angle_version"] == HORIZONTAL else "le90"
    changes = {"format_version": NMS_FORMAT_VERSION, "nms": True, "angle_version": convention}
    return {**metadata, **changes}


def _boxes_per_cell(model: Any, metadata: Mapping[str, Any], other: Sequence[int]) -> list[int]:
    """Find the counts with which :func:`level_sizes` is right at two sizes."""
    ones = {**metadata, "boxes_per_cell": [1] * len(metadata["strides"])}
    cells = level_sizes(ones, metadata["height"], metadata["width"])
    counts = [size / count for size, count in zip(metadata["level_sizes"], cells, strict=True)]
    expected = level_sizes({**metadata, "boxes_per_cell": counts}, *other[1:])
    if list(_prediction(model, other).level_sizes) != expected or any(n % 1 for n in counts):
        raise UserError(
            f"--dynamic needs levels whose sizes follow from their strides, {metadata['strides']}, "
            "and this model's do not. Export it at one --size."
        )
    return [int(count) for count in counts]


def _prediction(model: Any, shape: Sequence[int]) -> DensePrediction:
    try:
        return reference(model, generated_images(1, shape))
    except RuntimeError as error:
        raise UserError(
            f"The torch model itself fails on an image of {shape[2]}x{shape[1]} ({error}). Give a "
            "--size that it takes, such as a multiple of its largest stride."
        ) from error


def _runs(model: Any, shape: Sequence[int]) -> bool:
    try:
        reference(model, generated_images(1, shape))
    except RuntimeError:  # A neck that doubles a map cannot join it to one of an odd size.
        return False
    return True
