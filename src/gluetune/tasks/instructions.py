"""Words each task as an instruction, for chat models and for any model that answers by generation."""

from collections.abc import Mapping, Sequence

from gluetune.tasks.task import Example, Prompt, Task
from gluetune.tasks.templates import MASK, literal, render_text

_SENTIMENT = "Review: {sentence}\nWhat is the sentiment of this review?"
_SAME_MEANING = "Sentence 1: {sentence1}\nSentence 2: {sentence2}\nDo these sentences mean the same thing?"
_FOLLOWS = 'Text: {sentence1}\nDoes it follow from the text that "{sentence2}" is true?'
_PREMISE = 'Text: {premise}\nDoes it follow from the text that "{hypothesis}" is true?'
_THREE_WAY = 'Text: {premise}\nGiven the text, is "{hypothesis}" true?'
_NO_YES, _YES_NO = ("No", "Yes"), ("Yes", "No")

#: By benchmark, its question and the word for each class, in the classes' order.
_QUESTIONS: dict[str, tuple[str, tuple[str, ...]]] = {
    "glue/cola": ("Sentence: {sentence}\nIs this sentence grammatical English?", _NO_YES),
    "glue/sst2": (_SENTIMENT, ("Negative", "Positive")),
    "glue/mrpc": (_SAME_MEANING, _NO_YES),
    "glue/stsb": (_SAME_MEANING, _NO_YES),
    "glue/qqp": (
        "Question 1: {question1}\nQuestion 2: {question2}\nDo these questions ask the same thing?",
        _NO_YES,
    ),
    "glue/mnli": (_THREE_WAY, ("Yes", "Maybe", "No")),
    "glue/ax": (_THREE_WAY, ("Yes", "Maybe", "No")),
    "glue/qnli": ("Question: {question}\nText: {sentence}\nDoes the text answer the question?", _YES_NO),
    "glue/rte": (_FOLLOWS, _YES_NO),
    "glue/wnli": (_FOLLOWS, _NO_YES),
    "sst/binary": (_SENTIMENT, ("Negative", "Positive")),
    "sst/fine": (_SENTIMENT, ("Very negative", "Negative", "Neutral", "Positive", "Very positive")),
    "superglue/boolq": ("Passage: {passage}\nQuestion: {question|question}", _NO_YES),
    "superglue/cb": (_THREE_WAY, ("Yes", "No", "Maybe")),
    "superglue/copa": (
        "{premise} What was the {question} of this?\nA. {choice1}\nB. {choice2}",
        ("A", "B"),
    ),
    "superglue/multirc": (
        'Passage: {paragraph|no_tags}\nQuestion: {question}\nIs "{answer}" a correct answer?',
        _NO_YES,
    ),
    "superglue/rte": (_PREMISE, _YES_NO),
    "superglue/axb": (_FOLLOWS, _YES_NO),
    "superglue/axg": (_PREMISE, _YES_NO),
    "superglue/wic": (
        "Sentence 1: {sentence1}\nSentence 2: {sentence2}\n"
        'Does the word "{word}" have the same meaning in both sentences?',
        _NO_YES,
    ),
    "superglue/wsc": (
        'Text: {text|marked}\nIn this text, does "# {span2_text} #" refer to "* {span1_text} *"?',
        _NO_YES,
    ),
}
_OWN_CHOICES = ("{choice}",)
# A small model can tell which of two sentences is likelier long before it can tell which letter to write.
_COPA_BY_LIKELIHOOD = Prompt("{premise} What was the {question} of this?", _OWN_CHOICES, loss="gold")
_RECORD = Prompt(
    "Passage: {passage|bullets}\nSentence: {query}\nWhich of these stands for @placeholder: {choices}?\n"
    "Answer with that name only.",
    _OWN_CHOICES,
)
_SIMILARITY = Prompt(
    "Sentence 1: {sentence1}\nSentence 2: {sentence2}\nHow alike in meaning are these sentences, from 0 "
    "(unrelated) to 5 (the same)?\nAnswer with a number only.",
    (),
)
#: The answer in a multi-label task when no class applies.
NONE_APPLIES = "none"


