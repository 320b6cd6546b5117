"""Writing an ONNX graph as expressions, for what torch's exporter cannot write."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper


def _operator(kind: str) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: self.graph.op(kind, self, other)


class Value:
    """A tensor in a :class:`Graph`. Python's floats become float32, and its integers int64."""

    def __init__(self, graph: "Graph", name: str) -> None:
        self.graph, self.name = graph, name

    __add__, __sub__, __mul__ = _operator("Add"), _operator("Sub"), _operator("Mul")
    __truediv__ = _operator("Div")  # For integers it truncates.
    __lt__, __gt__ = _operator("Less"), _operator("Greater")
    __and__, __or__ = _operator("And"), _operator("Or")

    def __invert__(self) -> "Value":
        return self.graph.op("Not", self)

    def __neg__(self) -> "Value":
        return self.graph.op("Neg", self)

    def take(self, indices: Any, axis: int = 0) -> "Value":
        """Index one axis."""
        return self.graph.op("Gather", self, indices, axis=axis)

    def part(self, start: Any, end: Any, axis: int = 0) -> "Value":
        """Slice one axis, between two lists or tensors of one integer."""
        return self.graph.op("Slice", self, start, end, [axis])

    def size(self, axis: int) -> "Value":
        """The length of an axis, as a tensor of one integer."""
        return self.graph.op("Shape", self).take([axis])

    def unsqueeze(self, axis: int) -> "Value":
        """Insert an axis of length 1."""
        return self.graph.op("Unsqueeze", self, [axis])

    def sum(self, axis: int) -> "Value":
        """Sum over an axis, and drop it."""
        return self.graph.op("ReduceSum", self, [axis], keepdims=0)

    def to(self, dtype: type) -> "Value":
        """Convert to a type of NumPy's."""
        return self.graph.op("Cast", self, to=_element_type(dtype))


class Graph:
    """Nodes in the order of their making, with generated names that start with ``prefix``."""

    def __init__(self, prefix: str) -> None:
        self._names: Iterator[str] = (f"{prefix}{number}" for number in itertools.count())
        self._nodes: list[NodeProto] = []

    def op(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Add a node, and give its :class:`Value`, or a list if it has several ``outputs``."""
        names = [self._name_of(value) for value in inputs]
        results = [Value(self, next(self._names)) for _ in range(outputs)]
        node = helper.make_node(kind, names, [r.name for r in results], results[0].name)
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        self._nodes.append(node)
        return results if outputs > 1 else results[0]

    def repeat(
        self, step: Callable[[Value], tuple[Value, Value]], state: Value, dtype: type, rank: int
    ) -> Value:
        """Apply ``step`` at least once. It gives whether to go on, and the next state."""
        outer, self._nodes = self._nodes, []
        count, going, before = (next(self._names) for _ in range(3))
        go_on, after = step(Value(self, before))
        shape = [None] * rank
        inputs = [tensor(count, np.int64), tensor(going, bool), tensor(before, dtype, shape)]
        body = self.finish(inputs, [tensor(go_on.name, bool), tensor(after.name, dtype, shape)])
        self._nodes = outer
        return self.op("Loop", 2**31 - 1, True, state, body=body)

    def name(self, value: Value, name: str) -> None:
        """Make a value available under a name, as an output must be."""
        self._nodes.append(helper.make_node("Identity", [value.name], [name], next(self._names)))

    def finish(
        self, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]
    ) -> GraphProto:
        """Give the graph."""
        return helper.make_graph(self._nodes, next(self._names), inputs, outputs)

    def _name_of(self, value: Any) -> str:
        if isinstance(value, Value):
            return value.name
        array = np.array(value)
        array = array.astype({"f": np.float32, "i": np.int64, "b": bool}[array.dtype.kind])
        return self.op("Constant", value=numpy_helper.from_array(array)).name


def tensor(name: str, dtype: type, shape: Sequence[Any] = ()) -> ValueInfoProto:
    """Declare an input or an output."""
    return helper.make_tensor_value_info(name, _element_type(dtype), shape)


def _element_type(dtype: type) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
