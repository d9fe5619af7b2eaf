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

_COMMONEST = 5000
_RANDOM_BOUND = 0.5
# T5's embeddings are hundreds of times larger than a head's weights, and so is its prompt's rate.
_HEAD_SHARE, _HEAD_SHARE_ON_T5 = 0.1, 0.003


class Text(NamedTuple):
    """The input of the S lines that one call shows: no padding, no slots and no candidate answer."""

    #: [n, width]
    embeddings: Tensor
    #: [n], which of the S lines each token belongs to.
    line: Tensor
    #: [S], the example that each line belongs to.
    examples: Indices


class SoftPrompt(Part):
    """Puts vectors in front of each source line. A subclass calls `reserve` in `attach`, and gives `rows`."""

    def reserve(self, model: Model, length: int, option: str = "the prompt") -> None:
        """A refusal for lack of room tells the user to shorten `option`."""
        model.reserve_prompt(length, option)
        model.backbone.edit(EMBEDDINGS, self._fill)

    def rows(self, text: Text, where: Where) -> Tensor:
        """The prompt: `[length, width]` for every line, or `[S, length, width]`."""
        raise NotImplementedError

    def lr_multipliers(self, model: Model) -> Mapping[nn.Parameter, float]:
        """A prompt's rate would wreck a new head. Beside another trained part, the run has that part's."""
        backbone = transformer_of(model)
        head = {own for readout in model.readouts.values() for own in readout.parameters()}
        head.update(backbone.head_weights().values())
        if set(model.trained().values()) - head - set(self.parameters()):
            return {}
        # A frozen pooler's outputs are bounded and differ little, so a layer on them needs the whole rate.
        if _reads_frozen_pooler(backbone):
            return {}
        return dict.fromkeys(head, _HEAD_SHARE_ON_T5 if backbone.family.text_to_text else _HEAD_SHARE)

    def _fill(self, embed: Layer, ids: Tensor, where: Where) -> Tensor:
        tokens, device = where.lines, where.device
        embedded, positions = embed(ids), tokens.positions[where.places]
        is_slot, line = positions < tokens.num_virtual_tokens, np.cumsum(positions == 0) - 1
        # A decoder is fed its answer, token by token, from the first position that is read.
        answers = tokens.read[1:][np.diff(tokens.read) == 1]
        own = np.flatnonzero(~is_slot & ~np.isin(where.places, answers))
        examples = tokens.example_index[where.places[positions == 0]]
        rows = self.rows(Text(embedded[on(device, own)], on(device, line[own]), examples), where)
        slot = np.minimum(positions, tokens.num_virtual_tokens - 1)
        if rows.ndim == 3:
            rows, slot = rows.flatten(0, 1), slot + line * tokens.num_virtual_tokens
        # A look-up for every token, because private training can tell a look-up's gradient by example.
        prompt = nn.functional.embedding(on(device, slot), rows)
        return torch.where(on(device, is_slot)[:, None], prompt, embedded)


class PromptTuning(SoftPrompt):
    options: PromptOptions

    def attach(self, model: Model) -> None:
        self.reserve(model, self.options.length, "prompt-tuning.length")
        self.prompt = nn.Parameter(initial_prompt(model, self.options.length, self.options.init))

    def rows(self, text: Text, where: Where) -> Tensor:
        return self.prompt


@torch.no_grad()
def initial_prompt(model: Model, length: int, init: PromptInit) -> Tensor:
    """`[length, width]`, drawn from the global generator."""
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
    pooled = (
        backbone.top == "classifier" and getattr(backbone.hf_model.base_model, "pooler", None) is not None
    )
    return pooled and not any(own.requires_grad for own in backbone.head_weights().values())


def _common_tokens(backbone: Transformer) -> Tensor:
    """Vocabularies are roughly in order of frequency, once special and never-trained entries are left out."""
    tokenizer = backbone.tokenizer
    names = tokenizer.convert_ids_to_tokens(list(range(min(_COMMONEST, len(tokenizer)))))
    special = set(tokenizer.all_special_tokens)
    return torch.tensor(
        [token for token, name in enumerate(names) if name not in special and not name.startswith("[unused")]
    )


def _label_words(readout: Readout) -> list[str]:
    if isinstance(readout, Prompted) and (words := fixed_answers(readout.prompt)):
        return words
    return list(readout.task.classes)
