"""Create a board's folder, download and database, for `board create`."""

import math
import secrets
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from random import Random, SystemRandom
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Unpack

from pydantic import Field
from sqlalchemy import inspect
from sqlalchemy.orm import Session

from gluetune.analysis.submitted import official_file
from gluetune.analysis.submitted.archive import MAX_MEMBERS
from gluetune.board import database, passwords
from gluetune.board.about import read_settings
from gluetune.board.deadlines import parse_deadline
from gluetune.board.download_files import train_options, write_download
from gluetune.board.hidden_test import HiddenTask, HiddenTest, as_benchmark
from gluetune.board.models import BoardState
from gluetune.board.schemas import Description, Limits, Name, Rules, TaskSummary, format_gain
from gluetune.board.shuffling import hide_split
from gluetune.board.sources import TaskSource, open_sources
from gluetune.board.store import DOWNLOAD, MANIFEST, Manifest, current_rules
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.recipes.arguments import Keywords, PathLike, parse
from gluetune.recipes.options import Count
from gluetune.tasks.task import Example

REJECTIONS_PER_HOUR = 30
_FEW_PUBLIC_ROWS = 300
_MEGABYTE = 1_000_000
_UNPACKED_PER_UPLOADED = 5
_SUITE_TITLES = {"glue": "GLUE", "superglue": "SuperGLUE"}


class _Options(Keywords):
    title: Name | None = None
    private: Annotated[float, Field(ge=0, lt=1)] = 0.7
    per_day: Count = 5
    total: Count = 50
    max_upload_mb: Count | None = None


class Created(Rules):
    """The new board's rules, its folder, and the warnings for its organiser."""

    folder: str
    warnings: list[Notice]


