"""Soft prompts, and prompt tuning (Lester et al. 2021)."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.backbones.transformer import Transformer
from gluetune.core.batch import Indices, on
from gluetune.core.forward import EMBEDDINGS, Layer, Where
from gluetune.core.interfaces import Part, Readout
from gluetune.core.model import Model
from gluetune.methods.peft import PromptInit, PromptOptions
from gluetune.methods.transformer import transformer_of
from gluetune.readouts.prompted import Prompted, fixed_answers

_COMMON_TOKENS = 5000
_RANDOM_BOUND = 0.5
# A head learns at this multiple of the prompt's rate. T5's embeddings, and so its rate, are far larger.
_HEAD_LR, _HEAD_LR_ON_T5 = 0.1, 0.003


class Text(NamedTuple):
    """The embedded input text of S sequences, without padding, soft prompt or candidate answers.

    Attributes:
        embeddings: `[n, width]`.
        sequence_index: `[n]`, which of the S sequences each token belongs to.
        examples: `[S]`, the example that each sequence belongs to.
    """

    embeddings: Tensor
    sequence_index: Tensor
    examples: Indices


class SoftPrompt(Part):
    """The base class of parts that put trained vectors in front of each input sequence.

    A subclass calls `reserve` in `attach`, and implements `rows`.
    """

    def reserve(self, model: Model, length: int, option: str = "the prompt") -> None:
        """Make room for a prompt of `length` vectors. If none is left, the refusal names `option`."""
        model.reserve_prompt(length, option)
        model.backbone.edit(EMBEDDINGS, self._fill)

    def rows(self, text: Text, where: Where) -> Tensor:
        """Return the prompt for `text`: `[length, width]` for all its sequences, or `[S, length, width]`."""
        raise NotImplementedError

    def lr_multipliers(self, model: Model) -> Mapping[nn.Parameter, float]:
        """Lower the head's learning rate, since a prompt's is far too high for a new head.

        If another part trains too, the run already has that part's lower rate, and nothing is changed.
        """
        backbone = transformer_of(model)
        head = {parameter for readout in model.readouts.values() for parameter in readout.parameters()}
        head.update(backbone.head_weights().values())
        if set(model.trained().values()) - head - set(self.parameters()):
            return {}
        # A frozen pooler's outputs are bounded and differ little, so a layer on them needs the whole rate.
        if _reads_frozen_pooler(backbone):
            return {}
        return dict.fromkeys(head, _HEAD_LR_ON_T5 if backbone.family.text_to_text else _HEAD_LR)

    def _fill(self, embed: Layer, ids: Tensor, where: Where) -> Tensor:
        """Embed `ids`, `[n]`, and replace the placeholders' embeddings with the prompt."""
        tokens, device = where.sequences, where.device
        embedded, positions = embed(ids), tokens.positions[where.places]
        is_virtual, sequence = positions < tokens.num_virtual_tokens, np.cumsum(positions == 0) - 1
        # A decoder is fed its answer, token by token, from the first position that is read.
        answers = tokens.read[1:][np.diff(tokens.read) == 1]
        text = np.flatnonzero(~is_virtual & ~np.isin(where.places, answers))
        examples = tokens.example_index[where.places[positions == 0]]
        rows = self.rows(Text(embedded[on(device, text)], on(device, sequence[text]), examples), where)
        index = np.minimum(positions, tokens.num_virtual_tokens - 1)
        if rows.ndim == 3:
            rows, index = rows.flatten(0, 1), index + sequence * tokens.num_virtual_tokens
        # The prompt is looked up as an embedding, because DP-SGD can trace per-example gradients through one.
        prompt = nn.functional.embedding(on(device, index), rows)
        return torch.where(on(device, is_virtual)[:, None], prompt, embedded)


class PromptTuning(SoftPrompt):
    """Trains one soft prompt, which every input shares."""

    options: PromptOptions

    def attach(self, model: Model) -> None:
        self.reserve(model, self.options.length, "prompt-tuning.length")
        self.prompt = nn.Parameter(initial_prompt(model, self.options.length, self.options.init))

    def rows(self, text: Text, where: Where) -> Tensor:
        return self.prompt


@torch.no_grad()
def initial_prompt(model: Model, length: int, init: PromptInit) -> Tensor:
    """Return the starting value of a soft prompt, `[length, width]`, drawn from the global generator."""
    backbone = transformer_of(model)
    common = _common_tokens(backbone)
    rows = backbone.embed(common[torch.randint(len(common), (length,))].to(model.device))
    if init == "random":
        return rows.uniform_(-_RANDOM_BOUND, _RANDOM_BOUND)
    if init == "labels":
        for row, label in zip(rows, _label_words(model.readout), strict=False):
            if ids := backbone.tokenise(label):
                row.copy_(backbone.embed(torch.tensor(ids, device=model.device)).mean(0))
    return rows


def _reads_frozen_pooler(backbone: Transformer) -> bool:
    if backbone.top != "classifier" or getattr(backbone.hf_model.base_model, "pooler", None) is None:
        return False
    return not any(weight.requires_grad for weight in backbone.head_weights().values())


def _common_tokens(backbone: Transformer) -> Tensor:
    """Return the ids of common tokens: the vocabulary's first, apart from special and unused ones."""
    tokenizer = backbone.tokenizer
    names = tokenizer.convert_ids_to_tokens(list(range(min(_COMMON_TOKENS, len(tokenizer)))))
    special = set(tokenizer.all_special_tokens)
    ids = [id for id, name in enumerate(names) if name not in special and not name.startswith("[unused")]
    return torch.tensor(ids)


def _label_words(readout: Readout) -> list[str]:
    if isinstance(readout, Prompted) and (words := fixed_answers(readout.prompt)):
        return words
    return list(readout.task.classes)
