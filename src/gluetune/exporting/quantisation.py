"""Dynamic int8 quantisation of an ONNX graph, with a scale for each token's activations.

ONNX Runtime's own `quantize_dynamic` takes one scale for a whole batch, padding included, so a row's answer
changes with its neighbours. This writes the same integer products from standard operators.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.helper import make_node

from gluetune.exporting.graphs import add_constants

LARGEST_INT8 = 127
# The weights of a product have seven bits, because sums of eight-bit products overflow on CPUs without VNNI.
_LARGEST_WEIGHT = 63
_SMALLEST_SCALE = 1e-20


def rows_in_int8(
    matrix: NDArray[Any], largest: int = LARGEST_INT8
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Return the matrix as integers within ±`largest`, and the scale of each of its rows."""
    scales = (abs(matrix).max(axis=1) / largest).clip(min=_SMALLEST_SCALE).astype(np.float32)
    return (matrix / scales[:, None]).round().astype(np.int8), scales


def quantise(model: ModelProto) -> None:
    """Rewrite a graph's linear layers and embeddings in int8. Recurrences and convolutions stay fp32."""
    graph = model.graph
    rewriter = _Rewriter(graph)
    nodes = [new for node in graph.node for new in rewriter.rewritten(node)]
    graph.ClearField("node")
    graph.node.extend(nodes)
    add_constants(model, rewriter.constants)
    used = _inputs_of(graph)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]


def subgraphs(graph: GraphProto) -> list[GraphProto]:
    """Return the graphs that are nested in this one's nodes, such as the body of a loop."""
    return [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]


def _inputs_of(graph: GraphProto) -> set[str]:
    return {name for node in graph.node for name in node.input}.union(*map(_inputs_of, subgraphs(graph)))


class _Rewriter:
    """Replaces fp32 nodes with int8 ones, and collects in `constants` the initialisers that those need."""

    def __init__(self, graph: GraphProto) -> None:
        self._matrices = {
            tensor.name: tensor
            for tensor in graph.initializer
            if len(tensor.dims) == 2 and tensor.data_type == TensorProto.FLOAT
        }
        self._quantised_inputs: set[str] = set()
        self.constants: dict[str, ArrayLike] = {
            "int8.last_axis": np.array([-1], np.int64),
            "int8.largest": np.float32(LARGEST_INT8),
            "int8.smallest_scale": np.float32(_SMALLEST_SCALE),
            "int8.one": np.float32(1),
            "int8.zero_point": np.uint8(128),
        }

    def rewritten(self, node: NodeProto) -> list[NodeProto]:
        """Return the nodes that replace `node`, or `[node]` if it reads no weight matrix."""
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "Gather" and node.input[0] in self._matrices and not attributes.get("axis"):
            return self._lookup(node)
        scaled = attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1
        is_product = node.op_type in ("MatMul", "Gemm") and not scaled and not attributes.get("transA")
        if is_product and node.input[1] in self._matrices:
            return self._product(node, transposed=bool(attributes.get("transB")))
        return [node]

    def _lookup(self, node: NodeProto) -> list[NodeProto]:
        """Return the nodes that look up rows in an int8 embedding table, and scale them back."""
        (name, ids), (y,) = node.input, node.output
        table, scales = rows_in_int8(numpy_helper.to_array(self._matrices[name]))
        self.constants |= {f"{name}.table": table, f"{name}.row_scales": scales[:, None]}
        return [
            make_node("Gather", [f"{name}.table", ids], [f"{y}.levels"]),
            make_node("Gather", [f"{name}.row_scales", ids], [f"{y}.scales"]),
            make_node("Cast", [f"{y}.levels"], [f"{y}.floats"], to=TensorProto.FLOAT),
            make_node("Mul", [f"{y}.floats", f"{y}.scales"], [y]),
        ]

    def _product(self, node: NodeProto, *, transposed: bool) -> list[NodeProto]:
        """Return the nodes that compute a linear layer as an integer matmul, and scale it back."""
        (x, name, *bias), (y,) = filter(None, node.input), node.output
        weight = numpy_helper.to_array(self._matrices[name])
        levels, scales = rows_in_int8(weight if transposed else weight.T, _LARGEST_WEIGHT)
        name += ".transposed" if transposed else ""
        self.constants |= {f"{name}.int8": levels.T, f"{name}.column_scales": scales}
        nodes = [
            *self._quantised_input(x),
            make_node("MatMulInteger", [f"{x}.uint8", f"{name}.int8", "int8.zero_point"], [f"{y}.sums"]),
            make_node("Cast", [f"{y}.sums"], [f"{y}.floats"], to=TensorProto.FLOAT),
            make_node("Mul", [f"{y}.floats", f"{name}.column_scales"], [f"{y}.unscaled"]),
            make_node("Mul", [f"{y}.unscaled", f"{x}.scale"], [f"{y}.product" if bias else y]),
        ]
        return [*nodes, make_node("Add", [f"{y}.product", *bias], [y])] if bias else nodes

    def _quantised_input(self, x: str) -> list[NodeProto]:
        """Return the nodes that make `x.uint8` and `x.scale`. Layers with the same input share them."""
        if x in self._quantised_inputs:
            return []
        self._quantised_inputs.add(x)
        return [
            make_node("Abs", [x], [f"{x}.abs"]),
            make_node("ReduceMax", [f"{x}.abs", "int8.last_axis"], [f"{x}.max"]),
            make_node("Div", [f"{x}.max", "int8.largest"], [f"{x}.step"]),
            make_node("Max", [f"{x}.step", "int8.smallest_scale"], [f"{x}.scale"]),
            make_node("Div", [x, f"{x}.scale"], [f"{x}.in_steps"]),
            make_node("QuantizeLinear", [f"{x}.in_steps", "int8.one", "int8.zero_point"], [f"{x}.uint8"]),
        ]
