"""Preparing the text of a pretraining: reading it, leaving scored rows out, and holding some of it out."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gluetune.core.time_limit import TimeLimit
from gluetune.data.corpus.corpus import Corpus
from gluetune.data.corpus.overlap import ScoredTexts
from gluetune.data.corpus.reading import TextSource
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.messages import Notice, log, silenced
from gluetune.pipeline.pretraining.arguments import PretrainArguments
from gluetune.pipeline.splits import split_task
from gluetune.recipes.arguments import TrainArguments
from gluetune.tasks import catalog

#: A text is what is held out or left out as a whole. It has room for a passage or two.
_TEXT_CHARACTERS, _CHARACTERS_PER_TOKEN = 4000, 8
_SECONDS_BETWEEN_LINES = 20
#: The part of a time limit that preparing the text may take.
_MOST_OF_LIMIT = 0.5


class Watch:
    """Says now and then that the text is still being prepared, and refuses to use up a time limit on that."""

    def __init__(self, limit: TimeLimit | None) -> None:
        self.limit = limit
        self._began = self._told = time.monotonic()

    def __call__(self) -> None:
        now = time.monotonic()
        if self.limit and now - self._began > _MOST_OF_LIMIT * self.limit.seconds:
            raise UsageError(
                "no_time",
                "Preparing the text has taken half of --time-limit, and is not done. Give more time or "
                "less text.",
            )
        if now - self._told > _SECONDS_BETWEEN_LINES:
            self._told = now
            log.info("Still preparing the text.")


def new_corpus(source: TextSource, args: PretrainArguments, limit: TimeLimit | None) -> Corpus:
    return Corpus(
        source.name, max(_TEXT_CHARACTERS, _CHARACTERS_PER_TOKEN * (args.max_length or 0)), Watch(limit)
    )


def fill(corpus: Corpus, source: TextSource, args: PretrainArguments) -> list[Notice]:
    """Read `source` into `corpus`, and decide which texts are learned. Returns the warnings about it."""
    seed, validation = args.shared.data_seed, args.validation
    given = isinstance(validation, str) and TextSource(
        validation, source.table, args.documents, source.data_dir
    )
    corpus.read(source.stretches(), ScoredTexts(_scored_texts(source, args)))
    if given:
        split = next(iter(given.scored_splits), None)
        corpus.hold_out_given((stretch.text for stretch in given.stretches(split)), seed)
    elif validation:
        corpus.hold_out(float(validation), seed)
    if args.limit:
        corpus.limit(args.limit, seed)
    notices = [*source.notices, *(given.notices if given else ())]
    # A benchmark is no sign that the user has thought of the rows on which their own table is scored.
    excludes_own_rows = not all(map(catalog.find, args.exclude))
    if (
        source.has_labels
        and not excludes_own_rows
        and not any(map(source.seems_labelled, source.scored_splits))
    ):
        message = (
            f"{source.name} seems to have labels, and all its rows are pretrained on, so none of them can be "
            "scored afterwards. To fine-tune on them, name their table or folder of splits with --exclude."
        )
        notices.append(Notice("scored_rows_learned", message))
    return notices


def _scored_texts(source: TextSource, args: PretrainArguments) -> Iterator[str]:
    """Yield the texts of the scored splits of `source` itself and of each task that `--exclude` names.

    Where the task is the text itself, `train` may hold scored rows out of its training rows. Any other lone
    table may be a validation file, so all its rows count.
    """
    yield from _texts_of(source, source.scored_splits)
    for task in args.exclude:
        if _is_same(task, source.source):
            if not source.is_benchmark:
                yield from _held_out_by_train(task, args.shared, source.table)
            continue
        with silenced():
            other = TextSource(task, data_dir=source.data_dir)
        yield from _texts_of(other, other.scored_splits or [other.training_split])
        if other.scored_splits and not other.is_benchmark:
            with suppress(UsageError):  # Its splits may have no labels, or need options to be read as a task.
                yield from _held_out_by_train(task, args.shared, {})


def _texts_of(source: TextSource, splits: list[str]) -> Iterator[str]:
    for split in splits:
        try:
            yield from source.every_text(split)
        except UsageError as error:
            # A copy of a benchmark often lacks its test file, whose rows then cannot be scored either.
            if not (source.is_benchmark and split.startswith("test") and error.code == "missing_data"):
                raise


def _held_out_by_train(task: str, args: TrainArguments, table: TableOptions) -> Iterator[str]:
    with silenced():
        rows = split_task(
            task,
            TrainArguments().replace(model=args.model, data_seed=args.data_seed),
            table,
            takes_steps=False,
        )
    return (text for row in rows.validation_rows for text in row.fields.values())


def _is_same(task: str, source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    with suppress(OSError):
        return Path(task).expanduser().samefile(Path(source).expanduser())
    return task == os.fspath(source)
