"""A finished run, and `load`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import PrivateAttr

from gluetune.api.results import Evaluation
from gluetune.data.sources import stream_examples
from gluetune.data.tables.cells import half_character, has_half_character, is_blank
from gluetune.methods import registry
from gluetune.pipeline.predictor import OpenModel, open_run
from gluetune.recipes.arguments import PathLike, Runtime, parse
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Candidate, Cost, Federation, Privacy, Protocol, Record
from gluetune.tasks.task import Example, Prediction, Task


class Run(Evaluation):
    """A trained model with its score. It can stand wherever a run's path can."""

    model: str | None
    method: str
    protocol: Protocol
    cost: Cost | None
    #: What the automatic choice tried, if it was used.
    candidates: list[Candidate]
    #: The step that training went on from, or 0 if it was fresh.
    resumed_from_step: int = 0
    privacy: Privacy | None
    federation: Federation | None
    #: In a joint run, the scores of the tasks after the first.
    further_tasks: list[Evaluation]
    _source: OpenModel = PrivateAttr()
    _task: Task = PrivateAttr()
    #: A few scored rows for the command to show. A run's folder does not keep their text.
    _samples: list[tuple[Example, Prediction]] = PrivateAttr(default_factory=list)

    @classmethod
    def opened(
        cls, folder: RunFolder, record: Record, runtime: Runtime, *, resumed_from_step: int = 0
    ) -> Self:
        run = cls.of(
            record,
            folder,
            model=record.recipe.get("model"),
            method=record.recipe.get("method"),
            candidates=record.candidates,
            protocol=record.protocol,
            cost=record.cost,
            privacy=record.privacy,
            federation=record.federation,
            further_tasks=[Evaluation.of(own, folder) for own in record.further_tasks],
            resumed_from_step=resumed_from_step,
        )
        run._source = open_run(RunFolder(folder.path.resolve(), folder.task), record, runtime)
        run._task = record.task
        return run

    @property
    def path(self) -> Path:
        return Path(str(self.run))

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def predict(self, texts: Any) -> list[Prediction]:
        """Answer a list of texts or of pairs, or each row of a table. The model loads once.

        The `prediction` for a blank text is None.
        """
        examples = _examples([texts] if isinstance(texts, str) else texts, self._task)
        return self._source.predictor(self._task).unless_blank(examples).predictions


def _examples(rows: Any, task: Task) -> list[Example]:
    """Plain texts skip the reader of tables, which would announce its columns on every call."""
    if isinstance(rows, Sequence):  # A DataFrame's blank cells come out as None or NaN.
        rows = [row if isinstance(row, str) or not is_blank(row) else "" for row in rows]
    if not (isinstance(rows, list) and len(task.fields) == 1 and all(isinstance(row, str) for row in rows)):
        return [example for example, _ in stream_examples(rows, like=task)]
    for number, text in enumerate(rows, 1):
        if has_half_character(text):
            raise half_character(f"Text {number}")
    return [Example(str(row), {task.fields[0]: text}) for row, text in enumerate(rows)]


def load(
    run: PathLike,
    *,
    task: str | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    plugin: PathLike | Sequence[PathLike] | None = None,
    base_model: PathLike | Sequence[PathLike] | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> Run:
    """Open the run in the folder `run`. Its weights are read when it first predicts.

    A joint run answers as its first task, or as the one that `task` names.
    """
    given = {name: value for name, value in locals().items() if name in Runtime.model_fields}
    runtime, _ = parse(Runtime, given)
    registry.load_plugins(runtime.plugin)
    folder = RunFolder(Path(run)).facing(task)
    return Run.opened(folder, folder.read_trained(), runtime)
