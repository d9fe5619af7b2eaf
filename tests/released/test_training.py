"""Training goes on from what the release left: its checkpoints, its ledgers and its seeds."""

import pytest

import gluetune
from tests.released import observing
from tests.released.expecting import approximately, assert_holds, expected


def train(keywords, **more):
    keywords = keywords | more
    return gluetune.train(*keywords.pop("tasks"), **keywords)


def test_an_unfinished_run_resumes_to_the_stored_answers(changeable):
    recorded = expected("unfinished", changeable)["plain"]
    run = train(recorded["train"], out=changeable / "unfinished/plain", resume=True)
    assert run.resumed_from_step == recorded["resumed_from_step"]
    assert observing.losses(run) == approximately(recorded["losses"])
    assert_holds(observing.scores(run), recorded["scores"])
    answers = observing.answers(run.path, changeable / "tables/reviews-new.csv")
    assert answers == approximately(recorded["answers"], 2e-3)


def test_an_unfinished_private_run_resumes_to_the_stored_total(changeable):
    recorded = expected("unfinished", changeable)["private"]
    run = train(recorded["train"], out=changeable / "unfinished/private", resume=True)
    assert (run.resumed_from_step, run.n) == (recorded["resumed_from_step"], recorded["n"])
    assert_holds(run.privacy.model_dump(), recorded["privacy"], 1e-3)
    assert run.privacy.total_epsilon > run.privacy.epsilon + 1


def test_a_new_private_run_adds_to_the_stored_ledger(changeable):
    recorded = expected("ledger", changeable)
    run = train(recorded["train"], out=changeable / "again")
    assert run.privacy.total_epsilon == pytest.approx(recorded["privacy"]["total_epsilon"], rel=1e-2)
    assert run.privacy.total_epsilon > run.privacy.epsilon + 1


@pytest.mark.parametrize("name", expected("losses"))
def test_a_seeded_run_has_the_stored_loss_at_each_step(stored, tmp_path, name):
    recorded = expected("losses", stored)[name]
    run = train(recorded["train"], out=tmp_path / "run")
    assert observing.losses(run) == approximately(recorded["losses"])
