"""A stock tokenizer, set up to make the lines that the run made."""

from copy import deepcopy

from transformers import PreTrainedTokenizerBase


def standalone_tokenizer(original: PreTrainedTokenizerBase, max_length: int) -> PreTrainedTokenizerBase:
    tokenizer = deepcopy(original)
    settings = {
        "model_max_length": max_length,
        "padding_side": "right",
        "truncation_side": "right",
        "split_special_tokens": True,
    }
    for name, value in settings.items():
        setattr(tokenizer, name, value)
    tokenizer.init_kwargs |= settings  # Only the settings named here are saved.
    # A decoder's stock head reads the last token that is not padding, so padding must not close a line.
    closing = tokenizer("a")["input_ids"][-1]
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, *tokenizer.all_special_ids)
    tokenizer.pad_token_id = next(token for token in candidates if token not in (None, closing))
    return tokenizer
