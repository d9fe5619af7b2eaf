"""Prepare what the pages say about a task: its description, labels, example rows and a sample file."""

import csv
import io
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import cycle, pairwise
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup

from gluetune.board import glossary
from gluetune.board.download_reader import Download, LabelledRow
from gluetune.board.schemas import Rules, TaskSummary
from gluetune.data.tables.writing import LIST_SEPARATOR
from gluetune.tasks.benchmark import Benchmark
from gluetune.tasks.catalog import BENCHMARKS

#: With `html` off, raw HTML stays text. The library also refuses `javascript:` links.
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_FEWEST_EXAMPLES, _MOST_EXAMPLES = 3, 12
#: How many training rows are searched for an example of each label. A user's file may be sorted by label.
_ROWS_SEARCHED, _BENCHMARK_ROWS_SEARCHED = 20_000, 200
_SAMPLE_ROWS = 3


class Guide(NamedTuple):
    """What an entrant needs to know about one task.

    Attributes:
        question: One sentence that says what is to be predicted.
        labels: What each label means, where that is known.
        metrics: Each metric's full name and meaning.
        examples: A few training rows, or None if only entrants may see them.
        sample: The first lines of a submission, with made-up predictions.
    """

    task: TaskSummary
    benchmark: Benchmark | None
    question: str
    labels: dict[str, str]
    metrics: list[tuple[str, str]]
    examples: list[LabelledRow] | None
    sample: str


def guide(download: Download, task: TaskSummary, *, signed_in: bool) -> Guide:
    """Return the guide to a task. A visitor gets example rows only of a benchmark, which is published."""
    return Guide(
        task=task,
        benchmark=BENCHMARKS[task.name] if task.is_benchmark else None,
        question=_question(task),
        labels=glossary.label_meanings(task),
        metrics=[glossary.metric_meaning(task, name) for name in task.metrics],
        examples=_examples(download, task) if signed_in or task.is_benchmark else None,
        sample=_sample(task),
    )


@lru_cache(maxsize=4)
def markdown(text: str) -> Markup:
    """Render the organiser's Markdown as HTML that fits into a page and loads nothing from elsewhere."""
    return Markup(_MARKDOWN.renderer.render(_parse(text), _MARKDOWN.options, {}))


def lead(rules: Rules) -> str:
    """Return the ranking page's opening words: the description's first paragraph, or the task's question."""
    if paragraph := _first_paragraph(rules.about):
        return paragraph
    if len(rules.tasks) > 1:
        return f"Predict the test rows of {len(rules.ranked_tasks)} tasks."
    return _question(rules.tasks[0])


@lru_cache(maxsize=4)
def _first_paragraph(text: str) -> Markup:
    """Render the first paragraph that has words outside links, which passes over logos and badges."""
    for opening, inline in pairwise(_parse(text)):
        if opening.type == "paragraph_open" and opening.level == 0 and _has_words(inline):
            return Markup(_MARKDOWN.renderer.render([inline], _MARKDOWN.options, {}))
    return Markup()


def _has_words(inline: Token) -> bool:
    """Return whether a paragraph has text of its own, and not only links and images."""
    return any(
        child.type in ("text", "code_inline")
        and child.content.strip()
        and not (linked or "caption" in child.meta)
        for child, linked in _with_links(inline.children or ())
    )


def _with_links(children: Sequence[Token]) -> Iterator[tuple[Token, bool]]:
    """Yield each token of a paragraph, and whether it is inside a link."""
    linked = False
    for child in children:
        linked = {"link_open": True, "link_close": False}.get(child.type, linked)
        yield child, linked


def _parse(text: str) -> list[Token]:
    """Parse Markdown, and adapt it to the page and its content security policy."""
    tokens = _MARKDOWN.parse(text)
    for token in tokens:
        if token.type in ("heading_open", "heading_close"):  # The board's title is the only h1.
            token.tag = f"h{min(int(token.tag[1]) + 1, 6)}"
        if alignment := token.attrs.pop("style", None):  # The policy allows no inline styles.
            token.attrSet("class", str(alignment).removeprefix("text-align:"))
        if token.children:
            token.children = [part for each in _with_links(token.children) for part in _image_as_link(*each)]
    return tokens


def _image_as_link(token: Token, linked: bool) -> Sequence[Token]:
    """Replace an image from another address with a link to it. Any other token stays.

    Only its caption is kept if it is inside a link already, or is a local file, which the board lacks.
    """
    source = str(token.attrs.get("src"))
    if token.type != "image" or source.startswith("data:"):
        return [token]
    text = Token("text", "", 0, content=token.content or source, meta={"caption": True})
    if linked or not source.casefold().startswith(("http://", "https://", "//")):
        return [text]
    return [Token("link_open", "a", 1, attrs={"href": source}), text, Token("link_close", "a", -1)]


def _question(task: TaskSummary) -> str:
    if task.is_benchmark:
        return BENCHMARKS[task.name].summary
    if task.kind == "number":
        return "Predict a number for each test row."
    return (
        f"Give each test row {'any' if task.kind == 'multilabel' else 'one'} of {len(task.classes):,} labels."
    )


def _examples(download: Download, task: TaskSummary) -> list[LabelledRow]:
    """Return the first training row of each label, and then others if those are too few."""
    rows = download.rows(task, "train", _BENCHMARK_ROWS_SEARCHED if task.is_benchmark else _ROWS_SEARCHED)
    first_of_label: dict[str, LabelledRow] = {}
    for row in rows:
        first_of_label.setdefault(row.label, row)
    chosen = list(first_of_label.values())[: _MOST_EXAMPLES if task.kind == "class" else _FEWEST_EXAMPLES]
    others = [row for row in rows[:_FEWEST_EXAMPLES] if row not in chosen]
    return [*chosen, *others][: max(len(chosen), _FEWEST_EXAMPLES)]


def _sample(task: TaskSummary) -> str:
    """Return the first lines of a valid submission. Its predictions are made up, and tell nothing."""
    answers = {
        "number": ("2.5", "0.75", "4"),
        "entity": ("Lisbon", "Marie Curie", "NASA"),
        "multilabel": (LIST_SEPARATOR.join(task.classes[:2]), *task.classes[-1:], ""),
    }.get(task.kind, task.classes)
    text = io.StringIO()
    ids = [f"{task.id_prefix}{number}" for number in range(min(_SAMPLE_ROWS, task.rows))]
    rows = zip(ids, cycle(answers), strict=False)
    csv.writer(text, lineterminator="\n").writerows([("id", "prediction"), *rows])
    return text.getvalue()
