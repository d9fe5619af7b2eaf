import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from gluetune.data import sampling
from gluetune.data.dataset import Split
from gluetune.data.sampling import folds, hold_out, limit, shots
from gluetune.errors import UsageError
from gluetune.tasks.task import Example, Task

CLASSES = Task("toy", "class", ("text",), ("accuracy",), ("{text}",), classes=("a", "b", "c"))
MULTILABEL = replace(CLASSES, kind="multilabel")
NUMBERS = replace(CLASSES, kind="number", classes=())
ENTITIES = replace(CLASSES, kind="entity", classes=())
PHRASES = replace(CLASSES, classes=("a", "b"), has_phrases=True)
SEEDS = range(5)


def split_of(labels, texts=None, groups=None):
    examples = [
        Example(str(row), {"text": texts[row] if texts else f"row {row}"}, label, groups and groups[row])
        for row, label in enumerate(labels)
    ]
    return Split("train", examples, full_size=len(examples))


def rows(split):
    return [int(example.id) for example in split.examples]


def counts(split):
    return Counter(example.label for example in split.examples)


def texts(split):
    return {example.fields["text"] for example in split.examples}


def cut(task, split, fraction, seed=0, **options):
    return hold_out(task, split, fraction, seed, name="holdout", **options)


def reviews():
    """Twenty sentences, each with two phrases of its own, and a phrase that they all contain."""
    sentences = [f"the film {n} was fine {n}" for n in range(20)]
    phrases = [text for n in range(20) for text in (f"the film {n}", f"Fine {n} ")]
    return split_of("ab" * 30 + "a", [*sentences, *phrases, "was"])


def test_limit_is_ordered_nested_and_marked_partial():
    split = split_of("a" * 100)
    small, large = limit(split, 10, 0), limit(split, 30, 0)
    assert (len(small), small.full_size, small.partial) == (10, 100, True)
    assert rows(small) == sorted(set(rows(small)) & set(rows(large)))
    assert rows(small) != rows(limit(split, 10, 1))
    assert limit(split, 100, 0) is split


def test_limit_is_uniform():
    split = split_of("a" * 10)
    drawn = Counter(row for seed in range(500) for row in rows(limit(split, 3, seed)))
    assert all(110 < drawn[row] < 190 for row in range(10))


