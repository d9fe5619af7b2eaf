"""The pretraining objectives that only predict tokens: masked, causal, cloze and spans.

An objective is a readout. Its loss is a sum of terms, and each term is a mean over the whole batch: that of
tokens over all the tokens that are predicted, so that a long text counts for more than a short one.
"""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import cross_entropy

from gluetune.backbones.pretrained import Pretrained
from gluetune.backbones.transformer import Transformer
from gluetune.core.batch import Batch, Encoded, Indices, Pick, TokenSequence, on
from gluetune.core.forward import Pass, Site, Where
from gluetune.core.model import Model
from gluetune.core.seeds import derive
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.methods.pretraining import TOKENS, MaskedOptions, SpansOptions
from gluetune.readouts import corruption
from gluetune.readouts.base import TransformerReadout
from gluetune.readouts.language_model import DRAW, Likelihood
from gluetune.readouts.sequences import SequenceBuilder
from gluetune.tasks.task import Example, Task

_STATES = Site("states")
_ROUNDING = 1e-3
_SAMPLE, _MOST_UNKNOWN = 256, 0.3


class Target(NamedTuple):
    """What one term of the loss must predict at one of an example's outputs."""

    term: int
    output: int
    answer: int


class Corrupted(NamedTuple):
    """One example's sequences and targets. `decoder` is an encoder-decoder's sequence."""

    source: Sequence[TokenSequence]
    targets: Sequence[Target]
    decoder: Sequence[TokenSequence] = ()


