"""StructBERT (Wang et al. 2019): masked language modelling, with two objectives about order.

After masking, 5% of the trigrams that hold no masked token are shuffled, and the language-model head predicts
the token that stood at each of their positions. A three-way head on the first token says whether the second
segment follows the first, precedes it, or is from another document. The three losses have equal weight.
"""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gluetune.core.batch import TokenSequence
from gluetune.core.forward import Pass
from gluetune.data.corpus.cutting import sentences
from gluetune.messages import Notice
from gluetune.methods.pretraining import TOKENS, StructBertOptions
from gluetune.methods.pretraining.objectives import Corrupted, Target, WithFirstStates, sampled
from gluetune.readouts import corruption
from gluetune.tasks.task import Example

NEXT, PREVIOUS, UNRELATED = range(3)
_MASKED, _WORD_ORDER, _SENTENCE_ORDER = range(3)

Halves = tuple[list[int], list[int]]


def ordered_pair(halves: Halves, relation: int, stranger: Sequence[int]) -> Halves:
    """Return two segments that have `relation`, from a passage's halves and a segment of another document."""
    earlier, later = halves
    return {NEXT: (earlier, later), PREVIOUS: (later, earlier), UNRELATED: (earlier, list(stranger))}[
        relation
    ]


class StructBert(WithFirstStates):
    """A passage of several sentences is split between two of them. One of a single sentence has no pair."""

    terms = (TOKENS, "word_order", "sentence_order")
    options: StructBertOptions

    @property
    def room(self) -> int:
        return self._builder.room - len(self._builder.add_special_tokens([[0], [0]]).ids) + 2

    def notices(self, passages: Sequence[Example]) -> list[Notice]:
        sample, notices = sampled(passages), super().notices(passages)
        paired = sum(len(sentences(row.fields["text"])) > 1 for row in sample)
        if 2 * paired >= len(sample):
            return notices
        message = (
            f"About {1 - paired / len(sample):.0%} of the passages are one sentence, and omit structbert's "
            "sentence-order term. If the lines of a file belong together, give --documents paragraphs."
        )
        return [*notices, Notice("single_sentences", message)]

    def attach(self, backbone: Any) -> None:
        super().attach(backbone)
        width = self._pretrained.width
        self.relation = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3))

    def _corrupt_batch(self, examples: Sequence[Example], rngs: Sequence[Generator]) -> list[Corrupted]:
        split = [_halved(row.fields["text"], rng) for row, rng in zip(examples, rngs, strict=True)]
        tokenised = iter(self._builder.tokenise(list(chain.from_iterable(split))))
        segments = [list(islice(tokenised, len(texts))) for texts in split]
        corrupted = []
        for index, (own, rng) in enumerate(zip(segments, rngs, strict=True)):
            if len(own) == 1:
                corrupted.append(self._corrupt(own[0][: self.room], rng))
                continue
            strangers = _strangers(examples, index)
            relation = int(rng.integers(3 if strangers else 2))
            stranger = segments[rng.choice(strangers)][-1] if strangers else []
            # The first segment may be either half, so that its length does not tell the relation.
            halves = (own[1], own[0]) if relation == UNRELATED and rng.random() < 0.5 else (own[0], own[1])
            first, second = ordered_pair(halves, relation, stranger)
            first = first[: self.room - 1]
            pair = self._builder.add_special_tokens([first, second[: self.room - len(first)]])
            source, targets, _ = self._disordered(pair, rng)
            corrupted.append(Corrupted(source, [*targets, Target(_SENTENCE_ORDER, 0, relation)]))
        return corrupted

    def _corrupt(self, ids: list[int], rng: Generator) -> Corrupted:
        return self._disordered(self._builder.add_special_tokens([ids]), rng)

    def _disordered(self, text: TokenSequence, rng: Generator) -> Corrupted:
        """Mask some tokens and shuffle some trigrams. The first output is that of the first token."""
        masked = self._masked(text, rng)
        free = sorted(set(self._ordinary(text.ids)).difference(masked.read))
        ids, moved = corruption.shuffle_trigrams(masked.ids, free, self.options.trigrams, rng)
        term_at = dict.fromkeys(masked.read, _MASKED) | dict.fromkeys(moved, _WORD_ORDER)
        read = sorted({0, *term_at})
        targets = [Target(term_at[at], row, text.ids[at]) for row, at in enumerate(read) if at in term_at]
        return Corrupted([text._replace(ids=ids, read=read)], targets)

    def term_losses(self, run: Pass) -> Tensor:
        example, term, _, answer = run.batch.columns["picks"]
        is_relation = term == _SENTENCE_ORDER
        logits = self.relation(self.first_states(run))[example]
        losses = cross_entropy(logits, answer * is_relation, reduction="none")
        # `forward` took the relations for tokens, so its last column is replaced.
        token_terms = run.scores * run.scores.new_tensor([1, 1, 0])
        return token_terms + self._by_term(losses * is_relation, run.batch)


def _halved(text: str, rng: Generator) -> list[str]:
    """Split a passage between two of its sentences, if it has several."""
    if len(parts := sentences(text)) == 1:
        return [text]
    at = int(rng.integers(1, len(parts)))
    return ["".join(parts[:at]).strip(), "".join(parts[at:]).strip()]


def _strangers(examples: Sequence[Example], index: int) -> list[int]:
    """Return the batch's rows from other documents or, if it is all from one, its other rows."""
    others = [at for at in range(len(examples)) if at != index]
    return [at for at in others if examples[at].group != examples[index].group] or others
