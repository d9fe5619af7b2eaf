"""A tokeniser and a table of vectors: borrowed from a model, read from a file, or random."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor

from gluetune.analysis.terms import INVISIBLE
from gluetune.backbones.pretrained import Pretrained
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.methods.small.options import VectorOptions
from gluetune.methods.small.vector_files import read_vectors, width_of

_USUAL_WIDTH = 200
#: About that of GloVe's values, so that one rate suits every source.
SPREAD = 0.3
_UNSEEN_BOUND = 0.25
UNKNOWN = "[UNK]"
_WORD = r"\w+(?=n't)|n't|'\w+|\w+(?:[-.]\w+)*|[^\w\s]"
#: Scripts with no spaces between their words, which are read a letter at a time, each with its marks.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\p{M}*"
_FILE_SUFFIXES = (".txt", ".vec", ".bin", ".gz", ".zip")


def _file(options: VectorOptions) -> Path | None:
    path = Path(options.source).expanduser()
    return path if options.source != "random" and (path.is_file() or path.suffix in _FILE_SUFFIXES) else None


def settled(options: VectorOptions) -> dict[str, Any]:
    """A warm start has its width, and so does not need the source."""
    if options.width or options.source == "random":
        return {"width": options.width or _USUAL_WIDTH}
    own = _full_width(options)
    return {"width": own if _file(options) else min(own, _USUAL_WIDTH)}


def lender_of(options: VectorOptions) -> Pretrained | None:
    return None if options.source == "random" or _file(options) else Pretrained.find(options.source)


def _full_width(options: VectorOptions) -> int:
    if file := _file(options):
        return width_of(file)
    with _borrowing():
        lender = Pretrained.find(options.source)
        return getattr(lender.config, "embedding_size", lender.width)


@contextmanager
def _borrowing() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(
            error.code,
            f"vectors.source: {error} It takes `random`, a text file of vectors, or a model that needs "
            "neither --allow-pickle nor --trust-remote-code.",
        ) from None


def vocabulary(
    options: VectorOptions, training: Iterable[str], scored: Iterable[str]
) -> tuple[Tokenizer, Tensor]:
    """The table has one more row than the tokeniser has words, for the mark that ends every text."""
    assert options.width
    if options.source != "random" and options.width > (own := _full_width(options)):
        raise UsageError(
            "bad_option", f"vectors.width is {options.width}, and {options.source} has only {own}. Lower it."
        )
    if lender := lender_of(options):
        with _borrowing():
            tokenizer, table = _borrowed(lender, options.width)
    else:
        tokenizer, table = _own_words(_file(options), options.width, training, scored)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A end", "$A end $B:1 end:1", [("end", len(table))]
    )
    return tokenizer, torch.cat([table, table.new_zeros(1, table.shape[1])])


def _borrowed(lender: Pretrained, width: int) -> tuple[Tokenizer, Tensor]:
    tokenizer: Any = lender.tokenizer
    if not tokenizer.is_fast:
        raise UsageError("bad_vectors", f"The tokeniser of {lender.id} cannot stand alone.")
    table = lender.load_stock("mean")[0].get_input_embeddings().get_parameter("weight").detach()
    log.info("Word vectors: the %s input embeddings of %s.", f"{len(table):,}", lender.id)
    borrowed = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    # Cased and byte-level tokenisers would read a decomposed accent as other tokens than a composed one.
    borrowed.normalizer = normalizers.Sequence([normalizers.NFC(), *filter(None, [borrowed.normalizer])])
    return borrowed, _standardised(table, width)


def _own_words(
    file: Path | None, width: int, training: Iterable[str], scored: Iterable[str]
) -> tuple[Tokenizer, Tensor]:
    """The training rows' words and, where the file has vectors for them, those of the scored rows."""
    normalizer = normalizers.Sequence(
        [
            normalizers.Replace(Regex(INVISIBLE), ""),
            normalizers.NFC(),
            normalizers.Replace("’", "'"),
            normalizers.Lowercase(),
        ]
    )
    splitter = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORD), "removed", invert=True),
            pre_tokenizers.Split(Regex(_UNSPACED), "isolated"),
        ]
    )

    def words_in(texts: Iterable[str]) -> dict[str, None]:
        return {
            word: None
            for text in texts
            for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))
        }

    learned = words_in(training)
    found = read_vectors(file, learned | words_in(scored)) if file else {}
    if file and not found:
        raise UsageError(
            "bad_vectors", f"{file} has none of the rows' words. Give vectors of their language."
        )
    words = list(dict.fromkeys(chain([UNKNOWN], found, learned)))
    table = torch.empty(len(words), width).uniform_(-_UNSEEN_BOUND, _UNSEEN_BOUND)
    table[0] = 0
    if found:
        table[1 : 1 + len(found)] = _standardised(torch.from_numpy(np.stack(list(found.values()))), width)
    log.info(
        "Word vectors: %s from %s, and %s random.",
        f"{len(found):,}",
        file or "no file",
        f"{len(words) - len(found):,}",
    )
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, UNKNOWN))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    return tokenizer, table


def _standardised(table: Tensor, width: int) -> Tensor:
    """Centred, along its `width` principal axes if it is wider, and of the usual spread."""
    table = table - table.mean(0)
    if table.shape[1] > width:
        table = table @ torch.linalg.eigh(table.T @ table).eigenvectors[:, -width:]
    return table * (SPREAD / table.square().mean().sqrt().clamp(min=1e-12))
