"""A comparison as booktabs tables, in a file that compiles alone and can also be `\\input` into a paper."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from gluetune.analysis.comparison.results import Comparison
from gluetune.analysis.comparison.tables import Cell, Table, every_table, other_warnings

# LaTeX makes \@nodocument \relax once a document has begun.
_OPENING = r"""% Compile this file alone, or \input it into a document that loads booktabs.
\let\gluetuneend\relax
\expandafter\ifx\csname @nodocument\endcsname\relax\else
  \documentclass{article}
  \usepackage{booktabs}
  \usepackage[margin=15mm]{geometry}
  \def\gluetuneend{\end{document}}
  \begin{document}
\fi"""
_CLOSING = r"\gluetuneend"
#: A float cannot run over a page, so a longer table is cut into several.
_ROWS_PER_FLOAT = 45

_SPECIAL = {
    **{character: "\\" + character for character in "#$%&_{}"},
    # After a row's \\, these two would be read as its arguments.
    **{character: "{" + character + "}" for character in "[*"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\`{}",
    '"': r"\texttt{\char34}",
    "–": "--",
    "—": "---",
    "ß": r"\ss{}",
    "ı": r"\i{}",
    "ε": r"$\varepsilon$",
    **{
        letter: f"\\{name}{{}}"
        for letter, name in zip("æÆœŒøØłŁ", ["ae", "AE", "oe", "OE", "o", "O", "l", "L"], strict=True)
    },
    **{
        letter: f"$\\{name}$"
        for letter, name in zip(
            "αβγδηθλμρστΔ",
            [
                "alpha",
                "beta",
                "gamma",
                "delta",
                "eta",
                "theta",
                "lambda",
                "mu",
                "rho",
                "sigma",
                "tau",
                "Delta",
            ],
            strict=True,
        )
    },
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


def latex(comparison: Comparison) -> str:
    blocks = [block for table in every_table(comparison) for block in _floats(table)]
    blocks += [
        rf"\noindent{{\footnotesize Warning: {_escaped(each.message)}\par}}"
        for each in other_warnings(comparison)
    ]
    return "\n\n".join([_OPENING, *blocks, _CLOSING]) + "\n"


def _floats(table: Table) -> Iterator[str]:
    columns = "".join("l" if at in table.worded else "r" for at in range(len(table.header)))
    notes = [rf"\textsuperscript{{{mark}}}{_escaped(note)}." for note, mark in table.notes.items()]
    below = " ".join([*notes, *map(_escaped, table.remarks)])
    for start in range(0, len(table.rows), _ROWS_PER_FLOAT):
        lines = [
            r"\begin{table}[htbp]",
            r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{_escaped(table.title)}{' (continued)' * bool(start)}}}\smallskip",
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            _row(map(_escaped, table.header)),
            r"\midrule",
            *(
                _row(_cell(cell, worded=at in table.worded) for at, cell in enumerate(row))
                for row in table.rows[start : start + _ROWS_PER_FLOAT]
            ),
            r"\bottomrule",
            r"\end{tabular}",
            *([rf"\par\smallskip {below}"] if below else []),
            r"\end{table}",
        ]
        yield "\n".join(lines)


def _row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _cell(cell: Cell, *, worded: bool) -> str:
    text = _escaped(cell.text) if worded else re.sub(r"-(?=\d)(?<!--)", "$-$", _escaped(cell.text))
    text = rf"\textbf{{{text}}}" if cell.strong else text
    return rf"{text}\textsuperscript{{{cell.marks}}}" if cell.marks else text


def _escaped(text: str) -> str:
    """Pure ASCII, so that every engine takes it. A character that LaTeX's fonts lack is given by its code."""
    line = " ".join(unicodedata.normalize("NFC", text).split())
    return "".join(
        _character(own) + "{}" * (own == following == "-")
        for own, following in zip(line, line[1:] + " ", strict=False)
    )


def _character(character: str) -> str:
    if character in _SPECIAL or " " <= character <= "~":
        return _SPECIAL.get(character, character)
    letter, *accents = unicodedata.normalize("NFD", character)
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}]"
