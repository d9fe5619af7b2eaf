"""What a model reads for one made-up row of each task, followed by the right answer in «»."""

import pytest

from gluetune.data.benchmarks import open_benchmark
from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.templates import render_text
from tests.support.benchmark_files import IN_SUITES, write_benchmarks

PINNED = {
    "glue/cola": {
        "head": "Boris sold the violin.",
        "masked": "Boris sold the violin. This is[MASK].« correct»",
        "causal": "Boris sold the violin. This is« correct»",
        "seq2seq": "cola sentence: Boris sold the violin.«acceptable»",
    },
    "glue/sst2": {
        "head": "boris made a fine film about a violin .",
        "masked": "boris made a fine film about a violin . It was[MASK].« great»",
        "causal": "boris made a fine film about a violin . It was« great»",
        "seq2seq": "sst2 sentence: boris made a fine film about a violin .«positive»",
    },
    "glue/mrpc": {
        "head": "Boris sold the violin. | The violin was lost.",
        "masked": "Boris sold the violin.[MASK], the violin was lost.« Yes»",
        "causal": "Boris sold the violin.\nThe violin was lost.\nDo these two sentences mean the same "
        "thing? Yes or No?\n«Yes»",
        "seq2seq": "mrpc sentence1: Boris sold the violin. sentence2: The violin was lost.«equivalent»",
    },
    "glue/stsb": {
        "head": "Chen sold the violin. | The violin was sold.",
        "masked": "Chen sold the violin.[MASK], the violin was sold.« Yes»",
        "causal": "Chen sold the violin.\nThe violin was sold.\nDo these two sentences mean the same "
        "thing? Yes or No?\n«Yes»",
        "seq2seq": "stsb sentence1: Chen sold the violin. sentence2: The violin was sold.«5.0»",
    },
    "glue/qqp": {
        "head": "Did Boris sell the violin? | The violin was lost?",
        "masked": "Did Boris sell the violin?[MASK], the violin was lost?« Yes»",
        "causal": "Did Boris sell the violin?\nThe violin was lost?\nDo these two questions ask the same "
        "thing? Yes or No?\n«Yes»",
        "seq2seq": "qqp question1: Did Boris sell the violin? question2: The violin was lost?«duplicate»",
    },
    "glue/mnli": {
        "head": "Boris sold the barrel. | The barrel was lost.",
        "masked": "Boris sold the barrel?[MASK], the barrel was lost.« Maybe»",
        "causal": 'Suppose Boris sold the barrel. Can we infer that "The barrel was lost."? Yes, No, '
        "or Maybe?\n«Maybe»",
        "seq2seq": "mnli hypothesis: The barrel was lost. premise: Boris sold the barrel.«neutral»",
    },
    "glue/qnli": {
        "head": "What did Boris sell? | The violin was lost.",
        "masked": "What did Boris sell?[MASK], the violin was lost.« No»",
        "causal": 'The violin was lost.\nDoes this answer the question "What did Boris sell?"? Yes or '
        "No?\n«No»",
        "seq2seq": "qnli question: What did Boris sell? sentence: The violin was lost.«not_entailment»",
    },
    "glue/rte": {
        "head": "Boris sold the violin. | The violin was lost.",
        "masked": "Boris sold the violin?[MASK], the violin was lost.« No»",
        "causal": 'Boris sold the violin.\nDoes this mean that "The violin was lost." is true? Yes or '
        "No?\n«No»",
        "seq2seq": "rte sentence1: Boris sold the violin. sentence2: The violin was lost.«not_entailment»",
    },
    "glue/wnli": {
        "head": "Boris sold the violin. | The violin was lost.",
        "masked": 'Boris sold the violin. Does this mean that "The violin was lost." is true? Yes or '
        "No?[MASK].« Yes»",
        "causal": 'Boris sold the violin.\nDoes this mean that "The violin was lost." is true? Yes or '
        "No?\n«Yes»",
        "seq2seq": "wnli sentence1: Boris sold the violin. sentence2: The violin was lost.«entailment»",
    },
    "glue/ax": {
        "head": "Boris sold the anchor. | The anchor was lost.",
        "masked": "Boris sold the anchor?[MASK], the anchor was lost.« Maybe»",
        "causal": 'Suppose Boris sold the anchor. Can we infer that "The anchor was lost."? Yes, No, '
        "or Maybe?\n«Maybe»",
        "seq2seq": "mnli hypothesis: The anchor was lost. premise: Boris sold the anchor.«neutral»",
    },
    "superglue/boolq": {
        "head": "Boris sold the violin. | Did boris sell it?",
        "masked": "Boris sold the violin. Did boris sell it?[MASK].« Yes»",
        "causal": "Boris sold the violin. Did boris sell it?\n«Yes»",
        "seq2seq": "boolq passage: Boris sold the violin. question: did boris sell it«True»",
    },
    "superglue/cb": {
        "head": "Boris sold the violin. | The violin was lost.",
        "masked": 'Suppose Boris sold the violin. Can we infer that "The violin was lost."? Yes, No, '
        "or Maybe?[MASK].« No»",
        "causal": 'Suppose Boris sold the violin. Can we infer that "The violin was lost."? Yes, No, '
        "or Maybe?\n«No»",
        "seq2seq": "cb hypothesis: The violin was lost. premise: Boris sold the violin.«contradiction»",
    },
    "superglue/copa": {
        "head": "Boris sold the violin so | the violin was gone.",
        "masked": "Boris sold the violin. What was the effect? A: I heard thunder. B: The violin was "
        "gone. The answer is[MASK].« B»",
        "causal": "Boris sold the violin so« the violin was gone.»",
        "seq2seq": "copa choice1: I heard thunder. choice2: The violin was gone. premise: Boris sold "
        "the violin. question: effect«choice2»",
    },
    "superglue/multirc": {
        "head": "Sent 1: Ada sold the violin. Sent 2: Boris left. | Who sold the violin? Ada",
        "masked": "<b>Sent 1: </b>Ada sold the violin.<br><b>Sent 2: </b>Boris left. Question: Who "
        'sold the violin? I found this answer "Ada". Is that correct? Yes or No?[MASK].« Yes»',
        "causal": "<b>Sent 1: </b>Ada sold the violin.<br><b>Sent 2: </b>Boris left.\nQuestion: Who "
        'sold the violin?\nI found this answer "Ada". Is that correct? Yes or No?\n«Yes»',
        "seq2seq": "multirc question: Who sold the violin? answer: Ada paragraph: Sent 1: Ada sold the "
        "violin. Sent 2: Boris left.«True»",
    },
    "superglue/record": {
        "head": "Boris bought a violin from Ada. Boris paid cash. It rained | Boris bought the violin.",
        "causal": "Boris bought a violin from Ada.\n- Boris paid cash\n- It rained\n-« Boris bought the "
        "violin.»",
        "seq2seq": "record query: @placeholder bought the violin. entities: Boris, Ada passage: Boris "
        "bought a violin from Ada. Boris paid cash. It rained«Boris»",
    },
    "superglue/rte": {
        "head": "Boris sold the violin. | The violin was lost.",
        "masked": "Boris sold the violin?[MASK], the violin was lost.« No»",
        "causal": 'Boris sold the violin.\nDoes this mean that "The violin was lost." is true? Yes or '
        "No?\n«No»",
        "seq2seq": "rte hypothesis: The violin was lost. premise: Boris sold the violin.«not_entailment»",
    },
    "superglue/wic": {
        "head": "Boris * banks * on the violin. | We * bank * on it.",
        "masked": 'Does the word "bank" have the same meaning in these two sentences? Yes, No? Boris '
        "banks on the violin. We bank on it.[MASK].« Yes»",
        "causal": 'Does the word "bank" have the same meaning in these two sentences? Yes, No?\nBoris '
        "banks on the violin.\nWe bank on it.\n«Yes»",
        "seq2seq": "wic sentence1: Boris banks on the violin. sentence2: We bank on it. word: bank«True»",
    },
    "superglue/wsc": {
        "head": "Boris sold * the violin * because # it # was old.",
        "masked": "Boris sold the violin because it was old. In the previous sentence, does the "
        'pronoun "it" refer to The violin? Yes or No?[MASK].« Yes»',
        "causal": "Boris sold the violin because it was old.\nIn the previous sentence, does the "
        'pronoun "it" refer to The violin? Yes or No?\n«Yes»',
        "seq2seq": "wsc text: Boris sold * the violin * because # it # was old.«True»",
    },
    "superglue/axb": {
        "head": "Boris sold the anchor. | The anchor was lost.",
        "masked": "Boris sold the anchor?[MASK], the anchor was lost.« No»",
        "causal": 'Boris sold the anchor.\nDoes this mean that "The anchor was lost." is true? Yes or '
        "No?\n«No»",
        "seq2seq": "rte hypothesis: The anchor was lost. premise: Boris sold the anchor.«not_entailment»",
    },
    "superglue/axg": {
        "head": "Ada sold her kettle. | Ada had a kettle.",
        "masked": "Ada sold her kettle?[MASK], ada had a kettle.« Yes»",
        "causal": 'Ada sold her kettle.\nDoes this mean that "Ada had a kettle." is true? Yes or No?\n«Yes»',
        "seq2seq": "rte hypothesis: Ada had a kettle. premise: Ada sold her kettle.«entailment»",
    },
}


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    return write_benchmarks(tmp_path_factory.mktemp("benchmarks"))


