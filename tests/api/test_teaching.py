import json

import pytest

import gluetune
from gluetune import UsageError
from gluetune.pipeline.language_models.endpoint import Endpoint
from gluetune.pipeline.stages.teachers import Teacher
from tests.support import runs
from tests.support.boards import write_csv
from tests.support.tiny import BAD, CHAT_TEMPLATE, GOOD

API, CLASSES = "openai:teacher", "praise,complaint"
TEXTS = [f"a {word} {thing}" for word in (*GOOD, *BAD) for thing in ("film", "meal", "trip", "book", "day")]
TRUE = [(f"the {word} song", "praise" if word in GOOD else "complaint") for word in (*GOOD, *BAD)]


@pytest.fixture
def asked(monkeypatch):
    """Stands in for an API that knows the task but for one text, and collects its questions."""
    questions = []

    def reply(chat):
        questions.append(chat[-1]["content"])
        text = questions[-1].rpartition("Text:")[2]
        return (
            "Hmm" if "fine day" in text else "praise" if any(word in text for word in GOOD) else "complaint"
        )

    monkeypatch.setattr(Endpoint, "replies", lambda _, chats: list(map(reply, chats)))
    return questions


@pytest.fixture
def folder(tmp_path):
    write_csv(tmp_path / "data/train.csv", ["text"], [[text] for text in TEXTS])
    write_csv(tmp_path / "data/validation.csv", ["text", "label"], TRUE)
    return tmp_path / "data"


def teach(source, out, teacher=API, **options):
    return gluetune.train(
        source, teacher=teacher, out=out, **{"classes": CLASSES, "method": "tfidf"} | options
    )


def warnings(run):
    return {warning.code: warning.message for warning in run.warnings}


def test_a_student_learns_from_class_names_and_is_scored_on_true_labels(asked, folder, tmp_path):
    run = teach(folder, tmp_path / "run", descriptions={"Praise": "they liked it"})
    assert (run.score, run.n, run.protocol.labelled_by, run.protocol.available_rows) == (100, 8, API, 39)
    assert len(asked) == 40 and "- praise: they liked it" in asked[0]
    assert "model-labelled" in warnings(run)["model_labelled"] and "agrees" not in str(run.warnings)
    assert warnings(run)["unparsed"].startswith("1 rows")
    assert "model-labelled by openai:teacher" in json.dumps(gluetune.compare(run).to_json())
    assert teach(folder, run.path, descriptions={"Praise": "they liked it"}, resume=True).score == 100


@pytest.mark.parametrize("mistake", [{"metric": "acuracy"}, {"method": "lora", "model": "./missing"}])
def test_a_mistake_in_the_students_options_costs_no_request(asked, folder, tmp_path, mistake):
    with pytest.raises(UsageError, match=r"acuracy|missing"):
        teach(folder, tmp_path / "run", **mistake)
    assert not asked


def test_a_wrong_file_or_column_is_named(asked, folder, tmp_path):
    with pytest.raises(UsageError, match="nowhere"):
        teach(tmp_path / "nowhere.csv", tmp_path / "run")
    for option in ("text", "group"):
        with pytest.raises(UsageError, match="txt"):
            teach(folder / "train.csv", tmp_path / "run", **{option: "txt"})


def test_a_score_on_the_teachers_labels_says_so_and_other_columns_are_no_labels(asked, tmp_path):
    rows = [{"text": text, "channel": ("mail", "phone")[at % 2]} for at, text in enumerate(TEXTS)]
    run = teach(rows, tmp_path / "run", limit=30)
    assert len(asked) == 30 and "agrees with the teacher" in warnings(run)["model_labelled"]


