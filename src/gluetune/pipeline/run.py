"""Training one recipe into a run's folder, from its start or from a checkpoint."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import torch

from gluetune.analysis.scoring import selection_score
from gluetune.api.results import Answered
from gluetune.backbones.pretrained import Pretrained
from gluetune.core import devices
from gluetune.core.inference import infer
from gluetune.core.interfaces import Lesson
from gluetune.core.model import Model
from gluetune.core.seeds import derive, seeded
from gluetune.core.time_limit import TimeLimit, enforcing
from gluetune.data.dataset import Split
from gluetune.files import replacing
from gluetune.messages import log
from gluetune.methods import compose, plugins
from gluetune.pipeline import privacy
from gluetune.pipeline.leaks import seen_by, upstream_models
from gluetune.pipeline.recipe import inherit, starting_run, with_fitting_model
from gluetune.pipeline.splits import TaskSplits, joined
from gluetune.pipeline.stages.teachers import Teachers
from gluetune.pipeline.timing import tokens_predicted
from gluetune.privacy.accounts import Account, sample_rate
from gluetune.recipes.arguments import TrainArguments
from gluetune.recipes.recipe import Recipe
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Client, Provenance, Record
from gluetune.runs.seen_rows import SeenRows
from gluetune.runs.versions import versions
from gluetune.tasks.task import Label
from gluetune.training import default_models, defaults, memory, saved
from gluetune.training.build import assemble, equip_for_training, place
from gluetune.training.checkpoints import TrainerState
from gluetune.training.data_parallel import DataParallel
from gluetune.training.fedavg.rounds import Clients, FedAvg
from gluetune.training.fedavg.simulation import Simulation
from gluetune.training.pacing import PLANNED_SHARE, TIMED_STEPS, estimate_pace, measure_pace, require_time
from gluetune.training.rates import MEASURING_STEPS, measure_rate
from gluetune.training.strategies import SingleProcess, Strategy
from gluetune.training.trainer import Trainer
from gluetune.training.warm_start import warm_start


@dataclass
class Fitted:
    model: Model
    recipe: Recipe
    position: TrainerState
    resumed_from_step: int = 0
    #: Held-out predictions that stand for the score, where the model has since learned those rows.
    estimated: Answered = field(default_factory=list)


@dataclass
class Job:
    args: TrainArguments
    tasks: Sequence[TaskSplits]
    folder: RunFolder
    #: When the command began, by `time.monotonic`.
    started: float

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def time_limit(self) -> TimeLimit | None:
        return TimeLimit(self.started, self.args.time_limit) if self.args.time_limit else None

    @cached_property
    def training(self) -> Split:
        return joined(self.tasks)

    def begin(
        self,
        record: Record,
        recipe: Recipe,
        pretrained: Pretrained | None,
        device: torch.device,
        stages: Sequence[RunFolder] = (),
    ) -> None:
        """Write the run's record, and all that it must keep even if its inputs are gone when it resumes."""
        record.recipe = recipe.model_dump(mode="json")
        record.backbone = pretrained.pinned() if pretrained else None
        record.versions, record.hardware = versions(), devices.describe_hardware(device)
        code = plugins.sources(name for pieces in recipe.pieces.values() for name in pieces)
        record.plugin_hashes = {name: source.digest for name, source in code.items()}
        seen = self._seen_rows(stages)
        record.provenance = seen.provenance
        if ledger := self.tasks[0].ledger:
            record.ledger_salt = privacy.register_run(ledger, self.tasks[0].training)
        self.folder.begin(record)
        self.folder.log.touch()
        seen.save(self.folder)
        for name, source in code.items():
            with replacing(self.folder.plugin_copy(name)) as draft:
                draft.write_bytes(source.code)

    def _seen_rows(self, stages: Sequence[RunFolder]) -> SeenRows:
        named = [Path(model) for model in upstream_models(self.args)]
        earlier = dict.fromkeys(path.resolve() for path in (*named, *(stage.path for stage in stages)))
        parts = list(map(seen_by, earlier))
        if self.args.epsilon:
            names = Provenance(private_tasks=[self.tasks[0].task.name])
            return SeenRows.union([*parts, SeenRows(provenance=names)]).without_hashes()
        # Rows that a method added, such as a teacher's unlabelled ones, come after the tasks' own.
        added = self.training.examples[sum(len(rows.training) for rows in self.tasks) :]
        for rows in self.tasks if compose.reads_training_rows(self.args) else ():
            seen = SeenRows.of(rows.task, rows.learned, [*added, *rows.validation_rows])
            parts.append(seen if len(rows.training) else seen.without_hashes())  # The rows are at sites.
        return SeenRows.union(parts)


