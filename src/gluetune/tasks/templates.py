"""Templates turn an example into text.

`{premise}` is a field, stripped of outer white space, and `{premise|chop}` passes it through a
filter. `{choice}` is the choice being scored and `{choices}` lists them all. `[MASK]` is where a masked
language model answers. `{{` and `}}` are braces. A field's own text is never read as notation.
"""

import re
from collections.abc import Callable
from functools import cache
from string import Formatter
from typing import NamedTuple

from gluetune.errors import UsageError, unknown
from gluetune.tasks.task import Example, Span

MASK = "[MASK]"


class Piece(NamedTuple):
    """A part of a rendered template: either a field's text, which may be truncated, or fixed wording."""

    text: str
    field: str | None = None
    #: The id of the special token that a template spells here, such as `</s>`.
    token: int | None = None


BLANK = Piece(MASK)


class _Context(NamedTuple):
    """What a filter may need besides the text: the field's spans, and the choice being scored."""

    spans: list[Span]
    choice: str


def _marked(text: str, context: _Context) -> str:
    """Put `* *` around the field's first span and `# #` around its second, as T5 does."""
    insertions = []
    for sign, span in zip("*#", context.spans, strict=False):
        insertions += [(span.start, 1, f"{sign} "), (span.end, 0, f" {sign}")]
    for position, _, mark in sorted(insertions, reverse=True):
        text = text[:position] + mark + text[position:]
    return text


def _lower_first_word(text: str) -> str:
    """Put the first word in lower case, unless it is "I"."""
    first, space, rest = text.partition(" ")
    return (first if first == "I" else first.lower()) + space + rest


def _highlights_as_sentences(text: str) -> str:
    """Join the `@highlight` lines of a ReCoRD passage to it as ordinary sentences."""
    return re.sub(r"""([.?!"'])\n@highlight\n""", r"\1 ", text).replace("\n@highlight\n", ". ")


def _on_stripped(change: Callable[[str], str]) -> Callable[[str, _Context], str]:
    """Make a filter from a function of text, which is given the text without outer white space."""
    return lambda text, _: change(text.strip())


_FILTERS: dict[str, Callable[[str, _Context], str]] = {
    "marked": _marked,
    "filled": lambda text, context: text.replace("@placeholder", context.choice),
    "chop": _on_stripped(lambda text: text[:-1]),
    "no_stop": _on_stripped(lambda text: text.removesuffix(".")),
    "lower": _on_stripped(str.lower),
    "lower_first": _on_stripped(lambda text: text[:1].lower() + text[1:]),
    "lower_first_word": _on_stripped(_lower_first_word),
    "question": _on_stripped(lambda text: text[:1].upper() + text[1:].rstrip("?") + "?"),
    "connective": _on_stripped(lambda text: "because" if text == "cause" else "so"),
    "no_tags": _on_stripped(lambda text: re.sub("</?b>", "", text.replace("<br>", " "))),
    "bullets": _on_stripped(lambda text: text.replace("@highlight\n", "- ")),
    "sentences": _on_stripped(_highlights_as_sentences),
}


class _Field(NamedTuple):
    """A `{field|filter}` in a template."""

    field: str
    filters: tuple[str, ...]


@cache
def _parse(template: str) -> tuple[Piece | _Field, ...]:
    """Split a template into fixed wording, masks and placeholders, and refuse malformed braces."""
    try:
        parsed = list(Formatter().parse(template))
    except ValueError as error:
        raise UsageError(
            "bad_template", f"The template {template!r} is malformed: {error}. Write a brace as {{{{ or }}}}."
        ) from None
    items: list[Piece | _Field] = []
    for wording, slot, format_spec, conversion in parsed:
        if format_spec or conversion:
            raise UsageError(
                "bad_template",
                f"The template {template!r} has a : or ! after the field {slot!r}. "
                "Write {field} or {field|filter}, and a plain brace as {{ or }}.",
            )
        items += [Piece(text) for text in re.split(f"({re.escape(MASK)})", wording) if text]
        if slot is not None:
            name, *filters = slot.split("|")
            items.append(_Field(name, tuple(filters)))
    return tuple(items)


def check(template: str, fields: tuple[str, ...]) -> None:
    """Refuse a template that names a field or a filter that does not exist."""
    for item in _parse(template):
        if isinstance(item, _Field):
            if item.field not in (*fields, "choice", "choices"):
                raise unknown("template field", item.field, fields)
            for name in item.filters:
                if name not in _FILTERS:
                    raise unknown("template filter", name, _FILTERS)


def fields_of(template: str) -> set[str]:
    """Return the names of the fields that a template uses."""
    return {item.field for item in _parse(template) if isinstance(item, _Field)}


def literal(text: str) -> str:
    """Escape the braces in `text`, so that a template shows it unchanged."""
    return text.replace("{", "{{").replace("}", "}}")


def render(template: str, example: Example, choice: str = "") -> list[Piece]:
    """Fill a template with an example's fields, and return the text in pieces that can be cut separately.

    `choice` is the text of `{choice}`.
    """
    return [_fill(item, example, choice) if isinstance(item, _Field) else item for item in _parse(template)]


def render_text(template: str, example: Example, choice: str = "") -> str:
    """Fill a template with an example's fields, and return the whole text."""
    return "".join(piece.text for piece in render(template, example, choice))


def _fill(slot: _Field, example: Example, choice: str) -> Piece:
    """Return the text for one placeholder, passed through its filters."""
    if slot.field == "choice":
        text = choice
    elif slot.field == "choices":
        text = ", ".join(example.choices)
    else:
        text = example.fields[slot.field]
    for name in slot.filters:
        spans = [span for span in example.spans if span.field == slot.field]
        text = _FILTERS[name](text, _Context(spans, choice))
    return Piece(text.strip(), slot.field)
