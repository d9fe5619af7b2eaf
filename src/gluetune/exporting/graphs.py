"""The `onnx` format: a graph that ends in calibrated probabilities and the run's decision."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import ModelProto, numpy_helper, parser
from onnx.external_data_helper import set_external_data

from gluetune.core.deciders import ClassDecider, Decider

OPSET = 18
#: The oldest file format that holds this opset, so that older runtimes load the file.
IR_VERSION = 8
# Protocol buffers end at 2 GiB.
_MOST_BYTES_IN_ONE_FILE = 2_000_000_000
# Shape inference cannot read the small constants from a file beside the graph.
_MOST_BYTES_KEPT_INSIDE = 1024

_ANSWERS = {
    "class": """
        answer (float[rows, labels] logits) => (int64[rows] prediction, float[rows, labels] probabilities) {
            probabilities = Softmax(logits)
            weighted = Add(logits, offsets)
            prediction = ArgMax <axis = 1, keepdims = 0> (weighted)
        }""",
    "multilabel": """
        answer (float[rows, labels] logits)
            => (bool[rows, labels] prediction, float[rows, labels] probabilities) {
            probabilities = Sigmoid(logits)
            thresholds = Neg(offsets)
            prediction = Greater(logits, thresholds)
        }""",
    "number": """
        answer (float[rows, 1] logits) => (float[rows] prediction) {
            last_axis = Constant <value_ints = [1]> ()
            prediction = Squeeze(logits, last_axis)
        }""",
}


def extend(graph: ModelProto, source: str, constants: Mapping[str, ArrayLike]) -> None:
    """Append a graph in ONNX's text syntax, whose outputs replace those of `graph`."""
    tail = parser.parse_graph(source)
    graph.graph.node.extend(tail.node)
    del graph.graph.output[:]
    graph.graph.output.extend(tail.output)
    add_constants(graph, constants)


def add_constants(graph: ModelProto, constants: Mapping[str, ArrayLike]) -> None:
    """Add named arrays to a graph as initialisers."""
    for name, values in constants.items():
        graph.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))


def write_graph(decider: Decider, graph: ModelProto, folder: Path) -> None:
    """Add the `prediction` and `probabilities` outputs to a graph that ends in `logits`, and save it."""
    if isinstance(decider, ClassDecider):
        extend(graph, _ANSWERS[decider.task.kind], {"offsets": decider.offsets})
    else:
        extend(graph, _ANSWERS["number"], {})
    graph.ir_version = IR_VERSION
    if sum(len(tensor.raw_data) for tensor in graph.graph.initializer) > _MOST_BYTES_IN_ONE_FILE:
        # Not `save_as_external_data`, which refuses a name that is taken in the working directory.
        for tensor in graph.graph.initializer:
            if len(tensor.raw_data) > _MOST_BYTES_KEPT_INSIDE:
                set_external_data(tensor, "model.onnx.data")
    onnx.save(graph, folder / "model.onnx")
