"""The published numbers of trained values, heads left out."""

import pytest

from tests.methods.test_parameter_counts import CONFIGS
from tests.support.weightless import weightless

SIX = {"sources": tuple("abcdef")}


def values(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize("model", ["t5-base", "bert-base"])
@pytest.mark.parametrize(("method", "count"), [("spot", 76_800), ("attempt", 231_936), ("mpt", 77_668)])
def test_prompts(model, method, count):
    assert weightless(CONFIGS[model], method, head="none", **SIX).trained_values() == count


def test_pemt():
    source = weightless(CONFIGS["t5-base"], "pemt-source")
    assert source.trained_values() == 5_898_240 + 768 * source.num_virtual_tokens
    model = weightless(CONFIGS["t5-base"], "pemt", **SIX)
    assert model.trained_values() == 2_113_152 + 768 * model.num_virtual_tokens
    assert sum(factors.numel() for factors in model.parts["pemt"].mixtures.buffers()) == 6 * 5_898_240


def test_mixda():
    model = weightless(CONFIGS["roberta-large"], "mixda", head="none", sources=("a",), gate="code")
    part = model.parts["mixda"]
    assert list(part.mixtures) == ["main_7_ffn_out", "main_11_ffn_out"]
    assert {(values(mixture.domains), values(mixture.gate)) for mixture in part.mixtures.values()} == {
        (1_312_000, 4_329_218)
    }
    assert values(part.adapters) == 3_171_840
    assert model.trained_values() == 3_171_840 + 2 * 4_329_218
