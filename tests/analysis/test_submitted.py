import json
import random
import zipfile
from dataclasses import replace

import pytest

from gluetune.analysis.submitted import Submission, official_file, read_submitted, read_submitted_splits
from gluetune.data.dataset import Split
from gluetune.data.tables.writing import write_table
from gluetune.errors import UsageError
from gluetune.tasks.catalog import BENCHMARKS, SUITES
from gluetune.tasks.task import Example, Prediction
from tests.analysis.made_up import benchmark_split, gold_predictions, split_of, table_task, task_named

FORMATS = ["csv", "tsv", "xlsx", "json", "jsonl", "parquet"]
MNLI = BENCHMARKS["glue/mnli"]


def unlabelled(n, name="validation"):
    return split_of([None] * n, name=name)


def labels(predictions):
    return [prediction.prediction for prediction in predictions]


@pytest.fixture
def read(tmp_path):
    """Reads `text` as the predictions for rows 0 and 1, whose labels are not known."""

    def read(text, task=None, file="p.csv"):
        (tmp_path / file).write_text(text)
        task = task_named(task) if isinstance(task, str) else task or table_task()
        return labels(read_submitted(tmp_path / file, task, unlabelled(2)))

    return read


def test_labels_that_were_learned_from_an_escaped_table_are_known(read):
    assert read("id,prediction\n0,''+\n1,''-\n", table_task(classes=["+", "-"])) == ["+", "-"]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("task", "answers"),
    [
        (table_task(classes=["=sum", "-1", "007", "café, olé"]), ["=sum", "-1", "007", "café, olé"]),
        (task_named("superglue/boolq"), ["True", "False", "False", "True"]),
        (table_task("multilabel", ["+a", "b", "3"]), [("+a", "b"), (), ("3",), ("b", "3")]),
        (table_task("number"), [-0.1, 5.0, 1e-7, 2.25]),
        (task_named("superglue/record"), ["@home", "1984", 'The "Boss"', "None"]),
    ],
    ids=["class", "boolean", "multilabel", "number", "entity"],
)
def test_what_predict_writes_is_read_back_in_any_order(task, answers, suffix, tmp_path):
    ids = ["-a", "007", "7", "x y"]
    confidence = None if task.kind == "number" else 0.5
    rows = [
        {"id": row_id, "text": "a, b", "label": "gold", "prediction": answer, "confidence": confidence}
        for row_id, answer in zip(ids, answers, strict=True)
    ]
    write_table(path := tmp_path / f"p.{suffix}", random.Random(0).sample(rows, len(rows)))
    split = Split("test", [Example(row_id, {}) for row_id in ids], len(ids))
    assert read_submitted(path, task, split) == [Prediction(answer, confidence) for answer in answers]


def test_probabilities_are_kept_under_the_tasks_names():
    rows = [{"id": 0, "prediction": "YES", "confidence": 0.9, "probabilities": {"NO": 0.1, "YES": 0.9}}]
    assert read_submitted(rows, table_task(), unlabelled(1)) == [
        Prediction("yes", 0.9, {"no": 0.1, "yes": 0.9})
    ]


@pytest.mark.parametrize(
    "text",
    [
        "id,prediction\n1,no\n0,yes\n",
        "Prediction,ID\n No ,1\nYES,0\n",
        "example,answer\n1,no\n0,yes\n",
        "1,no\n0,yes\n",
        "id,label\n1,no\n0,yes\n",
        "id,text,label\n1,b,no\n0,a,yes\n",
        "id,split,prediction\n1,train,no\n0,validation,yes\n",  # The user's own column of that name.
    ],
)
def test_plain_tables(text, read):
    assert read(text) == ["yes", "no"]


def test_a_first_row_with_a_rare_label_is_not_taken_for_a_header(tmp_path):
    answers = ["rare"] + ["usual"] * 9
    (tmp_path / "p.csv").write_text("".join(f"{row},{answer}\n" for row, answer in enumerate(answers)))
    task = table_task(classes=["rare", "usual"])
    assert labels(read_submitted(tmp_path / "p.csv", task, unlabelled(10))) == answers


