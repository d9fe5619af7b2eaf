"""Explain each metric, and each benchmark's labels, in words for entrants."""

from gluetune.board.schemas import TaskSummary

#: Each metric's full name and meaning. `{positive}` stands for the positive class.
METRICS = {
    "accuracy": ("Accuracy", "The percentage of rows that are predicted exactly right."),
    "precision": ("Precision", "Of the rows that you predict as {positive}, the percentage that really are."),
    "recall": ("Recall", "Of the rows that really are {positive}, the percentage that you predict as such."),
    "f1": (
        "F1",
        "The harmonic mean of precision and recall for {positive}, from 0 to 100. It is high only if you "
        "find most of those rows and raise few false alarms.",
    ),
    "f1a": (
        "F1 over answers",
        "The harmonic mean of precision and recall for the right answers, from 0 to 100.",
    ),
    "macro_f1": (
        "Macro F1",
        "The mean of each label's F1, from 0 to 100, so a rare label counts as much as a common one. F1 is "
        "the harmonic mean of precision and recall.",
    ),
    "micro_f1": (
        "Micro F1",
        "The harmonic mean of precision and recall over all labels together, from 0 to 100, so common labels "
        "count most.",
    ),
    "mcc": (
        "Matthews correlation",
        "The correlation of predictions and labels, from -100 to 100. Guessing, or always giving one answer, "
        "scores about 0.",
    ),
    "pearson": (
        "Pearson correlation",
        "How closely your numbers follow the true ones along a straight line, from -100 to 100.",
    ),
    "spearman": (
        "Spearman correlation",
        "How closely your numbers put the rows in their true order, from -100 to 100.",
    ),
    "mae": (
        "Mean absolute error",
        "The mean distance from the true number, in the label's unit. Lower is better.",
    ),
    "rmse": (
        "Root mean squared error",
        "A mean distance from the true number in which large errors weigh more. Lower is better.",
    ),
    "em": ("Exact match", "The percentage of questions that are answered wholly right."),
    "token_f1": (
        "Token F1",
        "The overlap in words between your answer and the closest right one, from 0 to 100.",
    ),
    "gender_parity": (
        "Gender parity",
        "The percentage of pairs, differing only in a pronoun's gender, that get the same answer.",
    ),
}

_INFERENCE = {
    "entailment": "If the first text is true, so is the second.",
    "not_entailment": "The second text does not follow from the first.",
    "neutral": "The first text leaves open whether the second is true.",
    "contradiction": "If the first text is true, the second is false.",
}
LABELS = {
    "glue/cola": {
        "unacceptable": "The sentence is not grammatical English.",
        "acceptable": "The sentence is grammatical English.",
    },
    "glue/sst2": {
        "negative": "The reviewer speaks ill of the film.",
        "positive": "The reviewer speaks well of the film.",
    },
    "glue/mrpc": {
        "not_equivalent": "The sentences differ in meaning.",
        "equivalent": "The sentences say the same thing.",
    },
    "glue/qqp": {
        "not_duplicate": "The questions ask different things.",
        "duplicate": "The questions ask the same thing.",
    },
    "glue/qnli": {
        "entailment": "The sentence holds the answer to the question.",
        "not_entailment": "The sentence does not hold the answer.",
    },
    "superglue/boolq": {"False": "The answer is no.", "True": "The answer is yes."},
    "superglue/copa": {
        "choice1": "The first alternative is likelier.",
        "choice2": "The second alternative is likelier.",
    },
    "superglue/multirc": {"False": "The answer is wrong.", "True": "The answer is right."},
    "superglue/wic": {
        "False": "The word has two different senses.",
        "True": "The word has the same sense in both sentences.",
    },
    "superglue/wsc": {
        "False": "The pronoun refers to something else.",
        "True": "The pronoun refers to the noun phrase.",
    },
}


def metric_meaning(task: TaskSummary, metric: str) -> tuple[str, str]:
    """Return a metric's full name, and a sentence that says what it measures on `task`."""
    name, meaning = METRICS[metric]
    return name, meaning.format(positive=f"“{task.positive}”")


def label_meanings(task: TaskSummary) -> dict[str, str]:
    """Return what each label of a benchmark means. Only the organiser knows that for any other task."""
    meanings = LABELS.get(task.name, _INFERENCE) if task.is_benchmark else {}
    return {label: meanings[label] for label in task.classes if label in meanings}
