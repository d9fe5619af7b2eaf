from statistics import mean

import pytest

from gluetune.tasks.catalog import BENCHMARKS, SUITES, find
from gluetune.tasks.templates import MASK, check


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("glue/sst2", "glue/sst2"),
        ("SST-2", "glue/sst2"),
        ("GLUE/STS-B", "glue/stsb"),
        ("rte", "glue/rte"),
        ("SuperGLUE/RTE", "superglue/rte"),
        ("AX-b", "superglue/axb"),
        ("ax", "glue/ax"),
        ("diagnostic", "glue/ax"),
        ("ReCoRD", "superglue/record"),
    ],
)
def test_find(spelling, name):
    assert find(spelling) is BENCHMARKS[name]


@pytest.mark.parametrize("spelling", ["", "glue", "glue/cb", "sst2.csv", "data/sst2"])
def test_find_nothing(spelling):
    assert find(spelling) is None


@pytest.mark.parametrize(("name", "sizes", "human"), [("glue", (9, 1), 87.05), ("superglue", (8, 2), 89.79)])
def test_suites_add_up_to_the_published_human_scores(name, sizes, human):
    suite = SUITES[name]
    assert (len(suite.benchmarks), len(suite.diagnostics)) == sizes
    assert mean(benchmark.human for benchmark in suite.benchmarks) == pytest.approx(human, abs=0.005)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_declarations_are_consistent(name):
    benchmark = BENCHMARKS[name]
    task = benchmark.task
    assert set(benchmark.scored) <= set(benchmark.sizes)
    assert task.cuttable in (None, *task.fields)
    assert {"masked", "causal", "seq2seq"} - set(task.prompts) == (
        {"masked"} if task.kind == "entity" else set()
    )
    for template in task.inputs:
        check(template, task.fields)
    for style, prompt in task.prompts.items():
        for template in (prompt.template, *prompt.answers):
            check(template, task.fields)
        assert prompt.template.count(MASK) == (style == "masked")
        assert bool(prompt.values) == (task.kind == "number")
        per_choice = task.kind in ("choice", "entity") and len(prompt.answers) == 1
        assert per_choice or len(prompt.answers) == len(prompt.values or task.classes)
        assert (prompt.loss == "gold") == (style == "seq2seq" or per_choice)


def test_t5_scores_similarity_in_fifths():
    prompt = BENCHMARKS["glue/stsb"].task.prompts["seq2seq"]
    assert (len(prompt.answers), prompt.answers[0], prompt.answers[19]) == (26, "0.0", "3.8")
    assert tuple(map(float, prompt.answers)) == prompt.values
