"""TF-IDF and its linear layer as an ONNX graph, from the hashes of each row's terms to `logits`."""

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, helper, parser

from gluetune.core.estimator import Standalone
from gluetune.exporting.graphs import IR_VERSION, OPSET, add_constants
from gluetune.exporting.quantisation import rows_in_int8
from gluetune.methods.baselines.tfidf import Tfidf

# A cell is a distinct pair of row and column, so no array is as wide as the vocabulary.
# Sums use ScatterElements, because onnxruntime's threads share the repeated indices of a ScatterND.
_SOURCE = f"""
<ir_version: {IR_VERSION}, opset_import: ["" : {OPSET}, "ai.onnx.ml" : 2]>
tfidf (int64[rows, length] terms) => (float[rows, labels] logits)
<int64 first = {{0}}, int64 step = {{1}}, int64[1] across = {{1}}, int64[1] halves = {{2}},
 float one = {{1}}, float tiny = {{1e-30}}>
{{
    columns = ai.onnx.ml.LabelEncoder(terms)
    row_count = Shape <end = 1> (terms)
    last = Squeeze(row_count)
    row_numbers = Range(first, last, step)
    row_starts = Mul(row_numbers, width)
    row_offsets = Unsqueeze(row_starts, across)
    places = Add(row_offsets, columns)
    cells, unused_firsts, unused_inverse, counts = Unique(places)
    row = Div(cells, width)
    column = Mod(cells, width)

    real_counts = Cast <to = 1> (counts)
    log_counts = Log(real_counts)
    frequency = Add(one, log_counts)
    rarity = Gather(idf, column)
    values = Mul(frequency, rarity)

    first_half = Mul(row, halves)
    small_kind = Gather(kinds, column)
    kind = Cast <to = 7> (small_kind)
    half = Add(first_half, kind)
    half_count = Mul(row_count, halves)
    floor = Expand(tiny, half_count)
    squares = Mul(values, values)
    sums = ScatterElements <reduction = "add"> (floor, half, squares)
    norms = Sqrt(sums)
    norm = Gather(norms, half)
    normalised = Div(values, norm)

    stored_weights = Gather(weight, column)
    weights = Cast <to = 1> (stored_weights)
    amounts = Unsqueeze(normalised, across)
    shares = Mul(weights, amounts)
    shares_shape = Shape(shares)
    upright_row = Unsqueeze(row, across)
    targets = Expand(upright_row, shares_shape)
    label_count = Shape(bias)
    logits_shape = Concat <axis = 0> (row_count, label_count)
    zeros = ConstantOfShape(logits_shape)
    totals = ScatterElements <reduction = "add"> (zeros, targets, shares)
    scaled = Mul(totals, scale)
    logits = Add(scaled, bias)
}}
"""


def tfidf_graph(model: Standalone, *, int8: bool) -> ModelProto:
    """Return a graph from `terms`, each row's term hashes padded with -1, to the run's `logits`."""
    assert isinstance(model, Tfidf)
    terms = model.terms
    weight, bias = model.layer.calibrated(model.decider)
    # The products stay in fp32, so nothing can overflow and the weights have all eight bits.
    stored, scale = rows_in_int8(weight) if int8 else (weight, np.ones_like(bias))
    graph = parser.parse_model(_SOURCE)
    # Padding and unknown terms go to one more column, which weighs nothing.
    lookup = {"keys_int64s": terms.tolist(), "values_int64s": range(len(terms)), "default_int64": len(terms)}
    graph.graph.node[0].attribute.extend(helper.make_attribute(*item) for item in lookup.items())
    constants: dict[str, ArrayLike] = {
        "width": np.int64(len(terms) + 1),
        "idf": np.pad(model.idf, (0, 1)),
        "kinds": np.pad(terms % 2, (0, 1)).astype(np.int8),
        "weight": np.pad(stored.T, ((0, 1), (0, 0))),
        "scale": scale,
        "bias": bias,
    }
    add_constants(graph, constants)
    return graph
