"""Writing a network as an ONNX file or a ``torch.export`` program, and running the file."""

import importlib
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

from mmext.compat.torch_versions import torch_before, without_example_inputs, without_stack_traces
from mmext.utils import UserError

METADATA_KEY = "mmext"
# The oldest that torch's exporter writes without converting. GridSample dates from 16.
OPSET = 18
# The first release whose exporter can write S2ANet for any batch size.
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
        raise UserError(f"--out {out} must end in .onnx, or in .pt2 for a program of torch.export.")
    if found.write is _write_onnx and torch_before(ONNX_TORCH):
        raise UserError(
            f"Exporting to ONNX needs torch {ONNX_TORCH} or later, and this is "
            f"{torch.__version__}. Export in an environment with a newer torch, which reads the "
            "same checkpoint, or give --out a .pt2 file."
        )
    for package in found.packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise UserError(
                f"Exporting to ONNX needs the package {package}, which cannot be imported "
                f"({error}). Install mmext's extra `onnx`: pip install {' '.join(found.packages)}"
            ) from error
    return found


def trace(network: nn.Module, shape: Sequence[int]) -> torch.export.ExportedProgram:
    """Record the network for any number of ``[C, H, W]`` images."""
    # torch.export specialises a dimension of size 1 to a constant.
    images = torch.zeros(2, *shape)
    with _as_user_error("torch.export cannot trace the model"), without_stack_traces():
        program = torch.export.export(
            network,
            (images,),
            dynamic_shapes=({0: torch.export.Dim("batch", min=1)},),
            strict=False,
        )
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
    import onnx

    with _as_user_error("torch cannot write the model in ONNX"), without_stack_traces():
        converted = torch.onnx.export(
            program,
            input_names=["images"],
            output_names=["boxes", "scores"],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert converted is not None
    model = converted.model_proto
    graph = model.graph
    _require_standard({f"{node.domain}.{node.op_type}" for node in graph.node if node.domain})
    del model.opset_import[:]
    model.opset_import.add(domain="", version=OPSET)
    # Only the exporter's metadata needs a newer IR version than the opset does, so drop it.
    parts = (graph.node, graph.input, graph.output, graph.value_info, graph.initializer)
    for part in (graph, *(item for items in parts for item in items)):
        part.ClearField("metadata_props")
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata)})
    onnx.checker.check_model(model, full_check=True)
    path.write_bytes(model.SerializeToString())


def _open_onnx(path: Path) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # The arena would keep its peak memory while torch computes the reference.
    options.enable_cpu_mem_arena = False
    # From bytes, so that a file which needs an external data file fails.
    session = onnxruntime.InferenceSession(
        path.read_bytes(), options, providers=["CPUExecutionProvider"]
    )
    return lambda images: [
        torch.from_numpy(output) for output in session.run(None, {"images": images.numpy()})
    ]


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
            "S2ANet's own AlignConv and ORConv2d have a standard form, so train without the "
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
    ".onnx": Format("ONNX Runtime", ("onnx", "onnxruntime", "onnxscript"), _write_onnx, _open_onnx),
    ".pt2": Format("torch.export", (), _write_pt2, _open_pt2),
}
