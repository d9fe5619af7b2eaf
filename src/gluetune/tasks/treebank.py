"""Declares the Stanford Sentiment Treebank (Socher et al. 2013), which has parses and test labels."""

from dataclasses import replace

from gluetune.tasks.glue import SST2
from gluetune.tasks.task import Prompt
from gluetune.tasks.wording import masked, seq2seq

BINARY = replace(
    SST2,
    title="SST binary",
    summary="SST-2 with parses and test labels. It trains on sentences, or with --train-split on phrases.",
    folder="sst-trees",
    sizes={"train": 6920, "validation": 872, "test": 1821},
    human=None,
    task=replace(SST2.task, name="sst/binary"),
)

_GRADES = ("terrible", "bad", "okay", "good", "great")
FINE = replace(
    BINARY,
    title="SST fine",
    summary="The same sentences, and the neutral ones, in five grades.",
    sizes={"train": 8544, "validation": 1101, "test": 2210},
    task=replace(
        SST2.task,
        name="sst/fine",
        classes=("very_negative", "negative", "neutral", "positive", "very_positive"),
        prompts={
            "masked": masked("{sentence} It was[MASK].", _GRADES),
            "causal": Prompt("{sentence} It was", tuple(f" {grade}" for grade in _GRADES)),
            "seq2seq": seq2seq("sst5 sentence: {sentence}", _GRADES),
        },
    ),
)

TREEBANKS = {benchmark.name: benchmark for benchmark in (BINARY, FINE)}
#: By task, the class of each of the treebank's five grades. One past the last class stands for none of them.
CLASS_OF_GRADE = {BINARY.name: (0, 0, 2, 1, 1), FINE.name: (0, 1, 2, 3, 4)}
