"""Declares the tasks of GLUE (Wang et al. 2018), with the hub's names and order for fields and classes."""

from dataclasses import replace
from functools import partial

from gluetune.tasks import wording
from gluetune.tasks.benchmark import Suite, sizes, suite_benchmark
from gluetune.tasks.task import Prompt, Task
from gluetune.tasks.wording import NO_YES, TWO_WAY, YES_NO, masked, seq2seq

_glue = partial(suite_benchmark, hub_repo="nyu-mll/glue")

_SAME_MEANING = "{sentence1}\n{sentence2}\nDo these two sentences mean the same thing? Yes or No?\n"
_FIFTHS = tuple(step / 5 for step in range(26))

COLA = _glue(
    title="CoLA",
    summary="Is the sentence grammatical?",
    sizes=sizes(8551, 1043, 1063),
    citation="Warstadt, Singh and Bowman",
    licence="Copyright stays with the quoted authors; fair use for research",
    human=66.4,
    task=Task(
        name="glue/cola",
        kind="class",
        fields=("sentence",),
        classes=("unacceptable", "acceptable"),
        metrics=("mcc",),
        inputs=("{sentence}",),
        cuttable="sentence",
        prompts={
            "masked": masked("{sentence} This is[MASK].", ("incorrect", "correct")),
            "causal": Prompt("{sentence} This is", (" incorrect", " correct")),
            "seq2seq": seq2seq("cola sentence: {sentence}", ("unacceptable", "acceptable")),
        },
    ),
)

SST2 = _glue(
    title="SST-2",
    summary="Is the sentence from a film review positive or negative?",
    sizes=sizes(67349, 872, 1821),
    citation="Socher et al. 2013, on reviews collected by Pang and Lee",
    licence="None found",
    human=97.8,
    task=Task(
        name="glue/sst2",
        kind="class",
        fields=("sentence",),
        classes=("negative", "positive"),
        metrics=("accuracy",),
        inputs=("{sentence}",),
        cuttable="sentence",
        has_phrases=True,
        prompts={
            "masked": masked("{sentence} It was[MASK].", ("terrible", "great")),
            "causal": Prompt("{sentence} It was", (" terrible", " great")),
            "seq2seq": seq2seq("sst2 sentence: {sentence}", ("negative", "positive")),
        },
    ),
)

MRPC = _glue(
    title="MRPC",
    summary="Are two sentences from the news paraphrases?",
    sizes=sizes(3668, 408, 1725),
    citation="Dolan and Brockett 2005",
    licence="Microsoft Research Shared Source, non-commercial",
    human=83.55,
    task=Task(
        name="glue/mrpc",
        kind="class",
        fields=("sentence1", "sentence2"),
        classes=("not_equivalent", "equivalent"),
        metrics=("f1", "accuracy"),
        inputs=("{sentence1}", "{sentence2}"),
        prompts={
            "masked": masked(wording.paraphrase_cloze("sentence1", "sentence2"), NO_YES),
            "causal": Prompt(_SAME_MEANING, NO_YES),
            "seq2seq": seq2seq(
                "mrpc sentence1: {sentence1} sentence2: {sentence2}", ("not_equivalent", "equivalent")
            ),
        },
    ),
)

STSB = _glue(
    title="STS-B",
    summary="How alike in meaning are two sentences, from 0 to 5?",
    sizes=sizes(5749, 1500, 1379),
    citation="Cer, Diab, Agirre, Lopez-Gazpio and Specia 2017",
    licence="Scores CC BY-SA 4.0; the texts' terms vary by source",
    human=92.65,
    task=Task(
        name="glue/stsb",
        kind="number",
        fields=("sentence1", "sentence2"),
        bounds=(0.0, 5.0),
        metrics=("pearson", "spearman"),
        inputs=("{sentence1}", "{sentence2}"),
        prompts={
            "masked": masked(wording.paraphrase_cloze("sentence1", "sentence2"), NO_YES, values=(0.0, 5.0)),
            "causal": Prompt(_SAME_MEANING, NO_YES, values=(0.0, 5.0)),
            "seq2seq": seq2seq(
                "stsb sentence1: {sentence1} sentence2: {sentence2}",
                tuple(f"{value:.1f}" for value in _FIFTHS),
                values=_FIFTHS,
            ),
        },
    ),
)

QQP = _glue(
    title="QQP",
    summary="Do two questions from Quora ask the same thing?",
    sizes=sizes(363846, 40430, 390965),
    citation="Iyer, Dandekar and Csernai 2017",
    licence="Quora's terms, non-commercial (as commonly cited)",
    human=69.95,
    task=Task(
        name="glue/qqp",
        kind="class",
        fields=("question1", "question2"),
        classes=("not_duplicate", "duplicate"),
        metrics=("f1", "accuracy"),
        inputs=("{question1}", "{question2}"),
        prompts={
            "masked": masked(wording.paraphrase_cloze("question1", "question2"), NO_YES),
            "causal": Prompt(
                "{question1}\n{question2}\nDo these two questions ask the same thing? Yes or No?\n", NO_YES
            ),
            "seq2seq": seq2seq(
                "qqp question1: {question1} question2: {question2}", ("not_duplicate", "duplicate")
            ),
        },
    ),
)

