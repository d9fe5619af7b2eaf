"""Dynamic int8 quantisation of an ONNX graph, with a scale for each token's activations.

ONNX Runtime's own `quantize_dynamic` takes one scale for a whole batch, padding included, so a row's answer
changes with its neighbours. This writes the same integer products from standard operators.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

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
    """Rewrite the linear layers and the embedding tables. Recurrences and convolutions stay in fp32."""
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


def _inputs_of(graph: GraphProto) -> set[str]:
    inner = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return {name for node in graph.node for name in node.input}.union(*map(_inputs_of, inner))


class _Rewriter:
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
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "Gather" and node.input[0] in self._matrices and not attributes.get("axis"):
            return self._lookup(node)
        scaled = attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1
        is_product = node.op_type in ("MatMul", "Gemm") and not scaled and not attributes.get("transA")
        if is_product and node.input[1] in self._matrices:
            return self._product(node, transposed=bool(attributes.get("transB")))
        return [node]

    def _lookup(self, node: NodeProto) -> list[NodeProto]:
        (name, ids), (y,) = node.input, node.output
        table, scales = rows_in_int8(numpy_helper.to_array(self._matrices[name]))
        self.constants |= {f"{name}.table": table, f"{name}.row_scales": scales[:, None]}
        return [
            helper.make_node("Gather", [f"{name}.table", ids], [f"{y}.levels"]),
            helper.make_node("Gather", [f"{name}.row_scales", ids], [f"{y}.scales"]),
            helper.make_node("Cast", [f"{y}.levels"], [f"{y}.floats"], to=TensorProto.FLOAT),
            helper.make_node("Mul", [f"{y}.floats", f"{y}.scales"], [y]),
        ]

    def _product(self, node: NodeProto, *, transposed: bool) -> list[NodeProto]:
        (x, name, *bias), (y,) = filter(None, node.input), node.output
        weight = numpy_helper.to_array(self._matrices[name])
        levels, scales = rows_in_int8(weight if transposed else weight.T, _LARGEST_WEIGHT)
        name += ".transposed" * transposed
        self.constants |= {f"{name}.int8": levels.T, f"{name}.column_scales": scales}
        nodes = [
            *self._quantised_input(x),
            helper.make_node(
                "MatMulInteger", [f"{x}.uint8", f"{name}.int8", "int8.zero_point"], [f"{y}.sums"]
            ),
            helper.make_node("Cast", [f"{y}.sums"], [f"{y}.floats"], to=TensorProto.FLOAT),
            helper.make_node("Mul", [f"{y}.floats", f"{name}.column_scales"], [f"{y}.unscaled"]),
            helper.make_node("Mul", [f"{y}.unscaled", f"{x}.scale"], [f"{y}.product" if bias else y]),
        ]
        return [*nodes, helper.make_node("Add", [f"{y}.product", *bias], [y])] if bias else nodes

    def _quantised_input(self, x: str) -> list[NodeProto]:
        """Return the nodes that make `x.uint8` and `x.scale`. Layers with the same input share them."""
        if x in self._quantised_inputs:
            return []
        self._quantised_inputs.add(x)
        return [
            helper.make_node("Abs", [x], [f"{x}.abs"]),
            helper.make_node("ReduceMax", [f"{x}.abs", "int8.last_axis"], [f"{x}.max"]),
            helper.make_node("Div", [f"{x}.max", "int8.largest"], [f"{x}.step"]),
            helper.make_node("Max", [f"{x}.step", "int8.smallest_scale"], [f"{x}.scale"]),
            helper.make_node("Div", [x, f"{x}.scale"], [f"{x}.in_steps"]),
            helper.make_node(
                "QuantizeLinear", [f"{x}.in_steps", "int8.one", "int8.zero_point"], [f"{x}.uint8"]
            ),
        ]
