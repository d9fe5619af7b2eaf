"""Small tables of each kind, and an export's predictions as its card's reader would get them."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import BAD, GOOD

_WORDS = (*GOOD, *BAD, "film", "meal", "trip", "book")
_LABELS = {
    "class": lambda row: ("one", "two", "three")[row % 3],
    "multilabel": lambda row: [["one"], ["two", "three"], ["one", "three"]][row % 3],
    "number": lambda row: 10 + row / 4,
}
#: Outer spaces, a special token's spelling, unknown words, and more tokens than any run here reads.
TEXTS = ["good film", "  very bad trip ", "a </s> <pad> book", "Zürich 東京!", "dull meal " * 30, "fine"]
PAIRS = [(text, _WORDS[row]) for row, text in enumerate(TEXTS)]


def table(kind, *, paired=False):
    draws = np.random.default_rng(0)
    fields = ("text", "text_pair") if paired else ("text",)
    return [
        {field: " ".join(draws.choice(_WORDS, 2 + row % 4)) for field in fields}
        | {"label": _LABELS[kind](row)}
        for row in range(30)
    ]


def unsettle(run, *, offsets=True):
    """Move what a few steps leave near its start, so that an export that forgot any of it would differ."""
    file = run.path / "weights.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    draws = torch.Generator().manual_seed(0)
    for name, tensor in weights.items():
        if name.endswith("answer.temperature"):
            tensor.fill_(0.5)
        elif name.endswith(("answer.offsets", "answer.shift")):
            tensor.normal_(std=0.5 * offsets, generator=draws)
        elif tensor.is_floating_point() and not name.endswith("idf"):
            tensor += 0.1 * torch.randn(tensor.shape, generator=draws)
    save_file(weights, file)
    return run.path


def card_example(folder):
    (source,) = re.findall(r"^```python\n(.*?)^```", (folder / "README.md").read_text("utf-8"), re.S | re.M)
    return source


def card_predict(folder, monkeypatch, function="predict"):
    monkeypatch.chdir(folder)
    namespace = {"__name__": "example"}
    exec(card_example(folder), namespace)
    return namespace[function]


def assert_same(answers, predictions, *, probabilities=True):
    for answer, expected in zip(answers, predictions, strict=True):
        if isinstance(expected.prediction, float):
            assert answer["prediction"] == pytest.approx(expected.prediction, abs=1e-4)
            continue
        label = answer["prediction"]
        assert (tuple(label) if isinstance(label, list) else label) == expected.prediction
        if probabilities:
            assert answer["probabilities"] == pytest.approx(expected.probabilities, abs=1e-4)
