"""Builds the prompts that several benchmarks have in common.

The wording is that of LM-BFF (masked), MeZO (causal) and T5 (seq2seq), so that scores compare with theirs. A
task that those papers leave out is asked in the same style.
"""

from gluetune.tasks.task import Prompt
from gluetune.tasks.templates import MASK

NO_YES = ("No", "Yes")
YES_NO = ("Yes", "No")
#: The classes of two-way inference, which are also the words that T5 answers with.
TWO_WAY = ("entailment", "not_entailment")


def masked(template: str, words: tuple[str, ...], values: tuple[float, ...] = ()) -> Prompt:
    """Return a cloze prompt for a masked language model, with one label word per class.

    Each word gets a leading space, without which most vocabularies do not have it as one token.
    """
    return Prompt(template, tuple(f" {word}" for word in words), values)


def seq2seq(template: str, targets: tuple[str, ...], values: tuple[float, ...] = ()) -> Prompt:
    """Return a prompt for an encoder-decoder model, which is trained to generate the right target."""
    return Prompt(template, targets, values, loss="gold")


def one_word_answer(question: str, words: tuple[str, ...]) -> dict[str, Prompt]:
    """Return the masked and causal prompts for a question whose answer is one word.

    A causal model answers on the next line, and a masked model's mask stands in that place.
    """
    return {
        "masked": masked(question.replace("\n", " ") + f"{MASK}.", words),
        "causal": Prompt(f"{question}\n", words),
    }


def paraphrase_cloze(first: str, second: str) -> str:
    """Return LM-BFF's template for a pair of paraphrases, given the names of the two fields."""
    return f"{{{first}}}{MASK}, {{{second}|lower_first}}"


def inference_cloze(premise: str, hypothesis: str) -> str:
    """Return LM-BFF's template for natural language inference, given the names of the two fields."""
    return f"{{{premise}|chop}}?{MASK}, {{{hypothesis}|lower_first}}"


def two_way_question(premise: str, hypothesis: str) -> str:
    """Return MeZO's yes-or-no template for entailment, given the names of the two fields."""
    return f'{{{premise}}}\nDoes this mean that "{{{hypothesis}}}" is true? Yes or No?'


THREE_WAY_QUESTION = 'Suppose {premise} Can we infer that "{hypothesis}"? Yes, No, or Maybe?'


def two_way_inference(premise: str, hypothesis: str) -> dict[str, Prompt]:
    """Return RTE's masked and causal prompts, for the classes entailment and not_entailment."""
    return {
        "masked": masked(inference_cloze(premise, hypothesis), YES_NO),
        "causal": Prompt(two_way_question(premise, hypothesis) + "\n", YES_NO),
    }