def create(
    folder: PathLike,
    tasks: Any,
    *,
    split: str | None = None,
    private: float = 0.7,
    closes: str | datetime | None = None,
    per_day: int = 5,
    total: int = 50,
    database: str | None = None,
    title: str | None = None,
    about: PathLike | None = None,
    contact: str = "",
    members_only: bool = False,
    metric: str | None = None,
    max_upload_mb: int | None = None,
    data_dir: PathLike | None = None,
    seed: int | None = None,
    **table: Unpack[TableOptions],
) -> Created:
    """Make a board from labelled data, hiding the labels of one split.

    Args:
        folder: A new or empty folder for the board.
        tasks: A labelled table, a folder of splits or a benchmark; a list of those; or `glue` or `superglue`.
        split: The split to hide. By default it is a labelled test split, or else the validation split.
        private: The fraction of the hidden rows that counts only for the final ranking.
        closes: The deadline, with a time zone.
        per_day: An entrant's scored submissions in any 24 hours.
        total: An entrant's scored submissions in all.
        database: The address of an empty PostgreSQL database. By default the board uses SQLite in `folder`.
        title: The pages' heading.
        about: A Markdown file that describes the task to entrants.
        contact: How to reach the organiser, which every page shows.
        members_only: Show the rankings only to entrants who have signed in.
        metric: The metric to rank by, in place of the task's.
        max_upload_mb: The largest upload. By default it follows the size of the test rows.
        data_dir: The folder that holds the benchmarks' files.
        seed: Fixes the shuffle, for experiments. Whoever guesses it knows the rows' order and the public
            rows.
        **table: Options for reading tables, such as `label`.

    Returns:
        The board's rules, and any warnings.
    """
    given = {name: value for name, value in locals().items() if name in _Options.model_fields}
    options, table = parse(_Options, given | dict(table))
    deadline = None if closes is None else parse_deadline(closes)
    settings = read_settings(about or "", contact, members_only)
    target = Path(folder).expanduser()
    _check_free(target, database)
    suite, sources = open_sources(tasks, split, metric, None if data_dir is None else Path(data_dir), table)

    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
        draft, download = Path(scratch, "board"), Path(scratch, "handout")
        draft.mkdir(mode=0o700)
        random = SystemRandom() if seed is None else Random(seed)
        shuffled = [
            _hide_task(each, options.private, random, download, alone=len(sources) == 1) for each in sources
        ]
        shutil.make_archive(str((draft / DOWNLOAD).with_suffix("").absolute()), "zip", download)
        hidden_test = HiddenTest(tasks=[hidden for hidden, _ in shuffled])
        summaries = [summary for _, summary in shuffled]
        usual_title = _SUITE_TITLES[suite.name] if suite else ", ".join(each.title for each in summaries)
        description = Description(
            title=options.title or usual_title,
            suite=suite.name if suite else None,
            tasks=summaries,
            higher_is_better=hidden_test.higher_is_better,
            private=options.private,
            per_day=options.per_day,
            total=options.total,
            limits=_limits(sources, options.max_upload_mb),
        )
        state = BoardState(
            id=secrets.token_hex(8),
            description=description.model_dump(mode="json", exclude={"least_gain"}),
            closes=deadline.moment if deadline else None,
            time_zone=deadline.zone if deadline else "UTC",
            hidden_test=hidden_test.pack(),
            **settings,
        )
        manifest = Manifest(id=state.id, database=passwords.without_password(database))
        (draft / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
        _fill_database(draft, database, state)
        _move(draft, target)
    return Created(
        **dict(current_rules(description, state)),
        folder=str(target),
        warnings=[
            *(notice for source in sources for notice in source.notices),
            *_notices(sources, description),
            *([] if manifest.database == database else [passwords.NOT_STORED]),
        ],
    )


def _check_free(folder: Path, address: str | None) -> None:
    """Refuse a folder that is not empty, or a database that already has tables."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError("folder_exists", f"{folder} already exists and is not empty. Name a new folder.")
    if address is None:
        return
    passwords.check_delimited(address)
    with database.transaction(database.database_url(address, folder)) as connection:
        tables = inspect(connection).get_table_names()
    if tables:
        raise UsageError(
            "database_in_use", "The database in --database already has tables. Give each board an empty one."
        )


def _hide_task(
    source: TaskSource, private: float, random: Random, download: Path, *, alone: bool
) -> tuple[HiddenTask, TaskSummary]:
    """Shuffle one task's hidden rows, and write its files into the folder `download`.

    Returns:
        What the board keeps secret about the task, and what it shows.
    """
    task, benchmark = source.task, as_benchmark(source.task)
    prefix = _id_prefix(source)
    shuffled = {
        name: hide_split(task, split, private, random, prefix) for name, split in source.hidden.items()
    }
    hidden = HiddenTask(
        task=task, diagnostic=source.diagnostic, rows={name: kept for name, (_, kept) in shuffled.items()}
    )
    released = {name: split.examples for name, split in source.released.items()}
    if task.columns:
        test_ids = {row.id for row in hidden.rows["test"]}
        test_ids |= {row_id.removeprefix(prefix) for row_id in test_ids}
        released = {name: _with_distinct_ids(name, rows, test_ids) for name, rows in released.items()}
    paths = write_download(
        download, task, released | {name: shown for name, (shown, _) in shuffled.items()}, alone=alone
    )
    rows = [row for kept in hidden.rows.values() for row in kept]
    table_name = f"{benchmark.title}.csv"
    return hidden, TaskSummary(
        name=task.name,
        title=benchmark.title,
        kind=task.kind,
        metrics=task.metrics,
        classes=task.classes,
        positive=task.positive_class_for(task.metrics),
        rows=len(rows),
        public_rows=sum(row.public for row in rows),
        id_prefix=prefix,
        test_files=[paths[name] for name in shuffled],
        answer_files=[table_name if task.columns else official_file(benchmark, name) for name in shuffled],
        has_training_rows="train" in released,
        train_options=train_options(task, has_validation_rows=any("validation" in name for name in released)),
        is_benchmark=not task.columns,
        diagnostic=source.diagnostic,
        human=benchmark.human if task.metrics == benchmark.task.metrics else None,
    )


def _id_prefix(source: TaskSource) -> str:
    """Return `test-` if a handed-out table has as many rows as the test table, and otherwise nothing.

    With plain numbers as ids, predictions for that table would pass for the test rows' once a script had
    numbered them from 0. A benchmark's official format allows only numbers.
    """
    sizes = {len(split) for split in source.released.values()}
    return "test-" if source.task.columns and len(source.hidden["test"]) in sizes else ""


def _with_distinct_ids(split: str, rows: Sequence[Example], test_ids: set[str]) -> list[Example]:
    """Prefix a split's ids with its name if any is also a test id, so that no id means two rows."""
    prefix = "" if test_ids.isdisjoint(row.id for row in rows) else f"{split}-"
    return [replace(row, id=prefix + row.id) for row in rows]


def _limits(sources: Sequence[TaskSource], megabytes: int | None) -> Limits:
    """Return the upload limits. The default has room for all that `predict` writes about every row."""
    if megabytes is None:
        largest = sum(
            200
            + sum(2 * len(text.encode()) + 30 for text in (*row.fields.values(), *source.task.answers(row)))
            for source in sources
            for split in source.hidden.values()
            for row in split.examples
        )
        megabytes = 10 * math.ceil(largest / (10 * _MEGABYTE))
    return Limits(
        upload_bytes=megabytes * _MEGABYTE,
        unpacked_bytes=_UNPACKED_PER_UPLOADED * megabytes * _MEGABYTE,
        archive_members=MAX_MEMBERS,
        rejections_per_hour=REJECTIONS_PER_HOUR,
    )


def _fill_database(folder: Path, address: str | None, state: BoardState) -> None:
    """Create the tables, and store the new board's state in them."""
    with database.transaction(database.database_url(address, folder)) as connection:
        database.migrate(connection)
        with Session(connection, expire_on_commit=False) as session:
            session.add(state)
            session.commit()


def _move(draft: Path, target: Path) -> None:
    """Move the finished board into `target`, with the manifest last.

    It goes file by file, because an empty `target` may be a mount point or the working folder.
    """
    target.mkdir(exist_ok=True)
    target.chmod(0o700)
    for path in sorted(draft.iterdir(), key=lambda path: path.name == MANIFEST):
        shutil.move(path, target / path.name)


def _notices(sources: Sequence[TaskSource], description: Description) -> Iterator[Notice]:
    """Yield warnings about a public part that is too small, and about labels that are published."""
    if few := [task for task in description.tasks if task.public_rows < _FEW_PUBLIC_ROWS]:
        counts = ", ".join(f"{task.name} has only {task.public_rows}" for task in few)
        gain = format_gain(description.least_gain, description.higher_is_better)
        message = f"Too few rows are public: {counts}. Scores are noisy, and one must gain {gain} to stand"
        if description.higher_is_better and description.least_gain >= 1:
            message += (
                f", so a public score above {max(100 - description.least_gain, 0):.3g} can never improve"
            )
        # A value is suggested only if it leaves at least half of the rows for the final ranking.
        private = math.floor(10 * (1 - _FEW_PUBLIC_ROWS / min(task.rows for task in few))) / 10
        lower = f"give --private {private:g}" if private >= 0.5 else "lower --private"
        yield Notice(
            "few_public_rows",
            f"{message}. Aim for {_FEW_PUBLIC_ROWS} public rows: create the board again with more test rows, "
            f"or {lower}.",
        )
    splits = [split for source in sources if not source.task.columns for split in source.hidden.values()]
    if any(split.name.startswith("validation") for split in splits):
        yield Notice(
            "published_labels",
            "A benchmark's validation labels are published, so an entrant could look them up by their text.",
        )
