"""From a torch module that gives features, to an ONNX graph that gives the run's `logits`."""

from collections.abc import Mapping

import onnx
import torch
from onnx import ModelProto
from torch import Tensor, nn

from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.exporting.folding import calibrated_layer
from gluetune.exporting.graphs import OPSET, extend
from gluetune.exporting.quantisation import quantise

_LAST_LAYER = """
    last_layer (float[rows, width] features) => (float[rows, labels] logits) {
        logits = Gemm <transB = 1> (features, last_weight, last_bias)
    }"""


@torch.no_grad()
def traced(features: nn.Module, sample: Mapping[str, Tensor], kind: str) -> ModelProto:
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
        raise UsageError(
            "cannot_export",
            f"torch cannot trace a {kind} model into an ONNX graph. Try another --format or --model.",
        ) from error
    assert program is not None
    graph = program.model_proto
    _strip(graph.graph)
    return graph


def _strip(graph: onnx.GraphProto) -> None:
    """The tracer's notes hold this machine's paths, and its shapes go stale when weights are quantized."""
    del graph.value_info[:], graph.metadata_props[:]
    for entry in (*graph.node, *graph.input, *graph.initializer):
        del entry.metadata_props[:]
    for inner in (own.g for node in graph.node for own in node.attribute if own.HasField("g")):
        _strip(inner)


def ending_in_logits(graph: ModelProto, model: Model, *, int8: bool) -> ModelProto:
    """The last layer is not quantized: it is small, and its rounding would fall straight on the decision."""
    if int8:
        quantise(graph)
    weight, bias = calibrated_layer(model)
    extend(graph, _LAST_LAYER, {"last_weight": weight.numpy(), "last_bias": bias.numpy()})
    return graph
