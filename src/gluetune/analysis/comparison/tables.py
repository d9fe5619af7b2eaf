"""A comparison as tables of text, which each format then marks up in its own way."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, product
from string import ascii_lowercase
from typing import NamedTuple

from gluetune.analysis.comparison.results import Comparison, Heading, Pair, Standing
from gluetune.analysis.formats import duration, figure, number, sentence, span
from gluetune.messages import Notice
from gluetune.tasks.catalog import BENCHMARKS

#: The tables' own notes say these.
_IN_THE_NOTES = ("protocol", "collapsed")
_NOTHING = figure(None)
_LEAST_P_SHOWN = 0.001
_LONGEST_NAME_REPEATED = 16


class Cell(NamedTuple):
    text: str
    #: The letters of its notes.
    marks: str = ""
    strong: bool = False


@dataclass
class Table:
    title: str
    header: list[str]
    #: The positions of the columns that hold words. The rest hold figures.
    worded: Sequence[int] = (0,)
    rows: list[list[Cell]] = field(default_factory=list)
    #: By note, its letter.
    notes: dict[str, str] = field(default_factory=dict)
    #: What holds for the whole table.
    remarks: list[str] = field(default_factory=list)

    def marks(self, notes: Sequence[str]) -> str:
        for note in notes:
            self.notes.setdefault(note, next(mark for mark in _letters() if mark not in self.notes.values()))
        return ",".join(sorted(self.notes[note] for note in notes))

    def drop_empty_columns(self) -> None:
        kept = [at for at in range(len(self.header)) if any(row[at].text != _NOTHING for row in self.rows)]
        self.worded = [kept.index(at) for at in self.worded if at in kept]
        self.header = [self.header[at] for at in kept]
        self.rows = [[row[at] for at in kept] for row in self.rows]


class Section(NamedTuple):
    """One task, or one mean over tasks. Each table has a row for each of the items beside it."""

    heading: Heading
    standings: list[Standing]
    scores: Table
    pairs: list[Pair]
    verdicts: Table


def sections(comparison: Comparison) -> Iterator[Section]:
    """The means come first, as they sum up the rest."""
    for heading in sorted(comparison.tasks, key=lambda heading: not heading.mean_of):
        standings = [each for each in comparison.arms if each.task == heading.name]
        pairs = [each for each in comparison.pairs if each.task == heading.name]
        places = _places(heading, standings)
        yield Section(
            heading, standings, _scores(heading, standings, places), pairs, _verdicts(heading, pairs, places)
        )


def overview(comparison: Comparison) -> Table | None:
    """Arms by tasks, as papers print it."""
    if len(comparison.tasks) < 2:
        return None
    table = Table("Scores by task", ["Arm", *_short_labels(comparison.tasks)])
    table.remarks.append("A highlighted score is not significantly beaten on that task.")
    standings = {(each.name, each.task): each for each in comparison.arms}
    table.rows = [[Cell(arm)] for arm in comparison.settings]
    for heading in comparison.tasks:
        column = [standings.get((arm, heading.name)) for arm in comparison.settings]
        present = [each for each in column if each]
        for row, each in zip(table.rows, column, strict=True):
            if each is None:
                row.append(Cell(_NOTHING))
            else:
                marks = "" if heading.mean_of else table.marks(each.notes)
                strong = each.ranks[0] == 1 and len(present) > 1
                row.append(Cell(figure(each.score, _places(heading, present)), marks, strong))
    return table


def every_table(comparison: Comparison) -> list[Table]:
    tables = [
        overview(comparison),
        *(each for own in sections(comparison) for each in (own.scores, own.verdicts)),
    ]
    return [table for table in tables if table and table.rows]


def other_warnings(comparison: Comparison) -> list[Notice]:
    return [warning for warning in comparison.warnings if warning.code not in _IN_THE_NOTES]


def label(heading: Heading) -> str:
    unofficial = not heading.official and "unofficial" not in heading.name
    return f"{heading.name} (unofficial)" if unofficial else heading.name


def _short_labels(headings: Sequence[Heading]) -> list[str]:
    """The benchmarks' own titles, unless two would be the same, as both suites have an RTE."""
    short = [BENCHMARKS[each.name].title if each.name in BENCHMARKS else label(each) for each in headings]
    return short if len(set(short)) == len(short) else list(map(label, headings))


