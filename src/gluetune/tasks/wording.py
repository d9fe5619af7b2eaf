"""Ways of asking a language model that several benchmarks share.

The wording is that of LM-BFF (masked), MeZO (causal) and T5 (seq2seq), so that scores compare with
theirs. A task that those papers leave out is asked in the same style.
"""

from gluetune.tasks.task import Prompt
from gluetune.tasks.templates import MASK

NO_YES = ("No", "Yes")
YES_NO = ("Yes", "No")


def masked(template: str, words: tuple[str, ...], values: tuple[float, ...] = ()) -> Prompt:
    """In most vocabularies a word in mid-sentence is one token only with the space before it."""
    return Prompt(template, tuple(f" {word}" for word in words), values)


def seq2seq(template: str, targets: tuple[str, ...], values: tuple[float, ...] = ()) -> Prompt:
    return Prompt(template, targets, values, loss="gold")


def one_word_answer(question: str, words: tuple[str, ...]) -> dict[str, Prompt]:
    """A causal model answers on the next line, and a masked model's blank stands in that place."""
    return {
        "masked": masked(question.replace("\n", " ") + f"{MASK}.", words),
        "causal": Prompt(f"{question}\n", words),
    }


def paraphrase_cloze(first: str, second: str) -> str:
    return f"{{{first}}}{MASK}, {{{second}|lower_first}}"


def inference_cloze(premise: str, hypothesis: str) -> str:
    return f"{{{premise}|chop}}?{MASK}, {{{hypothesis}|lower_first}}"


def two_way_question(premise: str, hypothesis: str) -> str:
    return f'{{{premise}}}\nDoes this mean that "{{{hypothesis}}}" is true? Yes or No?'


THREE_WAY_QUESTION = 'Suppose {premise} Can we infer that "{hypothesis}"? Yes, No, or Maybe?'


def two_way_inference(premise: str, hypothesis: str) -> dict[str, Prompt]:
    """RTE's masked and causal prompts, for the classes entailment and not_entailment."""
    return {
        "masked": masked(inference_cloze(premise, hypothesis), YES_NO),
        "causal": Prompt(two_way_question(premise, hypothesis) + "\n", YES_NO),
    }
