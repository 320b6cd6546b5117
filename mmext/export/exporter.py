"""``mmext export``."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mmext.datasets.io.image_files import writing_to
from mmext.engine.config import scope_of
from mmext.engine.config_checks import require_settings
from mmext.inference.model_source import open_model
from mmext.inference.thresholds import ScoreThr, read_thresholds
from mmext.utils import UserError, atomic_write
from mmext.utils.arguments import Arguments
from mmext.utils.files import PathLike, make_writable_folder
from mmext.utils.model_files import is_onnx, is_safetensors
from mmext.utils.progress import step_progress
from mmext.utils.text import printable

from .check import BATCH_SIZES, TOLERANCE, check_export
from .description import describe, with_nms
from .formats import OPSET, OPSETS, Run, format_of, trace
from .int8 import to_int8
from .int8_data import Int8Data
from .preprocessing import checked_size, export_input
from .protocol import two_stage_error
from .settings import carried_settings
from .weights import write_weights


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
        wrote = f"Wrote {self.path} ({self.path.stat().st_size / 1e6:.1f} MB)"
        if is_safetensors(self.path):
            content = f"  the weights and settings, for {', '.join(info['classes'])}"
            return "\n".join(map(printable, [wrote, content, *self.notes]))
        size, cells = f"{info['height']}, {info['width']}", str(sum(info["level_sizes"]))
        if info["dynamic"]:
            size, cells = "height, width", "cells"
        classes = ", ".join(info["classes"])
        scores = [f"  scores  [batch, {cells}, {len(info['classes'])}]  {classes}"]
        if info["nms"]:
            cells = info["test_cfg"]["max_per_img"]
            scores = [
                f"  scores  [batch, {cells}]  the best first, then 0",
                f"  labels  [batch, {cells}]  {classes}; -1 after the last detection",
            ]
        lines = [
            wrote,
            f"  images  [batch, {info['channels']}, {size}]  float32, BGR, 0 to 255",
            f"  boxes   [batch, {cells}, 5]  cx, cy, w, h, angle ({info['angle_version']})",
            *scores,
            f"Checked in {self.runtime} against the model, at batches of "
            f"{' and '.join(map(str, BATCH_SIZES))}: boxes are within {self.box_error:.1e} and "
            f"scores within {self.score_error:.1e} (relative; {TOLERANCE:.0e} is allowed).",
        ]
        return "\n".join(map(printable, [*lines, *self.notes]))


def export(
    config: PathLike,
    checkpoint: PathLike | None = None,
    out: PathLike = "model.onnx",
    *,
    size: int | Sequence[int] | None = None,
    dynamic: bool = False,
    nms: bool = False,
    opset: int | None = None,
    int8: bool = False,
    score_thr: ScoreThr | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> ExportResult:
    """Write a one-stage detector in standard operators, from pixels to boxes, for any batch size.

    The file is run and compared with the model first. If they differ, this raises
    :class:`UserError` and leaves ``out`` as it was.

    Args:
        config: The config file. Or a model by itself, as :class:`Detector` takes it.
        checkpoint: After a config: a file, a work folder, or any address that MMEngine has a
            loader for.
        out: An ``.onnx`` file, or a ``.pt2`` file for ``torch.export.load``. A ``.safetensors``
            file instead gets the weights and settings of any detector, for mmext to load.
        size: ``(width, height)`` of the input, or a square's side. The default is what the test
            pipeline gives.
        dynamic: Let an ONNX file take images of any height and width.
        nms: Put the score threshold, ``nms_pre`` and rotated NMS into an ONNX file.
        opset: An ONNX file's opset, from 17 to 20. The default is 18.
        int8: Then quantise an ONNX file's hidden layers on training images. The result's ``notes``
            have the AP before and after.
        score_thr: Thresholds to store as the default of :class:`Detector`, in any of its forms.
        cfg_options: Values by dotted key, which override the config's.
        progress: Show each step on standard error.

    Returns:
        The file's path and metadata, and its greatest differences from the model. The file takes
        float32 BGR ``[B, C, H, W]`` images from 0 to 255, and gives ``[B, N, 5]`` boxes and
        ``[B, N, classes]`` scores, before the score threshold and NMS. With ``nms`` it gives
        ``[B, K, 5]`` boxes and ``[B, K]`` scores and labels, which are -1 after the last detection.

    Example:
        >>> result = export("my_config.py", "model.pth", "model.onnx", size=1024)  # doctest: +SKIP
        >>> classes = result.metadata["classes"]  # doctest: +SKIP
    """
    path = Path(out).expanduser()
    file_format = None if is_safetensors(path) else format_of(path)
    opset = _checked_opset(path, dynamic, nms, opset)
    if int8 and not is_onnx(path):
        raise UserError(f"--int8 needs an .onnx file, and --out is {path}.")
    if size is not None and file_format is None:
        raise UserError(f"{path} will take images of any size. Leave out --size.")
    sides = None if size is None else checked_size(size)
    loaders = ["test_dataloader", *(["train_dataloader", "val_dataloader"] if int8 else [])]
    source = open_model(config, checkpoint, cfg_options=cfg_options, loaders=loaders)
    if is_onnx(source.file):
        raise UserError(f"{source.file} is an ONNX file. Export the checkpoint that it came from.")
    cfg = source.cfg
    score_thr = source.stored_score_thr if score_thr is None else score_thr
    thresholds = None if score_thr is None else read_thresholds(score_thr)
    require_settings(cfg, "exporting", "model", "test_dataloader")
    _check_out_path(path, config, source.file)
    if file_format is None:
        metadata, notes = write_weights(source, path, thresholds)
        return ExportResult(path, metadata, "torch", 0.0, 0.0, notes)
    if cfg.model.get("roi_head"):  # Before building, which may need another package.
        raise two_stage_error(f"the model of {cfg.filename}")
    model, classes = source.load(torch.device("cpu"))
    entries, notes = carried_settings(cfg, classes, thresholds)
    data = Int8Data(cfg) if int8 else None
    images = export_input(cfg, sides)
    with scope_of(cfg):
        described = describe(model, classes, images, dynamic=dynamic, opset=opset)
    metadata, shape = described.metadata | entries, described.shape
    final = with_nms(metadata) if nms else metadata
    make_writable_folder(path.parent, "the output folder", "--out")

    def traced(with_anchors: bool = False) -> torch.export.ExportedProgram:
        described.network.with_anchors = with_anchors
        return trace(described.network, described.other_shape or shape, dynamic)

    def with_anchors() -> Run:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
            file = Path(folder, path.name)
            file_format.write(traced(with_anchors=True), metadata, file)
            return file_format.open(file)

    with (
        writing_to(path.parent),
        atomic_write(path) as partial,
        step_progress(3 + nms + 3 * int8, shown=progress) as announce,
    ):
        announce(f"Tracing the model at {'any size' if dynamic else f'{shape[2]} x {shape[1]}'}")
        program = traced()
        announce(f"Writing {path.name}")
        file_format.write(program, metadata, partial)
        announce(f"Checking the file in {file_format.runtime}")
        errors = check_export(
            model, shape, file_format.open(partial), with_anchors, described.other_shape
        )
        if data is not None:
            notes += to_int8(partial, data, metadata, announce)
        if nms:
            from .nms import add_nms  # It needs onnx.

            announce("Adding NMS, and checking it")
            add_nms(partial, final, described.other_shape or shape)
    return ExportResult(path, final, file_format.runtime, *errors, described.notes + notes)


def _checked_opset(out: Path, dynamic: bool, nms: bool, opset: int | None) -> int | None:
    """Give an ONNX file's opset, and refuse the options of ONNX for any other file."""
    if is_onnx(out):
        wanted = OPSET if opset is None else opset
        return Arguments().integer("--opset", wanted, OPSETS[0], OPSETS[-1])
    if dynamic or nms or opset is not None:
        raise UserError(f"--dynamic, --nms and --opset need an .onnx file, and --out is {out}.")
    return None


def _check_out_path(out: Path, *inputs: PathLike) -> None:
    if out.is_dir():
        raise UserError(f"--out {out} is a folder. Name a file.")
    for given in inputs:
        source = os.path.expanduser(given)
        if out.exists() and os.path.exists(source) and out.samefile(source):
            raise UserError(f"--out {out} is the input {given}. Name another file.")
