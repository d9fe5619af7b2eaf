"""Reads the label out of a language model's reply. A reply that is unclear gives none, and never a guess."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from gluetune.tasks.instructions import NONE_APPLIES, candidates
from gluetune.tasks.task import Example, Label, Prompt, Task

_REASONING_START, _REASONING_END = re.compile(r"<think(ing)?>"), re.compile(r"</think(?:ing)?>")
_ANNOUNCEMENT = re.compile(r"\b(?:answer|class|label)(?: is\s*:?|\s*:)\s*")
_MARKUP = re.compile(r'\\boxed|\\text|[*`"“”{}\[\]]')
_BULLET = re.compile(r"^[ \t]*[*•+][ \t]+", re.MULTILINE)
_NUMBER = re.compile(r"(?<![\w.])-?(?:(?:[1-9]\d{0,2}(?:,\d{3})+\b|\d+)(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?")
_SCALE = re.compile(r"\s*(?:/|out of)\s*\d+(?:\.\d+)?")
_NEGATION = re.compile(r"\b(?:not|no|non|neither|never|cannot|unlikely)\b|n['’]t\b")
# These answers are also everyday words, so a mention in mid-sentence says nothing.
_EVERYDAY = re.compile(r"yes|no|maybe|true|false|other|none|\w|\d+")


def parse_reply(task: Task, prompt: Prompt, example: Example, reply: str) -> Label | None:
    """Return the label that a reply gives for `example`, or None if it gives none clearly.

    Reasoning in `<think>` tags is skipped. What follows the last "Answer:" counts first, then the last line,
    and then the start of the reply.
    """
    reply = _REASONING_END.split(reply)[-1]
    if _REASONING_START.search(reply) or not (text := _normalised(reply)):
        return None
    *before, announced = _ANNOUNCEMENT.split(text)
    places = [*([announced.partition("\n")[0]] if before else []), text.rpartition("\n")[2], text]
    if task.kind == "number":
        return next((number for place in places if (number := _number(place, task)) is not None), None)
    texts, names = candidates(prompt, example), task.answers(example)
    spellings: dict[str, str] = {}
    for spelling, name in zip(texts, names, strict=True):
        if reply.strip() == spelling.strip() and task.kind != "multilabel":
            return name  # Two classes may differ only in letter case or punctuation.
        spellings.setdefault(_bare(_normalised(spelling)), name)
    for choice, name in zip(example.choices, names, strict=False):
        spellings.setdefault(_bare(_normalised(choice)), name)
    spellings.pop("", None)
    lists = [*([announced.splitlines()] if before else []), text.splitlines()[::-1]]
    if task.kind == "multilabel":
        return next((found for lines in lists if (found := _list(lines, spellings)) is not None), None)
    # A model that repeats the prompt's list of classes has chosen none of them.
    if len({spellings.get(_bare(line)) for line in lists[0][:2]} - {None}) > 1:
        return None
    for place in places:
        if leading := _leading(place, spellings):
            return leading
    return _only_mention(text, spellings)


def _normalised(text: str) -> str:
    """Drop letter case, Markdown and spare white space, and read an underscore as a space."""
    text = _BULLET.sub("- ", unicodedata.normalize("NFKC", text).casefold())
    text = _MARKUP.sub("", text).replace("_", " ").replace("\N{MINUS SIGN}", "-")
    return "\n".join(filter(None, (" ".join(line.split()) for line in text.splitlines())))


def _bare(text: str) -> str:
    return re.sub(r"^(?:- |[\s'(])+", "", text).rstrip(" \n.!。')")


def _leading(text: str, spellings: Mapping[str, str]) -> str | None:
    """Return the answer that `text` is, or that it starts with before a pause, as in "Yes, because"."""
    if (text := _bare(text)) in spellings:
        return spellings[text]
    for spelling in sorted(spellings, key=len, reverse=True):
        if found := re.match(rf"{re.escape(spelling)}'?(?:[,.;:!)](?:\s+|$)|\n| [-–—(])", text):
            others = "|".join(
                re.escape(other) for other in spellings if spellings[other] != spellings[spelling]
            )
            is_list = others and re.match(rf"(?:or |and )?(?:{others})(?:[,.;?]| or |$)", text[found.end() :])
            return None if is_list else spellings[spelling]
    return None


def _only_mention(text: str, spellings: Mapping[str, str]) -> str | None:
    """Return the one answer that a reply such as "It is positive." names, unless the reply is a denial."""
    if not spellings:
        return None
    longest_first = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w-])(?:{longest_first})(?![\w-])")
    mentioned = {found for found in pattern.findall(text) if not _EVERYDAY.fullmatch(found)}
    names = {spellings[found] for found in mentioned}
    return names.pop() if len(names) == 1 and not _NEGATION.search(pattern.sub("", text)) else None


def _list(lines: Sequence[str], spellings: Mapping[str, str]) -> tuple[str, ...] | None:
    """Return the classes of the list that `lines` start with, or None if one of its items is no class."""
    found: list[tuple[str, ...]] = []
    for line in lines:
        if (names := _several(line, spellings)) is not None:
            found.append(names)
        elif line.startswith("- ") and found and lines[0].startswith("- "):
            return None
        else:
            break
    chosen = {name for names in found for name in names}
    return tuple(name for name in dict.fromkeys(spellings.values()) if name in chosen) if found else None


def _several(text: str, spellings: Mapping[str, str]) -> tuple[str, ...] | None:
    """Return the classes on one line, in the task's order, or None if it holds anything else."""
    items = [text] if _bare(text) in spellings else re.split(r"[,;]", text)
    listed = {_bare(item.strip().removeprefix("and ")) for item in items} - {""}
    if listed and listed <= spellings.keys():
        return tuple(name for spelling, name in spellings.items() if spelling in listed)
    return () if listed == {NONE_APPLIES} else None


def _number(text: str, task: Task) -> float | None:
    """Return the only number in `text`, if it lies within the task's range. "4 out of 5" is 4."""
    numbers = {float(found.replace(",", "")) for found in _NUMBER.findall(_SCALE.sub("", text))}
    if len(numbers) != 1:
        return None
    number = numbers.pop()
    low, high = task.bounds if task.bounds and not task.columns else (-1e300, 1e300)
    return number if low <= number <= high else None
