import pytest

from gluetune.analysis.scoring import headline
from gluetune.data.dataset import Split
from gluetune.data.tables.declaration import declare
from gluetune.tasks import templates
from gluetune.tasks.catalog import BENCHMARKS, find
from gluetune.tasks.instructions import instruction
from gluetune.tasks.replies import parse_reply
from gluetune.tasks.task import UNPARSED, Example

CLASSES = ("card", "card_declined", "C++", "C")
TASKS = {kind: declare("t", kind, CLASSES, {"text": ("text",)}) for kind in ("class", "multilabel")}
TASKS["number"] = declare("t", "number", (), {"text": ("text",)})


@pytest.mark.parametrize(
    ("task", "reply", "label"),
    [
        ("rte", "Yes", "entailment"),
        ("wnli", "yes.", "entailment"),
        ("rte", "**No**, because it says so.", "not_entailment"),
        ("rte", "<think>Yes. Answer: Yes</think>\nNo", "not_entailment"),
        ("rte", "No, wait.\nThe answer is: **Yes**", "entailment"),
        ("rte", "It says so plainly.\n\nYes", "entailment"),
        ("rte", "<think>\nYes", None),
        ("rte", "There is no way to tell.", None),
        ("rte", "Nobody knows", None),
        ("rte", "Yes or No", None),
        ("cb", "Yes, No, or Maybe?", None),
        ("rte", "", None),
        ("copa", "B. It rained.", "choice2"),
        ("copa", "A man fell.", None),
        ("copa", "It rained", "choice2"),
        ("sst2", "The sentiment is negative.", "negative"),
        ("sst2", "It is not positive.", None),
        ("sst2", "Both positive and negative", None),
        ("sst/fine", "very negative", "very_negative"),
        ("stsb", "3.5 out of 5", 3.5),
        ("stsb", "0", 0.0),
        ("stsb", "Sentence 1 is like sentence 2.\nAnswer: 4", 4.0),
        ("stsb", "7", None),
        ("stsb", "2 or 3", None),
        ("class", "Card declined.", "card_declined"),
        ("class", "`card_declined`", "card_declined"),
        ("class", "c++", "C++"),
        ("class", "cardboard", None),
        ("multilabel", "C, card", ("card", "C")),
        ("multilabel", "None.", ()),
        ("multilabel", "card, lunch", None),
        ("multilabel", "These apply:\n* C\n* card", ("card", "C")),
        ("multilabel", "Answer:\n- C\n- card\n\nBoth are named.", ("card", "C")),
        ("multilabel", "C\ncard", ("card", "C")),
        ("multilabel", "- card\n- lunch\n- C", None),
        ("class", "- card\n- card declined\n- C++", None),
        ("class", "- card\n- C++\nAnswer: card", "card"),
        ("sst2", "It is unlikely to be positive.", None),
        ("number", "2,002", 2002.0),
        ("number", "1.2e+06", 1.2e6),
        ("number", "\N{MINUS SIGN}2", -2.0),
        ("number", "3,5", None),
    ],
)
def test_a_reply_gives_its_label_or_none(task, reply, label):
    task = TASKS.get(task) or find(task).task
    example = Example("0", {}, choices=("It snowed.", "It rained.") if task.kind == "choice" else ())
    assert parse_reply(task, instruction(task, generated=True), example, reply) == label


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_instruction_means_what_the_tasks_other_prompts_mean(name):
    task = BENCHMARKS[name].task
    for generated in (False, True):
        asked = instruction(task, generated=generated)
        templates.check(asked.template, task.fields)
        assert asked.template[:8] != "Classify"
    usual, asked = task.prompts["causal"].answers, instruction(task).answers
    if "Yes" in usual:
        assert asked == usual
    elif "Positive" in asked:
        assert [word.lower().replace(" ", "_") for word in asked] == list(task.classes)


def test_an_unparsed_reply_is_wrong_on_a_negative_row_too():
    task = find("mrpc").task
    no, yes = task.classes
    rows = Split("validation", [Example("0", {}, yes), Example("1", {}, no)], 2)
    assert headline(task, [(rows, [yes, UNPARSED])], "f1") == pytest.approx(200 / 3)
    assert headline(task, [(rows, [UNPARSED, UNPARSED])], "accuracy") == 0
