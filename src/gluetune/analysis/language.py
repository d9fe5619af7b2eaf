"""Detects whether rows are in English, which decides between English and multilingual models."""

import re
from collections.abc import Sequence
from random import Random
from unicodedata import normalize

from gluetune.tasks.task import Example

_SAMPLE, _CHARACTERS_PER_ROW = 500, 1000
# The least fraction of function words in English text. Prose has about half, and other languages a few.
_FUNCTION_WORDS = 0.2
# An English row of this many words nearly always has a function word.
_WORDS_TO_JUDGE = 8
# An English model can read nothing of a row in another language, so few such rows are tolerated.
_MOST_FOREIGN_ROWS = 0.1

# Function words of other languages in Latin script that are rare in English text. Words with accents need no
# entry.
_FOREIGN_WORDS = {
    "Dutch": "het een ik niet mijn zijn voor aan ook maar nog wat dit dat naar bij heb heeft wordt geen deze",
    "French": "le les des une du et je est pas que qui dans pour sur avec mon mes vous nous il elle ce au ne",
    "German": "der das und ist nicht ich ein eine einen mein meine zu von auf dem im sich auch wie wir sie",
    "Indonesian": "yang dan tidak saya ini itu untuk dengan dari ke sudah belum bisa ada",
    "Italian": "di che non sono una della gli mio mia ho questo nel anche ma perche",
    "Polish": "nie jest jak czy moje na od dla ale tak jeszcze",
    "Portuguese": "uma os com para meu minha foi mas muito ainda voce nao em da",
    "Scandinavian": "och og jag jeg det ikke inte har att ett som av af til",
    "Spanish": "el la los las de del en un por con mi es se su al lo como pero muy donde quiero tengo esta y",
}
_FOREIGN = frozenset(word for words in _FOREIGN_WORDS.values() for word in words.split())
# These English function words are common in some of those languages too, so they show nothing.
_SHARED = frozenset(["also", "am", "an", "as", "do", "in", "is", "me", "no", "of", "on", "so", "was", "we"])


def is_english(examples: Sequence[Example]) -> bool:
    """Return whether an English model suits the rows, judged on a sample of them.

    Each row counts once, however few words a script without spaces makes of it. Rows that are too short to
    judge alone count in the fraction of function words over all the rows.
    """
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    only_english = ENGLISH_STOP_WORDS - _SHARED - _FOREIGN - {"a", "i"}
    # A fixed stride could fall in step with a table whose rows alternate between languages.
    sample = Random(0).sample(range(len(examples)), min(len(examples), _SAMPLE))
    foreign_rows = all_words = all_function_words = 0
    for example in (examples[row] for row in sample):
        text = " ".join(field[:_CHARACTERS_PER_ROW] for field in example.fields.values())
        words = re.findall(r"[^\W\d_]+", normalize("NFKC", text).casefold())
        function_words = sum(word in ENGLISH_STOP_WORDS for word in words)
        letters = "".join(words)
        other_script = 3 * len(letters.encode("ascii", "ignore")) < 2 * len(letters)
        unlike_english = len(words) >= _WORDS_TO_JUDGE and function_words < _FUNCTION_WORDS / 2 * len(words)
        foreign_words = sum(word in _FOREIGN or not word.isascii() for word in words)
        like_another = foreign_words > sum(word in only_english for word in words)
        foreign_rows += other_script or unlike_english or like_another
        all_words += len(words)
        all_function_words += function_words
    mostly_english = foreign_rows <= _MOST_FOREIGN_ROWS * len(sample)
    return mostly_english and all_function_words >= _FUNCTION_WORDS * all_words
