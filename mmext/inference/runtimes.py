"""Reading an exported ONNX file, and running it on ONNX Runtime or OpenVINO."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmext.compat.telemetry import import_without_telemetry
from mmext.engine.checkpoint.exported import METADATA_KEY, parse_metadata
from mmext.utils import UserError
from mmext.utils.arguments import Arguments
from mmext.utils.model_files import RUNTIMES

# The newest format of an exported file that can be run.
FORMAT_VERSION = 2
_NEEDED = ("angle_version", "width", "height", "channels", "scale_factor", "pad_colour", "test_cfg")

Session = Callable[[np.ndarray], Sequence[np.ndarray]]


def require_package(name: str) -> Any:
    """Import ``onnx`` or a runtime, or raise :class:`UserError`."""
    try:
        return import_without_telemetry(name)
    except ImportError as error:
        package = name.partition(".")[0]
        extra = "openvino" if package == "openvino" else "onnx"
        raise UserError(
            f"Running an ONNX file needs the package {package}, which cannot be imported "
            f"({error}). Install mmext's extra `{extra}`, or run: pip install {package}"
        ) from error


def read_metadata(filename: str) -> dict[str, Any]:
    """Give what ``mmext export`` wrote into an ONNX file, or raise :class:`UserError`."""
    onnx = require_package("onnx")
    with _reading(filename, "onnx"):
        model = onnx.load_model_from_string(Path(filename).read_bytes())
    text = next((one.value for one in model.metadata_props if one.key == METADATA_KEY), None)
    if text is None:
        raise UserError(
            f"{filename} has no metadata of mmext's, so its inputs and outputs are unknown. Name "
            "a file that `mmext export` wrote."
        )
    if _has_external_data(model):
        raise UserError(
            f"{filename} reads tensors from other files. Name a file as `mmext export` wrote it."
        )
    metadata = parse_metadata(text, filename, FORMAT_VERSION)
    if missing := [key for key in _NEEDED if key not in metadata]:
        raise UserError(f"The metadata of {filename} lacks {missing[0]}. Export the model again.")
    return metadata


def level_sizes(metadata: Mapping[str, Any], height: int, width: int) -> list[int]:
    """Count the boxes on each level of a file, for an input of this size."""
    if not metadata.get("dynamic"):
        return metadata["level_sizes"]
    divisor = metadata["pad_size_divisor"]
    rows, columns = (math.ceil(side / divisor) * divisor for side in (height, width))
    return [
        math.ceil(rows / stride) * math.ceil(columns / stride) * count
        for stride, count in zip(metadata["strides"], metadata["boxes_per_cell"], strict=True)
    ]


def open_session(filename: str, runtime: str) -> Session:
    """Load a file on a CPU, with as many threads as torch has."""
    package = require_package(Arguments().choice("--runtime", runtime, *RUNTIMES))
    start = _openvino if runtime == "openvino" else _onnxruntime
    with _reading(filename, runtime):
        return start(package, Path(filename).read_bytes(), torch.get_num_threads())


def _onnxruntime(onnxruntime: Any, model: bytes, threads: int) -> Session:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads would keep the cores busy while torch's decode the image and suppress boxes.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})


def _openvino(openvino: Any, model: bytes, threads: int) -> Session:
    core = openvino.Core()
    # Left to itself it takes bfloat16 where the CPU has it, which cannot tell pixel 513 from 512.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    compiled = core.compile_model(core.read_model(model), "CPU", settings)
    return lambda images: compiled.create_infer_request().infer(images).to_tuple()


def _has_external_data(message: Any) -> bool:
    if message.DESCRIPTOR.name == "TensorProto":
        return bool(message.external_data)
    parts = (
        part
        for field, value in message.ListFields()
        if field.message_type is not None and field.message_type.name != "ValueInfoProto"
        for part in ([value] if hasattr(value, "ListFields") else value)
    )
    return any(map(_has_external_data, parts))


@contextmanager
def _reading(filename: str, package: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each package has error types of its own.
        reason = " ".join(str(error).split())[-300:]
        raise UserError(
            f"{package} cannot load {filename}: {reason}. If the file is damaged or cut short, "
            f"fetch it again. Otherwise upgrade {package}."
        ) from error