MNLI = _glue(
    title="MNLI",
    summary="Does the premise entail the hypothesis, contradict it, or neither?",
    sizes={
        "train": 392702,
        "validation_matched": 9815,
        "validation_mismatched": 9832,
        "test_matched": 9796,
        "test_mismatched": 9847,
    },
    scored=("validation_matched", "validation_mismatched"),
    citation="Williams, Nangia and Bowman 2018",
    licence="Mostly the OANC licence, some fiction under Creative Commons (as commonly cited)",
    human=92.4,
    task=Task(
        name="glue/mnli",
        kind="class",
        fields=("premise", "hypothesis"),
        classes=("entailment", "neutral", "contradiction"),
        metrics=("accuracy",),
        inputs=("{premise}", "{hypothesis}"),
        cuttable="premise",
        prompts={
            "masked": masked(wording.inference_cloze("premise", "hypothesis"), ("Yes", "Maybe", "No")),
            "causal": Prompt(wording.THREE_WAY_QUESTION + "\n", ("Yes", "Maybe", "No")),
            "seq2seq": seq2seq(
                "mnli hypothesis: {hypothesis} premise: {premise}", ("entailment", "neutral", "contradiction")
            ),
        },
    ),
)

QNLI = _glue(
    title="QNLI",
    summary="Does the sentence from Wikipedia answer the question?",
    sizes=sizes(104743, 5463, 5463),
    citation="Wang et al. 2018, from SQuAD (Rajpurkar et al. 2016)",
    licence="CC BY-SA 4.0 (as commonly cited)",
    human=91.2,
    task=Task(
        name="glue/qnli",
        kind="class",
        fields=("question", "sentence"),
        classes=TWO_WAY,
        metrics=("accuracy",),
        inputs=("{question}", "{sentence}"),
        cuttable="sentence",
        prompts={
            "masked": masked(wording.inference_cloze("question", "sentence"), YES_NO),
            "causal": Prompt('{sentence}\nDoes this answer the question "{question}"? Yes or No?\n', YES_NO),
            "seq2seq": seq2seq("qnli question: {question} sentence: {sentence}", TWO_WAY),
        },
    ),
)

RTE = _glue(
    title="RTE",
    summary="Does the first text entail the second?",
    sizes=sizes(2490, 277, 3000),
    citation="Dagan, Bar-Haim, Giampiccolo, Bentivogli and co-authors (RTE 1, 2, 3 and 5)",
    licence="None found",
    human=93.6,
    task=Task(
        name="glue/rte",
        kind="class",
        fields=("sentence1", "sentence2"),
        classes=TWO_WAY,
        metrics=("accuracy",),
        inputs=("{sentence1}", "{sentence2}"),
        cuttable="sentence1",
        prompts={
            **wording.two_way_inference("sentence1", "sentence2"),
            "seq2seq": seq2seq("rte sentence1: {sentence1} sentence2: {sentence2}", TWO_WAY),
        },
    ),
)

WNLI = _glue(
    title="WNLI",
    summary="Does the sentence still follow once its pronoun is replaced?",
    sizes=sizes(635, 71, 146),
    citation="Levesque, Davis and Morgenstern 2012, recast by Wang et al. 2018",
    licence="CC BY 4.0 (as commonly cited)",
    human=95.9,
    task=Task(
        name="glue/wnli",
        kind="class",
        fields=("sentence1", "sentence2"),
        classes=("not_entailment", "entailment"),  # The reverse of RTE's order.
        metrics=("accuracy",),
        inputs=("{sentence1}", "{sentence2}"),
        cuttable="sentence1",
        prompts={
            **wording.one_word_answer(wording.two_way_question("sentence1", "sentence2"), NO_YES),
            "seq2seq": seq2seq(
                "wnli sentence1: {sentence1} sentence2: {sentence2}", ("not_entailment", "entailment")
            ),
        },
    ),
)

AX = _glue(
    title="AX",
    summary="Diagnostic pairs for a model of MNLI, tagged by linguistic phenomenon.",
    folder="glue/diagnostic",
    sizes={"test": 1104},
    scored=("test",),
    citation="Wang et al. 2018",
    licence="None found",
    task=replace(MNLI.task, name="glue/ax", metrics=("mcc",)),
)

GLUE = Suite("glue", benchmarks=(COLA, SST2, MRPC, STSB, QQP, MNLI, QNLI, RTE, WNLI), diagnostics=(AX,))
