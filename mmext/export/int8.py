"""Turning an ONNX file's hidden layers to 8-bit integers, with ONNX Runtime's tools."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mmext.inference.runtimes import require_package
from mmext.utils import UserError

from .int8_data import Int8Data

# With these between them in integers too, a convolution hands its bytes straight to the next.
_BETWEEN = ("Relu", "LeakyRelu", "Sigmoid", "Add", "Mul", "Concat", "MaxPool", "Resize")


def to_int8(
    path: Path, data: Int8Data, metadata: Mapping[str, Any], announce: Callable[[str], None]
) -> tuple[str, ...]:
    """Quantise a float32 file in three steps, and say what that has cost."""
    announce(f"Scoring the file on {len(data.indices)} validation images")
    before = data.accuracy(path)
    announce(f"Calibrating INT8 on {len(data.paths)} training images")
    quantized, layers = quantize(path, data.batches(metadata))
    announce("Scoring it in INT8")
    after = data.accuracy(path)
    changes = f"AP50 {before.ap50:.3f} -> {after.ap50:.3f}"
    if before.angle_error is not None and after.angle_error is not None:
        changes += f", mean angle error {before.angle_error:.1f} -> {after.angle_error:.1f} degrees"
    return (
        f"After that check, {quantized} of {layers} convolutions were turned to INT8, calibrated "
        f"on {len(data.paths)} training images.",
        f"From float32 to INT8, on {len(data.indices)} validation images: {changes}.",
    )


def quantize(path: Path, batches: Iterable[np.ndarray]) -> tuple[int, int]:
    """Rewrite a file in ONNX's standard QDQ form.

    Args:
        path: A float32 file without NMS.
        batches: ``[B, C, H, W]`` inputs, which set each tensor's range.

    Returns:
        The number of convolutions that are now in integers, and the number of all.
    """
    from .onnx_graph import slice_shapes  # It needs onnx.

    onnx, tools = require_package("onnx"), require_package("onnxruntime.quantization")
    model = onnx.load_model_from_string(path.read_bytes())
    feeds = ({"images": batch} for batch in batches)

    class Reader(tools.CalibrationDataReader):  # type: ignore[name-defined]
        def get_next(self) -> Any:
            return next(feeds, None)

    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        # This turns computed weights, such as ORConv2d's rotations, into constants.
        tools.quant_pre_process(path, source, skip_symbolic_shape=True)
        graph = onnx.load_model_from_string(source.read_bytes()).graph
        if not (nodes := hidden_nodes(graph)):
            raise UserError("The model has no hidden convolution to quantise. Leave out --int8.")
        tools.quantize_static(
            source,
            target,
            Reader(),
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            activation_type=tools.QuantType.QUInt8,
            weight_type=tools.QuantType.QInt8,
            per_channel=True,
            # Without VNNI, x86 adds pairs of products in 16 bits, which weights of 8 bits overflow.
            reduce_range=True,
        )
        quantized = onnx.load_model_from_string(target.read_bytes())
    # The tools declare their own domains, though no node is of one, and add notes and shapes.
    for field in ("opset_import", "metadata_props"):
        quantized.ClearField(field)
        getattr(quantized, field).extend(getattr(model, field))
    quantized.graph.ClearField("value_info")
    slice_shapes(quantized.graph)  # ONNX Runtime writes a `start` into each.
    onnx.checker.check_model(quantized, full_check=True)
    path.write_bytes(quantized.SerializeToString())
    counts = (sum(one.op_type == "Conv" for one in part) for part in (nodes, graph.node))
    return next(counts), next(counts)


def hidden_nodes(graph: Any) -> list[Any]:
    """Find the nodes that can bear rounding.

    The layers that predict scores, boxes and offsets stay in float, with all that decodes them:
    256 steps over a box code's whole range would give neighbouring objects the same angle.
    """
    decoded = {output.name for output in graph.output}
    decoded |= {node.input[1] for node in graph.node if node.op_type == "GridSample"}
    for node in reversed(graph.node):
        if node.op_type not in ("Conv", "Shape") and decoded.intersection(node.output):
            decoded.update(node.input)
    weights = {tensor.name for tensor in graph.initializer}
    nodes, rounded = [], set[str]()
    for node in graph.node:
        maps = node.input[:1] if node.op_type == "Resize" else node.input
        between = node.op_type in _BETWEEN and rounded.issuperset(maps)
        layer = node.op_type == "Conv" and node.input[1] in weights
        if (layer or between) and decoded.isdisjoint(node.output):
            nodes.append(node)
            rounded.update(node.output)
    return nodes
