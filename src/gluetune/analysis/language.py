"""Whether text is English, which decides between English and multilingual models."""

import re
from collections.abc import Sequence

from gluetune.tasks.task import Example

_SAMPLE, _CHARACTERS_PER_ROW = 500, 1000
# English prose is about half function words. Other languages share a few of their spellings.
_ENGLISH_SHARE = 0.2


def is_english(examples: Sequence[Example]) -> bool:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    sample = examples[:: max(1, len(examples) // _SAMPLE)]
    text = " ".join(field[:_CHARACTERS_PER_ROW] for example in sample for field in example.fields.values())
    words = re.findall(r"[^\W\d]+", text.casefold())
    return sum(word in ENGLISH_STOP_WORDS for word in words) >= _ENGLISH_SHARE * len(words)
