"""``mmext export``."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from mmext import __version__
from mmext.datasets.io.image_files import writing_to
from mmext.engine.checkpoint.trained_model import load_model
from mmext.engine.config import load_config, scope_of
from mmext.engine.config_checks import require_settings
from mmext.models.heads.postprocess import Postprocess
from mmext.registry import MODELS
from mmext.utils import UserError, atomic_write
from mmext.utils.files import PathLike, make_writable_folder
from mmext.utils.progress import step_progress
from mmext.utils.text import printable

from .check import BATCH_SIZES, TOLERANCE, check_export
from .detectors import ONLY, exportable_class
from .formats import Run, format_of, trace
from .network import ExportableDetector
from .preprocessing import checked_size, export_input

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ExportResult:
    """A file that has passed its check.

    Attributes:
        path: The file.
        metadata: What it holds under the key ``mmext``, as JSON.
        runtime: What ran it in the check.
        box_error: How far a corner was from the torch model's at most, as a share of the size of
            its box or its anchor.
        score_error: The same for a score, as a share of that score.
        notes: What was chosen for the user, and what the file leaves to them.
    """

    path: Path
    metadata: dict[str, Any]
    runtime: str
    box_error: float
    score_error: float
    notes: tuple[str, ...]

    def __str__(self) -> str:
        info = self.metadata
        cells = sum(info["level_sizes"])
        lines = [
            f"Wrote {self.path} ({self.path.stat().st_size / 1e6:.1f} MB)",
            f"  images  [batch, {info['channels']}, {info['height']}, {info['width']}]  "
            "float32, BGR, 0 to 255",
            f"  boxes   [batch, {cells}, 5]  cx, cy, w, h, angle ({info['angle_version']})",
            f"  scores  [batch, {cells}, {len(info['classes'])}]  {', '.join(info['classes'])}",
            f"Checked in {self.runtime} against the model, at batches of "
            f"{' and '.join(map(str, BATCH_SIZES))}: boxes are within {self.box_error:.1e} and "
            f"scores within {self.score_error:.1e} (relative; {TOLERANCE:.0e} is allowed).",
        ]
        return "\n".join(map(printable, [*lines, *self.notes]))


def export(
    config: PathLike,
    checkpoint: PathLike,
    out: PathLike = "model.onnx",
    *,
    size: int | Sequence[int] | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> ExportResult:
    """Write an OBBNet or S2ANet in standard operators, from pixels to boxes, for any batch size.

    The file is run and compared with the model first. If they differ, this raises
    :class:`UserError` and leaves ``out`` as it was.

    Args:
        config: The config file.
        checkpoint: A file, a work folder, or any address that MMEngine has a loader for.
        out: An ``.onnx`` file, or a ``.pt2`` file for ``torch.export.load``.
        size: ``(width, height)`` of the input, or a square's side. The default is what the test
            pipeline gives.
        cfg_options: Values by dotted key, which override the config's.
        progress: Show each step on standard error.

    Returns:
        The file's path and metadata, and its greatest differences from the model. The file takes
        float32 BGR ``[B, C, H, W]`` images from 0 to 255, and gives ``[B, N, 5]`` boxes and
        ``[B, N, classes]`` scores, before the score threshold and NMS.

    Example:
        >>> result = export("my_config.py", "model.pth", "model.onnx", size=1024)  # doctest: +SKIP
        >>> classes = result.metadata["classes"]  # doctest: +SKIP
    """
    path = Path(out).expanduser()
    file_format = format_of(path)
    sides = None if size is None else checked_size(size)
    cfg = load_config(config, cfg_options=cfg_options)
    require_settings(cfg, "exporting", "model", "test_dataloader")
    _check_out_path(path, config, checkpoint)
    exportable = _exportable_class(cfg)
    model, classes = load_model(cfg, checkpoint, torch.device("cpu"))
    images = export_input(cfg, sides)
    make_writable_folder(path.parent, "the output folder", "--out")

    network = exportable(model)
    channels = next(p for p in model.backbone.parameters() if p.dim() == 4).size(1)
    width, height = images.size
    shape = (channels, height, width)
    head, convention = exportable.output_head(model)
    metadata = {
        "format_version": FORMAT_VERSION,
        "mmext_version": __version__,
        "classes": list(classes[: head.num_classes]),
        "angle_version": convention,
        "width": width,
        "height": height,
        "channels": channels,
        "scale_factor": images.scale_factor,
        "pad_colour": network.pad_colour(channels),
        "level_sizes": _level_sizes(model, shape),
        "test_cfg": dataclasses.asdict(Postprocess.from_config(head.test_cfg)),
    }
    if heading_labels := getattr(head, "heading_labels", ()):
        metadata["heading_labels"] = list(heading_labels)
    if images.load_image:
        metadata["load_image"] = json.loads(json.dumps(images.load_image))  # As the file has it.

    def with_anchors() -> Run:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
            file = Path(folder, path.name)
            file_format.write(trace(exportable(model, with_anchors=True), shape), metadata, file)
            return file_format.open(file)

    with (
        writing_to(path.parent),
        atomic_write(path) as partial,
        step_progress(3, shown=progress) as announce,
    ):
        announce(f"Tracing the model at {width} x {height}")
        program = trace(network, shape)
        announce(f"Writing {path.name}")
        file_format.write(program, metadata, partial)
        announce(f"Checking the file in {file_format.runtime}")
        errors = check_export(model, shape, file_format.open(partial), with_anchors)
    return ExportResult(path, metadata, file_format.runtime, *errors, images.notes)


def _check_out_path(out: Path, *inputs: PathLike) -> None:
    if out.is_dir():
        raise UserError(f"--out {out} is a folder. Name a file.")
    for given in inputs:
        source = os.path.expanduser(given)
        if out.exists() and os.path.exists(source) and out.samefile(source):
            raise UserError(f"--out {out} is the input {given}. Name another file.")


def _exportable_class(cfg: Config) -> type[ExportableDetector]:
    kind = cfg.model.get("type")
    # By name first: building another package's detector needs that package.
    name = getattr(kind, "__name__", str(kind))
    if name.endswith("RefineSingleStageDetector"):
        raise UserError(
            f"{ONLY}, and {cfg.filename} has MMRotate's {name}. If that is an S2ANet, "
            "its checkpoint fits mmext's configs, such as s2anet/s2anet_r50_dota.py."
        )
    with scope_of(cfg):
        found = MODELS.get(kind) if isinstance(kind, str) else kind
    return exportable_class(found, f"{name} in {cfg.filename}")


@torch.no_grad()
def _level_sizes(model: Any, shape: Sequence[int]) -> list[int]:
    inputs = model.data_preprocessor({"inputs": [torch.zeros(*shape)]})["inputs"]
    return [level.shape[2:].numel() for level in model.extract_feat(inputs)]
