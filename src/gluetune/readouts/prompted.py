"""Answers in words, through the pretrained language-model head."""

from abc import abstractmethod
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, chain

from torch import Tensor

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.batch import Batch, Encoded, Pick, TokenSequence
from gluetune.core.forward import Pass
from gluetune.errors import UsageError
from gluetune.readouts.answers import NumberInWords, OneOf
from gluetune.readouts.base import TransformerReadout, picked_scores
from gluetune.readouts.options import PromptedOptions
from gluetune.tasks import templates
from gluetune.tasks.task import Example, Prompt, Task
from gluetune.tasks.templates import Piece

#: The tokens of each answer open to one example.
Candidates = list[list[int]]


def fixed_answers(prompt: Prompt) -> list[str]:
    """The words that every row may answer with. There are none where each row has its own choices."""
    answers = prompt.answers if len(prompt.answers) > 1 else ()
    return [templates.render_text(answer, Example("", {})) for answer in answers]


class Prompted(TransformerReadout):
    def __init__(self, task: Task, prompt: Prompt, pretrained: Pretrained, max_length: int) -> None:
        super().__init__(task, pretrained, max_length, open_ended=self.top == "causal")
        self.prompt = prompt
        self.answer = (
            NumberInWords(prompt.values, rounded=prompt.loss == "gold") if prompt.values else OneOf(task)
        )
        #: Gives the tokens of each solved example that goes before a row.
        self.demonstrations: Callable[[], list[list[int]]] = list
        #: Whether the template is the user's, in which a special token's spelling means that token.
        self.has_special_tokens = False
        self._fixed: Candidates | None = None
        if words := fixed_answers(prompt):
            self._fixed = self._tokenise_answers(words)
            self._check_answers(words, self._fixed)

    @property
    def shortlist(self) -> list[int] | None:
        """The label words, if the loss only weighs them against each other and so needs no other logit."""
        if self._fixed and self.prompt.loss == "contrast" and all(len(own) == 1 for own in self._fixed):
            return [token for (token,) in self._fixed]
        return None

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        candidates = [self._fixed or self._choices(example) for example in examples]
        texts = [[self._rendered(example)] for example in examples]
        made = self._lines.make(texts, spare=[self._room_for(own) for own in candidates])
        rows = [
            self._encode(example, lines[0], own)._replace(cut=cut)
            for example, (lines, cut), own in zip(examples, made, candidates, strict=True)
        ]
        return self._demonstrated(rows, shown) if (shown := self.demonstrations()) else rows

    def _rendered(self, example: Example) -> list[Piece]:
        pieces = templates.render(self.prompt.template, example)
        return self._lines.with_special_tokens(pieces) if self.has_special_tokens else pieces

    def solved(self, examples: Sequence[Example], separator: str) -> list[list[int]]:
        """Each example's prompt with its right answer in place, and then `separator`."""
        texts = []
        for example, gold in zip(examples, self.answer.gold(examples), strict=True):
            right = int(gold.float().argmax())
            if self._fixed:
                answer = templates.render_text(self.prompt.answers[right], example)
            else:
                answer = templates.render_text(self.prompt.answers[0], example, example.choices[right])
            pieces = self._rendered(example)
            blank = pieces.index(templates.BLANK) if templates.BLANK in pieces else len(pieces)
            before, after = pieces[:blank], pieces[blank + 1 :]
            gap = (
                " " if self.top == "seq2seq" or "".join(piece.text for piece in before).endswith(" ") else ""
            )
            while before and not before[-1].text.strip(" "):
                before.pop()
            before[-1:] = [piece._replace(text=piece.text.rstrip(" ")) for piece in before[-1:]]
            closing = (
                self._lines.with_special_tokens([Piece(separator)])
                if self.has_special_tokens
                else [Piece(separator)]
            )
            texts.append(
                [*before, Piece(gap + answer.lstrip(" ") if gap else answer, "answer"), *after, *closing]
            )
        return self._lines.closed(texts)

    def _demonstrated(self, rows: Sequence[Encoded], shown: Sequence[list[int]]) -> list[Encoded]:
        """Rows lose whole demonstrations from the left, so that those of similar length share a prefix."""
        opening, shares = self._lines.opening, self.top == "causal" and self._pretrained.family.packed
        sizes = [0, *accumulate(map(len, reversed(shown)))]

        @cache
        def last(count: int) -> tuple[int, ...]:
            return tuple(chain.from_iterable(shown[len(shown) - count :]))

        def after(count: int, line: TokenSequence) -> TokenSequence:
            read = [place - opening for place in line.read]
            moved = TokenSequence(
                line.ids[opening:], line.types[opening:], read, (*line.ids[:opening], *last(count))
            )
            return moved if shares and min(read) >= 0 else moved.spelled_out()

        def with_room_filled(row: Encoded) -> Encoded:
            count = bisect(sizes, self._lines.max_length - max(len(line.ids) for line in row.source)) - 1
            lines = [after(count, line) for line in row.source] if count else row.source
            return row._replace(source=lines, cut=row.cut or count < len(shown))

        return list(map(with_room_filled, rows))

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        answers = len(self._fixed) if self._fixed else max(len(example.choices) for example in batch.examples)
        return picked_scores(outputs.log_softmax(-1), batch, answers)

    def loss(self, run: Pass) -> Tensor:
        if self.prompt.loss == "contrast":
            return super().loss(run)
        gold = run.batch.columns["gold"].to(run.scores.dtype)
        return -(run.scores * gold).sum(-1) / gold.sum(-1).clamp(min=1)

    def _choices(self, example: Example) -> Candidates:
        (template,) = self.prompt.answers
        return self._tokenise_answers(
            [templates.render_text(template, example, one) for one in example.choices]
        )

    def _check_answers(self, words: Sequence[str], candidates: Candidates) -> None:
        for word, tokens in zip(words, candidates, strict=True):
            if not tokens or candidates.count(tokens) > 1:
                raise _bad_word(word, "cannot be told from the other answers by this model's tokeniser")

    def _tokenise_answers(self, answers: Sequence[str]) -> Candidates:
        return self._lines.continuations(answers)

    def _room_for(self, candidates: Candidates) -> int:
        return 0

    @abstractmethod
    def _encode(self, example: Example, prompt: TokenSequence, candidates: Candidates) -> Encoded: ...


