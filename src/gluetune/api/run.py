"""A finished run as a Python object, and the public function `load`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import PrivateAttr

from gluetune.analysis.formats import duration, figure
from gluetune.api.notebooks import data_frame
from gluetune.api.results import Evaluation
from gluetune.api.signatures import takes
from gluetune.data.sources import stream_examples
from gluetune.data.tables.cells import has_lone_surrogate, is_blank, lone_surrogate_error
from gluetune.errors import UsageError
from gluetune.methods import registry
from gluetune.pipeline.job import Job
from gluetune.pipeline.opening import open_run
from gluetune.pipeline.predictor import OpenModel, Predictor
from gluetune.recipes.arguments import Keywords, PathLike, Runtime, validated
from gluetune.recipes.options import ApiOptions, Confidence, RuntimeOptions
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Candidate, Cost, Federation, Privacy, Protocol, Record
from gluetune.tasks.task import Example, Prediction, Task

if TYPE_CHECKING:
    from pandas import DataFrame  # type: ignore[import-untyped]

    from gluetune.core.batch import Batch
    from gluetune.core.model import Model


class _Options(Keywords):
    min_confidence: Confidence | None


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
    _folder: RunFolder = PrivateAttr()
    _runtime: Runtime = PrivateAttr()
    #: None after unpickling, until the model is needed.
    _opened: OpenModel | None = PrivateAttr()
    _is_loaded: bool = PrivateAttr(False)
    _task: Task = PrivateAttr()
    #: A few scored rows for the command to show. A run's folder does not keep their text.
    _samples: list[tuple[Example, Prediction]] = PrivateAttr(default_factory=list)

    @classmethod
    def trained(cls, job: Job) -> Self:
        """Return the run that a training job has just finished."""
        run = cls.opened(job.folder, job.record, job.args)
        run.resumed_from_step, run._samples = job.resumed_from_step, job.samples
        return run

    @classmethod
    def opened(cls, folder: RunFolder, record: Record, runtime: Runtime) -> Self:
        """Return the run that `record` describes, without loading its weights."""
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
            further_tasks=[Evaluation.of(learned, folder) for learned in record.further_tasks],
        )
        run._folder, run._runtime = RunFolder(folder.path.resolve(), folder.task), runtime
        run._opened = open_run(run._folder, record, runtime)
        run._task = record.task
        return run

    @property
    def path(self) -> Path:
        """The run's folder as it was named or, once the working directory has changed, in full."""
        named = Path(str(self.run))
        return named if named.resolve() == self._folder.path else self._folder.path

    def __fspath__(self) -> str:
        # Whatever takes this for a path, such as `compare`, would silently read the folder's new run.
        if self._folder.exists():
            self._refuse_other(self._folder.read())
        return os.fspath(self.path)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the scores and where the folder is, without the loaded model or any row's text."""
        state = super().__getstate__()
        unloaded: dict[str, Any] = {"_opened": None, "_is_loaded": False, "_samples": []}
        return state | {"__pydantic_private__": state["__pydantic_private__"] | unloaded}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and vars(self) == vars(other)

    @property
    def _source(self) -> OpenModel:
        """The run's model, which is opened again after unpickling."""
        if self._opened is None:
            registry.load_plugins(self._runtime.plugin)
            self._opened = open_run(self._folder, self._own_record(), self._runtime)
        return self._opened

    def _own_record(self) -> Record:
        """Read the folder's record, and refuse it if another run has replaced this one."""
        self._refuse_other(record := self._folder.read_predictor())
        return record

    def _refuse_other(self, record: Record) -> None:
        stored = (record.cost and record.cost.seconds, record.result and record.result.score)
        if stored != (self.cost and self.cost.seconds, self.score):
            raise UsageError(
                "other_run",
                f"{self._folder.path} holds another run than when this one was opened. Open the one that is "
                "there now with gluetune.load(run.path).",
            )

    def _predictor(self) -> Predictor:
        if not self._is_loaded:
            self._own_record()
        predictor = self._source.predictor(self._task)
        self._is_loaded = True
        return predictor

    def torch_model(self) -> "Model":
        """Return the `torch.nn.Module` that `predict` uses, with its trained weights, in evaluation mode.

        Calling it on `torch_batch(texts)` gives an object whose `scores` are the logits, before calibration.
        """
        if not self._source.standalone and not self.protocol.members:
            from gluetune.core.network import Network

            match self._predictor().models:
                case [Network() as network]:
                    return network.model
        message = f"{self.run} is {self.method}, which is not one torch model."
        if self.protocol.members:
            message += f" Load one of its members, such as {self._folder.member(1).path}."
        raise UsageError("no_torch_model", message)

    def torch_batch(self, texts: Any) -> "Batch":
        """Tokenise whatever `predict` takes into one batch for `torch_model()`."""
        model = self.torch_model()
        if not (examples := _examples([texts] if isinstance(texts, str) else texts, self._task)):
            raise UsageError("empty_table", "A batch needs at least one text.")
        return model.batch(model.readout.encode(examples))

    def to_pandas(self) -> "DataFrame":
        """Return the training log, with a row for each logged step. A run that took no steps has no rows."""
        self._own_record()
        return data_frame(self._folder.read_log(), first=("step", "loss"))

    def _facts(self) -> dict[str, str | None]:
        cost, privacy = self.cost, self.privacy
        return {
            "Method": self.method,
            "Model": self.model,
            **super()._facts(),
            **{f"On {each.task}": f"{each.metric} {figure(each.score)}" for each in self.further_tasks},
            "Trained on": f"{self.protocol.trained_rows:,} rows" if self.protocol.trained_rows else None,
            "Trained parameters": f"{cost.trained_values:,}" if cost else None,
            "Time": duration(cost.seconds) if cost else None,
            "Privacy": f"ε = {privacy.epsilon:.2f} at δ = {privacy.delta:g}" if privacy else None,
        }

    def predict(self, texts: Any, *, min_confidence: float | None = None) -> list[Prediction]:
        """Return a prediction for each text, pair of texts, or row of a table. The model loads only once.

        The `prediction` is None for a blank text, and for one whose confidence is under `min_confidence`.
        By default that is the threshold that `target_accuracy` chose, if the run has one.
        """
        given = validated(_Options, {"min_confidence": min_confidence}).min_confidence
        threshold = self._source.threshold.unless_given(given, self._task)
        examples = _examples([texts] if isinstance(texts, str) else texts, self._task)
        answers = self._predictor().unless_blank(examples).predictions
        return list(map(threshold.applied, answers))


