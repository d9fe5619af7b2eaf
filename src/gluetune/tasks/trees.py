"""Binary parses, written `(label left right)` with `(label word)` at the leaves. Nothing here recurses."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

UNLABELLED = -1

# Only an ASCII space parts words: the treebank has no-break spaces inside fractions.
_TOKEN = re.compile(r"[()]|[^() \t\r\n]+")
_SPELLED = {"-LRB-": "(", "-RRB-": ")", "\\/": "/", "\\*": "*"}


class Tree(NamedTuple):
    """Nodes are numbered with the words first, and each other node after its children."""

    words: Sequence[str]
    #: Of the nodes after the words.
    children: Sequence[tuple[int, int]]
    labels: Sequence[int]

    @property
    def heights(self) -> list[int]:
        heights = [0] * len(self.words)
        for left, right in self.children:
            heights.append(1 + max(heights[left], heights[right]))
        return heights


class Phrase(NamedTuple):
    label: int
    #: The words that it covers, and the characters of the notation that write it.
    words: slice
    notation: slice


@lru_cache(maxsize=2**14)
def parsed(notation: str) -> Tree:
    """Raises ValueError, with the fault, for anything but one binary tree."""
    words, phrases = _read(notation)
    labels, children = [UNLABELLED] * len(words), []
    finished: list[int] = []
    for phrase in phrases:
        if phrase.words.stop - phrase.words.start == 1:
            labels[phrase.words.start] = phrase.label
            finished.append(phrase.words.start)
        else:
            children.append((finished[-2], finished[-1]))
            finished[-2:] = [len(labels)]
            labels.append(phrase.label)
    return Tree(words, children, labels)


def phrases_of(notation: str) -> Iterator[tuple[str, int, str]]:
    """The text, label and notation of every subtree, ending with the whole."""
    words, phrases = _read(notation)
    return ((" ".join(words[own.words]), own.label, notation[own.notation]) for own in phrases)


def whole_of(notation: str) -> tuple[str, int, str]:
    """The last of `phrases_of`. The texts of all the others grow with the square of a tree's depth."""
    words, phrases = _read(notation)
    return " ".join(words), phrases[-1].label, notation


def balanced(words: int) -> Tree:
    children: list[tuple[int, int]] = []
    level = list(range(words))
    while len(level) > 1:
        first, pairs = words + len(children), list(zip(level[::2], level[1::2], strict=False))
        children += pairs
        level = [*range(first, first + len(pairs)), *level[2 * len(pairs) :]]
    return Tree([""] * words, children, [UNLABELLED] * (words + len(children)))


def _read(notation: str) -> tuple[list[str], list[Phrase]]:
    words: list[str] = []
    phrases: list[Phrase] = []
    #: Each open bracket's label, first word and first character, and what it holds so far.
    brackets: list[tuple[int, int, int, list[str]]] = []
    tokens = _TOKEN.finditer(notation)
    for token in tokens:
        if not brackets and (phrases or token[0] != "("):
            raise ValueError("its brackets do not balance")
        if token[0] == "(":
            label = next(tokens, token)[0]
            if not (label.isascii() and label.isdigit()):
                raise ValueError(f"a bracket opens with {label[:20]!r}, where a label belongs")
            brackets.append((int(label), len(words), token.start(), []))
        elif token[0] != ")":
            words.append(_as_written(token[0]))
            brackets[-1][3].append("word")
        else:
            number, first, start, held = brackets.pop()
            if held not in (["word"], ["phrase", "phrase"]):
                raise ValueError(
                    "a bracket holds neither one word nor two phrases, so brackets may be missing"
                )
            phrases.append(Phrase(number, slice(first, len(words)), slice(start, token.end())))
            for *_, around in brackets[-1:]:
                around.append("phrase")
    if brackets or not phrases:
        raise ValueError("its brackets do not balance")
    return words, phrases


def _as_written(word: str) -> str:
    for spelled, meant in _SPELLED.items():
        word = word.replace(spelled, meant)
    return word
