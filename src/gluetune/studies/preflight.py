"""Reading a study's rows before any run, for the mistakes that only they reveal."""

from gluetune.errors import UsageError
from gluetune.studies.cells import Cell
from gluetune.studies.design import Design
from gluetune.studies.mistakes import Mistakes
from gluetune.studies.rows import Rows, row_settings
from gluetune.studies.settings import request_of
from gluetune.tasks.metrics import headline_metrics

#: For each cell, the rows of each of its tasks.
CellRows = dict[Cell, list[Rows]]


def read_rows(design: Design, split_version: int) -> CellRows:
    """Each task is read once."""
    mistakes = Mistakes(design.file)
    known: dict[str, Rows] = {}
    rows: CellRows = {}
    for cell in design.cells:
        settings, rows[cell] = cell.candidates[0], []
        for task in cell.entry.tasks:
            with mistakes.at(str(cell)):
                if (key := repr((task, row_settings(settings)))) not in known:
                    known[key] = Rows.of(task, settings, split_version)
                rows[cell].append(own := known[key])
                headline_metrics(own.task, settings.get("metric"))
                if cell.reported and not own.scored:
                    raise UsageError(
                        "bad_study",
                        "It has no rows to be scored on, besides its training rows. Give it a validation "
                        "file.",
                    )
                if cell.searched and own.carved and (len(cell.entry.tasks) > 1 or not own.task.columns):
                    raise UsageError(
                        "bad_study",
                        f"The reported rows of {own.task.name} are cut from its training rows, which a "
                        "search allows only for one table. Give it a validation file, or drop the search.",
                    )
    mistakes.raise_any()
    _refuse_other_rows(rows, mistakes)
    return rows


def _refuse_other_rows(rows: CellRows, mistakes: Mistakes) -> None:
    """The comparison would refuse such arms, but only after all their runs."""

    def scored_on(cell: Cell) -> object:
        request, _ = request_of(cell.candidates[0])
        return [own.answers for own in rows[cell]], request.data_seed if request.select_on == "half" else None

    firsts: dict[str, Cell] = {}
    for cell in (cell for cell in rows if cell.reported):
        first = firsts.setdefault(cell.entry.name, cell)
        if scored_on(cell) != scored_on(first):
            mistakes.add(
                str(cell),
                f"It would be scored on other rows than {first.arm}, so the two could not be compared. Give "
                'them the same validation and data_seed, and select_on = "half" to both or to neither.',
            )
    mistakes.raise_any()
