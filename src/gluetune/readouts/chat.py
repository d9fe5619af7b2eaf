"""Takes a model's chat template apart, so that a row can go inside it and still be plain text."""

import re
from collections.abc import Callable, Sequence
from datetime import date

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from gluetune.errors import UsageError
from gluetune.tasks.templates import Piece

_SLOT = "\ue000slot\ue001"
# Some templates state today's date, with which the same run would answer differently tomorrow.
_TODAY = date(2025, 1, 1)


class ChatFormat:
    """The fixed pieces of a conversation, which is `opening`, any solved turns, and one open turn.

    Attributes:
        opening: What comes once at the start, such as a system message.
        answer_lead: The white space that the template puts before the assistant's answer.
        end_of_answer: What follows that answer.
        starts_reasoning: Whether the open turn ends inside a `<think>` tag.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        marked: Callable[[Sequence[Piece]], list[Piece]],
        *,
        reasoning: bool,
    ) -> None:
        """Render the template with placeholders for the messages.

        Args:
            tokenizer: The tokenizer that holds the template.
            marked: Splits the special tokens out of template text.
            reasoning: Whether the model may reason before it answers. If not, it is told to answer at once.
        """
        first, tail = _frames(tokenizer, ["user"], reasoning)
        _, middle, after, _ = _frames(tokenizer, ["user", "assistant", "user"], reasoning)
        self.starts_reasoning = tail.rstrip().endswith("<think>")
        if self.starts_reasoning and not reasoning:
            tail += "</think>\n\n"
        tail = tail.rstrip(" ")
        self.answer_lead = " " if middle == f"{tail} " else ""
        # What starts every user's turn goes with the question, since a tokenizer may join the two.
        ends = ([Piece(""), *marked([Piece(frame)])][-1] for frame in (first, after))
        ours, theirs = (end.text if end.token is None else "" for end in ends)
        head = next(ours[at:] for at in range(len(ours) + 1) if theirs.endswith(ours[at:]))
        frames = (first.removesuffix(head), head, middle, after.removesuffix(head), tail)
        self.opening, self._head, self._middle, self.end_of_answer, self._tail = (
            marked([Piece(frame)]) for frame in frames
        )

    def asked(self, question: Sequence[Piece]) -> list[Piece]:
        """Return a conversation of one question, up to where the assistant's answer starts."""
        return [*self.opening, *self._head, *question, *self._tail]

    def solved(self, question: Sequence[Piece], answer: Piece) -> list[Piece]:
        """Return a conversation of one question and its answer, after which another question can follow."""
        return [*self.opening, *self._head, *question, *self._middle, answer, *self.end_of_answer]


def _frames(tokenizer: PreTrainedTokenizerBase, roles: Sequence[str], reasoning: bool) -> list[str]:
    """Return the template's text before, between and after the messages of these roles."""
    switches = {} if reasoning else {"enable_thinking": False}
    try:
        text = tokenizer.apply_chat_template(
            [{"role": role, "content": _SLOT} for role in roles],
            tokenize=False,
            add_generation_prompt=True,
            strftime_now=_TODAY.strftime,
            **switches,  # type: ignore[arg-type]
        )
        frames = str(text).split(_SLOT)
        fault = None if len(frames) == len(roles) + 1 else "it does not show each message once"
    except (TemplateError, ValueError, TypeError) as error:
        fault = re.sub(r"\s+", " ", str(error))
    if fault:
        raise UsageError(
            "bad_chat_template",
            f"The model's chat template cannot be used: {fault}. Turn it off with --chat off or, in "
            "`train`, with --set prompted.chat=off.",
        )
    return frames
