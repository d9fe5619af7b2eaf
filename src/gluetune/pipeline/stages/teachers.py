"""The models that --teacher names, and which of a run's tasks each one teaches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from gluetune.core.model import Model
from gluetune.core.network import Network
from gluetune.data.dataset import Split
from gluetune.errors import UsageError
from gluetune.files import digest
from gluetune.messages import log
from gluetune.pipeline.cache import cached_result
from gluetune.pipeline.opening import open_model
from gluetune.pipeline.predictor import OpenModel, Predictor
from gluetune.recipes.arguments import PromptArguments, Runtime, TrainArguments
from gluetune.runs.folder import RunFolder
from gluetune.tasks.matching import TaskMapping
from gluetune.tasks.task import Example, Prediction, Task

_RENAME = "If those are other names for the task's classes, rename them under id2label in its config.json."


@dataclass
class Teacher:
    """One `--teacher`, for one of the student's tasks."""

    spelled: str
    task: Task
    runtime: PromptArguments

    @cached_property
    def run(self) -> RunFolder | None:
        """The teacher's run, turned to the student's task if it has several. It is None for a hub model."""
        folder = RunFolder(Path(self.spelled))
        if not folder.exists():
            return None
        with self._named():
            return folder.for_task(self.task.name) if folder.read_predictor().further_tasks else folder

    @property
    def models(self) -> list[RunFolder]:
        """The runs whose weights answer: an ensemble's members, or the run itself if it trained any."""
        if self.run is None or self.run.read().language_model:
            return []
        return self.run.members() or [self.run]

    @cached_property
    def opened(self) -> OpenModel:
        learned = self.run.read().task if self.run else None
        with self._named():
            if learned:
                TaskMapping(learned, self.task)
            as_task = learned.name if learned else None
            opened = open_model(
                self.spelled, self.runtime, {}, None, as_task, among_others=True, teaches=self.task
            )
            return opened.for_task(self.task, ()) if opened.for_task else opened

    @property
    def name(self) -> str:
        if self.run is None:
            return self.spelled
        recipe = self.run.read().recipe
        return " on ".join(filter(None, (recipe["method"], recipe["model"])))

    def predictor(self) -> Predictor:
        opened = self.opened
        with self._named():
            return opened.predictor(self.task)

    def answers(self, examples: Sequence[Example]) -> list[Prediction | None]:
        """Return the teacher's predictions for `examples`, from the cache if it has given them before.

        A language model's reply that holds no answer gives None.
        """

        def ask() -> list[Any]:
            predictor = self.predictor()
            log.info("Asking the teacher about %s rows.", f"{len(examples):,}")
            predictions = predictor(examples).predictions
            for notice in predictor.prompted.notices() if predictor.prompted else ():
                log.warning("%s", notice.message)
            return list(map(asdict, predictions))

        # Weights alone are too little: a prompt or the order of the label names also decides the answers.
        backbone, prompting = self.opened.backbone, self.opened.protocol.prompting
        key = [
            backbone and [backbone.revision, backbone.files],
            *(digest(file) for run in self.models for file in (run.record_file, run.weights)),
            *([digest(self.run.record_file)] if self.run and not self.models else []),
            repr((self.opened.table_task, self.task)),
            self.runtime.precision,
            Split("", examples, 0).fingerprint,
            *filter(None, [prompting and repr(prompting), self.runtime.descriptions]),
        ]
        is_api = prompting and not backbone  # Its replies have a cache of their own.
        answers = ask() if is_api else cached_result("the teacher's answers", key, ask)
        return [None if answer["prediction"] is None else _prediction(**answer) for answer in answers]

    @contextmanager
    def _named(self) -> Iterator[None]:
        """Reword any refusal inside as one about `--teacher`."""
        try:
            yield
        except UsageError as error:
            reason = error.message
            # Their remedy, --classes, is the task's here.
            if error.code in ("unnamed_labels", "wrong_labels"):
                reason = f"{reason.rpartition('. ')[0]}. {'Give another teacher.' if self.run else _RENAME}"
            raise UsageError(
                error.code, f"--teacher {self.spelled} cannot teach {self.task.name}. {reason}"
            ) from None


def teacher_arguments(args: TrainArguments) -> PromptArguments:
    """Return the options of `train` that also apply to a teacher."""
    shared = {*Runtime.model_fields, "descriptions"} - {"batch_size", "max_length"}
    return PromptArguments(**args.model_dump(include=shared))


class Teachers:
    """All of a run's teachers, with at most one for each task."""

    def __init__(self, args: TrainArguments, tasks: Sequence[Task]) -> None:
        runtime = teacher_arguments(args)
        self._first = tasks[0].name
        self._by_task: dict[str, Teacher] = {}
        for spelled in args.teacher:
            for task in _taught_by(spelled, tasks):
                if task.name in self._by_task:
                    raise UsageError(
                        "bad_teacher",
                        f"{task.name} has two teachers. Join them with `gluetune ensemble` first.",
                    )
                self._by_task[task.name] = Teacher(spelled, task, runtime)

    def teach(self, task: Task) -> bool:
        return task.name in self._by_task

    def names(self) -> list[str]:
        return list(dict.fromkeys(teacher.name for teacher in self._by_task.values()))

    def answers(self, examples: Sequence[Example]) -> list[Prediction | None]:
        """Return each example's prediction by its task's teacher, or None if its task has no teacher."""
        found: dict[int, Prediction | None] = {}
        for name, teacher in self._by_task.items():
            rows = {at: row for at, row in enumerate(examples) if (row.task or self._first) == name}
            answers = teacher.answers(list(rows.values())) if rows else ()
            for (at, row), answer in zip(rows.items(), answers, strict=True):
                found[at] = _as_target(teacher.task, row, answer)
        return list(map(found.get, range(len(examples))))

    def model(self, task: Task) -> Model:
        """Load a new copy of a task's teacher, which the caller may change."""
        teacher = replace(self._by_task[task.name])
        if teacher.run:
            teacher.run.read_single("a method that reads its teacher's layers")
        if not isinstance(network := next(iter(teacher.predictor().models), None), Network):
            raise UsageError(
                "bad_teacher",
                f"The teacher, {teacher.name}, has no layers to read. --method distill can use it.",
            )
        return network.model


def _as_target(task: Task, row: Example, answer: Prediction | None) -> Prediction | None:
    """Give a written answer the probabilities that distillation needs.

    Where the teacher gave none, the row's own label stands in, if it has one.
    """
    label = answer.prediction if answer else row.label
    if label is None or (answer and answer.probabilities):
        return answer
    if task.kind == "number":
        return Prediction(label)
    chosen = label if isinstance(label, tuple) else (label,)
    return Prediction(label, None, {name: float(name in chosen) for name in task.answers(row)})


def _taught_by(spelled: str, tasks: Sequence[Task]) -> Sequence[Task]:
    """Return the tasks that a teacher teaches: the only one, or those that its run was trained on."""
    if len(tasks) == 1:
        return tasks
    folder = RunFolder(Path(spelled))
    learned = {each.task.name for each in folder.read_trained().learned} if folder.exists() else set()
    if not (taught := [task for task in tasks if task.name in learned]):
        raise UsageError(
            "bad_teacher",
            f"--teacher {spelled} is no run on any of these tasks, so it is unclear which it teaches.",
        )
    return taught


def _prediction(prediction: str | float | list[str], **rest: object) -> Prediction:
    label = tuple(prediction) if isinstance(prediction, list) else prediction
    return Prediction(label, **rest)  # type: ignore[arg-type]
