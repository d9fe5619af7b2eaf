"""Tokenise rendered templates into model inputs, truncating their fields to fit a length limit."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, groupby, pairwise
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from gluetune.core.batch import TokenSequence
from gluetune.data.windows import bounded_batches
from gluetune.errors import UsageError
from gluetune.tasks.templates import BLANK, Piece

#: One or two segments of rendered text.
Text = Sequence[Sequence[Piece]]

# Truncation leaves the cuttable field at least this fraction of the room, so that it is never lost.
_MIN_KEPT_FRACTION = 1 / 8
# Before tokenising, a long field is cut to the first of these lengths that still yields enough tokens.
_CHARACTERS_PER_TOKEN = (8, 32, 128)
# The last tokens before such a cut may differ from those of the whole text, so this many more are kept.
_MARGIN_TOKENS = 32


class _Layout(NamedTuple):
    """The special tokens around a text's segments. Item i of `specials` comes before segment i."""

    specials: list[list[int]]
    special_types: list[list[int]]
    segment_types: list[int]


class Tokenised(NamedTuple):
    """The sequence of one text, or its windows if it is long, and whether any of the text was lost."""

    sequences: list[TokenSequence]
    cut: bool


class SequenceBuilder:
    """Tokenises rendered templates. A row that spells a special token, such as `[SEP]`, stays plain text."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        cuttable: str | None,
        *,
        open_ended: bool = False,
        separator: str = "",
    ) -> None:
        """Learn where `tokenizer` puts its special tokens.

        Args:
            tokenizer: The model's tokenizer.
            max_length: The longest sequence, including special tokens and any soft prompt.
            cuttable: The field to truncate first.
            open_ended: Whether the model continues the sequence, so that no special token may close it.
            separator: Goes between a pair's texts if the tokenizer, like GPT-2's, puts nothing there.
        """
        self.tokenizer = tokenizer
        self.max_length = max_length
        # A soft prompt takes this many tokens of each sequence, because of this option.
        self._reserved, self._reserved_by = 0, ""
        self._cuttable = cuttable
        # `functools.cache` on a method would keep the model from being pickled.
        self._split_texts: dict[str, list[Piece]] = {}
        self._layouts = {count: self._learn_layout(count) for count in (1, 2)}
        # In a Unigram vocabulary the special tokens are ordinary pieces too, so text can still yield them.
        self._spellings = {
            token: list(chain.from_iterable(self._tokenise([name[:1], name[1:]])))
            for name, token in zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)
            if token != tokenizer.unk_token_id
        }
        pair = self._layouts[2]
        if separator and not pair.specials[1]:
            (pair.specials[1],) = self.tokenise([separator])
            pair.special_types[1] = [pair.segment_types[0]] * len(pair.specials[1])
        if open_ended:
            self._layouts[1].specials[-1] = self._layouts[1].special_types[-1] = []

    def add_no_special_tokens(self) -> None:
        """Leave a one-segment sequence as it is, because a chat template brings its own special tokens."""
        self._layouts[1] = _Layout([[], []], [[], []], [0])

    def reserve(self, tokens: int, option: str) -> None:
        """Keep `tokens` positions free for a soft prompt, or refuse `option` if that leaves no room."""
        self._reserved, self._reserved_by = self._reserved + tokens, option
        if self._reserved >= self.max_length:
            raise self._no_room()

    @property
    def room(self) -> int:
        """The number of tokens that a sequence may have besides its soft prompt."""
        return self.max_length - self._reserved

    def _no_room(self) -> UsageError:
        limit = f"--max-length {self.max_length}"
        if not self._reserved:
            return UsageError("no_room", f"{limit} leaves no room for the text beside the prompt. Raise it.")
        return UsageError(
            "no_room",
            f"A soft prompt of {self._reserved:,} vectors leaves no room for the text within {limit}. "
            f"Shorten {self._reserved_by}, or raise --max-length.",
        )

    def tokenise(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's token ids, which never include a special token but the unknown one."""
        return [self._respelled(ids) for ids in self._tokenise(texts)] if texts else []

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        """The special tokens' ids by spelling, longest first, apart from the mask token."""
        tokenizer = self.tokenizer
        added = {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        named = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
        by_length = sorted((added | named).items(), key=lambda item: -len(item[0]))
        return {spelling: id for spelling, id in by_length if spelling and id != tokenizer.mask_token_id}

    def with_special_tokens(self, pieces: Sequence[Piece]) -> list[Piece]:
        """Split out the special tokens that the template's text spells. Fields are left alone."""
        marked = []
        for piece in pieces:
            if piece.field or piece == BLANK:
                marked.append(piece)
            else:
                marked += self._split_at_special_tokens(piece.text)
        return marked

    def _split_at_special_tokens(self, text: str) -> list[Piece]:
        if text not in self._split_texts:
            spellings = "|".join(map(re.escape, self._special_ids))
            parts = re.split(f"({spellings})", text) if spellings else [text]
            self._split_texts[text] = [
                Piece(part, token=self._special_ids.get(part)) for part in parts if part
            ]
        return self._split_texts[text]

    def _respelled(self, ids: list[int]) -> list[int]:
        """Replace any special token in `ids` with ordinary tokens that spell it."""
        if self._spellings.keys().isdisjoint(ids):
            return ids
        return [piece for token in ids for piece in self._spellings.get(token, [token])]

    def _tokenise(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(
            list(texts),
            add_special_tokens=False,
            split_special_tokens=True,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )["input_ids"]

    def continuations(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's token ids as they are in mid-sequence, where no space is added in front."""
        leads = ["a" if text.startswith(" ") else "\n" for text in texts]
        joined = self.tokenise([lead + text for lead, text in zip(leads, texts, strict=True)])
        return [
            ids[len(lead) :] if ids[: len(lead)] == lead else self.tokenise([text])[0]
            for text, lead, ids in zip(texts, self.tokenise(leads), joined, strict=True)
        ]

    def tokenise_in_context(self, texts: Sequence[Sequence[Piece]]) -> list[list[int]]:
        """Return each text's token ids as they are when a word follows, which affects final spaces."""
        (word,) = self.continuations(["a"])
        tokenised = self._tokenise_pieces([_merged([*pieces, Piece("a")]) for pieces in texts])
        return [list(chain.from_iterable(ids))[: -len(word)] for ids in tokenised]

    @property
    def opening(self) -> int:
        """The number of special tokens at the start of a one-segment sequence."""
        return len(self._layouts[1].specials[0])

    def add_special_tokens(self, segments: Sequence[Sequence[int]]) -> TokenSequence:
        """Join one or two tokenised segments into a sequence, with special tokens and type ids."""
        layout = self._layouts[len(segments)]
        ids, types = list(layout.specials[0]), list(layout.special_types[0])
        for index, segment in enumerate(segments):
            ids += [*segment, *layout.specials[index + 1]]
            types += [layout.segment_types[index]] * len(segment) + layout.special_types[index + 1]
        # A tokeniser with no special tokens makes nothing of empty text, and a model needs a position.
        return TokenSequence(ids, types) if ids else TokenSequence([self.tokenizer.eos_token_id or 0])

    def truncate(self, segments: Sequence[Sequence[int]]) -> TokenSequence:
        """Join segments into a sequence. If they do not fit, each is cut to an equal part of the room."""
        room = self.room - sum(map(len, self._layouts[len(segments)].specials))
        limit = room if sum(map(len, segments)) <= room else room // len(segments)
        return self.add_special_tokens([segment[:limit] for segment in segments])

    def make(
        self, texts: Sequence[Text], *, spare: Sequence[int] | None = None, windows: int = 1
    ) -> list[Tokenised]:
        """Tokenise each text within the length limit.

        Args:
            texts: Each has one or two segments of rendered template.
            spare: For each text, how many more tokens must fit after it.
            windows: Into how many sequences, at most, a text that is too long is split.
        """
        made: list[Tokenised] = []
        shortened = (self._shortened(text, self.room * windows) for text in texts)
        for batch in bounded_batches(shortened, lambda item: _length(item[0])):
            whole = iter(self._tokenise_pieces([_merged(segment) for text, _ in batch for segment in text]))
            for text, was_cut in batch:
                segments = [list(chain.from_iterable(next(whole))) for _ in text]
                num_specials = sum(map(len, self._layouts[len(text)].specials))
                room = self.room - num_specials - (spare[len(made)] if spare else 0)
                if sum(map(len, segments)) <= room:
                    made.append(Tokenised([self.add_special_tokens(segments)], was_cut))
                else:
                    sequences, cut = self._cut(text, room, windows)
                    made.append(Tokenised(sequences, cut or was_cut))
        return made

    def _shortened(self, text: Text, tokens: int) -> tuple[Text, bool]:
        """Drop what lies far past the first `tokens` of each field, since tokenizing it would take gigabytes.

        Returns:
            The text, and whether anything was dropped.
        """
        tokens += _MARGIN_TOKENS
        if (length := _length(text)) <= tokens * _CHARACTERS_PER_TOKEN[0]:
            return text, False

        def start_of(field_text: str) -> str:
            for characters in _CHARACTERS_PER_TOKEN:
                start = field_text[: tokens * characters]
                if len(start) == len(field_text) or len(self._tokenise([start])[0]) >= tokens:
                    break
            return start

        short = [
            [piece._replace(text=start_of(piece.text)) if piece.field else piece for piece in segment]
            for segment in text
        ]
        return short, _length(short) < length

    def _cut(self, text: Text, room: int, windows: int) -> Tokenised:
        """Truncate a text to `room` tokens. The field that loses most slides over up to `windows` windows."""
        text = [_spaces_moved_forward(segment) for segment in text]
        pieces = list(chain.from_iterable(text))
        ids = list(chain.from_iterable(self._tokenise_pieces(text)))
        sizes = self._sizes_that_fit(pieces, list(map(len, ids)), room)
        excess = [len(tokens) - size for tokens, size in zip(ids, sizes, strict=True)]
        sliding = excess.index(max(excess))
        width = sizes[sliding] or 1
        starts = range(0, len(ids[sliding]) or 1, width)[:windows]
        sequences = []
        for start in starts:
            kept = (tokens[start if i == sliding else 0 :][: sizes[i]] for i, tokens in enumerate(ids))
            segments = [[token for _ in segment for token in next(kept)] for segment in text]
            sequences.append(self.add_special_tokens(segments))
        return Tokenised(sequences, cut=sum(excess) > (len(starts) - 1) * width)

    def _sizes_that_fit(self, pieces: Sequence[Piece], sizes: list[int], room: int) -> list[int]:
        """Return each piece's length after truncating the cuttable field, and then the longest ones."""
        fields = [index for index, piece in enumerate(pieces) if piece.field and sizes[index]]
        if sum(sizes) - sum(sizes[index] - 1 for index in fields) > room:
            raise self._no_room()
        for index in fields:
            if pieces[index].field == self._cuttable:
                floor = min(sizes[index], max(1, int(room * _MIN_KEPT_FRACTION)))
                sizes[index] = max(floor, sizes[index] - max(0, sum(sizes) - room))
        sizes = [min(size, room) for size in sizes]
        for _ in range(sum(sizes) - room):
            sizes[max(fields, key=sizes.__getitem__)] -= 1
        return sizes

    def _tokenise_pieces(self, segments: Sequence[Sequence[Piece]]) -> list[list[list[int]]]:
        """Return the token ids of each piece of each segment, tokenised apart in one batch."""
        plain = [piece.text for segment in segments for piece in segment if not _is_token(piece)]
        ids, mask = iter(self.tokenise(plain)), self.tokenizer.mask_token_id

        def ids_of(piece: Piece) -> list[Any]:
            return [mask if piece == BLANK else piece.token] if _is_token(piece) else next(ids)

        tokenised = [list(map(ids_of, segment)) for segment in segments]
        for segment, pieces_ids in zip(segments, tokenised, strict=True):
            for index, (before, piece) in enumerate(pairwise(segment), 1):
                if before.token is not None and not _is_token(piece):  # This text follows a special token.
                    (pieces_ids[index],) = self.continuations([piece.text])
        return tokenised

    def _learn_layout(self, segments: int) -> _Layout:
        """Find where the tokenizer puts special tokens, by tokenising a probe with that many segments."""
        probe = self.tokenizer(*["a"] * segments, return_special_tokens_mask=True)
        ids = probe["input_ids"]
        types = probe.get("token_type_ids", [0] * len(ids))
        plain = [index for index, special in enumerate(probe["special_tokens_mask"]) if not special]
        size = len(plain) // segments
        starts, ends = plain[::size], [index + 1 for index in plain[size - 1 :: size]]
        gaps = [slice(start, end) for start, end in zip([0, *ends], [*starts, None], strict=True)]
        return _Layout([ids[gap] for gap in gaps], [types[gap] for gap in gaps], [types[i] for i in starts])


def _length(text: Text) -> int:
    return sum([len(piece.text) for segment in text for piece in segment])


def _is_token(piece: Piece) -> bool:
    return piece.token is not None or piece == BLANK


def _merged(segment: Sequence[Piece]) -> list[Piece]:
    """Join the pieces between blanks and special tokens, so that they are tokenised as running text."""
    merged = []
    for are_tokens, run in groupby(segment, _is_token):
        pieces = list(run)
        merged += pieces if are_tokens else [Piece("".join(piece.text for piece in pieces), "text")]
    return [
        piece._replace(text=piece.text.rstrip(" ")) if following == BLANK else piece
        for piece, following in zip(merged, [*merged[1:], None], strict=False)
    ]


def _spaces_moved_forward(segment: Sequence[Piece]) -> list[Piece]:
    """Move each piece's final space to the next piece, since tokenizers join a space to the word after it."""
    moved, space = [], ""
    for piece in segment:
        text = piece.text if _is_token(piece) else space + piece.text
        space = " " if text.endswith(" ") else ""
        moved.append(piece._replace(text=text.removesuffix(" ")))
    return moved
