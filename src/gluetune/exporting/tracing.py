"""Tracing a torch module into an ONNX graph, and ending that graph in the run's last layer."""

from collections.abc import Mapping

import onnx
import torch
from onnx import ModelProto
from torch import Tensor, nn

from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.exporting.graphs import OPSET, extend
from gluetune.exporting.merging import calibrated_layer
from gluetune.exporting.quantisation import quantise, subgraphs

_LAST_LAYER = """
    last_layer (float[rows, width] features) => (float[rows, labels] logits) {
        logits = Gemm <transB = 1> (features, last_weight, last_bias)
    }"""


@torch.no_grad()
def traced(features: nn.Module, sample: Mapping[str, Tensor], architecture: str) -> ModelProto:
    """Trace a module into an ONNX graph that takes any batch size and length, and outputs `features`.

    Args:
        features: Maps the inputs to what the run's last layer reads, `[rows, width]`.
        sample: Example inputs by name, each `[rows, length]`.
        architecture: The model's type, for the error message.
    """
    try:
        program = torch.onnx.export(
            features.eval().requires_grad_(False),
            tuple(sample.values()),
            input_names=list(sample),
            output_names=["features"],
            dynamic_shapes=[{0: "rows", 1: "length"}] * len(sample),
            opset_version=OPSET,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        message = f"torch cannot trace a {architecture} model into ONNX. Try another --format or --model."
        raise UsageError("cannot_export", message) from error
    assert program is not None
    graph = program.model_proto
    _strip(graph.graph)
    return graph


def _strip(graph: onnx.GraphProto) -> None:
    """Remove the tracer's metadata, which holds local paths, and shapes that quantising would outdate."""
    del graph.value_info[:], graph.metadata_props[:]
    for item in (*graph.node, *graph.input, *graph.initializer):
        del item.metadata_props[:]
    for inner in subgraphs(graph):
        _strip(inner)


def ending_in_logits(graph: ModelProto, model: Model, *, int8: bool) -> ModelProto:
    """Append the run's calibrated last layer to a traced graph, after quantising that graph if `int8`.

    The last layer stays in fp32: it is small, and its rounding errors would fall straight on the decision.
    """
    if int8:
        quantise(graph)
    weight, bias = calibrated_layer(model)
    extend(graph, _LAST_LAYER, {"last_weight": weight.numpy(), "last_bias": bias.numpy()})
    return graph
