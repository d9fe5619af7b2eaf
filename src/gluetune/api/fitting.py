"""Training one recipe into a run's folder, from its start or from a checkpoint."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from gluetune.analysis.scoring import goodness
from gluetune.api.results import Answered
from gluetune.api.rows import Division
from gluetune.backbones.pretrained import Pretrained
from gluetune.core import devices
from gluetune.core.axes import Lesson
from gluetune.core.inference import infer
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.methods import catalog, plan
from gluetune.recipes.recipe import Recipe
from gluetune.recipes.request import Request
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Checkpoint, Record
from gluetune.runs.versions import versions
from gluetune.training import defaults, saved
from gluetune.training.assembly import assemble, attach, pieces, place
from gluetune.training.checkpoints import Position
from gluetune.training.pacing import PLANNED_SHARE, mean_tokens, measure_pace
from gluetune.training.trainer import Trainer, selection_steps


@dataclass
class Fitted:
    model: Model
    recipe: Recipe
    position: Position
    resumed_from_step: int = 0
    #: Held-out predictions that stand for the score, where the model has since learned those rows.
    estimated: Answered = field(default_factory=list)


@dataclass
class Job:
    request: Request
    rows: Division
    folder: RunFolder
    #: When the command began, by `time.monotonic`.
    started: float

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def begin(
        self, record: Record, recipe: Recipe, pretrained: Pretrained | None, device: torch.device
    ) -> None:
        """From here on, the folder holds this run and not the one that it replaces."""
        record.recipe = recipe.model_dump(mode="json")
        record.backbone = Checkpoint(id=pretrained.id, revision=pretrained.revision) if pretrained else None
        record.versions, record.hardware = versions(), devices.describe_hardware(device)
        self.folder.begin(record)
        self.folder.log.touch()


class Fitting(Job):
    _lesson: Lesson
    _seconds_in_parts = 0.0

    def fit(self, record: Record, device: torch.device) -> Fitted:
        """Start the run that `record` describes or, if it already has a recipe, continue it."""
        self._lesson = Lesson(
            self.rows.training, self.request.data_seed, self.request.metric, record.protocol
        )
        model, recipe = (self._continue if record.recipe else self._start)(record, device)
        fitted = Fitted(model, recipe, Position())
        if recipe.steps:
            fitted = self._train(model, recipe)
            record.protocol.calibrated_on = "none"  # Whatever a part fitted beforehand no longer holds.
        self._finish_parts(model)
        fitted.position.train_seconds += self._seconds_in_parts
        return fitted

    def _start(self, record: Record, device: torch.device) -> tuple[Model, Recipe]:
        request, rows = self.request, self.rows
        if (source := self._source()) is None:
            pretrained = defaults.find_pretrained(request, rows.task, rows.training.examples)
        else:
            pretrained, request = self._inherit(*source)
            _, earlier = source
            record.protocol.warm_starts = [
                *earlier.protocol.warm_starts,
                f"{earlier.recipe['method']} on {earlier.task.name}",
            ]
        recipe = defaults.make_recipe(request, rows.task, len(rows.training), pretrained, device)
        model = self._initial_model(recipe, pretrained, device)
        if request.time_limit and recipe.steps:
            recipe.steps = self._steps_in_time(model, recipe, request.time_limit)
        self.begin(record, recipe, pretrained, model.device)
        return model, recipe

    def _continue(self, record: Record, device: torch.device) -> tuple[Model, Recipe]:
        """What was measured at the start, such as the precision and the step count, stays as it was."""
        machine = self.request.model_dump(include={"micro_batch_size", "recompute"}, exclude_unset=True)
        recipe = saved.recipe_of(self.folder, record).model_copy(update=machine)
        pretrained = saved.pretrained_of(record, self.request)
        if self.folder.checkpoint.exists():
            model = place(assemble(recipe, record.task, pretrained), device)
            attach(model, recipe, "term")
        else:
            model = self._initial_model(recipe, pretrained, device)
        record.status, record.error, record.recipe = "running", None, recipe.model_dump(mode="json")
        self.folder.write(record)
        return model, recipe

    def _initial_model(self, recipe: Recipe, pretrained: Pretrained | None, device: torch.device) -> Model:
        model = assemble(recipe, self.rows.task, pretrained)
        if source := self._source():
            saved.warm_start(model, recipe, *source, self.request)
        # A length limit that leaves no room is a mistake to report before an old run is replaced.
        model.readout.encode(self.rows.training.examples[: recipe.batch_size])
        place(model, device)
        with self._timing_parts():
            for part in model.parts.values():
                part.prepare(model, self._lesson)
        attach(model, recipe, "term")
        return model

    def _source(self) -> tuple[RunFolder, Record] | None:
        if self.request.init_from is None:
            return None
        folder = RunFolder(Path(self.request.init_from))
        return folder, folder.read_trained()

    def _inherit(self, folder: RunFolder, source: Record) -> tuple[Pretrained, Request]:
        """A warm start keeps its source's backbone and, unless told otherwise, its method and options."""
        request, recipe = self.request, saved.recipe_of(folder, source)
        pretrained = saved.pretrained_of(source, request)
        if pretrained is None or request.method == "tfidf":
            raise UsageError(
                "bad_warm_start", "tfidf has no backbone to pass on or to start. Drop --init-from."
            )
        if request.model and Pretrained.find(request.model).id != pretrained.id:
            raise UsageError(
                "bad_warm_start",
                f"{folder.path} was trained from {pretrained.id}, not {request.model}. Drop --model.",
            )
        method = request.method or recipe.method
        shared = {spec.name for spec in plan.completed(catalog.parse(method))} if request.method else None
        if source.task.classes != self.rows.task.classes or source.task.fields != self.rows.task.fields:
            recipe.pieces["readout"].pop("prompted", None)  # Its template and words were for another task.
        options = {
            spec.name: own.model_dump(exclude_defaults=True)
            for slot in ("readout", "part")
            for spec, own in pieces(recipe, slot)
            if shared is None or spec.name in shared
        }
        options |= {name: options.get(name, {}) | own for name, own in request.options.items()}
        inherited = {"method": method, "options": {name: own for name, own in options.items() if own}}
        return pretrained, request.model_copy(
            update=inherited | {"max_length": request.max_length or recipe.max_length}
        )

    def _steps_in_time(self, model: Model, recipe: Recipe, limit: float) -> int:
        examples = self.rows.training.examples
        pace = measure_pace(model, recipe, examples, limit)
        predicted = [*self.rows.scored, *self.rows.selection * len(selection_steps(recipe, len(examples)))]
        tokens = sum(mean_tokens(model, split.examples) * len(split) for split in predicted)
        left = limit * PLANNED_SHARE - self.seconds - tokens * pace.seconds_per_token_predicted
        return max(1, min(recipe.steps, int(left / pace.seconds_per_step)))

    def _train(self, model: Model, recipe: Recipe) -> Fitted:
        log.info(
            f"{recipe.method} on {recipe.model} ({model.device.type}, {recipe.precision}): "
            f"{recipe.steps:,} steps of {recipe.batch_size} from {len(self.rows.training):,} rows "
            f"at rate {recipe.lr:g}, training {model.trained_values():,} values into {self.folder.path}."
        )
        trainer = Trainer(
            model,
            recipe,
            self.rows.training.examples,
            self.folder,
            judge=lambda: self._judge(model, recipe),
            started=self.started,
            checkpoint_every=self.request.checkpoint_every,
            most_seconds=self.request.time_limit or math.inf,
        )
        trainer.run()
        trainer.save()  # Scoring can take long, and stopping it must not lose the training.
        self.started = trainer.started
        return Fitted(model, recipe, trainer.position, trainer.resumed_from_step)

    def _finish_parts(self, model: Model) -> None:
        with self._timing_parts():
            for part in model.parts.values():
                part.finish(model, self._lesson)

    @contextmanager
    def _timing_parts(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._seconds_in_parts += time.monotonic() - began

    def _judge(self, model: Model, recipe: Recipe) -> float:
        self._finish_parts(model)
        scored = []
        for split in self.rows.selection:
            predictions = infer(model, split.examples, recipe.micro_batch_size).predictions
            scored.append((split, [each.prediction for each in predictions]))
        return goodness(self.rows.task, scored, recipe.metric)
