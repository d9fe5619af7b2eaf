"""A study that the release finished keeps its runs, and can be extended."""

import gluetune
from tests.released import observing
from tests.released.expecting import approximately, assert_holds, expected


def described(runs):
    return [{key: getattr(run, key) for key in ("arm", "seed", "settings", "score")} for run in runs]


def test_repeating_a_study_trains_nothing_and_compares_as_it_did(changeable):
    study = gluetune.study(changeable / "study.toml", out=changeable / "study")
    assert study.trials and all(run.reused for run in (*study.runs, *study.trials))
    assert_holds(described(study.runs), expected("study")["runs"])
    assert observing.standings(study.comparison) == approximately(expected("study")["standings"])


def test_adding_a_seed_trains_only_that_seed(changeable):
    file = changeable / "study.toml"
    file.write_text(file.read_text().replace("seeds = [1, 2]", "seeds = [1, 2, 3]"))
    study = gluetune.study(file, out=changeable / "study")
    assert not study.failed
    assert [(run.arm, run.seed) for run in (*study.runs, *study.trials) if not run.reused] == [("lora", 3)]
    assert_holds(described(run for run in study.runs if run.reused), expected("study")["runs"])
    # The new seed has to be scored on the rows that the release drew, or it could not be compared.
    comparison = study.comparison
    assert {arm.name: arm.runs for arm in comparison.arms} == {"lora": 3, "tfidf": 1}
    assert [task.n for task in comparison.tasks] == [expected("study")["standings"]["tasks"][0]["n"]]
    assert [pair.difference is not None for pair in comparison.pairs] == [True]