def test_a_labelled_table_is_distilled_from_written_answers(asked, train):
    rows = [{"text": text, "label": "praise" if at < 20 else "complaint"} for at, text in enumerate(TEXTS)]
    run = train(rows, method="distill", teacher=API, classes=CLASSES, validation=0, steps=14)
    assert (run.protocol.labelled_by, run.protocol.teachers, run.protocol.trained_rows) == (None, [API], 40)
    assert all(line["loss"] < 100 for line in runs.lines(run.path / "log.jsonl"))


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("llama", {"chat_template": CHAT_TEMPLATE}, {}),
        ("t5", {}, {"answer_by": "likelihood"}),
        ("bert", {"labels": ("contradiction", "neutral", "entailment")}, None),
    ],
)
def test_a_local_teacher_labels_rows_as_it_predicts_them(
    tiny, folder, tmp_path, monkeypatch, family, settings, options
):
    model, rows, given = tiny(family, **settings), folder / "train.csv", []
    if options is None:
        judge = gluetune.train(rows, model=model, method="zero-shot", classes=CLASSES, out=tmp_path / "judge")
        expected = gluetune.predict(judge, rows).rows
    else:
        expected = gluetune.predict(model, rows, classes=CLASSES, **options).rows

    # A random teacher may give every row one class, so its answers are caught before a student refuses them.
    def catch(teacher, examples, answers=Teacher.answers):
        given.extend(answers(teacher, examples))
        raise runs.Crash

    monkeypatch.setattr(Teacher, "answers", catch)
    with pytest.raises(runs.Crash):
        teach(rows, tmp_path / "run", model)
    assert [each.probabilities for each in given] == [pytest.approx(row["probabilities"]) for row in expected]


def test_an_evaluation_teaches_with_its_demonstrations(asked, folder, tmp_path):
    gluetune.evaluate(API, folder / "validation.csv", shots=2, out=tmp_path / "teacher")
    run = teach(folder, tmp_path / "run", tmp_path / "teacher")
    assert (run.protocol.labelled_by, run.n, run.leak) == ("2-shot on openai:teacher", 6, 2)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"epsilon": 8, "method": "lora"}, "not_private"),
        ({"classes": None}, "missing_label"),
        ({"model": API, "method": "lora"}, "bad_option"),
        ({"validation": "nowhere.csv"}, "missing_file"),
        ({"method": "no-such-method"}, "unknown_method"),
        ({"descriptions": {"lunch": "food"}}, "bad_descriptions"),
    ],
)
def test_a_mistake_is_refused_before_any_row_is_sent(asked, folder, tmp_path, options, code):
    with pytest.raises(UsageError) as refusal:
        teach(folder / "train.csv", tmp_path / "run", **options)
    assert (refusal.value.code, asked) == (code, [])


def test_a_teacher_that_gives_one_class_is_refused(asked, tmp_path):
    with pytest.raises(UsageError, match="only the class 'complaint'"):
        teach([{"text": text} for text in TEXTS[20:]], tmp_path / "run")


def test_what_is_built_on_a_student_is_marked_as_model_labelled_too(asked, folder, tmp_path, tiny):
    student = teach(folder, tmp_path / "student", method="lora", model=tiny("bert"), steps=1)
    continued = gluetune.train(folder / "validation.csv", init_from=student, steps=1, out=tmp_path / "next")
    assert "model-labelled" in continued.protocol.warm_starts[0]
    other = teach(folder, tmp_path / "other")
    assert gluetune.ensemble(student, other, out=tmp_path / "both").protocol.labelled_by == API


def test_a_column_of_numbers_is_not_silently_taken_for_the_labels(asked, tmp_path):
    rows = [{"text": text, "urgency": at % 2} for at, text in enumerate(TEXTS)]
    with pytest.raises(UsageError, match="--label none"):
        teach(rows, tmp_path / "run")
    assert teach(rows, tmp_path / "run", label="none").protocol.labelled_by == API


def test_the_students_export_says_that_its_rows_were_model_labelled(asked, folder, tmp_path, tiny):
    run = teach(folder / "train.csv", tmp_path / "run", model=tiny("bert"), method="full", steps=1)
    gluetune.export(run, format="transformers", out=tmp_path / "export")
    assert "The rows were model-labelled" in (tmp_path / "export/README.md").read_text()
    gluetune.report(run)
    assert "model-labelled" in (run.path / "report.html").read_text()