def sampled(passages: Sequence[Example]) -> Sequence[Example]:
    """Return a few hundred passages from all over a corpus."""
    return passages[:: max(1, len(passages) // _SAMPLE)]


class Objective(TransformerReadout):
    """The base class of the objectives. An example's scores are its share of each term, `[E, terms]`.

    Attributes:
        terms: The names of the terms of the loss. The first is the cross-entropy of the predicted tokens.
    """

    terms: tuple[str, ...] = (TOKENS,)

    def __init__(self, options: Any, task: Task, pretrained: Pretrained, max_length: int) -> None:
        super().__init__(task, pretrained, max_length)
        self.options = options
        self.answer = Likelihood()
        self.tokenizer = pretrained.tokenizer
        self._special = set(self.tokenizer.all_special_ids)

    @property
    def room(self) -> int:
        """The most tokens of text that a passage may have."""
        return self._builder.room - len(self._builder.add_special_tokens([[0]]).ids) + 1

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return list(map(len, self._builder.tokenise(texts)))

    def notices(self, passages: Sequence[Example]) -> list[Notice]:
        """Return warnings about what the objective cannot learn from these passages."""
        texts = [row.fields["text"] for row in sampled(passages)]
        ids = list(chain.from_iterable(self._builder.tokenise(texts)))
        if (unknown := ids.count(self.tokenizer.unk_token_id) / max(1, len(ids))) <= _MOST_UNKNOWN:
            return []
        message = (
            f"About {unknown:.0%} of the text's tokens are not in the model's vocabulary, so it cannot learn "
            "them, however low its loss gets. Use a model that knows this language, or a new network."
        )
        return [Notice("unknown_words", message)]

    def load_backbone(self) -> Transformer:
        return self._pretrained.load(self.top, new_head=True)

    def attach(self, backbone: Any) -> None:
        """Train the weights of a language-model head that the checkpoint lacks, even under LoRA."""
        for name in backbone.altered:
            backbone.weights()[name].requires_grad_(True)

    def check(self, model: Model) -> None:
        """Refuse a model on which the objective would be meaningless. It is still on the CPU."""

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        """Corrupt a whole batch. Its targets are weighted so that the examples' mean loss is the batch's."""
        rngs = [np.random.default_rng(derive(row.id, (row.tags or {}).get(DRAW))) for row in examples]
        rows = self._corrupt_batch(examples, rngs)
        counts = np.bincount([target.term for row in rows for target in row.targets]).tolist()
        weights = [len(rows) / max(1, targets) for targets in counts]
        return [
            Encoded(example, row.source, row.decoder, [Pick(*at, weights[at.term]) for at in row.targets])
            for example, row in zip(examples, rows, strict=True)
        ]

    def _corrupt_batch(self, examples: Sequence[Example], rngs: Sequence[Generator]) -> list[Corrupted]:
        texts = self._builder.tokenise([row.fields["text"] for row in examples])
        return [self._corrupt(ids[: self.room], rng) for ids, rng in zip(texts, rngs, strict=True)]

    @abstractmethod
    def _corrupt(self, ids: list[int], rng: Generator) -> Corrupted:
        """Return the inputs and targets for a text, whose `ids` have no special tokens yet."""

    def _ordinary(self, ids: Sequence[int]) -> list[int]:
        """Return the positions that are not special tokens, or the first one if all are."""
        return [at for at, token in enumerate(ids) if token not in self._special] or [0]

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        _, _, output, token = batch.columns["picks"]
        # Where each output has its one target, the logits need no copy.
        in_order = len(self.terms) == 1
        losses = cross_entropy(outputs if in_order else outputs[output], token, reduction="none")
        return self._by_term(losses, batch)

    def _by_term(self, losses: Tensor, batch: Batch) -> Tensor:
        """Add up the weighted loss of each target, `[targets]`, as `[E, terms]`."""
        example, term = batch.columns["picks"][:2]
        cells = losses.new_zeros(len(batch) * len(self.terms))
        weighted = losses * batch.columns["pick_weights"]
        return cells.index_add(0, example * len(self.terms) + term, weighted).view(len(batch), -1)

    def count_targets(self, rows: Sequence[Encoded]) -> Indices:
        """Return how many values each term is the mean of in a batch, `[terms]`."""
        return np.bincount([pick.answer for row in rows for pick in row.picks], minlength=len(self.terms))

    def term_losses(self, run: Pass) -> Tensor:
        """Return each example's share of each term, `[E, terms]`."""
        return run.scores

    def loss(self, run: Pass) -> Tensor:
        return self.term_losses(run).sum(1)


def _token_targets(ids: Sequence[int]) -> list[Target]:
    return [Target(0, output, token) for output, token in enumerate(ids)]


class Masked(Objective):
    """Predicts 15% of the tokens, of which 80% are masked, 10% are random and 10% are left as they were."""

    top = "masked"
    options: MaskedOptions

    def __init__(self, options: MaskedOptions, task: Task, pretrained: Pretrained, max_length: int) -> None:
        super().__init__(options, task, pretrained, max_length)
        if self.tokenizer.mask_token_id is None:
            raise UsageError(
                "bad_model", f"The tokenizer of {pretrained.id} has no mask token to hide text by."
            )
        self._mask_id, self._vocabulary = self.tokenizer.mask_token_id, self.tokenizer.vocab_size

    def _corrupt(self, ids: list[int], rng: Generator) -> Corrupted:
        text = self._builder.add_special_tokens([ids])
        masked = self._masked(text, rng)
        return Corrupted([masked], _token_targets([text.ids[at] for at in masked.read]))

    def _masked(self, text: TokenSequence, rng: Generator) -> TokenSequence:
        """Return `text` with some tokens hidden, whose positions are then the ones that it reads."""
        places, fraction = self._ordinary(text.ids), self.options.fraction
        if self.options.span == 1:
            spans = [[at] for at in corruption.draw_positions(places, fraction, rng)]
        else:
            drawn = corruption.draw_spans(len(places), fraction, self.options.span, rng, len(places))
            spans = [places[span.start : span.stop] for span in drawn]
        ids = corruption.mask(text.ids, spans, self._mask_id, self._vocabulary, rng)
        return text._replace(ids=ids, read=[at for span in spans for at in span])


class WithFirstStates(Masked):
    """The base class of masked objectives with a further head, on each sequence's first token.

    Such a sequence must read its position 0, because the last block computes only what is read.
    """

    def attach(self, backbone: Any) -> None:
        super().attach(backbone)
        backbone.watch_states(_record_states)

    def last_states(self, run: Pass) -> Tensor:
        """Return every token's last hidden state, `[T, width]`. Only those that are read may be computed."""
        return run.recorded(_STATES)

    def first_states(self, run: Pass) -> Tensor:
        """Return the last hidden state of each sequence's first token, `[S, width]`."""
        states = self.last_states(run)
        return states[on(states.device, run.batch.source.starts)]


def _record_states(states: Tensor, where: Where) -> None:
    where.record(states)


class Causal(Objective):
    """Predicts each token from those before it, and the end-of-text token after the last."""

    top = "causal"

    def __init__(self, options: Any, task: Task, pretrained: Pretrained, max_length: int) -> None:
        super().__init__(options, task, pretrained, max_length)
        self._builder = SequenceBuilder(self.tokenizer, max_length, None, open_ended=True)
        self._end = self.tokenizer.eos_token_id

    @torch.no_grad()
    def check(self, model: Model) -> None:
        """Refuse a model that looks ahead, such as XLNet, which would learn to copy its targets."""
        first, *lasts = islice((token for token in count() if token not in self._special), 3)
        rows = [Encoded(Example("", {}), [TokenSequence([first, last], read=[0, 1])]) for last in lasts]
        one, other = (model.backbone(Pass(model.batch([row]))) for row in rows)
        before, after = (one - other).norm(dim=-1)
        if before > _ROUNDING * after:
            raise UsageError(
                "bad_combination",
                f"{self._pretrained.id} sees the tokens that follow, so it cannot learn to predict them. "
                "Use a decoder such as GPT-2 or Llama.",
            )

    def _corrupt(self, ids: list[int], rng: Generator) -> Corrupted:
        text = list(self._builder.add_special_tokens([ids]).ids)
        if self._end is not None or len(text) == 1:
            text.append(self._end or 0)
        first = max(0, min(self._builder.opening, len(text) - 1) - 1)  # An opening is given, not predicted.
        read = range(first, len(text) - 1)
        return Corrupted([TokenSequence(text[:-1], read=read)], _token_targets(text[first + 1 :]))


class Cloze(Objective):
    """Predicts every token from all the others. The network itself hides each token from its own output."""

    top = "masked"

    def _corrupt(self, ids: list[int], rng: Generator) -> Corrupted:
        text = self._builder.add_special_tokens([ids])
        places = self._ordinary(text.ids)
        return Corrupted([text._replace(read=places)], _token_targets([text.ids[at] for at in places]))


class SentinelSpans(Objective):
    """Puts a sentinel in place of each hidden span, and has the decoder write the spans out, as T5 does."""

    top = "seq2seq"
    options: SpansOptions

    def __init__(self, options: SpansOptions, task: Task, pretrained: Pretrained, max_length: int) -> None:
        super().__init__(options, task, pretrained, max_length)
        self._sentinels = corruption.sentinels_of(self.tokenizer)

    def _corrupt(self, ids: list[int], rng: Generator) -> Corrupted:
        spans = corruption.draw_spans(len(ids), self.options.fraction, self.options.span, rng) if ids else []
        source, target = corruption.behind_sentinels(ids, spans, self._sentinels)
        target.append(self.tokenizer.eos_token_id)
        fed = [self._pretrained.config.decoder_start_token_id, *target[:-1]]
        decoder = TokenSequence(fed, read=range(len(fed)))
        return Corrupted([self._builder.add_special_tokens([source])], _token_targets(target), [decoder])


def spans(options: SpansOptions, task: Task, pretrained: Pretrained, max_length: int) -> Objective:
    """Return span corruption for an encoder-decoder. An encoder has its spans masked in place instead."""
    kind = SentinelSpans if pretrained.config.is_encoder_decoder else Masked
    return kind(options, task, pretrained, max_length)