def _scores(heading: Heading, standings: Sequence[Standing], places: int) -> Table:
    header = ["Arm", "Runs", "Score", "95% interval", "Rank", "Time", "Memory", "Trained values", "Epsilon"]
    table = Table(_title(heading), header)
    for each in standings:
        cost = each.cost
        texts = [
            f"{each.runs} (+{each.failed} left out)" if each.failed else str(each.runs),
            figure(each.score, places),
            span(each.interval, places),
            "–".join(map(str, dict.fromkeys(each.ranks))) if len(standings) > 1 else _NOTHING,
            _NOTHING if cost.seconds is None else duration(cost.seconds),
            _NOTHING if cost.peak_memory_mb is None else f"{number(cost.peak_memory_mb)} MB",
            figure(cost.trained_values, 0),
            figure(cost.epsilon),
        ]
        table.rows.append([Cell(each.name, table.marks(each.notes)), *map(Cell, texts)])
    table.drop_empty_columns()
    return table


def _title(heading: Heading) -> str:
    if heading.mean_of:
        return f"{label(heading)}: the mean over {', '.join(heading.mean_of)}"
    title = f"{heading.name}, {heading.split} ({heading.n:,} rows): {heading.metric}"
    if heading.positive is not None:
        title += f", positive class {heading.positive}"
    if heading.majority is not None:
        return f"{title}, majority baseline {figure(heading.majority)}"
    return title if heading.higher_is_better else f"{title}, lower is better"


def _verdicts(heading: Heading, pairs: Sequence[Pair], places: int) -> Table:
    corrected = sum(pair.p is not None for pair in pairs) > 1
    p = "p (Holm)" if corrected else "p"
    header = ["A", "B", "A - B", "95% interval", p, "Verdict", "Detectable gap", "Would help"]
    table = Table(f"Pairs on {label(heading)}", header, worded=(0, 1, 5, 7))
    shared = [note for note in pairs[0].notes if all(note in pair.notes for pair in pairs)] if pairs else []
    table.remarks += map(sentence, shared)
    brief = all(len(name) <= _LONGEST_NAME_REPEATED for pair in pairs for name in (pair.a, pair.b))
    for pair in pairs:
        a, b = (pair.a, pair.b) if brief else ("A", "B")
        verdicts = {"a": f"{a} wins", "b": f"{b} wins", "undecided": "cannot tell"}
        marks = table.marks([note for note in pair.notes if note not in shared])
        helps = {"seeds": f"about {pair.seeds_needed} seeds", "rows": "more rows", None: _NOTHING}
        table.rows.append(
            [
                Cell(pair.a),
                Cell(pair.b),
                Cell(_NOTHING if pair.difference is None else f"{pair.difference:+z,.{places}f}"),
                Cell(span(pair.interval, places)),
                Cell(_p_value(pair.p)),
                Cell(verdicts.get(pair.verdict, pair.verdict), marks, strong=pair.verdict in ("a", "b")),
                Cell(figure(pair.detectable if pair.verdict == "undecided" else None, places)),
                Cell(helps[pair.would_help]),
            ]
        )
    table.drop_empty_columns()
    return table


def _p_value(p: float | None) -> str:
    return f"<{_LEAST_P_SHOWN}" if p is not None and p < _LEAST_P_SHOWN else figure(p, 3)


def _places(heading: Heading, standings: Sequence[Standing]) -> int:
    """An error has the label's unit, which may be small."""
    largest = max(each.score for each in standings)
    return 2 if heading.higher_is_better or largest <= 0 else max(2, 3 - math.floor(math.log10(largest)))


def _letters() -> Iterator[str]:
    return ("".join(letters) for length in count(1) for letters in product(ascii_lowercase, repeat=length))
