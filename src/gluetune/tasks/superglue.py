"""Declares SuperGLUE's tasks (Wang et al. 2019), with the hub's names and order for fields and classes."""

from dataclasses import replace
from functools import partial

from gluetune.tasks import glue, wording
from gluetune.tasks.benchmark import Suite, sizes, suite_benchmark
from gluetune.tasks.task import Prompt, Task
from gluetune.tasks.wording import NO_YES, TWO_WAY, masked, one_word_answer, seq2seq

_superglue = partial(suite_benchmark, hub_repo="aps/super_glue")

_FALSE_TRUE = ("False", "True")

BOOLQ = _superglue(
    title="BoolQ",
    summary="Answer a yes-or-no question about a passage from Wikipedia.",
    sizes=sizes(9427, 3270, 3245),
    citation="Clark et al. 2019",
    licence="CC BY-SA 3.0",
    human=89.0,
    task=Task(
        name="superglue/boolq",
        kind="class",
        fields=("question", "passage"),
        classes=_FALSE_TRUE,
        metrics=("accuracy",),
        inputs=("{passage}", "{question|question}"),
        cuttable="passage",
        prompts={
            **one_word_answer("{passage} {question|question}", NO_YES),
            "seq2seq": seq2seq("boolq passage: {passage} question: {question}", _FALSE_TRUE),
        },
    ),
)

CB = _superglue(
    title="CB",
    summary="Is the speaker committed to the embedded clause, to its opposite, or to neither?",
    sizes=sizes(250, 56, 250),
    citation="de Marneffe, Simons and Tonhauser 2019",
    licence="None found",
    human=97.35,
    task=Task(
        name="superglue/cb",
        kind="class",
        fields=("premise", "hypothesis"),
        classes=("entailment", "contradiction", "neutral"),  # Not MNLI's order.
        metrics=("macro_f1", "accuracy"),
        inputs=("{premise}", "{hypothesis}"),
        cuttable="premise",
        prompts={
            **one_word_answer(wording.THREE_WAY_QUESTION, ("Yes", "No", "Maybe")),
            "seq2seq": seq2seq(
                "cb hypothesis: {hypothesis} premise: {premise}", ("entailment", "contradiction", "neutral")
            ),
        },
    ),
)

COPA = _superglue(
    title="COPA",
    summary="Which of two sentences is the likelier cause or effect of the premise?",
    sizes=sizes(400, 100, 500),
    citation="Roemmele, Bejan and Gordon 2011",
    licence="BSD 2-clause (as commonly cited)",
    human=100.0,
    task=Task(
        name="superglue/copa",
        kind="choice",
        fields=("premise", "choice1", "choice2", "question"),
        classes=("choice1", "choice2"),
        metrics=("accuracy",),
        inputs=("{premise|no_stop} {question|connective}", "{choice|lower_first_word}"),
        cuttable="premise",
        prompts={
            "masked": masked(
                "{premise} What was the {question}? A: {choice1} B: {choice2} The answer is[MASK].",
                ("A", "B"),
            ),
            "causal": Prompt(
                "{premise|no_stop} {question|connective}", (" {choice|lower_first_word}",), loss="gold"
            ),
            "seq2seq": seq2seq(
                "copa choice1: {choice1} choice2: {choice2} premise: {premise} question: {question}",
                ("choice1", "choice2"),
            ),
        },
    ),
)

MULTIRC = _superglue(
    title="MultiRC",
    summary="Is this a right answer to a question about the passage? Several may be.",
    sizes=sizes(27243, 4848, 9693),
    citation="Khashabi et al. 2018",
    licence="University of Illinois Research and Academic Use License",
    human=66.85,
    task=Task(
        name="superglue/multirc",
        kind="class",
        fields=("paragraph", "question", "answer"),
        classes=_FALSE_TRUE,
        metrics=("f1a", "em"),
        inputs=("{paragraph|no_tags}", "{question} {answer}"),
        cuttable="paragraph",
        prompts={
            **one_word_answer(
                '{paragraph}\nQuestion: {question}\nI found this answer "{answer}". '
                "Is that correct? Yes or No?",
                NO_YES,
            ),
            "seq2seq": seq2seq(
                "multirc question: {question|no_tags} answer: {answer|no_tags} "
                "paragraph: {paragraph|no_tags}",
                _FALSE_TRUE,
            ),
        },
    ),
)