def test_labels_that_are_numbers_match_by_name_not_position(read):
    assert read("id,prediction\n0,1.0\n1,2\n", table_task(classes="123")) == ["1", "2"]


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("glue/cola", (1, 0), ["acceptable", "unacceptable"]),
        ("glue/wnli", (1, 0), ["entailment", "not_entailment"]),
        ("glue/rte", ("entailment", "not_entailment"), ["entailment", "not_entailment"]),
        ("glue/stsb", ("5.200", "-0.1"), [5.2, -0.1]),
    ],
)
def test_glues_official_form(name, written, expected, read):
    assert read("index\tprediction\n0\t{}\n1\t{}\n".format(*written), name, "p.tsv") == expected


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("boolq", ("true", "false"), ["True", "False"]),
        ("wsc", ("True", "False"), ["True", "False"]),
        ("wic", (True, False), ["True", "False"]),
        ("copa", (1, 0), ["choice2", "choice1"]),
        ("record", ("Paris", "New York"), ["Paris", "New York"]),
    ],
)
def test_superglues_official_form(name, written, expected, read):
    text = "\n".join(json.dumps({"idx": idx, "label": label}) for idx, label in enumerate(written))
    assert read(text, f"superglue/{name}", "p.jsonl") == expected


def test_multircs_nested_form(read):
    questions = [
        {"idx": 5, "answers": [{"idx": 1, "label": 0}]},
        {"idx": 6, "answers": [{"idx": 0, "label": 1}]},
    ]
    text = json.dumps({"idx": 9, "passage": {"questions": questions}})
    assert read(text, "superglue/multirc", "p.jsonl") == ["True", "False"]
    with pytest.raises(UsageError, match="row 1 is not in MultiRC's form"):
        read('{"idx": 9, "passage": {"questions": [3]}}', "superglue/multirc", "p.jsonl")


@pytest.mark.parametrize(
    ("rows", "task", "code", "message"),
    [
        ("0,yes", None, "missing_predictions", "lacks 1 of the 2 ids.*'1'"),
        ("0,Paris", "superglue/record", "missing_predictions", "'1'"),
        ("0,Paris\n1,", "superglue/record", "missing_prediction", "row 3"),
        ("0,yes\n1,no\n0,yes", None, "repeated_id", "row 4.*also in row 2"),
        ("0,yes\n1,no\n2,no", None, "unknown_id", "row 4.*no id '2'"),
        ("0,yes\n1,yess", None, "unknown_label", "row 3.*Did you mean yes"),
        ("0,0\n1,1", None, "unknown_label", "row 2.*Write names"),
        ("0,0\n1,1", "glue/rte", "unknown_label", "row 2.*Write names"),
        ("0,0\n1,2", "glue/sst2", "unknown_label", "row 3"),
        ("0,us\n1,Us", table_task(classes=["US", "us"]), "ambiguous_label", "row 3.*US or us"),
        ("0,a\n1,a;z", table_task("multilabel", "ab"), "unknown_label", "row 3.*'z'"),
        ("0,1\n1,nan", "glue/stsb", "bad_number", "row 3"),
        ("0,1e999\n1,1", "glue/stsb", "bad_number", "row 2"),
    ],
)
def test_a_refusal_names_the_file_and_the_row(rows, task, code, message, read):
    with pytest.raises(UsageError, match=rf"p\.csv.*{message}") as refusal:
        read(f"id,prediction\n{rows}\n", task)
    assert refusal.value.code == code


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label,output\n0,yes,no\n1,no,yes\n", "no `prediction` column"),  # `label` is the gold one.
        ("prediction\nyes\nno\n", "no `id` column"),
        ("id,prediction,confidence\n0,yes,97\n1,no,1\n", "row 2.*from 0 to 1"),
    ],
)
def test_unclear_columns_are_refused(text, message, read):
    with pytest.raises(UsageError, match=message):
        read(text)


@pytest.mark.parametrize("prediction", [None, float("nan"), ["Paris"], {"text": "Paris"}])
def test_an_entity_must_be_one_string(prediction):
    with pytest.raises(UsageError, match="row 1"):
        read_submitted([{"id": 0, "prediction": prediction}], task_named("superglue/record"), unlabelled(1))


def test_the_split_column_tells_mnlis_splits_apart():
    splits = [unlabelled(1, name) for name in MNLI.scored]
    rows = [
        {"id": 0, "split": "validation_mismatched", "prediction": "neutral"},
        {"id": 0, "split": "validation_matched", "prediction": "entailment"},
    ]
    assert list(map(labels, read_submitted_splits(rows, MNLI.task, splits))) == [["entailment"], ["neutral"]]
    with pytest.raises(UsageError, match="no rows for the validation_matched split"):
        read_submitted(rows[:1], MNLI.task, splits[0])
    with pytest.raises(UsageError, match="does not say which split"):
        read_submitted_splits([{"id": 0, "prediction": "neutral"}], MNLI.task, splits)