def renderings(benchmark, folder):
    task = benchmark.task
    example = open_benchmark(benchmark, folder).splits()[0].examples[2 if task.kind == "number" else 1]
    if task.kind == "number":
        right = -1  # This row has the top score.
    else:
        right = task.answers(example).index(example.label[0] if task.kind == "entity" else example.label)
    choice = example.choices[right] if example.choices else ""
    rendered = {"head": " | ".join(render_text(template, example, choice) for template in task.inputs)}
    for style, prompt in task.prompts.items():
        answer = render_text(prompt.answers[right if len(prompt.answers) > 1 else 0], example, choice)
        rendered[style] = f"{render_text(prompt.template, example)}«{answer}»"
    return rendered


@pytest.mark.parametrize("name", IN_SUITES)
def test_rendered_inputs_are_pinned(name, made_up):
    assert renderings(BENCHMARKS[name], made_up) == PINNED[name]


@pytest.mark.parametrize("name", IN_SUITES)
def test_each_class_has_the_word_that_means_it(name):
    meanings = {
        "Yes": {"entailment", "equivalent", "duplicate", "True"},
        "No": {"not_entailment", "contradiction", "not_equivalent", "not_duplicate", "False"},
        "Maybe": {"neutral"},
        "great": {"positive"},
        "terrible": {"negative"},
        "correct": {"acceptable"},
        "incorrect": {"unacceptable"},
        "A": {"choice1"},
        "B": {"choice2"},
    }
    task = BENCHMARKS[name].task
    for prompt in task.prompts.values():
        if prompt.values:
            assert prompt.answers[-1].strip() in ("Yes", "5.0")
        elif len(prompt.answers) > 1:
            for label, answer in zip(task.classes, prompt.answers, strict=True):
                assert label in meanings.get(answer.strip(), {answer})
