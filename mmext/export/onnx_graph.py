"""Rewriting the graph that torch's exporter gives, so that more runtimes read it."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from mmext.utils import UserError

# The start of the names of the nodes that compute coordinates and scores from the layers' outputs.
# They need float32, whatever the layers run in.
DECODING = "decode/"
_LAYERS = ("Conv", "ConvTranspose", "Gemm")


def tidy(model: ModelProto, opset: int) -> None:
    """Bring a model of opset 18 or ``opset`` to ``opset``, and name its parts, in place."""
    graph = model.graph
    del model.opset_import[:]
    model.opset_import.add(domain="", version=opset)
    # Only the exporter's metadata needs a newer IR version than the opset does, so drop it.
    parts = (graph.node, graph.input, graph.output, graph.initializer)
    for part in (graph, *(item for items in parts for item in items)):
        part.ClearField("metadata_props")
    model.ir_version = helper.find_min_ir_version_for(model.opset_import)
    del graph.value_info[:]  # Runtimes infer these, which name their sizes by torch's symbols.
    for values, names in (
        (graph.input, ("batch", "", "height", "width")),
        (graph.output, ("batch", "cells")),
    ):
        for value in values:
            for dim, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
                if not dim.HasField("dim_value"):
                    dim.dim_param = name
    slice_shapes(graph)
    if opset == 17:
        _lower_to_17(graph)
    _drop_unused_constants(graph)
    _name_decoding(graph)


def save(model: ModelProto, properties: Mapping[str, str], path: Path) -> None:
    """Check a model against ONNX's specification, and write it with these properties."""
    helper.set_model_props(model, dict(properties))
    onnx.checker.check_model(model, full_check=True)
    path.write_bytes(model.SerializeToString())


def slice_shapes(graph: GraphProto) -> None:
    """Replace each ``Shape``'s ``start`` and ``end``, which TensorRT 8 lacks, by a ``Slice``."""
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "Shape":
            continue
        ends = _pop(node, "start", 0), _pop(node, "end", None)
        if ends != (0, None):
            part, node.output[0] = node.output[0], f"{node.output[0]}_whole"
            bounds = [
                _add_constant(graph, f"{part}_start", [ends[0]]),
                _add_constant(graph, f"{part}_end", [2**31 - 1 if ends[1] is None else ends[1]]),
            ]
            cut = helper.make_node("Slice", [node.output[0], *bounds], [part], f"{node.name}_part")
            graph.node.insert(index + 1, cut)


def _lower_to_17(graph: GraphProto) -> None:
    """Undo what opset 18 changed. ONNX's converter has no way down for ``Pad`` or ``Resize``."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    for node in graph.node:
        kind = node.op_type
        if kind.startswith("Reduce") and kind != "ReduceSum":
            _pop(node, "noop_with_empty_axes", 0)
            if len(node.input) == 2 and node.input[1] in constants:
                axes = numpy_helper.to_array(constants[node.input.pop()]).tolist()
                node.attribute.append(helper.make_attribute("axes", axes))
        elif kind == "Split":
            _pop(node, "num_outputs", 0)  # Without it the parts are equal.
        elif kind == "Resize":
            for name, default in (("antialias", 0), ("keep_aspect_ratio_policy", b"stretch")):
                if (value := _pop(node, name, default)) != default:
                    node.attribute.append(helper.make_attribute(name, value))
        schema = onnx.defs.get_schema(kind, 17) if onnx.defs.has(kind, 17) else None
        if (
            schema is None
            or len(node.input) > schema.max_input
            or any(attribute.name not in schema.attributes for attribute in node.attribute)
        ):
            raise UserError(f"The model needs a {kind} that opset 17 lacks. Pass --opset 18.")


def _drop_unused_constants(graph: GraphProto) -> None:
    used = {name for node in graph.node for name in node.input}
    used |= {output.name for output in graph.output}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]


def _name_decoding(graph: GraphProto) -> None:
    """Mark the nodes after the last layers, and those that turn predictions into sampling grids."""
    weights = {tensor.name for tensor in graph.initializer}
    wanted = {output.name for output in graph.output}
    wanted |= {node.input[1] for node in graph.node if node.op_type == "GridSample"}
    for node in reversed(graph.node):
        is_layer = node.op_type in _LAYERS or (
            node.op_type == "MatMul" and node.input[1] in weights
        )
        if wanted.intersection(node.output) and not is_layer:
            node.name = DECODING + node.name
            if node.op_type != "Shape":
                wanted.update(node.input)


def _pop(node: NodeProto, name: str, default: object) -> object:
    """Remove an attribute, and give its value."""
    for index, attribute in enumerate(node.attribute):
        if attribute.name == name:
            return helper.get_attribute_value(node.attribute.pop(index))
    return default


def _add_constant(graph: GraphProto, name: str, values: list) -> str:
    graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
    return name