def _examples(rows: Any, task: Task) -> list[Example]:
    """Return `rows` as examples.

    A list of texts skips the table reader, which would log its columns each time.
    """
    if isinstance(rows, Sequence):  # A DataFrame's blank cells come out as None or NaN.
        rows = [row if isinstance(row, str) or not is_blank(row) else "" for row in rows]
    if not (isinstance(rows, list) and len(task.fields) == 1 and all(isinstance(row, str) for row in rows)):
        return [example for example, _ in stream_examples(rows, like=task)]
    for number, text in enumerate(rows, 1):
        if has_lone_surrogate(text):
            raise lone_surrogate_error(f"Text {number}")
    return [Example(str(row), {task.fields[0]: text}) for row, text in enumerate(rows)]


@takes(RuntimeOptions, ApiOptions)
def load(run: PathLike, *, task: str | None = None, **keywords: Any) -> Run:
    """Open a finished run. Its weights are read when it first predicts.

    Args:
        run: The run's folder.
        task: Which task of a multi-task run answers. By default, the first.
    """
    runtime = validated(Runtime, {name: value for name, value in keywords.items() if value is not None})
    registry.load_plugins(runtime.plugin)
    folder = RunFolder(Path(run)).for_task(task)
    return Run.opened(folder, folder.read_predictor(), runtime)
