"""Whether text is English, which decides between English and multilingual models."""

import re
from collections.abc import Sequence
from random import Random

from gluetune.tasks.task import Example

_SAMPLE, _CHARACTERS_PER_ROW = 500, 1000
# English prose is about half function words. Other languages share a few of their spellings.
_ENGLISH_SHARE = 0.2
# An English row of this many words nearly always has a function word.
_WORDS_TO_JUDGE = 8
# An English model can read nothing of a row in another language, so few such rows are tolerated.
_MOST_FOREIGN_ROWS = 0.1


def is_english(examples: Sequence[Example]) -> bool:
    """Return whether an English model suits the rows, judged on a sample of them.

    Each row counts once, however few words a script without spaces makes of it. Rows that are too short to
    judge alone count in the share of function words over all the rows.
    """
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    # A fixed stride could fall in step with a table whose rows alternate between languages.
    sample = Random(0).sample(range(len(examples)), min(len(examples), _SAMPLE))
    foreign_rows = all_words = all_function_words = 0
    for example in (examples[row] for row in sample):
        text = " ".join(field[:_CHARACTERS_PER_ROW] for field in example.fields.values())
        words = re.findall(r"[^\W\d_]+", text.casefold())
        function_words = sum(word in ENGLISH_STOP_WORDS for word in words)
        letters = "".join(words)
        other_script = 3 * len(letters.encode("ascii", "ignore")) < 2 * len(letters)
        unlike_english = len(words) >= _WORDS_TO_JUDGE and function_words < _ENGLISH_SHARE / 2 * len(words)
        foreign_rows += other_script or unlike_english
        all_words += len(words)
        all_function_words += function_words
    return (
        foreign_rows <= _MOST_FOREIGN_ROWS * len(sample) and all_function_words >= _ENGLISH_SHARE * all_words
    )