RECORD = _superglue(
    title="ReCoRD",
    summary="Which entity of the news passage fills the blank in the query?",
    sizes=sizes(100730, 10000, 10000),
    citation="Zhang et al. 2018",
    licence="Apache for the CNN/Daily Mail part, the Internet Archive's terms for the rest",
    human=91.5,
    task=Task(
        name="superglue/record",
        kind="entity",
        fields=("passage", "query"),
        metrics=("token_f1", "em"),
        inputs=("{passage|sentences}", "{query|filled}"),
        cuttable="passage",
        # No masked prompt: an entity seldom fits in one token.
        prompts={
            "causal": Prompt("{passage|bullets}\n-", (" {query|filled}",), loss="gold"),
            "seq2seq": seq2seq(
                "record query: {query} entities: {choices} passage: {passage|sentences}", ("{choice}",)
            ),
        },
    ),
)

RTE = _superglue(
    title="RTE",
    summary="Does the premise entail the hypothesis? GLUE's pairs, under other field names.",
    sizes=glue.RTE.sizes,
    citation=glue.RTE.citation,
    licence=glue.RTE.licence,
    human=glue.RTE.human,
    task=Task(
        name="superglue/rte",
        kind="class",
        fields=("premise", "hypothesis"),
        classes=TWO_WAY,
        metrics=("accuracy",),
        inputs=("{premise}", "{hypothesis}"),
        cuttable="premise",
        prompts={
            **wording.two_way_inference("premise", "hypothesis"),
            "seq2seq": seq2seq("rte hypothesis: {hypothesis} premise: {premise}", TWO_WAY),
        },
    ),
)

WIC = _superglue(
    title="WiC",
    summary="Does the word have the same sense in both sentences?",
    sizes=sizes(5428, 638, 1400),
    citation="Pilehvar and Camacho-Collados 2019",
    licence="CC BY-NC 4.0 (as commonly cited)",
    human=80.0,
    task=Task(
        name="superglue/wic",
        kind="class",
        fields=("word", "sentence1", "sentence2"),
        classes=_FALSE_TRUE,
        metrics=("accuracy",),
        inputs=("{sentence1|marked}", "{sentence2|marked}"),
        prompts={
            **one_word_answer(
                'Does the word "{word}" have the same meaning in these two sentences? Yes, No?\n'
                "{sentence1}\n{sentence2}",
                NO_YES,
            ),
            "seq2seq": seq2seq("wic sentence1: {sentence1} sentence2: {sentence2} word: {word}", _FALSE_TRUE),
        },
    ),
)

# The hub also has `wsc.fixed`, which edits some texts and so would not match the official files.
WSC = _superglue(
    title="WSC",
    summary="Does the pronoun refer to this noun phrase?",
    sizes=sizes(554, 104, 146),
    citation="Levesque, Davis and Morgenstern 2012, recast by Wang et al. 2019",
    licence="CC BY 4.0 (as commonly cited)",
    human=100.0,
    task=Task(
        name="superglue/wsc",
        kind="class",
        fields=("text", "span1_text", "span2_text"),
        classes=_FALSE_TRUE,
        metrics=("accuracy",),
        inputs=("{text|marked}",),
        cuttable="text",
        prompts={
            **one_word_answer(
                '{text}\nIn the previous sentence, does the pronoun "{span2_text|lower}" '
                "refer to {span1_text}? Yes or No?",
                NO_YES,
            ),
            "seq2seq": seq2seq("wsc text: {text|marked}", _FALSE_TRUE),
        },
    ),
)

AXB = _superglue(
    title="AX-b",
    summary="GLUE's diagnostic pairs in two classes, for a model of RTE.",
    sizes={"test": 1104},
    scored=("test",),
    citation="Wang et al. 2018 and 2019",
    licence="None found",
    task=replace(
        glue.RTE.task,
        name="superglue/axb",
        metrics=("mcc",),
        prompts={
            **glue.RTE.task.prompts,
            "seq2seq": seq2seq("rte hypothesis: {sentence2} premise: {sentence1}", RTE.task.classes),
        },
    ),
)

AXG = _superglue(
    title="AX-g",
    summary="Pairs that differ only in a pronoun's gender, for a model of RTE.",
    sizes={"test": 356},
    scored=("test",),
    citation="Rudinger et al. 2018 (Winogender), recast by Poliak et al. 2018",
    licence="MIT",
    human=99.5,
    task=replace(RTE.task, name="superglue/axg", metrics=("gender_parity", "accuracy")),
)

SUPERGLUE = Suite(
    "superglue", benchmarks=(BOOLQ, CB, COPA, MULTIRC, RECORD, RTE, WIC, WSC), diagnostics=(AXB, AXG)
)
