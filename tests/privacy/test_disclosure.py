from gluetune.messages import Notice
from gluetune.runs import disclosure
from gluetune.runs.record import Record, Rows
from gluetune.tasks.task import Task


class LaterRecord(Record):
    commonest_word: str | None = None


def test_a_private_run_keeps_only_what_is_on_the_allow_list():
    record = LaterRecord(
        command="train",
        status="running",
        task=Task("notes", "class", ("text",), metrics=(), inputs=("{text}",), columns={"text": ("text",)}),
        source="/clinic/notes.csv",
        data={"train": Rows(n=9, full_size=9, fingerprint="abc")},
        findings={"words": 12},
        warnings=[Notice("similar_labels", "hiv and HIV"), Notice("few_rows", "Only 9 rows were scored.")],
        commonest_word="insulin",
    )
    disclosure.redact(record)
    stored = record.model_dump_json()
    assert not any(secret in stored for secret in ("clinic", "abc", 'words":12', "HIV", "insulin"))
    assert [warning.code for warning in record.warnings] == ["few_rows"] and record.data["train"].n == 9


def test_a_private_step_logs_only_its_number():
    assert disclosure.public_log_line({"step": 3, "loss": 0.1, "seconds": 2.0, "load": [1]}) == {"step": 3}
