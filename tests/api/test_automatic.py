import random

import pytest

import gluetune
from gluetune.analysis.language import is_english
from gluetune.pipeline.automl import search
from gluetune.tasks.task import Example
from gluetune.training import default_models
from tests.support import runs
from tests.support.tiny import BAD, GOOD

_DRAW = random.Random(0)
ROWS = [
    {"text": f"a very {word} one of {row}", "label": "great" if word in GOOD else "terrible"}
    for row, word in enumerate(_DRAW.choices(GOOD + BAD, k=60))
]


@pytest.fixture
def choose(train, tiny, monkeypatch):
    encoders = {True: {tiny("bert"): 1.0, tiny("mpnet"): 2.0}, False: {tiny("xlm-roberta"): 1.0}}
    monkeypatch.setattr(default_models, "SENTENCE_ENCODERS", encoders)
    return lambda task=ROWS, **options: train(task, model=None, method=None, **options)


def prefer(monkeypatch, method):
    monkeypatch.setattr(
        search.AutomaticChoice, "_score", lambda _, trial, rows=None: trial.recipe.method == method
    )


def test_every_candidate_is_recorded_and_the_best_is_kept(choose):
    run = choose()
    assert [candidate.method for candidate in run.candidates] == ["tfidf", "probe", "probe", "full+probe"]
    (chosen,) = (candidate for candidate in run.candidates if candidate.chosen)
    assert chosen.cross_validated == max(candidate.cross_validated or 0 for candidate in run.candidates)
    assert chosen.method == run.method
    assert gluetune.load(run).predict(["a very superb one"])[0].prediction == "great"


@pytest.mark.parametrize(
    ("method", "estimate", "n"), [("tfidf", "cross-validation", 60), ("full+probe", "holdout", 12)]
)
def test_a_lone_table_is_learned_whole_and_its_score_says_how_it_was_estimated(
    choose, monkeypatch, method, estimate, n
):
    prefer(monkeypatch, method)
    run = choose()
    assert (run.method, run.protocol.estimate, run.n, run.protocol.trained_rows) == (method, estimate, n, 60)
    assert "estimated" in [warning.code for warning in run.warnings]
    assert gluetune.report(run).is_file()


def test_a_fine_tuned_winner_meets_the_held_out_rows_only_after_they_scored_it(choose, monkeypatch):
    prefer(monkeypatch, "full+probe")
    trained, trainer = [], search.SingleProcess
    monkeypatch.setattr(
        search,
        "SingleProcess",
        lambda *given: trained.append({row.id for row in given[2]}) or trainer(*given),
    )
    held = {line["id"] for line in runs.lines(choose().path / "predictions" / "validation.jsonl")}
    assert not held & trained[0] and held <= trained[1]


def test_given_validation_rows_are_scored_directly_and_choose_nothing(choose):
    run = choose(validation=0.25)
    assert run.protocol.estimate == "direct" and 10 <= run.n <= 20
    assert run.candidates[0].n == pytest.approx((60 - run.n) / 5, abs=1)


def test_with_no_time_or_no_hub_there_is_still_a_classifier(choose, monkeypatch):
    assert choose(out="hurried", time_limit=1e-3).method == "tfidf"

    def unreachable(*_, **__):
        raise gluetune.UsageError("hub_unreachable", "")

    monkeypatch.setattr(search.Pretrained, "find", unreachable)
    assert "skipped_candidate" in [warning.code for warning in choose().warnings]


def test_without_time_for_a_full_pass_it_fine_tunes_by_quick(choose, monkeypatch):
    prefer(monkeypatch, "quick")
    monkeypatch.setattr(search, "_TRAINING_COST", 1e9)
    run = choose([*ROWS, *({**row, "text": row["text"] + " too"} for row in ROWS)])
    assert run.method == "quick" and run.score > 90
    assert gluetune.load(run).predict(["it was a very superb one"])[0].prediction == "great"


def test_choices_go_straight_to_fine_tuning(choose, made_up_data):
    assert [candidate.method for candidate in choose("copa", data_dir=made_up_data).candidates] == ["full"]


def test_other_languages_get_a_multilingual_model(choose, tiny):
    rows = [
        row | {"text": f"das war wirklich {row['text'].split()[4]} heute {index}"}
        for index, row in enumerate(ROWS)
    ]
    assert choose(rows).candidates[1].model == tiny("xlm-roberta")


@pytest.mark.parametrize(
    ("text", "english"),
    [
        ("my card was charged twice for the same order", True),
        ("Die Bestellung ist noch immer nicht bei uns in Wien angekommen", False),
        ("el paquete llegó roto y quiero que devuelvan mi dinero cuanto antes", False),
        ("我的包裹还没有到", False),
    ],
)
def test_english_is_told_from_other_languages(text, english):
    assert is_english([Example("0", {"text": text})]) == english


def test_rows_that_no_fold_can_hold_out_make_the_estimate_partial(choose, monkeypatch):
    prefer(monkeypatch, "tfidf")
    run = choose([*ROWS, {"text": "the only one of its kind", "label": "rare"}])
    assert (run.n, run.partial) == (60, True)


def test_three_groups_are_enough_to_judge_by(choose):
    run = choose([row | {"source": f"s{index % 3}"} for index, row in enumerate(ROWS)], group="source")
    assert run.candidates[0].n == 20 and run.score is not None


def test_a_winner_that_learned_a_sample_learns_the_rest_if_there_is_time(choose, monkeypatch):
    prefer(monkeypatch, "tfidf")
    monkeypatch.setattr(search, "_TFIDF_ROWS", 0.05)
    run = choose()
    assert [each.chosen for each in run.candidates if each.method == "tfidf"] == [False, True]
    assert run.protocol.trained_rows == 60


def test_a_winning_probe_reports_the_rows_that_it_cut(choose, monkeypatch):
    prefer(monkeypatch, "probe")
    assert "truncated" in [warning.code for warning in choose(max_length=6).warnings]
