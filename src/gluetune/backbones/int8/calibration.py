"""Decide how each layer's inputs are scaled for int8, and which layers stay in fp32.

Both are measured on the pretrained weights, with the fixed text below and never with a user's rows. So they
reveal nothing about a private run's data, and no row's answer depends on another row.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.backbones.int8.invariance import make_batch_invariant
from gluetune.backbones.int8.layer import Channels, Int8Layer
from gluetune.backbones.matmul import kernel_of, plain_linear, replace_matmul
from gluetune.backbones.transformer import Transformer
from gluetune.core.batch import Batch, Tokens, TokenSequence
from gluetune.core.forward import Pass
from gluetune.core.projection import Projection
from gluetune.tasks.task import Example

#: By layer, its channels' centres and scales as `[2, inputs]`. A layer that stays in fp32 is left out.
Calibration = Mapping[str, Tensor]

_TEXTS = (
    ("a slow , clumsy film that never earns its ending",),
    ("What a delight! I loved every minute, and so did the children.",),
    ("how do i move $250 from savings to my other account",),
    ("The council said on Tuesday that repairs to the bridge would cost 4.2 million euros.", "It is cheap."),
    ("Who first measured the speed of light?", "In 1676, Rømer timed the eclipses of Jupiter's moon Io."),
    ("Order #8841 still hasn't arrived... please refund me ASAP :(",),
    ("Cells that lack this protein divide more often, although the cause is not yet known.",),
    ('"Nobody told us," Maria replied. "We would have left much earlier."', "They stayed too long."),
    ("Shares of the company fell 3% after its chief executive resigned.", "The stock dropped."),
    ("Der Zug kommt heute später. Merci pour votre aide. ¿Dónde está? Спасибо. 谢谢。",),
    ("Set an alarm for 6:30 tomorrow, then play some jazz",),
    ("Question: is the statement true or false? Answer: yes",),
)
_MOST_TOKENS = 48
# Most layers of trained encoders err by 2% to 6% of their output, which costs no measurable accuracy.
_MAX_ERROR = 0.1
# No channel counts as smaller than this share of the median one, since other text may use it more.
_LEAST_INPUT, _LEAST_WEIGHT = 1.0, 0.25
_TINY = 1e-12


@torch.no_grad()
def calibrate(backbone: Transformer, longest: int | None) -> Calibration:
    """Run the fixed text through `backbone`, which has no edits yet and reads at most `longest` tokens."""
    layers = _layers(backbone)
    calibration: dict[str, Tensor] = {}
    seen: set[str] = set()

    def measure(name: str, x: Tensor) -> Tensor:
        exact = plain_linear(layers[name], x)
        if name not in seen:
            seen.add(name)
            channels = _channels(x.flatten(0, -2), Projection(layers[name]).weight)
            if _error(Int8Layer(name, layers[name], channels)(x), exact) <= _MAX_ERROR:
                calibration[name] = torch.stack(channels)
        return exact

    for name, layer in layers.items():
        replace_matmul(layer, partial(measure, name))
    skips, backbone.skips_unread_tokens = backbone.skips_unread_tokens, False
    backbone(Pass(_batch(backbone, min(longest or _MOST_TOKENS, _MOST_TOKENS))))
    backbone.skips_unread_tokens = skips
    return calibration


def use_int8(backbone: Transformer, calibration: Calibration) -> None:
    """Make the calibrated layers multiply in int8, and the others in fp32."""
    for name, layer in _layers(backbone).items():
        stored = calibration.get(name)
        replace_matmul(layer, None if stored is None else Int8Layer(name, layer, Channels(*stored)))
    make_batch_invariant(backbone)


def calibration_of(backbone: Transformer) -> Calibration:
    """Return the calibration that `backbone` is using."""
    kernels = map(kernel_of, _layers(backbone).values())
    return {each.name: torch.stack(each.channels) for each in kernels if isinstance(each, Int8Layer)}


def _layers(backbone: Transformer) -> dict[str, nn.Module]:
    """Return the linear layers of the blocks by name. A fused layer is named after its first site."""
    return {
        f"{site.stack}.{site.layer}.{kind}": projection.module
        for kind in ("query", "key", "value", "attention_out", "ffn_in", "ffn_gate", "ffn_out")
        for site, projection in backbone.sites(kind).items()
        if projection.chunk == 0
    }


def _batch(backbone: Transformer, longest: int) -> Batch:
    # BART's head needs each sequence to have exactly one end token, as its last.
    rows = [(" ".join(texts),) for texts in _TEXTS] if backbone.hf_model.config.is_encoder_decoder else _TEXTS
    encoded = [backbone.tokenizer(*texts)["input_ids"] for texts in rows]
    read = () if backbone.top in ("classifier", "mean") else (0,)
    shortened = [ids[:-1][: longest - 1] + ids[-1:] for ids in encoded]
    tokens = Tokens.join([[TokenSequence(ids, read=read)] for ids in shortened])
    examples = [Example(str(index), {}) for index in range(len(encoded))]
    return Batch(
        "", examples, tokens, tokens if backbone.top == "seq2seq" else None, np.arange(len(encoded)), {}
    )


def _channels(rows: Tensor, weight: Tensor) -> Channels:
    """Return scales that share each channel's size equally between the inputs `rows` and the `weight`.

    A few tokens are hundreds of times as large as the rest. So the centre is a median, and each token is
    scaled to its own peak, as it will be when it is rounded.
    """
    centre = rows.median(0).values
    centred = rows - centre
    inputs = _column_sizes(centred / centred.abs().amax(1, keepdim=True).clamp_min(_TINY), _LEAST_INPUT)
    return Channels(centre, (inputs / _column_sizes(weight, _LEAST_WEIGHT)).sqrt())


def _column_sizes(matrix: Tensor, least: float) -> Tensor:
    sizes = matrix.square().mean(0).sqrt()
    return sizes.clamp_min(least * sizes.median() + _TINY)


def _error(rounded: Tensor, exact: Tensor) -> float:
    """Return the mean error of a token's output, relative to how far that output is from the usual one."""
    rounded, exact = rounded.flatten(0, -2), exact.flatten(0, -2)
    distances = (exact - exact.median(0).values).norm(dim=1)
    # Where many tokens have the usual output, as in a padded batch, their distance of zero is no yardstick.
    return float(((rounded - exact).norm(dim=1) / distances.clamp_min(distances.median() + _TINY)).mean())
