"""Recognising the marks that tools write for a missing label, such as `?`, `NaN` or `#N/A`."""

import re
import shlex
from collections import Counter
from collections.abc import Collection

from gluetune.data.tables.cells import as_number
from gluetune.messages import Notice

#: From SNLI, Weka, pandas, databases and spreadsheets, in lower case. Nobody calls a class by these.
_SURE = frozenset(
    {"-", "--", "–", "—", "?", "nan", "<na>", "null", "\\n", "{}"}
    | {"#n/a", "#null!", "#value!", "#ref!", "#name?", "#div/0!", "#num!"}
)
_DASHES = frozenset({"-", "--", "–", "—"})
#: These may well be classes: North America, "not applicable", or none of the others.
_DOUBTFUL = frozenset({"na", "n/a", "n.a.", "none", "nil", "missing", "unlabeled", "unlabelled"})
#: Where labels are numbers, every mark is sure.
MARKS = _SURE | _DOUBTFUL
#: A lone negative number in a larger fraction of the rows is taken for a point of the scale.
_FEW_NEGATIVES = 0.15


def sure_marks(names: set[str]) -> frozenset[str]:
    """Return the marks that mean no label among `names`.

    Beside `+` or `!`, `-` and `?` are classes. Beside nothing but a tick such as `x`, a dash says no.
    """
    if len(others := names - _DASHES) == 1 and others.pop().casefold() in ("x", "✓", "✔"):
        return _SURE - _DASHES
    signs = any(name not in _SURE and re.fullmatch(r"[-+−±!?.,;:=~*/<>]{1,3}", name) for name in names)
    return _SURE - {"-", "--", "?"} if signs else _SURE


def doubtful_marks(table: str, counts: Counter[str], declared: Collection[str]) -> list[Notice]:
    """Warn of classes such as `N/A` or a rare -1, which may mean that a row has no label.

    `counts` has each label's number of rows. Classes that the user or the file `declared` get no warning.
    """
    doubtful = [name for name in counts if name.casefold() in _DOUBTFUL]
    numbers = {name: as_number(name) for name in counts if name not in doubtful}
    negative = [name for name, number in numbers.items() if number is not None and number < 0]
    if len(negative) == 1 and len(numbers) > 2 and None not in numbers.values():
        few = counts[negative[0]] <= _FEW_NEGATIVES * counts.total()
        doubtful += negative if few and negative[0][1:].isdecimal() else []
    return [
        Notice(
            "doubtful_label",
            f"{table}: kept the label {name!r} in {counts[name]:,} of the rows. If it means that a row has "
            f"no label, leave those rows out with {skip_option(name)}.",
        )
        for name in doubtful
        if name not in declared
    ]


def skip_option(label: str) -> str:
    """Return the `--skip-label` option for a label, quoted for a shell, to suggest in a message."""
    if len(label) > 60 or not label.isprintable():
        return "--skip-label"
    return f"--skip-label {shlex.quote(label)}"
