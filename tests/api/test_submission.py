import json
import shutil
from pathlib import Path
from zipfile import ZipFile

import pytest

import gluetune
from gluetune.analysis.submitted import packing
from gluetune.analysis.submitted.official import as_submitted, check_official_rows, official_text
from gluetune.core.estimator import Inferred
from gluetune.data.benchmarks import open_benchmark
from gluetune.data.dataset import Split
from gluetune.runs.folder import RunFolder
from gluetune.studies.design import read_design
from gluetune.tasks.catalog import BENCHMARKS, SUITES
from gluetune.tasks.task import Example, Prediction
from tests.support.benchmark_files import OTHER_ROWS

NAMES = {
    "glue": "CoLA SST-2 MRPC STS-B QQP MNLI-m MNLI-mm QNLI RTE WNLI AX",
    "superglue": "BoolQ CB COPA MultiRC ReCoRD RTE WiC WSC AX-b AX-g",
}


@pytest.fixture(autouse=True)
def data(made_up_data, monkeypatch):
    monkeypatch.setenv("GLUETUNE_DATA", str(made_up_data))


@pytest.fixture(scope="module")
def runs(tiny, made_up_data, tmp_path_factory):
    """A run of every task, in a folder per suite."""
    folder = tmp_path_factory.mktemp("runs")
    usual = {
        "model": tiny("bert"),
        "method": "full",
        "steps": 1,
        "precision": "fp32",
        "data_dir": made_up_data,
    }
    for suite in SUITES.values():
        for benchmark in suite.benchmarks:
            gluetune.train(benchmark.name, out=folder / benchmark.name, **usual)
    return folder


def copy(run, path, *, score=None, seed=0, arm=None, **recipe):
    folder = RunFolder(shutil.copytree(run, path))
    record = folder.read()
    record.arm, record.result.score = arm, score or record.result.score
    record.recipe |= {"seed": seed, **recipe}
    record.request |= {"seed": seed, **recipe}
    folder.write(record)
    return folder.path


def lines(archive, name):
    with ZipFile(archive) as opened:
        return opened.read(name).decode().splitlines()


def sources(result):
    return {file.name: file.run and Path(file.run).name for file in result.files}


@pytest.mark.parametrize(("suite", "suffix"), [("glue", "tsv"), ("superglue", "jsonl")])
def test_an_archive_has_every_official_file(suite, suffix, runs, cli, tmp_path):
    status, printed = cli("submission", suite, runs, "--out", tmp_path / "a.zip")
    assert status == 0
    with ZipFile(tmp_path / "a.zip") as archive:
        assert archive.namelist() == [f"{name}.{suffix}" for name in NAMES[suite].split()]
    teacher = runs / ("glue/mnli" if suite == "glue" else "superglue/rte")
    assert {file["run"] for file in printed["files"] if file["name"].startswith("AX")} == {str(teacher)}
    assert {file["n"] for file in printed["files"]} == {OTHER_ROWS}
    assert not printed["complete"]
    assert [each["code"] for each in printed["warnings"]].count("wrong_count") == len(printed["files"])


@pytest.mark.parametrize("suite", SUITES)
def test_an_archive_of_validation_rows_scores_as_its_runs_did(suite, runs, tmp_path):
    gluetune.submission(suite, runs / suite, split="validation", out=tmp_path / "a.zip")
    scored = gluetune.score(suite, tmp_path / "a.zip")
    for benchmark in SUITES[suite].benchmarks:
        if benchmark.task.kind != "number":  # A random model's numbers are all alike, once rounded.
            assert scored.metrics[benchmark.name] == gluetune.load(runs / benchmark.name).score


def test_a_joint_run_answers_each_of_its_tasks(train, tmp_path):
    run = train(("glue/cola", "glue/mnli"), steps=1)
    result = gluetune.submission(
        "glue", run.path, fill="majority", split="validation", out=tmp_path / "a.zip"
    )
    answered = [name for name, source in sources(result).items() if source]
    assert answered == ["CoLA.tsv", "MNLI-m.tsv", "MNLI-mm.tsv", "AX.tsv"]
    scored = gluetune.score("glue", result.out)
    for learned in RunFolder(run.path).read().learned:
        assert scored.metrics[learned.task.name] == learned.result.score


def test_an_archive_is_scored_without_the_diagnostic_set_that_has_no_labels(made_up_data, tmp_path):
    folder = shutil.copytree(made_up_data, tmp_path / "data")
    (folder / "glue/diagnostic/diagnostic-full.tsv").unlink()
    (folder / "glue/diagnostic/diagnostic.tsv").write_text("index\tsentence1\tsentence2\n0\ta\tb\n1\tb\ta\n")
    archive = tmp_path / "a.zip"
    gluetune.submission("glue", fill="majority", split="validation", data_dir=folder, out=archive)
    assert len(lines(archive, "AX.tsv")) == 1 + 2
    scored = gluetune.score("glue", archive, data_dir=folder)
    assert list(scored.splits) == [benchmark.name for benchmark in SUITES["glue"].benchmarks]
    assert "glue/ax" in next(each.message for each in scored.warnings if each.code == "unlabelled_split")