def zipped(path, files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def read_rte(path, **limits):
    return labels(Submission(path, **limits).read(BENCHMARKS["glue/rte"], [unlabelled(1)])[0])


RTE_FILE = "index\tprediction\n0\tentailment\n"


def test_official_file_names():
    def names(suite):
        benchmarks = SUITES[suite].benchmarks + SUITES[suite].diagnostics
        return {official_file(benchmark, split) for benchmark in benchmarks for split in benchmark.scored}

    glue = ["CoLA", "SST-2", "MRPC", "STS-B", "QQP", "MNLI-m", "MNLI-mm", "QNLI", "RTE", "WNLI", "AX"]
    superglue = ["BoolQ", "CB", "COPA", "MultiRC", "ReCoRD", "RTE", "WiC", "WSC", "AX-b", "AX-g"]
    assert names("glue") == {f"{name}.tsv" for name in glue}
    assert names("superglue") == {f"{name}.jsonl" for name in superglue}


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
@pytest.mark.parametrize("form", ["folder", "zip"])
def test_a_whole_suite(suite, form, tmp_path):
    path, splits = tmp_path / "files", {}
    for benchmark in suite.benchmarks:
        splits[benchmark.name] = [
            benchmark_split(benchmark.task, 6, name, seed) for seed, name in enumerate(benchmark.scored)
        ]
        for split in splits[benchmark.name]:
            gold = gold_predictions(benchmark.task, split)
            rows = [{"idx": idx, "label": label} for idx, label in enumerate(gold)]
            write_table(path / official_file(benchmark, split.name), rows)
    if form == "zip":
        files = {f"run/{file.name}": file.read_bytes() for file in path.iterdir()}
        path = zipped(tmp_path / "s.zip", files | {"__MACOSX/run/._RTE.tsv": "", "README.txt": ""})

    submission = Submission(path)
    submission.require(suite.benchmarks)
    assert [submission.has(benchmark) for benchmark in (suite.benchmarks[0], suite.diagnostics[0])] == [1, 0]
    for benchmark in suite.benchmarks:
        expected = [gold_predictions(benchmark.task, split) for split in splits[benchmark.name]]
        assert list(map(labels, submission.read(benchmark, splits[benchmark.name]))) == expected


def test_mnli_may_be_one_file_of_another_format(tmp_path):
    rows = [{"id": 0, "split": name, "prediction": "neutral"} for name in MNLI.scored]
    write_table(tmp_path / "mnli.parquet", rows)
    split = unlabelled(1)
    found = Submission(tmp_path).read(MNLI, [replace(split, name=name) for name in MNLI.scored])
    assert list(map(labels, found)) == [["neutral"]] * 2


def test_all_missing_files_are_named_at_once(tmp_path):
    submission = Submission(zipped(tmp_path / "s.zip", {"RTE.tsv": RTE_FILE, "MNLI-m.tsv": RTE_FILE}))
    with pytest.raises(UsageError, match=r"lacks CoLA.tsv, .*QQP.tsv, MNLI-mm.tsv, QNLI.tsv, WNLI.tsv\."):
        submission.require(SUITES["glue"].benchmarks)


def test_an_archives_own_paths_are_never_written(tmp_path):
    outside = tmp_path / "outside" / "RTE.tsv"
    assert read_rte(zipped(tmp_path / "s.zip", {f"{'../' * 20}{outside}": RTE_FILE})) == ["entailment"]
    assert not outside.exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a/RTE.tsv": RTE_FILE, "b/rte.csv": RTE_FILE}, "both a/RTE.tsv and b/rte.csv"),
        ({"a/RTE.tsv": RTE_FILE + "1\tentailment\n"}, r"s\.zip/a/RTE\.tsv, row 3"),
        ({"RTE.tsv": " " * 1001}, "past the limit"),
        (dict.fromkeys(map(str, range(1001)), ""), "past the limit"),
    ],
)
def test_a_bad_archive_is_refused(files, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read_rte(zipped(tmp_path / "s.zip", files), max_unpacked_bytes=1000)


def test_an_unreadable_archive_is_refused(tmp_path):
    damaged = zipped(tmp_path / "damaged.zip", {"RTE.tsv": RTE_FILE}, zipfile.ZIP_STORED)
    damaged.write_bytes(damaged.read_bytes().replace(b"entailment", b"Entailment"))
    unbounded = zipped(tmp_path / "bzip2.zip", {"RTE.tsv": RTE_FILE}, zipfile.ZIP_BZIP2)
    (tmp_path / "RTE.tsv").write_text(RTE_FILE)
    for path in (damaged, unbounded, tmp_path / "RTE.tsv", tmp_path / "absent.zip"):
        with pytest.raises(UsageError, match="cannot be read") as refusal:
            read_rte(path)
        assert refusal.value.code == "bad_archive"
