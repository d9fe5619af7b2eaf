"""Reads binary parse trees, written `(label left right)` with `(label word)` at the leaves.

Nothing here recurses, so a tree may be of any depth.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

UNLABELLED = -1

# Only an ASCII space parts words: the treebank has no-break spaces inside fractions.
_TOKEN = re.compile(r"[()]|[^() \t\r\n]+")
_ESCAPES = {"-LRB-": "(", "-RRB-": ")", "\\/": "/", "\\*": "*"}


class Tree(NamedTuple):
    """A binary tree over words. The words are its first nodes, and every other node follows its children."""

    words: Sequence[str]
    #: The two children of each node after the words.
    children: Sequence[tuple[int, int]]
    labels: Sequence[int]

    @property
    def heights(self) -> list[int]:
        """Each node's height above its deepest word."""
        heights = [0] * len(self.words)
        for left, right in self.children:
            heights.append(1 + max(heights[left], heights[right]))
        return heights


class Phrase(NamedTuple):
    """One subtree of a parse, with its label and its place."""

    label: int
    #: The words that it covers, and the characters of the notation that write it.
    words: slice
    notation: slice


@lru_cache(maxsize=2**14)
def parsed(notation: str) -> Tree:
    """Parse bracketed notation into a tree.

    Raises:
        ValueError: The notation is not exactly one binary tree. The message names the fault.
    """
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
    """Return the text, label and notation of every subtree, ending with the whole tree."""
    words, phrases = _read(notation)
    return ((" ".join(words[phrase.words]), phrase.label, notation[phrase.notation]) for phrase in phrases)


def whole_of(notation: str) -> tuple[str, int, str]:
    """Return the text, label and notation of the whole tree, without the quadratic cost of `phrases_of`."""
    words, phrases = _read(notation)
    return " ".join(words), phrases[-1].label, notation


def balanced(words: int) -> Tree:
    """Return an unlabelled, balanced binary tree over this many words."""
    children: list[tuple[int, int]] = []
    level = list(range(words))
    while len(level) > 1:
        first, pairs = words + len(children), list(zip(level[::2], level[1::2], strict=False))
        children += pairs
        level = [*range(first, first + len(pairs)), *level[2 * len(pairs) :]]
    return Tree([""] * words, children, [UNLABELLED] * (words + len(children)))


def _read(notation: str) -> tuple[list[str], list[Phrase]]:
    """Return a parse's words and its subtrees, children before parents, or raise `ValueError`."""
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
            words.append(_unescape(token[0]))
            brackets[-1][3].append("word")
        else:
            number, first, start, held = brackets.pop()
            if held not in (["word"], ["phrase", "phrase"]):
                raise ValueError(
                    "a bracket holds neither one word nor two phrases, so brackets may be missing"
                )
            phrases.append(Phrase(number, slice(first, len(words)), slice(start, token.end())))
            if brackets:
                brackets[-1][3].append("phrase")
    if brackets or not phrases:
        raise ValueError("its brackets do not balance")
    return words, phrases


def _unescape(word: str) -> str:
    """Undo the treebank's escapes in a word, such as `-LRB-` for an opening bracket."""
    for escape, character in _ESCAPES.items():
        word = word.replace(escape, character)
    return word