@pytest.mark.parametrize(
    ("name", "label", "line"),
    [
        ("glue/cola", "acceptable", "0\t1"),
        ("glue/sst2", "negative", "0\t0"),
        ("glue/mrpc", "equivalent", "0\t1"),
        ("glue/qqp", "duplicate", "0\t1"),
        ("glue/wnli", "entailment", "0\t1"),
        ("glue/stsb", 2.5, "0\t2.500"),
        ("glue/mnli", "neutral", "0\tneutral"),
        ("glue/qnli", "not_entailment", "0\tnot_entailment"),
        ("glue/rte", "entailment", "0\tentailment"),
        ("glue/ax", "contradiction", "0\tcontradiction"),
        ("superglue/boolq", "True", '{"idx": 0, "label": "true"}'),
        ("superglue/wic", "False", '{"idx": 0, "label": "false"}'),
        ("superglue/wsc", "True", '{"idx": 0, "label": "True"}'),
        ("superglue/cb", "neutral", '{"idx": 0, "label": "neutral"}'),
        ("superglue/copa", "choice2", '{"idx": 0, "label": 1}'),
        ("superglue/record", 'Zoë "Z"', '{"idx": 0, "label": "Zo\\u00eb \\"Z\\""}'),
        ("superglue/axb", "entailment", '{"idx": 0, "label": "entailment"}'),
    ],
)
def test_each_server_gets_its_own_label_words(name, label, line):
    text = official_text(BENCHMARKS[name], Split("test", [Example("0", {})], 1), [label])
    assert text == ("index\tprediction\n" if name.startswith("glue/") else "") + line + "\n"


def test_multirc_is_nested_by_passage():
    benchmark = BENCHMARKS["superglue/multirc"]
    text = official_text(benchmark, open_benchmark(benchmark).split("test"), ["True", "False"] * 3)
    answers = [{"idx": 2, "label": 1}, {"idx": 3, "label": 0}]
    assert len(text.splitlines()) == 3
    assert json.loads(text.splitlines()[1]) == {
        "idx": 1,
        "passage": {"questions": [{"idx": 101, "answers": answers}]},
    }


def test_numbers_are_clipped_with_a_note(runs, tmp_path, monkeypatch):
    numbers = [Prediction(number) for number in (-0.1, 5.2, 2.34567, 0.0, 5.0, -0.0)]
    monkeypatch.setattr("gluetune.core.estimator.Estimator.infer", lambda *_: Inferred(numbers, 0))
    result = gluetune.submission("glue", runs / "glue/stsb", fill="majority", out=tmp_path / "a.zip")
    written = [line.split("\t")[1] for line in lines(result.out, "STS-B.tsv")[1:]]
    assert written == ["0.000", "5.000", "2.346", "0.000", "5.000", "0.000"]
    assert [each.message[:13] for each in result.warnings if each.code == "clipped"] == ["2 predictions"]
    assert as_submitted(BENCHMARKS["glue/rte"].task, "entailment") == "entailment"


def test_glues_rows_must_count_from_zero():
    def codes(ids):
        split = Split("test", [Example(each, {}) for each in ids], 2)
        return [notice.code for notice in check_official_rows(BENCHMARKS["glue/rte"], split)]

    assert (codes("01"), codes("12"), codes("0")) == ([], ["wrong_ids"], ["wrong_count"])


def test_missing_tasks_are_all_named_and_nothing_is_written(runs, tmp_path):
    with pytest.raises(
        gluetune.UsageError, match=r"superglue/boolq, superglue/copa.*--fill majority"
    ) as caught:
        gluetune.submission("superglue", runs / "superglue/cb", out=tmp_path / "a.zip")
    assert caught.value.code == "missing_task"
    assert not list(tmp_path.iterdir())


def test_the_majority_comes_from_the_training_rows(made_up_data, tmp_path):
    folder = shutil.copytree(made_up_data, tmp_path / "data")
    with (folder / "superglue/RTE/train.jsonl").open("a") as file:
        print(
            json.dumps({"idx": 99, "premise": "a", "hypothesis": "b", "label": "not_entailment"}), file=file
        )
    result = gluetune.submission("superglue", fill="majority", data_dir=folder, out=tmp_path / "a.zip")
    for name in ("RTE.jsonl", "AX-b.jsonl", "AX-g.jsonl"):
        assert {json.loads(line)["label"] for line in lines(result.out, name)} == {"not_entailment"}
    assert json.loads(lines(result.out, "ReCoRD.jsonl")[0])["label"] == "Boris"  # Named twice, and Ada once.
    assert result.warnings[0].code == "filled"

    result = gluetune.submission("glue", fill="majority", out=tmp_path / "b.zip")
    assert lines(result.out, "STS-B.tsv")[1] == "0\t2.820"


