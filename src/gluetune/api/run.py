"""A finished run, and `load`."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import PrivateAttr

from gluetune.api.models import OpenModel, open_run
from gluetune.api.results import Evaluation
from gluetune.data.sources import stream_examples
from gluetune.methods import catalog
from gluetune.recipes.request import PathLike, Runtime, parse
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
        named = {key: record.recipe.get(key) for key in ("model", "method")} | {
            "candidates": record.candidates
        }
        run = cls.of(
            record,
            folder,
            protocol=record.protocol,
            cost=record.cost,
            privacy=record.privacy,
            federation=record.federation,
            further_tasks=[Evaluation.of(own, folder) for own in record.further_tasks],
            resumed_from_step=resumed_from_step,
            **named,
        )
        run._source, run._task = (
            open_run(RunFolder(folder.path.resolve(), folder.task), record, runtime),
            record.task,
        )
        return run

    @property
    def path(self) -> Path:
        return Path(str(self.run))

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def predict(self, texts: Any) -> list[Prediction]:
        """Answer a list of texts or of pairs, or each row of a table. The model loads once."""
        task = self._task
        texts = [texts] if isinstance(texts, str) else texts
        if isinstance(texts, Sequence):  # A DataFrame's blank cells come out as None or NaN.
            texts = [
                "" if text is None or (isinstance(text, float) and math.isnan(text)) else text
                for text in texts
            ]
        if isinstance(texts, list) and len(task.fields) == 1 and all(isinstance(text, str) for text in texts):
            examples = [Example(str(row), {task.fields[0]: text}) for row, text in enumerate(texts)]
        else:
            examples = [example for example, _ in stream_examples(texts, like=task)]
        return self._source.predictor(task)(examples).predictions


def load(
    run: PathLike,
    *,
    task: str | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    plugin: PathLike | Sequence[PathLike] | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> Run:
    """Open the run in the folder `run`. Its weights are read when it first predicts.

    A joint run answers as its first task, or as the one that `task` names.
    """
    runtime, _ = parse(
        Runtime, {name: value for name, value in locals().items() if name in Runtime.model_fields}
    )
    catalog.load_plugins(runtime.plugin)
    folder = RunFolder(Path(run)).facing(task)
    return Run.opened(folder, folder.read_trained(), runtime)