class Cloze(Prompted):
    """A masked language model fills the blank with one of the label words."""

    top = "masked"

    def _check_answers(self, words: Sequence[str], candidates: Candidates) -> None:
        super()._check_answers(words, candidates)
        for word, tokens in zip(words, candidates, strict=True):
            if len(tokens) > 1:
                raise _bad_word(word, f"is {len(tokens)} tokens, and a masked language model fills in one")

    def _encode(self, example: Example, prompt: TokenSequence, candidates: Candidates) -> Encoded:
        blank = prompt.ids.index(self._lines.tokenizer.mask_token_id)
        picks = [Pick(answer, 0, token) for answer, (token,) in enumerate(candidates)]
        return Encoded(example, [prompt._replace(read=[blank])], picks=picks)


class Continuation(Prompted):
    """A decoder scores each answer by the mean log-probability of its tokens after the prompt."""

    top = "causal"

    def _room_for(self, candidates: Candidates) -> int:
        return max(map(len, candidates)) - 1

    def _encode(self, example: Example, prompt: TokenSequence, candidates: Candidates) -> Encoded:
        # An answer's last token is only predicted, never read in. So one-token answers share a line.
        first_row: dict[tuple[int, ...], int] = {}
        lines, picks, rows = [], [], 0
        for answer, tokens in enumerate(candidates):
            lead = tuple(tokens[:-1])
            if lead not in first_row:
                first_row[lead] = rows
                rows += len(lead) + 1
                ids = [*prompt.ids, *lead]
                lines.append(TokenSequence(ids, read=range(len(prompt.ids) - 1, len(ids))))
            picks += [
                Pick(answer, first_row[lead] + at, token, 1 / len(tokens)) for at, token in enumerate(tokens)
            ]
        return Encoded(example, lines, picks=picks)


class TextToText(Prompted):
    """T5 scores each answer by the sum of its tokens' log-probabilities, its end included."""

    top = "seq2seq"

    def _tokenise_answers(self, answers: Sequence[str]) -> Candidates:
        return [list(self._lines.framed([ids]).ids) for ids in self._lines.tokenise(answers)]

    def _encode(self, example: Example, prompt: TokenSequence, candidates: Candidates) -> Encoded:
        start = self._pretrained.config.decoder_start_token_id
        target = [TokenSequence([start, *tokens[:-1]], read=range(len(tokens))) for tokens in candidates]
        steps = [(answer, token) for answer, tokens in enumerate(candidates) for token in tokens]
        return Encoded(
            example, [prompt], target, [Pick(answer, row, token) for row, (answer, token) in enumerate(steps)]
        )


def prompted(options: PromptedOptions, task: Task, pretrained: Pretrained, max_length: int) -> Prompted:
    """The readout that suits the kind of language model."""
    kind = pretrained.language_model
    if kind is None or kind not in task.prompts:
        reason = (
            f"{task.name} has no prompt for a {kind} language model"
            if kind
            else f"{pretrained.id} takes no prompts"
        )
        raise UsageError("no_prompt", f"{reason}. Use the head readout: add +head to a method that trains.")
    prompt = _customised(task.prompts[kind], options, task, kind)
    readouts: dict[str, type[Prompted]] = {"masked": Cloze, "causal": Continuation, "seq2seq": TextToText}
    readout = readouts[kind](task, prompt, pretrained, max_length)
    readout.has_special_tokens = options.template is not None and options.special_tokens
    return readout


def _customised(prompt: Prompt, options: PromptedOptions, task: Task, kind: str) -> Prompt:
    if options.template is not None:
        templates.check(options.template, task.fields)
        if not templates.fields_of(options.template):
            raise UsageError(
                "bad_template", f"prompted.template reads no text. Put {{{task.fields[0]}}} in it."
            )
        blanks = 1 if kind == "masked" else 0
        if options.template.count(templates.MASK) != blanks:
            needs = (
                f"exactly one {templates.MASK}" if blanks else f"no {templates.MASK}: the answer follows it"
            )
            raise UsageError("bad_template", f"For a {kind} language model, prompted.template needs {needs}.")
        prompt = replace(prompt, template=options.template)
    if options.words is not None:
        if len(prompt.answers) == 1:
            raise UsageError(
                "bad_words", f"{task.name} answers with each row's own choices. Drop prompted.words."
            )
        if len(options.words) != len(prompt.answers):
            meanings = ", ".join(map(str, prompt.values or task.classes))
            raise UsageError("bad_words", f"prompted.words needs one word for each of: {meanings}.")
        space = "" if kind == "seq2seq" or prompt.template.endswith("\n") else " "
        prompt = replace(prompt, answers=tuple(space + templates.literal(word) for word in options.words))
    return prompt


def _bad_word(word: str, fault: str) -> UsageError:
    return UsageError(
        "bad_words",
        f"The label word {word.strip()!r} {fault}. Choose others with --set prompted.words=A,B, "
        "or use the head readout.",
    )