@pytest.mark.parametrize(("n", "expected"), [(10, 8), (2, 4)])
def test_limit_can_keep_groups_whole(n, expected):
    drawn = limit(split_of("a" * 40, groups=[str(row % 10) for row in range(40)]), n, 0, whole_groups=True)
    assert list(Counter(example.group for example in drawn.examples).values()) == [4] * (expected // 4)


def test_shots_are_per_class_and_a_shortfall_is_logged(monkeypatch):
    warnings = []
    monkeypatch.setattr(sampling.log, "warning", warnings.append)
    drawn = shots(CLASSES, split_of("a" * 50 + "b" * 9 + "c" * 2), 4, 0)
    assert counts(drawn) == {"a": 4, "b": 4, "c": 2}
    assert rows(drawn) == sorted(rows(drawn))
    assert len(warnings) == 1
    assert "c has 2" in warnings[0]


def test_multilabel_shots_count_a_row_towards_each_label():
    drawn = shots(MULTILABEL, split_of([("a", "b")] * 20 + [("c",)] * 5 + [()] * 5), 3, 0)
    assert counts(drawn) == {("a", "b"): 3, ("c",): 3}


def test_shots_are_sentences_not_phrases():
    assert max(rows(shots(PHRASES, reviews(), 5, 0))) < 20


@pytest.mark.parametrize("seed", SEEDS)
def test_hold_out_is_a_stratified_partition(seed):
    kept, held = cut(CLASSES, split_of("a" * 70 + "b" * 20 + "c" * 10), 0.2, seed)
    assert counts(held) == {"a": 14, "b": 4, "c": 2}
    assert rows(kept) == [row for row in range(100) if row not in rows(held)]
    assert (kept.name, held.name, held.partial) == ("train", "holdout", False)


def test_hold_out_respects_its_cap():
    _, held = cut(CLASSES, split_of("ab" * 100), 0.5, at_most=10)
    assert counts(held) == {"a": 5, "b": 5}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_class_of_one_row_stays_in_training(seed):
    split = split_of("aaaabbbbc")
    assert set(counts(cut(CLASSES, split, 0.9, seed)[0])) == {"a", "b", "c"}
    assert sorted(np.concatenate(folds(CLASSES, split, 2, seed))) == list(range(8))


@pytest.mark.parametrize("seed", SEEDS)
def test_groups_and_repeated_texts_stay_together(seed):
    # A group joins rows 4k and 4k + 1, a text joins 4k + 1 and 4k + 2, and a group joins the last two.
    repeated = [f"Text  {row - 1}" if row % 4 == 2 else f"text {row}" for row in range(40)]
    split = split_of("ab" * 20, repeated, [str(row // 2) for row in range(40)])
    for side in (rows(cut(CLASSES, split, 0.3, seed)[1]), *folds(CLASSES, split, 3, seed)):
        assert set(Counter(row // 4 for row in side).values()) == {4}


@pytest.mark.parametrize("seed", SEEDS)
def test_one_huge_group_does_not_spoil_the_fraction(seed):
    split = split_of([("x",)] * 100, groups=["huge"] * 70 + [None] * 30)
    assert len(cut(ENTITIES, split, 0.1, seed)[1]) == 10


@pytest.mark.parametrize("seed", SEEDS)
def test_rare_labels_and_all_ranges_of_a_number_are_represented(seed):
    _, held = cut(MULTILABEL, split_of([("a",)] * 80 + [("a", "c")] * 10 + [()] * 10), 0.2, seed)
    assert counts(held) == {("a",): 16, ("a", "c"): 2, (): 2}
    numbers = split_of([float(row) for row in range(100)])
    assert [row // 10 for row in rows(cut(NUMBERS, numbers, 0.1, seed)[1])] == list(range(10))


def test_the_seed_changes_which_numbers_are_held():
    numbers = split_of([float(row) for row in range(20)])
    assert len({tuple(rows(cut(NUMBERS, numbers, 0.2, seed)[1])) for seed in SEEDS}) > 1


def test_a_tiny_fraction_still_holds_a_row():
    assert len(cut(CLASSES, split_of("aabb"), 0.01)[1]) == 1


def test_held_sentences_take_their_phrases_out_of_training():
    kept, held = cut(PHRASES, reviews(), 0.2)
    assert len(held) == 4
    assert max(rows(held)) < 20
    gone = {text for n in rows(held) for text in (f"the film {n}", f"Fine {n} ")}
    assert texts(kept) == texts(reviews()) - texts(held) - gone - {"was"}


def test_folds_are_a_stratified_partition():
    split = split_of("a" * 50 + "b" * 10 + "c" * 5)
    parts = folds(CLASSES, split, 5, 0)
    assert sorted(np.concatenate(parts)) == list(range(65))
    for part in parts:
        assert Counter(split.examples[row].label for row in part) == {"a": 10, "b": 2, "c": 1}


def test_phrases_share_their_sentences_fold():
    parts = folds(PHRASES, reviews(), 4, 0)
    assert sorted(np.concatenate(parts)) == list(range(61))
    for part in parts:
        assert all({20 + 2 * row, 21 + 2 * row} <= set(part) for row in part if row < 20)


@pytest.mark.parametrize(
    ("draw", "code"),
    [
        (lambda: limit(split_of("ab"), 0, 0), "bad_limit"),
        (lambda: shots(CLASSES, split_of("ab"), 0, 0), "bad_shots"),
        (lambda: shots(NUMBERS, split_of([1.0]), 1, 0), "no_classes"),
        (lambda: cut(CLASSES, split_of("aabb"), 1.0), "bad_fraction"),
        (lambda: cut(CLASSES, split_of("abc"), 0.5), "too_few_rows"),
        (lambda: cut(NUMBERS, split_of([]), 0.5), "too_few_rows"),
        (lambda: cut(NUMBERS, split_of([1.0, 2.0], groups=["one"] * 2), 0.5), "too_few_rows"),
        (lambda: folds(CLASSES, split_of("aabb"), 1, 0), "bad_folds"),
        (lambda: folds(CLASSES, split_of("aabb"), 5, 0), "too_few_rows"),
    ],
)
def test_impossible_draws_are_refused(draw, code):
    with pytest.raises(UsageError) as caught:
        draw()
    assert caught.value.code == code


def test_draws_do_not_depend_on_the_hash_seed():
    script = """
from gluetune.data.sampling import Split, Task, folds, hold_out, limit, shots
from gluetune.tasks.task import Example
task = Task("toy", "multilabel", ("text",), (), (), classes=tuple("abcde"), has_phrases=True)
rows = [Example(str(n), {"text": f"w{n} " * (n % 3) + "x"}, ("abcde"[n % 5], "abcde"[n % 3]), f"g{n // 2}")
        for n in range(90)]
split = Split("train", rows, 90)
print(hold_out(task, split, 0.2, 0, name="held"), folds(task, split, 3, 0), shots(task, split, 2, 0))
print(limit(split, 9, 0, whole_groups=True))
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
