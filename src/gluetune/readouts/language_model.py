"""A model's own pretraining task on unlabelled text: hidden tokens, next tokens or hidden spans."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gluetune.backbones.pretrained import Pretrained
from gluetune.backbones.transformer import Transformer
from gluetune.core.batch import Batch, Encoded, Pick, TokenSequence
from gluetune.core.interfaces import Backbone
from gluetune.core.seeds import derive
from gluetune.errors import UsageError
from gluetune.readouts.answers import Number
from gluetune.readouts.base import TransformerReadout, picked_scores
from gluetune.recipes.spec import Options
from gluetune.tasks.task import Example, Task
from gluetune.tasks.templates import Piece

#: The tag that, with a row's id, decides which of its tokens are hidden.
DRAW = "draw"

_HIDDEN_SHARE = 0.15
_MASKED, _SWAPPED = 0.8, 0.1
_SPAN = 3
_SENTINELS = 100


class Likelihood(Number):
    """A text's score is the mean log-probability of the tokens that the model had to guess."""

    def gold(self, examples: Sequence[Example]) -> Tensor:
        return torch.zeros(len(examples))

    def loss(self, scores: Tensor, gold: Tensor) -> Tensor:
        return -scores[:, 0]


class LanguageModel(TransformerReadout):
    def __init__(self, task: Task, pretrained: Pretrained, max_length: int) -> None:
        super().__init__(task, pretrained, max_length)
        self.answer = Likelihood()
        self._special = set(pretrained.tokenizer.all_special_ids)

    def load_backbone(self) -> Transformer:
        return self._pretrained.load(self.top, new_head=True)

    def attach(self, backbone: Backbone) -> None:
        """A sentence encoder is often saved without this head. What it lacks is learned along the way."""
        for name in backbone.altered:
            backbone.weights()[name].requires_grad_(True)

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        made = self._lines.make([[[Piece(example.fields["text"].strip(), "text")]] for example in examples])
        encoded = []
        for example, ((line,), cut) in zip(examples, made, strict=True):
            draws = np.random.default_rng(derive(example.id, (example.tags or {}).get(DRAW)))
            source, target, wanted = self._hide(line, draws)
            picks = [Pick(0, row, token, 1 / len(wanted)) for row, token in enumerate(wanted)]
            encoded.append(Encoded(example, [source], target, picks, cut))
        return encoded

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        return picked_scores(outputs.log_softmax(-1), batch, 1)

    def _words(self, line: TokenSequence) -> list[int]:
        """The positions that hold text."""
        return [at for at, token in enumerate(line.ids) if token not in self._special] or [0]

    @abstractmethod
    def _hide(
        self, line: TokenSequence, draws: np.random.Generator
    ) -> tuple[TokenSequence, list[TokenSequence], Sequence[int]]:
        """The source line, any decoder's line, and the token that is wanted at each position read."""


class HiddenTokens(LanguageModel):
    """BERT's: of 15% of the tokens, eight in ten are masked, one is swapped at random and one is kept."""

    top = "masked"

    def _hide(
        self, line: TokenSequence, draws: np.random.Generator
    ) -> tuple[TokenSequence, list[TokenSequence], Sequence[int]]:
        tokenizer, words, ids = self._lines.tokenizer, self._words(line), list(line.ids)
        hidden = sorted(draws.choice(words, _how_many(len(words)), replace=False).tolist())
        for at, chance in zip(hidden, draws.random(len(hidden)), strict=True):
            if chance < _MASKED:
                ids[at] = tokenizer.mask_token_id
            elif chance < _MASKED + _SWAPPED:
                ids[at] = int(draws.integers(tokenizer.vocab_size))
        return line._replace(ids=ids, read=hidden), [], [line.ids[at] for at in hidden]


class NextTokens(LanguageModel):
    top = "causal"

    def _hide(
        self, line: TokenSequence, draws: np.random.Generator
    ) -> tuple[TokenSequence, list[TokenSequence], Sequence[int]]:
        ids = line.ids if len(line.ids) > 1 else [*line.ids, self._lines.tokenizer.eos_token_id or 0]
        return TokenSequence(ids[:-1], read=range(len(ids) - 1)), [], ids[1:]


class HiddenSpans(LanguageModel):
    """T5's: 15% of the tokens, in spans of about three, give way to sentinels for the decoder to fill."""

    top = "seq2seq"

    def __init__(self, task: Task, pretrained: Pretrained, max_length: int) -> None:
        super().__init__(task, pretrained, max_length)
        tokenizer = pretrained.tokenizer
        known, stand_in = tokenizer.get_vocab(), tokenizer.mask_token_id or tokenizer.unk_token_id or 0
        names = (f"<extra_id_{number}>" for number in range(_SENTINELS))
        self._sentinels = [known.get(name, known.get(f"▁{name}", stand_in)) for name in names]

    def _hide(
        self, line: TokenSequence, draws: np.random.Generator
    ) -> tuple[TokenSequence, list[TokenSequence], Sequence[int]]:
        words = self._words(line)[-1] + 1
        hidden = _how_many(words)
        spans = min(max(1, round(hidden / _SPAN)), _SENTINELS)
        lengths = 1 + draws.multinomial(hidden - spans, [1 / spans] * spans)
        # Each span follows another number of kept tokens, so that no two spans touch.
        kept_before = np.sort(draws.choice(words - hidden + 1, spans, replace=False))
        starts = kept_before + np.cumsum(lengths) - lengths
        source: list[int] = []
        wanted: list[int] = []
        end = 0
        for sentinel, start, length in zip(self._sentinels, starts.tolist(), lengths.tolist(), strict=False):
            source += [*line.ids[end:start], sentinel]
            end = start + length
            wanted += [sentinel, *line.ids[start:end]]
        wanted += line.ids[words:]
        fed = [self._pretrained.config.decoder_start_token_id, *wanted[:-1]]
        return TokenSequence([*source, *line.ids[end:]]), [TokenSequence(fed, read=range(len(fed)))], wanted


def _how_many(words: int) -> int:
    return max(1, round(_HIDDEN_SHARE * words))


def language_model(_: Options, task: Task, pretrained: Pretrained, max_length: int) -> LanguageModel:
    """The readout that suits the kind of language model."""
    if task.metrics:
        raise UsageError(
            "bad_combination",
            f"language-model reads unlabelled text, and cannot score {task.name}. With mixda-domain, it is "
            "the first stage of --method mixda. Use that, and give the text as --source.",
        )
    if (kind := pretrained.language_model) is None:
        raise UsageError(
            "no_lm_head",
            f"{pretrained.id} is no language model that gluetune can train on text. Use an encoder, a "
            "decoder or T5.",
        )
    readouts: dict[str, type[LanguageModel]] = {
        own.top: own for own in (HiddenTokens, NextTokens, HiddenSpans)
    }
    return readouts[kind](task, pretrained, max_length)
