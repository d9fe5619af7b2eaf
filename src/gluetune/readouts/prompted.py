"""Readouts that put each example into a prompt, and score label words with the language-model head."""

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

#: The token ids of each candidate answer of one example.
Candidates = list[list[int]]


def fixed_answers(prompt: Prompt) -> list[str]:
    """Return the prompt's label words, or nothing if each row has its own choices."""
    answers = prompt.answers if len(prompt.answers) > 1 else ()
    return [templates.render_text(answer, Example("", {})) for answer in answers]


class Prompted(TransformerReadout):
    """The base class of readouts that score each candidate answer by its log-probability in a prompt.

    Attributes:
        demonstrations: Returns the token ids of the in-context examples that go before each row.
        has_special_tokens: Whether a special token that is spelt in the template is read as that token.
    """

    def __init__(self, task: Task, prompt: Prompt, pretrained: Pretrained, max_length: int) -> None:
        super().__init__(task, pretrained, max_length, open_ended=self.top == "causal")
        self.prompt = prompt
        rounded = prompt.loss == "gold"
        self.answer = NumberInWords(prompt.values, rounded=rounded) if prompt.values else OneOf(task)
        self.demonstrations: Callable[[], list[list[int]]] = list
        self.has_special_tokens = False
        self._fixed: Candidates | None = None
        if words := fixed_answers(prompt):
            self._fixed = self._tokenise_answers(words)
            self._check_answers(words, self._fixed)

    @property
    def label_token_ids(self) -> list[int] | None:
        """The label words' token ids if the loss needs no other logit of the vocabulary, or else None."""
        if self._fixed and self.prompt.loss == "contrast" and all(len(ids) == 1 for ids in self._fixed):
            return [token for (token,) in self._fixed]
        return None

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        candidates = [self._fixed or self._choices(example) for example in examples]
        texts = [[self._rendered(example)] for example in examples]
        made = self._builder.make(texts, spare=[self._room_for(answers) for answers in candidates])
        rows = [
            self._encode(example, source[0], answers)._replace(cut=cut)
            for example, (source, cut), answers in zip(examples, made, candidates, strict=True)
        ]
        return self._with_demonstrations(rows, shown) if (shown := self.demonstrations()) else rows

    def _rendered(self, example: Example) -> list[Piece]:
        return self._marked(templates.render(self.prompt.template, example))

    def _marked(self, pieces: list[Piece]) -> list[Piece]:
        return self._builder.with_special_tokens(pieces) if self.has_special_tokens else pieces

    def tokenise_demonstrations(self, examples: Sequence[Example], separator: str) -> list[list[int]]:
        """Return the token ids of each example's prompt with its correct answer, and then `separator`."""
        texts = []
        for example, gold in zip(examples, self.answer.gold(examples), strict=True):
            correct = int(gold.float().argmax())
            if self._fixed:
                answer = templates.render_text(self.prompt.answers[correct], example)
            else:
                answer = templates.render_text(self.prompt.answers[0], example, example.choices[correct])
            pieces = self._rendered(example)
            blank = pieces.index(templates.BLANK) if templates.BLANK in pieces else len(pieces)
            before, after = pieces[:blank], pieces[blank + 1 :]
            if self.top == "seq2seq" or "".join(piece.text for piece in before).endswith(" "):
                answer = " " + answer.lstrip(" ")
            while before and not before[-1].text.strip(" "):
                before.pop()
            before[-1:] = [piece._replace(text=piece.text.rstrip(" ")) for piece in before[-1:]]
            texts.append([*before, Piece(answer, "answer"), *after, *self._marked([Piece(separator)])])
        return self._builder.tokenise_in_context(texts)

    def _with_demonstrations(self, rows: Sequence[Encoded], shown: Sequence[list[int]]) -> list[Encoded]:
        """Put as many demonstrations as fit before each row.

        Whole demonstrations are dropped from the left, so that rows of similar length share a KV cache.
        """
        opening = self._builder.opening
        uses_kv_cache = self.top == "causal" and self._pretrained.family.packed
        sizes = [0, *accumulate(map(len, reversed(shown)))]

        @cache
        def last(count: int) -> tuple[int, ...]:
            return tuple(chain.from_iterable(shown[len(shown) - count :]))

        def prefixed(count: int, sequence: TokenSequence) -> TokenSequence:
            read = [position - opening for position in sequence.read]
            prefix = (*sequence.ids[:opening], *last(count))
            moved = TokenSequence(sequence.ids[opening:], sequence.types[opening:], read, prefix)
            return moved if uses_kv_cache and min(read) >= 0 else moved.without_prefix()

        result = []
        for row in rows:
            longest = max(len(sequence.ids) for sequence in row.source)
            count = bisect(sizes, self._builder.max_length - longest) - 1
            source = [prefixed(count, sequence) for sequence in row.source] if count else row.source
            result.append(row._replace(source=source, cut=row.cut or count < len(shown)))
        return result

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
        answers = [templates.render_text(template, example, choice) for choice in example.choices]
        return self._tokenise_answers(answers)

    def _check_answers(self, words: Sequence[str], candidates: Candidates) -> None:
        """Refuse label words that have no tokens or the same tokens as another."""
        for word, tokens in zip(words, candidates, strict=True):
            if not tokens or candidates.count(tokens) > 1:
                raise _bad_word(word, "cannot be told from the other answers by this model's tokeniser")

    def _tokenise_answers(self, answers: Sequence[str]) -> Candidates:
        return self._builder.continuations(answers)

    def _room_for(self, candidates: Candidates) -> int:
        """Return how many tokens to keep free after the prompt for the longest candidate."""
        return 0

    @abstractmethod
    def _encode(self, example: Example, prompt: TokenSequence, candidates: Candidates) -> Encoded:
        """Return the sequences and picks that score each of `candidates` after the tokenised `prompt`."""


