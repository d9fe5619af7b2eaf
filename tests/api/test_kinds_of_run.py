"""Joint, private and federated runs, as training really writes them, in the commands that read runs."""

import pytest

import gluetune

KINDS = {
    "plain": {},
    "joint": {},
    "private": {"epsilon": 3, "delta": 1e-5},
    "federated": {"simulate_clients": 2},
}


@pytest.fixture(scope="module")
def runs(tiny, made_up_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    usual = {"model": tiny("bert"), "method": "lora", "steps": 2, "batch_size": 4, "data_dir": made_up_data}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLUETUNE_HOME", str(tmp_path_factory.mktemp("ledgers")))
        for kind, options in KINDS.items():
            tasks = ["glue/cola"] * (kind == "joint") + ["glue/sst2"]
            gluetune.train(*tasks, out=folder / kind, precision="fp32", **usual, **options)
    return folder


def test_compare_gives_each_kind_an_arm_and_names_its_protocol(runs, tmp_path):
    files = [tmp_path / f"table.{suffix}" for suffix in ("html", "md", "tex", "csv")]
    comparison = gluetune.compare(runs, baseline=runs / "plain", out=files)
    arms = {each.folders[0]: each for each in comparison.arms if each.task == "glue/sst2"}
    plain, joint, private, federated = (arms[str(runs / kind)] for kind in KINDS)
    assert [each.cost.epsilon for each in (plain, joint, federated)] == [None] * 3
    assert private.cost.epsilon == pytest.approx(3, abs=0.05)
    assert "trained jointly with glue/cola" in joint.notes
    assert "private at ε = 3 and δ = 1e-05" in private.notes
    assert "federated over 2 clients" in federated.notes
    assert [bool(pair.protocol) for pair in comparison.pairs] == [True] * 3
    assert "incomparable" not in {pair.verdict for pair in comparison.pairs}
    assert all("federated over 2 clients" in file.read_text(encoding="utf-8") for file in files)


def test_published_places_each_kind_with_its_caveat(runs, tmp_path):
    result = gluetune.published("sst2", with_=runs, out=tmp_path / "page.html")
    rows = {each.run: each for each in result.rows if each.run}
    plain, joint, private, federated = (rows[str(runs / kind)] for kind in KINDS)
    assert (plain.epsilon, plain.setting) == (None, None)
    assert "jointly with glue/cola" in joint.caveat
    assert private.epsilon == pytest.approx(3, abs=0.05)
    assert federated.setting == "federated, 2 clients"


@pytest.mark.parametrize("kind", ["joint", "private", "federated"])
def test_a_submission_scores_as_the_run_did(runs, made_up_data, tmp_path, kind):
    archive, data = tmp_path / "a.zip", {"data_dir": made_up_data}
    result = gluetune.submission(
        "glue", runs / kind, fill="majority", split="validation", out=archive, **data
    )
    answered = {file.task: file.score for file in result.files if file.run}
    assert list(answered) == ["glue/cola"] * (kind == "joint") + ["glue/sst2"]
    assert answered.items() <= gluetune.score("glue", archive, **data).metrics.items()