@dataclass
class Fitting(Job):
    #: Real sites that hold the training rows. Simulated ones come from the request.
    cohort: Clients | None = None
    #: Other processes are waiting to share the steps.
    leads: bool = False
    _lesson: Lesson = field(init=False)
    _clients: list[Client] = field(init=False, default_factory=list)
    _account: Account | None = field(init=False, default=None)
    _seconds_in_parts: float = field(init=False, default=0.0)

    def fit(self, record: Record, device: torch.device) -> Fitted:
        """Start the run that `record` describes or, if it already has a recipe, continue it."""
        args = self.args
        if args.simulate_clients:
            self.cohort = Simulation(self.training.examples, args.simulate_clients, self.tasks[0].ledger)
        teachers = Teachers(args, [own.task for own in self.tasks])
        scored = [row for own in self.tasks for split in own.splits[1:] for row in split.examples]
        self._lesson = Lesson(
            self.training, args.data_seed, args.metric, record.protocol, (), teachers.model, scored
        )
        if not record.recipe:
            record.protocol.teachers = teachers.names()
        if record.recipe:
            model, recipe = self._continue(record, device)
        else:
            with enforcing(self.time_limit):
                model, recipe = self._start(record, device)
        fitted = Fitted(model, recipe, TrainerState())
        if recipe.steps:
            fitted = self._train(model, recipe, record)
            record.protocol.calibrated_on = "none"  # Whatever a part fitted beforehand no longer holds.
        self._finish_parts(model)
        fitted.position.train_seconds += self._seconds_in_parts
        return fitted

    def _start(self, record: Record, device: torch.device) -> tuple[Model, Recipe]:
        args, (task, *further) = with_fitting_model(self.args), (own.task for own in self.tasks)
        if (source := starting_run(args)) is None:
            readable = () if args.epsilon else self.training.examples
            pretrained = default_models.find_pretrained(args, task, readable)
        else:
            pretrained, args = inherit(args, task, *source)
            _, earlier = source
            learned = " and ".join(own.task.name for own in earlier.learned)
            record.protocol.warm_starts = [
                *earlier.protocol.warm_starts,
                f"{earlier.recipe['method']} on {learned}",
            ]
        sizes = self.cohort.sizes() if self.cohort else None

        def recipe_for(rows: int) -> Recipe:
            clients = len(sizes or ())
            return defaults.make_recipe(
                args, task, rows, pretrained, device, further=further, clients=clients
            )

        recipe = recipe_for(sum(sizes) if sizes else len(self.training))
        if self._rewrite_rows(recipe, pretrained):
            recipe = recipe_for(len(self.training))
        self._enrol(recipe, pretrained, resumed=False)
        model = self._initial_model(recipe, pretrained, device)
        if self.time_limit and recipe.steps:
            recipe.steps = self._steps_in_time(model, recipe, self.time_limit)
        if args.lr is None and recipe.steps and not recipe.lr:
            recipe.lr = measure_rate(model, recipe, self.training.examples)
        self.begin(record, recipe, pretrained, model.device, self._lesson.sources)
        return model, recipe

    def _continue(self, record: Record, device: torch.device) -> tuple[Model, Recipe]:
        """What was measured at the start, such as the precision and the step count, stays as it was."""
        machine = self.args.model_dump(include={"micro_batch_size", "recompute"}, exclude_unset=True)
        recipe = saved.recipe_of(self.folder, record).model_copy(update=machine)
        pretrained = saved.pretrained_of(record, self.args)
        self._rewrite_rows(recipe, pretrained)
        self._enrol(recipe, pretrained, resumed=True)
        if self.folder.checkpoint.exists():
            model = place(self._assemble(recipe, pretrained), device)
            equip_for_training(model, recipe, self._lesson)
        else:
            model = self._initial_model(recipe, pretrained, device)
        record.status, record.error, record.recipe = "running", None, recipe.model_dump(mode="json")
        self.folder.write(record)
        return model, recipe

    def _rewrite_rows(self, recipe: Recipe, pretrained: Pretrained | None) -> bool:
        """Returns whether there are now more of them."""
        from gluetune.pipeline.stages.upstream import rewritten_rows

        before = len(self.training)
        self.training = replace(
            self.training, examples=rewritten_rows(self.args, recipe, pretrained, self.tasks)
        )
        self._lesson = self._lesson._replace(rows=self.training)
        return len(self.training) != before

    def _enrol(self, recipe: Recipe, pretrained: Pretrained | None, *, resumed: bool) -> None:
        """Settle who holds the rows and how much noise they need, so that a refusal comes before a model."""
        ledger = self.tasks[0].ledger
        if self.cohort:
            self._clients = self.cohort.enrol(recipe, pretrained, resumed=resumed)
        elif recipe.privacy and ledger:
            rate = sample_rate(recipe.batch_size, len(self.training))
            self._account = Account.calibrated(ledger, recipe.privacy, rate, recipe.steps)
            recipe.privacy = self._account.budget
            ledger.check()

    def _assemble(self, recipe: Recipe, pretrained: Pretrained | None) -> Model:
        task, *further = (own.task for own in self.tasks)
        return assemble(recipe, task, pretrained, further)

    def _initial_model(self, recipe: Recipe, pretrained: Pretrained | None, device: torch.device) -> Model:
        self._lesson = self._lesson._replace(sources=self._sources(recipe, pretrained))
        room = memory.DeviceMemory.on(device)
        model = self._assemble(recipe, pretrained)
        if source := starting_run(self.args):
            warm_start(model, recipe, *source, self.args)
        with self._timing_parts(), seeded(derive(recipe.seed, "prepare")):
            model.backbone.prepare(self._lesson)
            for readout in model.readouts.values():
                readout.prepare(self._lesson)
        # A length limit that leaves no room is a mistake to report before an old run is replaced.
        for own in self.tasks:
            model.facing(own.task.name).readout.encode(own.training.examples[: recipe.batch_size])
        if recipe.steps:
            known = () if recipe.privacy else self.training.examples  # Even their lengths are private.
            memory.announce(model, recipe, known, room)
        place(model, device)
        with self._timing_parts():
            for name, part in model.parts.items():
                with seeded(derive(recipe.seed, name, "prepare")):
                    part.prepare(model, self._lesson)
        return equip_for_training(model, recipe, self._lesson)

    def _sources(self, recipe: Recipe, pretrained: Pretrained | None) -> Sequence[RunFolder]:
        from gluetune.pipeline.stages.upstream import (
            run_stages,  # Stages are runs, so that module imports this one.
        )

        return run_stages(self.args, recipe, pretrained, self.tasks, self._lesson.protocol)

    def _steps_in_time(self, model: Model, recipe: Recipe, limit: TimeLimit) -> int:
        tokens = tokens_predicted(model, recipe, self.tasks)
        examples = self.training.examples
        if self.cohort:
            # Real sites keep their rows, so the scored ones stand in for them.
            if sample := examples or self.tasks[0].validation_rows:
                require_time(limit, estimate_pace(model, recipe, sample), tokens, 0)
            return recipe.steps  # The rounds stop when the time is up.
        measuring = MEASURING_STEPS if self.args.lr is None and not recipe.lr else 0
        # One real step may take minutes, so a hopeless limit is refused on a cheap estimate first.
        require_time(limit, estimate_pace(model, recipe, examples), tokens, TIMED_STEPS + measuring + 1)
        pace = measure_pace(model, recipe, examples, limit.seconds)
        require_time(limit, pace, tokens, measuring + 1)
        left = limit.seconds * PLANNED_SHARE - self.seconds - tokens * pace.seconds_per_token_predicted
        return max(1, min(recipe.steps, int(left / pace.seconds_per_step) - measuring))

    def _course(self, model: Model, recipe: Recipe, record: Record) -> Strategy:
        if self.cohort:
            return FedAvg(model, recipe, self.cohort, self._clients)
        if self.leads:
            return DataParallel(model, recipe, self.training.examples, record=record)
        return SingleProcess(model, recipe, self.training.examples, self._account)

    def _train(self, model: Model, recipe: Recipe, record: Record) -> Fitted:
        holders = f"{len(self._clients):,} clients" if self.cohort else f"{len(self.training):,} rows"
        log.info(
            f"{recipe.method} on {recipe.model} ({model.device.type}, {recipe.precision}): "
            f"{recipe.steps:,} steps of {recipe.batch_size} from {holders} "
            f"at rate {recipe.lr:g}, training {model.trained_values():,} values into "
            f"{self.folder.destination}."
        )
        trainer = Trainer(
            model,
            recipe,
            self._course(model, recipe, record),
            self.folder,
            judge=lambda: self._judge(model, recipe),
            started=self.started,
            checkpoint_every=self.args.checkpoint_every,
            most_seconds=self.args.time_limit or math.inf,
        )
        trainer.run()
        trainer.save()  # Scoring can take long, and stopping it must not lose the training.
        trainer.course.conclude(record, trainer.position.step)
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
        """The mean over the tasks."""
        self._finish_parts(model)

        def answers(task: str, split: Split) -> list[Label]:
            inferred = infer(model.facing(task), split.examples, recipe.micro_batch_size)
            return [each.prediction for each in inferred.predictions]

        return fmean(
            selection_score(
                own.task, [(split, answers(own.task.name, split)) for split in own.selection], recipe.metric
            )
            for own in self.tasks
        )