class Cloze(Prompted):
    """Scores each label word by its log-probability at the mask token of a masked language model."""

    top = "masked"

    def _check_answers(self, words: Sequence[str], candidates: Candidates) -> None:
        super()._check_answers(words, candidates)
        for word, tokens in zip(words, candidates, strict=True):
            if len(tokens) > 1:
                raise _bad_word(word, f"is {len(tokens)} tokens, and a masked language model fills in one")

    def _encode(self, example: Example, prompt: TokenSequence, candidates: Candidates) -> Encoded:
        blank = prompt.ids.index(self._builder.tokenizer.mask_token_id)
        picks = [Pick(answer, 0, token) for answer, (token,) in enumerate(candidates)]
        return Encoded(example, [prompt._replace(read=[blank])], picks=picks)


class Continuation(Prompted):
    """Scores each answer by the mean log-probability that a decoder gives its tokens after the prompt."""

    top = "causal"

    def _room_for(self, candidates: Candidates) -> int:
        return max(map(len, candidates)) - 1

    def _encode(self, example: Example, prompt: TokenSequence, candidates: Candidates) -> Encoded:
        # An answer's last token is predicted and never fed in, so one-token answers share a sequence.
        first_row: dict[tuple[int, ...], int] = {}
        source, picks, rows = [], [], 0
        for answer, tokens in enumerate(candidates):
            lead = tuple(tokens[:-1])
            if lead not in first_row:
                first_row[lead] = rows
                rows += len(lead) + 1
                ids = [*prompt.ids, *lead]
                source.append(TokenSequence(ids, read=range(len(prompt.ids) - 1, len(ids))))
            for row, token in enumerate(tokens, first_row[lead]):
                picks.append(Pick(answer, row, token, 1 / len(tokens)))
        return Encoded(example, source, picks=picks)


class TextToText(Prompted):
    """Scores each answer by the total log-probability that T5 gives its tokens and the end token."""

    top = "seq2seq"

    def _tokenise_answers(self, answers: Sequence[str]) -> Candidates:
        return [list(self._builder.add_special_tokens([ids]).ids) for ids in self._builder.tokenise(answers)]

    def _encode(self, example: Example, prompt: TokenSequence, candidates: Candidates) -> Encoded:
        start = self._pretrained.config.decoder_start_token_id
        target = [TokenSequence([start, *tokens[:-1]], read=range(len(tokens))) for tokens in candidates]
        steps = [(answer, token) for answer, tokens in enumerate(candidates) for token in tokens]
        picks = [Pick(answer, row, token) for row, (answer, token) in enumerate(steps)]
        return Encoded(example, [prompt], target, picks)


def prompted(options: PromptedOptions, task: Task, pretrained: Pretrained, max_length: int) -> Prompted:
    """Return the prompted readout that suits `pretrained`: a cloze, a continuation or text-to-text."""
    kind = pretrained.language_model
    remedy = "Use the head readout: add +head to a method that trains."
    if kind is None:
        raise UsageError("no_prompt", f"{pretrained.id} takes no prompts. {remedy}")
    if kind not in task.prompts:
        raise UsageError("no_prompt", f"{task.name} has no prompt for a {kind} language model. {remedy}")
    prompt = _customised(task.prompts[kind], options, task, kind)
    readouts: dict[str, type[Prompted]] = {"masked": Cloze, "causal": Continuation, "seq2seq": TextToText}
    readout = readouts[kind](task, prompt, pretrained, max_length)
    readout.has_special_tokens = options.template is not None and options.special_tokens
    return readout


def _customised(prompt: Prompt, options: PromptedOptions, task: Task, kind: str) -> Prompt:
    """Return the task's prompt with `prompted.template` and `prompted.words` checked and applied."""
    if options.template is not None:
        templates.check(options.template, task.fields)
        if not templates.fields_of(options.template):
            raise UsageError(
                "bad_template", f"prompted.template reads no text. Put {{{task.fields[0]}}} in it."
            )
        mask, masked = templates.MASK, kind == "masked"
        if options.template.count(mask) != int(masked):
            needs = f"exactly one {mask}" if masked else f"no {mask}: the answer follows it"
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
