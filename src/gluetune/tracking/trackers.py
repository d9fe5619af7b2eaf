"""The experiment trackers, each through its own client. They are given numbers and settings, and no more."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any, ClassVar

from gluetune.errors import needing_extra
from gluetune.runs.folder import RunFolder

#: Numbers by name, for one step.
Point = tuple[int, Mapping[str, float]]
_PROJECT = "gluetune"


class Tracker(ABC):
    """One run in one tracker.

    Attributes:
        id: What the tracker calls the run. Giving it again continues that run.
    """

    #: The module of its client.
    module: ClassVar[str]
    #: Environment variables that keep the client from reporting to its makers, unless the user has set them.
    quiet: ClassVar[Mapping[str, str]] = {}
    id: str | None = None

    @classmethod
    def client(cls) -> Any:
        for name, value in cls.quiet.items():
            os.environ.setdefault(name, value)
        return import_module(cls.module)

    @abstractmethod
    def __init__(self, folder: RunFolder, settings: Mapping[str, str], id: str | None) -> None:
        """Start a run with these `settings`, or continue the one that has this `id`."""

    @abstractmethod
    def send(self, points: Sequence[Point]) -> None:
        """Log some steps, in order."""

    @abstractmethod
    def close(self, *, finished: bool) -> None:
        """Send what is left, and mark the run as `finished` or as failed."""


class TensorBoard(Tracker):
    """Writes event files into the run's own folder."""

    module = "torch.utils.tensorboard"

    def __init__(self, folder: RunFolder, settings: Mapping[str, str], id: str | None) -> None:
        self._writer, self.id = self.client().SummaryWriter(str(folder.tensorboard)), "events"
        if id is None:
            # Indented lines are shown as they are, and not as Markdown.
            lines = "\n".join(f"{name} = {value}" for name, value in settings.items()).splitlines()
            self._writer.add_text("settings", "\n".join(f"    {line}" for line in lines))

    def send(self, points: Sequence[Point]) -> None:
        for step, values in points:
            for name, value in values.items():
                self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self, *, finished: bool) -> None:
        self._writer.close()


class Mlflow(Tracker):
    """Logs to `MLFLOW_TRACKING_URI`. It leaves alone any MLflow run that the calling program has open."""

    module = "mlflow"
    quiet: ClassVar[Mapping[str, str]] = {"MLFLOW_DISABLE_TELEMETRY": "true"}

    def __init__(self, folder: RunFolder, settings: Mapping[str, str], id: str | None) -> None:
        mlflow = self.client()
        self._client, self._entities = mlflow.MlflowClient(), mlflow.entities
        if id is None:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            found = self._client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else self._client.create_experiment(name)
            id = self._client.create_run(experiment, run_name=_name(folder)).info.run_id
            self._client.log_batch(id, params=[self._entities.Param(*item) for item in settings.items()])
        else:
            self._client.update_run(id, "RUNNING")
        self.id = id

    def send(self, points: Sequence[Point]) -> None:
        now, metric = int(1000 * time.time()), self._entities.Metric
        metrics = [
            metric(name, value, now, step) for step, values in points for name, value in values.items()
        ]
        self._client.log_batch(self.id, metrics=metrics)

    def close(self, *, finished: bool) -> None:
        self._client.set_terminated(self.id, "FINISHED" if finished else "FAILED")


class WeightsAndBiases(Tracker):
    """Logs to `WANDB_PROJECT`, without the command line, console output and machine that wandb would add."""

    module = "wandb"
    quiet: ClassVar[Mapping[str, str]] = {"WANDB_ERROR_REPORTING": "false"}

    def __init__(self, folder: RunFolder, settings: Mapping[str, str], id: str | None) -> None:
        wandb = self.client()
        nothing_else = wandb.Settings(
            console="off",
            disable_code=True,
            disable_git=True,
            host="",
            quiet=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=_name(folder),
            id=id,
            resume="allow" if id else None,
            reinit="create_new",
            config=dict(settings),
            settings=nothing_else,
        )
        # wandb drops a step of its own that it has seen, and the scores come after the last one.
        self._run.define_metric("*", step_metric="step")
        self.id = self._run.id

    def send(self, points: Sequence[Point]) -> None:
        for step, values in points:
            self._run.log({"step": step, **values})

    def close(self, *, finished: bool) -> None:
        self._run.finish(exit_code=int(not finished))


TRACKERS: Mapping[str, type[Tracker]] = {
    "tensorboard": TensorBoard,
    "mlflow": Mlflow,
    "wandb": WeightsAndBiases,
}


def check_installed(names: Iterable[str]) -> None:
    """Import the trackers' clients, so that a missing one is refused before any training."""
    for name in names:
        with needing_extra(name, f"--track {name}"):
            TRACKERS[name].client()


def _name(folder: RunFolder) -> str:
    return folder.destination.resolve().name
