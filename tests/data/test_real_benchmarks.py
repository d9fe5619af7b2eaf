"""Checks against the official files, for those who have them in GLUETUNE_DATA."""

import os
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from gluetune.data.benchmarks import open_benchmark
from gluetune.data.sampling import hold_out
from gluetune.tasks.catalog import find

DATA = os.environ.get("GLUETUNE_DATA")

pytestmark = pytest.mark.skipif(not DATA, reason="GLUETUNE_DATA is not set")


@cache
def dataset(name):
    return open_benchmark(find(name), Path(DATA))


def marked_texts(example):
    return [example.fields[field][start:end] for field, start, end in example.spans]


@pytest.mark.parametrize(
    "name",
    "cola sst2 mrpc stsb rte wnli ax cb copa multirc superglue/rte wic wsc axb axg".split(),  # noqa: SIM905
)
def test_splits_have_their_official_sizes(name):
    assert {split: len(dataset(name).split(split)) for split in find(name).sizes} == find(name).sizes
    assert "malformed_rows" not in [notice.code for notice in dataset(name).notices]


@pytest.mark.parametrize(
    ("name", "label", "rate"),
    [
        ("cola", "acceptable", 69.1),
        ("sst2", "positive", 50.9),
        ("mrpc", "equivalent", 68.4),
        ("mnli", "entailment", 35.4),
        ("qnli", "not_entailment", 50.5),
        ("rte", "entailment", 52.7),
        ("wnli", "not_entailment", 56.3),
        ("boolq", "True", 62.2),
        ("cb", "contradiction", 50.0),
        ("copa", "choice1", 55.0),
        ("wic", "True", 50.0),
        ("wsc", "False", 63.5),
    ],
)
def test_majority_rates(name, label, rate):
    split = dataset(name).splits()[0]
    count = sum(example.label == label for example in split.examples)
    assert not split.partial
    assert round(100 * count / len(split), 1) == rate


def test_wsc_spans_cover_their_phrases_in_all_but_two_reported_rows():
    def plain(text):
        return text.lower().strip(".,").split()

    unaligned = [
        (split, example.id)
        for split in ("train", "validation", "test")
        for example in dataset("wsc").split(split).examples
        for span, marked in zip(("span1_text", "span2_text"), marked_texts(example), strict=True)
        if plain(marked) != plain(example.fields[span])
    ]
    assert unaligned == [("test", "80"), ("test", "82")]
    assert [notice.code for notice in dataset("wsc").notices] == ["unaligned_spans"]


def test_wic_spans_are_forms_of_the_word_that_often_differ_from_it():
    examples = dataset("wic").split("validation").examples
    assert sum(marked_texts(example) != [example.fields["word"]] * 2 for example in examples) == 327
    assert all(text == text.strip() for example in examples for text in marked_texts(example))


def test_record_answers_are_among_the_entities():
    for example in dataset("record").split("validation").examples:
        assert set(example.label) & set(example.choices)
        assert all(choice in example.fields["passage"] for choice in example.choices)


def test_minimal_pairs_share_a_hypothesis_and_a_label():
    examples = dataset("axg").split("test").examples
    pairs = Counter((example.group, example.fields["hypothesis"], example.label) for example in examples)
    assert list(pairs.values()) == [2] * 178


def test_both_suites_tag_the_diagnostic_pairs_alike():
    glue, superglue = (dataset(name).split("test").examples for name in ("ax", "axb"))
    assert [example.tags for example in glue] == [example.tags for example in superglue]


def test_sst2_hold_out_does_not_leak():
    sst2 = dataset("sst2")
    kept, held = hold_out(sst2.task, sst2.split("train"), 0.1, 0, name="holdout", at_most=100)
    training_text = "\n".join(f" {example.fields['sentence']}" for example in kept.examples)
    assert len(held) == 100
    assert not [example.id for example in held.examples if f" {example.fields['sentence']}" in training_text]