def instruction(
    task: Task,
    *,
    generated: bool = False,
    words: Sequence[str] | None = None,
    descriptions: Mapping[str, str] | None = None,
) -> Prompt:
    """Return the user's message that asks for one row's label, with the answers that stand for the labels.

    Args:
        task: A benchmark has its own question. Any other task is asked by its class names.
        generated: Whether the model writes its answer. Otherwise the answers are compared by likelihood.
        words: The word for each class, in place of the usual ones.
        descriptions: What each class means, by class name.
    """
    name = None if task.columns else task.name
    if name == "superglue/record":
        return _RECORD
    if name == "superglue/copa" and not generated:
        return _COPA_BY_LIKELIHOOD
    if name == "glue/stsb" and generated:
        return _SIMILARITY
    if name in _QUESTIONS:
        question, usual = _QUESTIONS[name]
        words = words or usual
        meanings = f"The answers mean:\n{_listed(task, words, descriptions)}\n\n" if descriptions else ""
        offered = f"{', '.join(map(_plain, words[:-1]))} or {_plain(words[-1])}"
        values = task.bounds or ()
        return Prompt(f"{meanings}{question}\nAnswer with {offered} only.", tuple(map(_plain, words)), values)
    return _by_class_names(task, words or _spoken(task.classes), descriptions)


def _by_class_names(task: Task, words: Sequence[str], descriptions: Mapping[str, str] | None) -> Prompt:
    """Word a task that has no question of its own. The classes come first, so that all rows share them."""
    titles = {"text": "Text", "text_pair": "Second text"}
    row = "\n".join(f"{titles.get(field, field.capitalize())}: {{{field}}}" for field in task.fields)
    if task.kind in ("choice", "entity"):
        return Prompt(f"{row}\nWhich of these is right: {{choices}}?\nAnswer with it only.", _OWN_CHOICES)
    if task.kind == "number":
        scale = f" from {task.bounds[0]:g} to {task.bounds[1]:g}" if task.bounds else ""
        rated = _plain(" and ".join(task.columns.get("label", ()))) or "score"
        return Prompt(f"{row}\nWhat is its {rated}{scale}?\nAnswer with a number only.", ())
    if task.kind == "multilabel":
        ask = "Say which of these classes apply to the text:"
        form = f"Answer only with the names of those that apply, separated by commas, or with {NONE_APPLIES}."
    else:
        ask, form = "Classify the text as one of these classes:", "Answer with the name of its class only."
    return Prompt(f"{ask}\n{_listed(task, words, descriptions)}\n\n{row}\n{form}", tuple(map(_plain, words)))


def _spoken(classes: Sequence[str]) -> Sequence[str]:
    """Return the class names with spaces for underscores, unless two of them would then be the same."""
    spaced = [name.replace("_", " ").strip() for name in classes]
    return spaced if len(set(spaced)) == len(classes) and all(spaced) else classes


def _listed(task: Task, words: Sequence[str], descriptions: Mapping[str, str] | None) -> str:
    meanings = [(descriptions or {}).get(name) for name in task.classes]
    lines = (": ".join(filter(None, pair)) for pair in zip(words, meanings, strict=True))
    return "\n".join(f"- {_plain(line)}" for line in lines)


def _plain(text: str) -> str:
    """Return a user's text in a form that a template cannot read as notation."""
    return literal(text).replace(MASK, MASK.lower())


def as_completion(prompt: Prompt) -> Prompt:
    """Return an instruction as a text that a model without a chat template continues with its answer."""
    answers = tuple(f" {answer}" for answer in prompt.answers)
    return Prompt(f"{prompt.template}\nAnswer:", answers, prompt.values, prompt.loss)


def candidates(prompt: Prompt, example: Example) -> list[str]:
    """Return the text of each possible answer to `example`, in the order of the task's answers."""
    if len(prompt.answers) == 1:
        return [render_text(prompt.answers[0], example, choice) for choice in example.choices]
    return [render_text(answer, example) for answer in prompt.answers]


def solution(task: Task, prompt: Prompt, example: Example) -> str:
    """Return the right answer to a labelled example, as a model should write it."""
    if isinstance(example.label, int | float):
        return f"{example.label:g}"
    correct = example.label if isinstance(example.label, tuple) else (example.label,)
    pairs = zip(task.answers(example), candidates(prompt, example), strict=True)
    right = [text.strip() for name, text in pairs if name in correct]
    return (", ".join(right) or NONE_APPLIES) if task.kind == "multilabel" else [*right, str(correct[0])][0]
