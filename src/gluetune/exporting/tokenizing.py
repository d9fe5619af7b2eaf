"""Setting up a Hugging Face tokenizer to give an export the same token sequences as the run had."""

from copy import deepcopy

from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerBase

from gluetune.backbones.pretrained import Pretrained


def rigid_length(pretrained: Pretrained | None) -> int | None:
    """For a model that reads its padding, return the one length to pad to, or 0 if it must get none."""
    if pretrained is None or pretrained.family.rigid_length is None:
        return None
    return pretrained.family.rigid_length(pretrained.config)


def standalone_tokenizer(
    original: PreTrainedTokenizerBase, max_length: int, separator: str, *, pads_left: bool = False
) -> PreTrainedTokenizerBase:
    """Return a copy of a tokenizer that truncates, pads and joins pairs as the run did, even once saved.

    Args:
        original: The pretrained model's tokenizer.
        max_length: The run's limit on tokens.
        separator: The text to put between a pair's texts, if the tokenizer has no separator token.
        pads_left: Whether padding goes first, for a model that reads the last position.
    """
    tokenizer = deepcopy(original)
    if separator:
        _separate_pairs(tokenizer, separator)
    settings = {
        "model_max_length": max_length,
        "padding_side": "left" if pads_left else "right",
        "truncation_side": "right",
        "split_special_tokens": True,
    }
    for name, value in settings.items():
        setattr(tokenizer, name, value)
    tokenizer.init_kwargs |= settings  # Only the settings named here are saved.
    # A decoder's head reads the last token that is not padding, so the pad token must not end a sequence.
    closing = tokenizer("a")["input_ids"][-1]
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, *tokenizer.all_special_ids)
    tokenizer.pad_token_id = next(token for token in candidates if token not in (None, closing))
    return tokenizer


def _separate_pairs(tokenizer: PreTrainedTokenizerBase, separator: str) -> None:
    """Put the run's `separator` between a pair's texts, if the tokenizer puts nothing there."""
    single = tokenizer("a", return_special_tokens_mask=True)
    if tokenizer.num_special_tokens_to_add(pair=True) > sum(single["special_tokens_mask"]):
        return
    start, end = single["special_tokens_mask"].index(0), single["special_tokens_mask"][::-1].index(0)
    marks = {
        "opening": single["input_ids"][:start],
        "between": tokenizer(separator, add_special_tokens=False)["input_ids"],
        "closing": single["input_ids"][len(single["input_ids"]) - end :],
    }
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="opening $A closing",
        pair="opening $A between $B closing",
        special_tokens=[
            {"id": name, "ids": ids, "tokens": tokenizer.convert_ids_to_tokens(ids)}
            for name, ids in marks.items()
        ],
    )