def test_either_benchmarks_rte_run_serves(runs, tmp_path):
    result = gluetune.submission("superglue", runs / "glue/rte", fill="majority", out=tmp_path / "a.zip")
    assert [name for name, run in sources(result).items() if run] == ["RTE.jsonl", "AX-b.jsonl", "AX-g.jsonl"]


def test_the_seed_with_the_best_validation_score_is_chosen(runs, tmp_path):
    for seed, score in ((1, 50), (2, 70), (3, 70), (4, 60)):
        copy(runs / "superglue/cb", tmp_path / f"cb-{seed}", seed=seed, score=score)
    result = gluetune.submission("superglue", tmp_path, fill="majority", out=tmp_path / "a.zip")
    assert (sources(result)["CB.jsonl"], result.files[1].chosen_from) == ("cb-2", 4)


@pytest.mark.parametrize("named", [True, False])
def test_several_arms_need_a_name(named, runs, tmp_path):
    for name, lr in (("slow", 1e-5), ("fast", 1e-3)):
        copy(runs / "superglue/cb", tmp_path / name, arm=name if named else None, lr=lr)
    names = [each.name for each in gluetune.compare([tmp_path / "slow", tmp_path / "fast"]).arms]
    options = {"fill": "majority", "out": tmp_path / "a.zip", "overwrite": True}
    with pytest.raises(gluetune.UsageError, match="--arm") as caught:
        gluetune.submission("superglue", tmp_path, **options)
    assert all(name in caught.value.message for name in names)
    chosen = {
        sources(gluetune.submission("superglue", tmp_path, arm=n, **options))["CB.jsonl"] for n in names
    }
    assert chosen == {"slow", "fast"}
    with pytest.raises(gluetune.UsageError, match="Unknown arm"):
        gluetune.submission("superglue", tmp_path, arm="other", **options)


def test_missing_test_files_are_all_named_before_a_model_loads(runs, made_up_data, tmp_path, monkeypatch):
    folder = shutil.copytree(made_up_data, tmp_path / "data")
    for task in ("CB", "ReCoRD"):
        (folder / "superglue" / task / "test.jsonl").unlink()
    monkeypatch.delattr("gluetune.api.submission.open_run")
    with pytest.raises(gluetune.UsageError, match=r"(?s)superglue/cb.*superglue/record"):
        gluetune.submission("superglue", runs, data_dir=folder, out=tmp_path / "a.zip")


def test_an_archive_that_fails_its_check_replaces_nothing(tmp_path, monkeypatch):
    (tmp_path / "a.zip").write_text("earlier")
    monkeypatch.setattr(
        packing, "official_text", lambda *given: official_text(*given).replace("\n5\t", "\n4\t")
    )
    with pytest.raises(gluetune.RunError, match=r"CoLA\.tsv.*also in row"):
        gluetune.submission("glue", fill="majority", out=tmp_path / "a.zip", overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("glue --fill majority", "--out"),
        ("gleu --out a.zip", "Did you mean glue"),
        ("glue --fill random --out a.zip", "majority"),
        ("glue --split train --out a.zip", "test, validation"),
        ("glue --fill majority --out a.tar", "ends in .zip"),
        ("glue --fill majority --out file/a.zip", "cannot be written"),
        ("glue nowhere --fill majority --out a.zip", "nowhere"),
    ],
)
def test_mistakes_are_named(arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    status, printed = cli("submission", *arguments.split())
    assert status == 2
    assert message in printed["error"]["message"]


def test_runs_that_would_all_go_unused_are_refused_even_when_filling(runs, tmp_path):
    with pytest.raises(gluetune.UsageError, match="superglue"):
        gluetune.submission("superglue", runs / "glue/cola", fill="majority", out=tmp_path / "a.zip")


def test_an_unfinished_run_is_passed_over_with_a_warning(runs, tmp_path):
    copy(runs / "superglue/cb", tmp_path / "done", seed=1, score=50)
    folder = RunFolder(copy(runs / "superglue/cb", tmp_path / "going", seed=2, score=90))
    folder.write(folder.read().model_copy(update={"status": "running"}))
    result = gluetune.submission("superglue", tmp_path, fill="majority", out=tmp_path / "a.zip")
    assert (sources(result)["CB.jsonl"], result.warnings[0].code) == ("done", "skipped_run")
    with pytest.raises(gluetune.UsageError, match="has not finished"):
        gluetune.submission("superglue", folder.path, fill="majority", out=tmp_path / "b.zip")


def test_the_example_study_trains_both_of_superglues_baselines():
    design = read_design(Path(__file__).parents[2] / "examples/studies/superglue-bert.toml")
    tasks = [benchmark.name for benchmark in SUITES["superglue"].benchmarks]
    starts = {
        (cell.arm, cell.task_group.name): cell.source and cell.source.task_group.name
        for cell in design.cells
        if cell.reported
    }
    warmed = {("bert-mnli", f"superglue/{name}"): "glue/mnli" for name in ("boolq", "cb", "rte")}
    assert starts == {(arm, task): None for arm in ("bert", "bert-mnli") for task in tasks} | warmed
