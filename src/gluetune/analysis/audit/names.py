"""Class names that are probably misspellings of others."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from gluetune.analysis.terms import folded, marks_in

# Real classes can be a letter apart (`hire`, `fire`), but a slip is much rarer than the name that was meant.
_TIMES_RARER = 4
# A letter of a short word, or a digit, is usually the point of the name: `type_a`, `level1`.
_SHORTEST_WORD = 4
_LONGEST_NAME = 100


def likely_typos(counts: Mapping[str, int]) -> dict[str, str]:
    """For each misspelt name, the name that was probably meant."""
    # Names one slip apart share a spelling once a letter is dropped, so no two names need comparing.
    sharing = defaultdict(list)
    for name, count in counts.items():
        if count and len(name) <= _LONGEST_NAME:
            for spelling in _spellings(name):
                sharing[spelling].append(name)
    meant: dict[str, str] = {}
    for names in sharing.values():
        usual = max(names, key=counts.__getitem__)
        for name in names:
            if counts[usual] >= max(_TIMES_RARER * counts[name], counts[meant.get(name, name)]):
                meant[name] = usual
    return meant


def _spellings(name: str) -> Iterator[str]:
    """The name without case or joints, and that less each letter in turn."""
    name = folded(name)
    letter = "|".join([r"[^\W\d_]", *marks_in(name)])
    joint = re.compile(rf"(?<={letter})[\s_-]+(?={letter})")
    yield joint.sub("", name)
    for word in re.finditer(rf"(?:{letter}){{{_SHORTEST_WORD},}}", name):
        for at in range(*word.span()):
            yield joint.sub("", name[:at] + name[at + 1 :])
