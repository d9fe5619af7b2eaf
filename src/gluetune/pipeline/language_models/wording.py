"""Settling how a task is put to a language model: the prompt, the way of answering and the demonstrations."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gluetune.data import sampling
from gluetune.data.dataset import Dataset
from gluetune.data.descriptions import by_class
from gluetune.errors import UsageError
from gluetune.recipes.arguments import PromptArguments
from gluetune.runs.record import Prompting
from gluetune.tasks.instructions import as_completion, instruction
from gluetune.tasks.task import Example, Task

if TYPE_CHECKING:
    from gluetune.backbones.pretrained import Pretrained

_TOKENS_TO_REASON, _TOKENS_TO_CHAT, _TOKENS_TO_COMPLETE = 2048, 256, 32
_LONGEST_PROMPT = 8192


def choose_prompting(
    task: Task, pretrained: "Pretrained | None", args: PromptArguments, shots: int
) -> Prompting:
    """Fill in what `args` leaves open, and refuse what the model cannot do. An API has no `pretrained`."""
    from gluetune.readouts.options import WordingOptions
    from gluetune.readouts.prompted import customised, uses_chat

    if pretrained is None and (args.chat == "off" or args.answer_by == "likelihood"):
        option = "--chat off" if args.chat == "off" else "--answer-by likelihood"
        raise UsageError("bad_option", f"An API model writes its answers in a chat. Drop {option}.")
    kind = pretrained.language_model if pretrained else None
    chat = pretrained is None or uses_chat(pretrained, args.chat)
    can_compare = kind in task.prompts
    generated = args.answer_by == "generation" or (args.answer_by is None and not can_compare)
    if generated and kind == "masked":
        raise UsageError("bad_option", f"A masked language model cannot write its answers to {task.name}.")
    if not generated and not can_compare:
        raise UsageError("bad_option", f"{task.name} has no answers to compare. Use --answer-by generation.")
    if generated and pretrained and args.precision == "int8":
        raise UsageError("bad_option", "Generation has no --precision int8. To save memory, use --quantize.")
    if args.max_new_tokens and not generated:
        raise UsageError(
            "unused_option", "--max-new-tokens needs --answer-by generation. Add it, or drop it."
        )
    descriptions = by_class(task, args.descriptions)
    if descriptions and (args.template or kind == "masked"):
        rival = "--template" if args.template else "a masked language model"
        raise UsageError("unused_option", f"--descriptions has no place in the prompt of {rival}. Drop it.")

    # "It was billing" makes sense only to a model that has seen the class names.
    if chat or generated or descriptions or (task.columns and kind != "masked"):
        words = args.words if len(args.words or ()) == len(task.classes) else None
        prompt = instruction(task, generated=generated, words=words, descriptions=descriptions)
        prompt = as_completion(prompt) if kind == "causal" and not chat else prompt
    else:
        prompt = task.prompts[str(kind)]
    try:
        wording = WordingOptions(template=args.template, words=args.words)
        prompt = customised(prompt, wording, task, "chat" if chat else str(kind))
    except UsageError as error:
        raise UsageError(error.code, error.message.replace("prompted.", "--")) from None
    return Prompting(
        prompt=prompt,
        chat=chat,
        answer_by="generation" if generated else "likelihood",
        shots=shots,
        max_new_tokens=args.max_new_tokens or _room_to_reply(pretrained, args, chat) if generated else None,
    )


def max_length(pretrained: "Pretrained", asked: int | None) -> int | None:
    """Return the length limit. A decoder gets more than in training, since demonstrations need the room."""
    if asked or pretrained.language_model != "causal":
        return asked
    return min(pretrained.max_positions or _LONGEST_PROMPT, _LONGEST_PROMPT)


def _room_to_reply(pretrained: "Pretrained | None", args: PromptArguments, chat: bool) -> int:
    if pretrained is None:
        return _TOKENS_TO_REASON
    if not chat:
        return _TOKENS_TO_COMPLETE
    wanted = _TOKENS_TO_REASON if "think" in str(pretrained.tokenizer.chat_template) else _TOKENS_TO_CHAT
    return min(wanted, max(1, (max_length(pretrained, args.max_length) or _LONGEST_PROMPT) // 2))


def draw_demonstrations(dataset: Dataset, count: int, seed: int) -> Sequence[Example]:
    """Draw `count` training rows, spread evenly over the classes and in random order."""
    if not count:
        return []
    name = next((name for name in ("train", "all") if name in dataset.readers), None)
    if name is None:
        raise UsageError(
            "no_training_rows", f"{dataset.task.name} has no training split to draw --shots from. Drop it."
        )
    (training,) = dataset.labelled_splits(name)
    if count > len(training):
        raise UsageError("bad_shots", f"--shots is {count:,}, and there are {len(training):,} training rows.")
    rng, taken = np.random.default_rng(seed), Counter[object]()
    turns = []
    for at in rng.permutation(list(sampling.eligible_rows(dataset.task, training))).tolist():
        label = training.examples[at].label if dataset.task.kind in ("class", "choice") else None
        taken[label] += 1
        turns.append((taken[label], at))
    drawn = [at for _, at in sorted(turns, key=lambda turn: turn[0])[:count]]
    return [training.examples[at] for at in rng.permutation(drawn).tolist()]
