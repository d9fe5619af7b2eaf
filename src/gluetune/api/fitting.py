"""The part of `train` that needs a model."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from gluetune.analysis.scoring import goodness
from gluetune.api.results import finish, record_scores, truncation
from gluetune.api.rows import Division
from gluetune.api.run import Run
from gluetune.backbones.pretrained import Pretrained
from gluetune.core import devices
from gluetune.core.model import Model
from gluetune.errors import RunError, UsageError
from gluetune.messages import Notice, log
from gluetune.methods import catalog
from gluetune.recipes.recipe import Recipe
from gluetune.recipes.request import Request
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Checkpoint, Cost, Record
from gluetune.runs.versions import versions
from gluetune.training import defaults, saved
from gluetune.training.assembly import assemble, attach, place
from gluetune.training.checkpoints import Position, write_tensors
from gluetune.training.inference import infer
from gluetune.training.pacing import mean_tokens, measure_pace
from gluetune.training.trainer import Trainer, selection_steps

# A pace that was measured on a few steps is rough, and saving takes time too.
_PLANNED_SHARE = 0.92
_SAMPLES = 5


@dataclass
class Fitting:
    request: Request
    rows: Division
    folder: RunFolder
    #: When the command began, by `time.monotonic`.
    started: float

    def run(self, record: Record) -> Run:
        """Start the run that `record` describes or, if it already has a recipe, continue it."""
        device = devices.find_device(self.request.device)
        devices.reset_peak_memory(device)
        model, recipe = (self._continue if record.recipe else self._start)(record, device)
        try:
            return self._train_and_score(record, model, recipe)
        except torch.OutOfMemoryError as cause:
            error = RunError(
                "out_of_memory",
                "The device ran out of memory. Repeat with --resume and a lower --micro-batch-size, or with --recompute.",
            )
            self._fail(record, error)
            raise error from cause
        except RunError as error:
            self._fail(record, error)
            raise

    def _start(self, record: Record, device: torch.device) -> tuple[Model, Recipe]:
        request, source = self.request, self._source()
        if source is None:
            pretrained = Pretrained.find(request.model or defaults.MODEL, **request.permissions)
        else:
            pretrained, request = self._inherit(*source)
            method = source[1].recipe["method"]
            record.protocol.warm_starts = [
                *source[1].protocol.warm_starts,
                f"{method} on {source[1].task.name}",
            ]
        named = catalog.parse(request.method) if request.method else []
        recipe = defaults.make_recipe(
            request, named, self.rows.task, len(self.rows.training), pretrained, device
        )
        model = assemble(recipe, self.rows.task, pretrained)
        if source is not None:
            saved.warm_start(model, recipe, *source, request)
        attach(place(model, device), recipe, "term")
        # A length limit that leaves no room is a mistake to report before an old run is replaced.
        model.readout.encode(self.rows.training.examples[: recipe.batch_size])
        if request.time_limit and recipe.steps:
            recipe.steps = self._steps_in_time(model, recipe, request.time_limit)
        record.recipe = recipe.model_dump(mode="json")
        record.backbone = Checkpoint(id=pretrained.id, revision=pretrained.revision)
        record.versions, record.hardware = versions(), devices.describe_hardware(device)
        self.folder.begin(record)
        return model, recipe

    def _continue(self, record: Record, device: torch.device) -> tuple[Model, Recipe]:
        """What was measured at the start, such as the precision and the step count, stays as it was."""
        machine = self.request.model_dump(include={"micro_batch_size", "recompute"}, exclude_unset=True)
        recipe = saved.recipe_of(self.folder, record).model_copy(update=machine)
        model = assemble(recipe, record.task, saved.pretrained_of(self.folder, record, self.request))
        if not self.folder.checkpoint.exists() and (source := self._source()):
            saved.warm_start(model, recipe, *source, self.request)
        attach(place(model, device), recipe, "term")
        record.status, record.error, record.recipe = "running", None, recipe.model_dump(mode="json")
        self.folder.write(record)
        return model, recipe

    def _source(self) -> tuple[RunFolder, Record] | None:
        if self.request.init_from is None:
            return None
        folder = RunFolder(Path(self.request.init_from))
        return folder, folder.read_trained()

    def _inherit(self, folder: RunFolder, source: Record) -> tuple[Pretrained, Request]:
        """A warm start keeps its source's backbone, and its method unless another is named."""
        request, recipe = self.request, saved.recipe_of(folder, source)
        pretrained = saved.pretrained_of(folder, source, request)
        if request.model and Pretrained.find(request.model).id != pretrained.id:
            raise UsageError(
                "bad_warm_start",
                f"{folder.path} was trained from {pretrained.id}, not {request.model}. Drop --model.",
            )
        if request.method is not None:
            return pretrained, request
        options = {name: own for slot in recipe.pieces.values() for name, own in slot.items() if own}
        if source.task.classes != self.rows.task.classes or source.task.fields != self.rows.task.fields:
            options.pop("prompted", None)
        options |= {name: options.get(name, {}) | own for name, own in request.options.items()}
        return pretrained, request.model_copy(update={"method": recipe.method, "options": options})

    def _steps_in_time(self, model: Model, recipe: Recipe, limit: float) -> int:
        examples = self.rows.training.examples
        pace = measure_pace(model, recipe, examples, limit)
        predicted = [*self.rows.scored, *self.rows.selection * len(selection_steps(recipe, len(examples)))]
        tokens = sum(mean_tokens(model, split.examples) * len(split) for split in predicted)
        scoring_seconds = tokens * pace.seconds_per_token_predicted
        left = limit * _PLANNED_SHARE - (time.monotonic() - self.started) - scoring_seconds
        return max(1, min(recipe.steps, int(left / pace.seconds_per_step)))

    def _train_and_score(self, record: Record, model: Model, recipe: Recipe) -> Run:
        rows, position, resumed_from_step = self.rows, Position(), 0
        trained_values = (
            sum(parameter.numel() for parameter in model.trained().values()) if recipe.steps else 0
        )
        log.info(
            f"{recipe.method} on {recipe.model} ({model.device.type}, {recipe.precision}): {recipe.steps:,} steps of "
            f"{recipe.batch_size} from {len(rows.training):,} rows at rate {recipe.lr:g}, "
            f"training {trained_values:,} values into {self.folder.path}."
        )
        self.folder.log.touch()
        if recipe.steps:
            trainer = Trainer(
                model,
                recipe,
                rows.training.examples,
                self.folder,
                judge=lambda: self._judge(model, recipe),
                started=self.started,
                checkpoint_every=self.request.checkpoint_every,
                most_seconds=self.request.time_limit or math.inf,
            )
            trainer.run()
            position, resumed_from_step, self.started = (
                trainer.position,
                trainer.resumed_from_step,
                trainer.started,
            )
        write_tensors(self.folder.weights, model.saved())

        inferred = [infer(model, split.examples, recipe.micro_batch_size) for split in rows.scored]
        answered = [(split, own.predictions) for split, own in zip(rows.scored, inferred, strict=True)]
        record_scores(record, answered, metric=recipe.metric)
        record.warnings += truncation(len(position.cut), "training rows", recipe.max_length)
        record.warnings += truncation(sum(own.cut for own in inferred), "scored rows", recipe.max_length)
        record.warnings += _protocol_notices(recipe, position)
        record.protocol.trained_rows = min(len(rows.training), position.rows)
        record.protocol.available_rows = rows.training.full_size
        record.protocol.selected_on, record.protocol.selected_step = recipe.select_on, position.best_step
        record.cost = Cost(
            seconds=time.monotonic() - self.started,
            train_seconds=position.train_seconds,
            rows_per_second=position.rows / position.train_seconds if position.rows else None,
            peak_memory_mb=devices.peak_memory_mb(model.device),
            trained_values=trained_values,
        )
        finish(self.folder, record, answered)
        run = Run.opened(self.folder, record, self.request, resumed_from_step=resumed_from_step)
        for split, predictions in answered[:1]:
            every = list(zip(split.examples, predictions, strict=True))
            run._samples = every[:: math.ceil(len(every) / _SAMPLES)]
        return run

    def _judge(self, model: Model, recipe: Recipe) -> float:
        scored = [
            (
                split,
                [
                    each.prediction
                    for each in infer(model, split.examples, recipe.micro_batch_size).predictions
                ],
            )
            for split in self.rows.selection
        ]
        return goodness(self.rows.task, scored, recipe.metric)

    def _fail(self, record: Record, error: RunError) -> None:
        record.status, record.error = "failed", Notice(error.code, error.message)
        self.folder.weights.unlink(missing_ok=True)
        self.folder.write(record)


def _protocol_notices(recipe: Recipe, position: Position) -> list[Notice]:
    notices = []
    if position.step < recipe.steps:
        notices.append(
            Notice("time_limit", f"Time ran out at step {position.step:,} of the {recipe.steps:,} planned.")
        )
    if recipe.select_on == "validation":
        notices.append(
            Notice(
                "selected_on_validation",
                "The scored rows also chose the checkpoint, so the score is optimistic.",
            )
        )
    return notices
