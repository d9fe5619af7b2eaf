"""A time limit is kept or refused. The clock here is made up, and counts the tokens that a model reads."""

import re
import time

import pytest

import gluetune
from gluetune.backbones.pretrained import Pretrained
from gluetune.core.model import Model
from gluetune.recipes.arguments import as_seconds
from tests.support.tables import messages, write_csv

SECONDS_PER_TOKEN = 0.01


@pytest.fixture
def clock(monkeypatch):
    ticks, forward = [0.0], Model.forward

    def timed(model, batch, **options):
        ticks[0] += (
            SECONDS_PER_TOKEN * len(batch.source.ids) * (3 if options.get("dropout") is not None else 1)
        )
        return forward(model, batch, **options)

    def now():
        ticks[0] += 1e-6
        return ticks[0]

    monkeypatch.setattr(Model, "forward", timed)
    monkeypatch.setattr(time, "monotonic", now)
    return now


def refused_with_a_limit_that_is_then_kept(train, clock, seconds, within):
    began = clock()
    with pytest.raises(gluetune.UsageError, match="time limit") as refusal:
        train(seconds)
    assert clock() - began < within
    suggested = as_seconds(re.search(r"--time-limit (\w+)", refusal.value.message)[1])
    began = clock()
    assert train(suggested).n and clock() - began <= suggested


def test_scoring_that_cannot_end_in_time_is_refused_at_once(train, clock, tmp_path):
    validation = write_csv(tmp_path / "validation.csv", messages(600, start=100))

    def run(limit):
        return train(messages(30), validation=validation, time_limit=limit)

    refused_with_a_limit_that_is_then_kept(run, clock, 60, within=15)


def test_a_teacher_that_cannot_answer_in_time_is_refused_at_once(train, clock):
    teacher = train(messages(30, start=1000), out="teacher")

    def run(limit):
        return train(messages(900), validation=0.02, method="distill", teacher=teacher, time_limit=limit)

    refused_with_a_limit_that_is_then_kept(run, clock, 30, within=15)


def test_the_automatic_choice_refuses_a_benchmark_that_it_could_not_score(
    tiny, made_up_data, clock, monkeypatch, tmp_path
):
    stand_in = Pretrained.find(tiny("bert"))
    monkeypatch.setattr(Pretrained, "find", lambda *_, **__: stand_in)

    def run(limit):
        return gluetune.train(
            "superglue/record", data_dir=made_up_data, time_limit=limit, out=tmp_path / "run"
        )

    refused_with_a_limit_that_is_then_kept(run, clock, 20, within=25)


def test_the_automatic_choice_refuses_a_limit_that_leaves_only_a_step_or_two(
    tiny, made_up_data, clock, monkeypatch, tmp_path
):
    stand_in = Pretrained.find(tiny("bert"))
    monkeypatch.setattr(Pretrained, "find", lambda *_, **__: stand_in)

    def run(limit):
        return gluetune.train("superglue/copa", data_dir=made_up_data, time_limit=limit, out=tmp_path / "run")

    refused_with_a_limit_that_is_then_kept(run, clock, 100, within=100)


def test_the_automatic_choice_refuses_documents_that_it_could_not_even_read_in_time(clock, tmp_path):
    rows = [row | {"text": row["text"] * 8000} for row in messages(30)]
    with pytest.raises(gluetune.UsageError, match=r"Give --time-limit \d+s"):
        gluetune.train(rows, time_limit=2, out=tmp_path / "run")


def test_a_federation_that_could_not_be_scored_in_time_is_refused_at_once(train, clock, tmp_path):
    validation = write_csv(tmp_path / "validation.csv", messages(600, start=100))
    with pytest.raises(gluetune.UsageError, match="time limit"):
        train(messages(30), method="lora", simulate_clients=2, validation=validation, time_limit=20)
