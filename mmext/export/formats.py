"""Writing a network as an ONNX file or a ``torch.export`` program, and running the file."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from mmext.compat.telemetry import import_without_telemetry
from mmext.compat.torch_versions import torch_before, without_example_inputs, without_stack_traces
from mmext.engine.checkpoint.exported import METADATA_KEY
from mmext.utils import UserError

# The oldest that torch's exporter writes without converting. GridSample dates from 16.
OPSET = 18
# TensorRT 8 reads none after 17.
OPSETS = range(17, 21)
# The first release whose exporter can write grid_sample for any batch size.
ONNX_TORCH = "2.7"

Run = Callable[[Tensor], Sequence[Tensor]]


@dataclass(frozen=True)
class Format:
    """A kind of file.

    Attributes:
        runtime: What runs the file, for messages.
        packages: The optional packages that it needs.
        write: Takes a traced network, the metadata and the path.
        open: Loads the file, and gives a function from images to all of its outputs.
    """

    runtime: str
    packages: tuple[str, ...]
    write: Callable[[torch.export.ExportedProgram, Mapping[str, Any], Path], None]
    open: Callable[[Path], Run]


def format_of(out: Path) -> Format:
    """Give the format that a file's suffix names, if its packages are installed."""
    found = FORMATS.get(out.suffix.lower())
    if found is None:
        raise UserError(
            f"--out {out} must end in .onnx, in .safetensors for the weights and settings, or in "
            ".pt2 for a program of torch.export."
        )
    if found.write is _write_onnx and torch_before(ONNX_TORCH):
        raise UserError(
            f"Exporting to ONNX needs torch {ONNX_TORCH} or later, and this is "
            f"{torch.__version__}. Export in an environment with a newer torch, which reads the "
            "same checkpoint, or give --out a .pt2 file."
        )
    for package in found.packages:
        try:
            import_without_telemetry(package)
        except ImportError as error:
            raise UserError(
                f"Exporting to ONNX needs the package {package}, which cannot be imported "
                f"({error}). Install mmext's extra `onnx`: pip install {' '.join(found.packages)}"
            ) from error
    return found


def trace(
    network: nn.Module, shape: Sequence[int], dynamic: bool = False
) -> torch.export.ExportedProgram:
    """Record the network for any number of ``[C, H, W]`` images; if ``dynamic``, of any size."""
    # torch.export specialises a dimension of size 1 to a constant.
    images = torch.zeros(2, *shape)
    dims: dict[int, Any] = {0: torch.export.Dim("batch", min=1)}
    if dynamic:
        dims = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    with _as_user_error("torch.export cannot trace the model"), without_stack_traces():
        program = torch.export.export(network, (images,), dynamic_shapes=(dims,), strict=False)
    # A block under no_grad or autocast becomes a graph of its own.
    parts = [part for part in program.graph_module.modules() if isinstance(part, fx.GraphModule)]
    nodes = [node for part in parts for node in part.graph.nodes]
    custom_ops = {
        str(node.target)
        for node in nodes
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims", "higher_order")
    }
    _require_standard(custom_ops)
    for node in nodes:
        # Stack traces would put this machine's paths into the file.
        node.meta.pop("stack_trace", None)
        # torch 2.6 records this unused call, and then cannot load the file.
        if node.target is torch.ops.aten.promote_types.default and not node.users:
            node.graph.erase_node(node)
    return program


def _write_onnx(
    program: torch.export.ExportedProgram, metadata: Mapping[str, Any], path: Path
) -> None:
    from . import onnx_graph

    opset = metadata["opset"]
    with _as_user_error("torch cannot write the model in ONNX"), without_stack_traces():
        converted = torch.onnx.export(
            program,
            input_names=["images"],
            output_names=["boxes", "scores"],
            opset_version=max(opset, OPSET),
            dynamo=True,
            verbose=False,
        )
    assert converted is not None
    model = converted.model_proto
    nodes = model.graph.node
    _require_standard({f"{node.domain}.{node.op_type}" for node in nodes if node.domain})
    onnx_graph.tidy(model, opset)
    onnx_graph.save(model, {METADATA_KEY: json.dumps(metadata)}, path)


def open_onnx(file: Path | bytes) -> Callable[..., list[Tensor]]:
    """Load a model in ONNX Runtime, and give a function from its inputs to its outputs."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # The arena would keep its peak memory while torch computes the reference.
    options.enable_cpu_mem_arena = False
    # From bytes, so that a file which needs an external data file fails.
    content = file if isinstance(file, bytes) else file.read_bytes()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {one.name: x.numpy() for one, x in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run


def _write_pt2(
    program: torch.export.ExportedProgram, metadata: Mapping[str, Any], path: Path
) -> None:
    # Through memory, since torch's writer hides the system's reason for a failure.
    file = io.BytesIO()
    with without_example_inputs(program):  # The images can outweigh the weights.
        torch.export.save(program, file, extra_files={METADATA_KEY: json.dumps(metadata)})
    path.write_bytes(file.getbuffer())


def _open_pt2(path: Path) -> Run:
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _require_standard(custom_ops: set[str]) -> None:
    if custom_ops:
        names = ", ".join(sorted(custom_ops))
        raise UserError(
            f"The model needs operators that are not standard: {names}. Only "
            "mmext's AlignConv and ORConv2d have a standard form, so train without the "
            "layers that call these."
        )


@contextmanager
def _as_user_error(what: str) -> Iterator[None]:
    """Turn an exporter's failure into a :class:`UserError`, and silence torch's own warnings."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    except UserError:
        raise
    except Exception as error:  # Tracing runs the model's code, which can fail in any way.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise UserError(
            f"{what} ({type(cause).__name__}: {reason}). A layer that branches on its input's "
            "values, or calls a compiled extension, cannot be exported."
        ) from error
    finally:
        logger.setLevel(level)


FORMATS = {
    ".onnx": Format("ONNX Runtime", ("onnx", "onnxruntime", "onnxscript"), _write_onnx, open_onnx),
    ".pt2": Format("torch.export", (), _write_pt2, _open_pt2),
}
