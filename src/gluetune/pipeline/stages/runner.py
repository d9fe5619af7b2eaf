"""Turning the stages that a method asks for into runs, each of which is trained once."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.devices import find_device
from gluetune.core.model import Model
from gluetune.data import sampling
from gluetune.data.dataset import Split
from gluetune.data.sources import EXAMPLES, HUB_PREFIX, open_dataset
from gluetune.errors import UsageError
from gluetune.files import digest
from gluetune.messages import log
from gluetune.methods import registry
from gluetune.methods.transfer.sources import arrays
from gluetune.pipeline.splits import TaskSplits, joined
from gluetune.pipeline.stages import stage_cache
from gluetune.pipeline.stages.cached_results import remembered
from gluetune.pipeline.stages.plans import StagePlan, announce, train_once
from gluetune.pipeline.stages.source_rows import SourceRows
from gluetune.pipeline.stages.teachers import Teachers
from gluetune.recipes.arguments import TrainArguments
from gluetune.recipes.recipe import Recipe
from gluetune.recipes.stages import Source, Stage, StagedOptions
from gluetune.runs.folder import RunFolder, slug
from gluetune.tasks.catalog import find as find_benchmark
from gluetune.tasks.matching import Match
from gluetune.tasks.task import Example, Prediction
from gluetune.training import defaults
from gluetune.training.build import assemble
from gluetune.training.saved import among_several, load_run

#: Goes up when a stage with the same recipe and rows would no longer learn the same thing.
_FORMAT = 1
_MACHINE = {"model", "device", "precision", "micro_batch_size", "recompute", "checkpoint_every", "plugin"}
_PASSED_ON = _MACHINE | {"max_length", "data_dir", "trust_remote_code", "allow_pickle"}
# Choosing a checkpoint should cost a small share of what training does.
_TRAINED_PER_SELECTING_ROW, _FEWEST_SELECTING, _MOST_SELECTING = 12, 32, 1000


class CachingStageRunner:
    def __init__(
        self,
        args: TrainArguments,
        recipe: Recipe,
        pretrained: Pretrained | None,
        divisions: Sequence[TaskSplits],
        budget: StagedOptions,
        rows: Sequence[Example] = (),
    ) -> None:
        self._args, self.recipe, self._backbone, self.rows = args, recipe, pretrained, rows
        self._divisions, self._budget = divisions, budget
        self._device = find_device(args.device)
        self._rows = SourceRows(args, divisions, budget.source_limit or args.limit, _secrecy(recipe))
        self.tasks = [own.task for own in divisions]
        self.targets = [Source(own.task.name, own.address, is_target=True) for own in divisions]
        self.given = _named_apart(dict.fromkeys(map(self.source, args.source)), self.targets)

    @property
    def _pretrained(self) -> Pretrained:
        assert self._backbone, "Every method with stages needs a transformer."
        return self._backbone

    @cached_property
    def _teachers(self) -> Teachers:
        return Teachers(self._args, self.tasks)

    def unlabelled(self, address: str) -> list[Example]:
        first = next(own for own in self._divisions if self._teachers.teach(own.task))
        dataset = open_dataset(address, data_dir=self._args.data_dir, like=first.task, labels=False)
        own = first.training.examples[0]
        only_texts = not (own.choices or own.spans) and len(dataset.task.fields) == len(first.task.fields)
        if not only_texts and dataset.task.name != first.task.name:
            raise UsageError(
                "bad_option",
                f"The rows of {address} are not shaped like those of {first.task.name}, so its teacher "
                "cannot answer them. Give other unlabelled rows.",
            )
        match = Match(first.task, replace(first.task, fields=dataset.task.fields))
        split = dataset.corpus()
        scored = {_wording(row) for own in first.splits[1:] for row in own.examples}
        task = first.task.name if len(self.tasks) > 1 else None
        rows = (row for row in map(match.example, split.examples) if _wording(row) not in scored)
        return [replace(row, id=f"unlabelled {row.id}", label=None, parse=None, task=task) for row in rows]

    def taught(self, examples: Sequence[Example]) -> list[Prediction | None]:
        return self._teachers.answers(examples)

    def remembered(self, title: str, key: Any, make: Callable[[], Any]) -> Any:
        return remembered(title, [key, Split("", self.rows, 0).fingerprint], make)

    def load(self, run: RunFolder) -> Model:
        record = run.read_trained()
        return load_run(run, record, among_several(record, self._args))[0]

    def source(self, spelled: str) -> Source:
        if benchmark := find_benchmark(spelled):
            return Source(benchmark.name, benchmark.name)
        if spelled in EXAMPLES or spelled.startswith(HUB_PREFIX):
            return Source(spelled.removeprefix(HUB_PREFIX), spelled)
        path = Path(spelled).expanduser()
        if not (folder := RunFolder(path.resolve())).exists():
            name = folder.path.name if path.is_dir() else path.stem
            return Source(name, str(folder.path) if path.exists() else spelled)
        record = folder.read_single("--source")
        self._check_backbone(folder)
        name = " + ".join(own.task.name for own in record.learned)
        source = Source(name, None if record.further_tasks else record.source, folder)
        self._rows.check_run(source)
        return source

    def train(self, needs: Sequence[Stage | Source]) -> list[RunFolder]:
        planned = [self._plan(need) for need in needs]
        missing = list({own.folder: own for each in planned for own in _unfinished(each)}.values())
        if missing:
            self._check_final_run()
            announce(missing, self._pretrained, self._device, self._args.time_limit)
        elif reused := [own.title for own in planned if isinstance(own, StagePlan)]:
            log.info("Reusing from the cache: %s.", "; ".join(reused))
        for own in missing:
            train_once(own)
        return [_folder(own) for own in planned]

    def _check_backbone(self, folder: RunFolder) -> None:
        theirs, ours = folder.read().backbone, self._pretrained
        if theirs is None or (
            ours.difference(theirs)
            if ours.is_folder and Path(theirs.id).is_absolute()
            else theirs.revision != ours.revision
        ):
            other = "another revision of it" if theirs and theirs.id == ours.id else theirs and theirs.id
            raise UsageError(
                "bad_source",
                f"--source {folder.path} has another backbone: this run stands on {ours.id}, {ours.width} "
                f"wide, and that one on {other or 'none'}. Use its --model, or give its task as the source.",
            )
        if folder.read().protocol.warm_starts and any(
            re.search(r"\.\d+\.", name) for name in arrays(folder, "backbone.")
        ):
            raise UsageError(
                "bad_source",
                f"--source {folder.path} has another backbone: it began at a run that changed the blocks of "
                f"{ours.id}. Give its task as the source instead.",
            )

    def _check_final_run(self) -> None:
        """Such as a prompt that leaves no room for the text, which must not come to light hours later."""
        first, *further = self.tasks
        model = assemble(self.recipe, first, self._pretrained, further)
        for own in self._divisions:
            model.facing(own.task.name).readout.encode(own.training.examples[: self.recipe.batch_size])

    def _plan(self, need: Stage | Source) -> StagePlan | RunFolder:
        if isinstance(need, Source):
            assert need.run
            return need.run
        after = [self._plan(own) for own in need.after]
        tasks = self._divide(need)
        args = self._request_for(
            need, [_folder(own) for own in after], selects=all(own.scored for own in tasks)
        )
        recipe = self._recipe_for(args, tasks)
        cap = self._args.steps
        if self._budget.source_steps is None and not self._budget.source_epochs and cap is not None:
            args.steps, args.epochs = min(recipe.steps, cap), None
            recipe = self._recipe_for(args, tasks)
        if need.kind != "trial":
            tasks = [_with_selection(own, recipe, len(tasks)) for own in tasks]
        title = f"{need.method} on {', '.join(own.task.name for own in tasks)}"
        title += f" ({need.kind})" if need.kind in ("early", "trial") else ""
        folder = stage_cache.folder_for(title, self._key(args, recipe, tasks, after))
        return StagePlan(title, folder, args, recipe, tasks, after)

    def _divide(self, stage: Stage) -> list[TaskSplits]:
        if stage.kind == "text":
            return [self._rows.text(own, stage.general or own) for own in stage.tasks]
        if stage.kind == "trial":
            return [self._rows.for_trial(own) for own in stage.tasks]
        tasks = [self._rows.labelled(own) for own in stage.tasks]
        return [replace(own, scored=[]) for own in tasks] if stage.kind == "early" else tasks

    def _request_for(self, stage: Stage, after: Sequence[RunFolder], *, selects: bool) -> TrainArguments:
        """Only what suits the machine or the model is passed on, so that seeds and methods share a stage."""
        budget, recipe = self._budget, self.recipe
        method, options = stage.method, {stage.method: dict(stage.options)}
        if stage.kind != "text":
            ((readout, own),) = recipe.pieces["readout"].items()
            method += f"+{readout}"
            # The options of any other readout word the final run's own task.
            suits = readout == "head" or all(task.is_target for task in stage.tasks)
            options[readout] = own if suits else {}
        settings: dict[str, Any] = {"lr": budget.source_lr, "seed": budget.source_seed}
        if stage.kind == "early":
            options["adamw"] = {"schedule": "constant", "warmup": 0}
            settings["steps"] = stage.steps
        elif stage.kind == "trial":
            settings |= self._args.model_dump(include={"lr", "steps", "epochs", "batch_size"})
        else:
            settings |= {"steps": budget.source_steps, "epochs": budget.source_epochs}
            settings["select_on"] = "validation" if selects else "none"
        passed_on = self._args.model_dump(include=_PASSED_ON) | {"model": self._pretrained.id}
        sources = [str(own.path) for own in after]
        return TrainArguments(**passed_on, **settings, method=method, options=options, source=sources)

    def _recipe_for(self, args: TrainArguments, tasks: Sequence[TaskSplits]) -> Recipe:
        first, *further = (own.task for own in tasks)
        rows = len(joined(tasks))
        return defaults.make_recipe(args, first, rows, self._pretrained, self._device, further=further)

    def _key(
        self,
        args: TrainArguments,
        recipe: Recipe,
        tasks: Sequence[TaskSplits],
        after: Sequence[StagePlan | RunFolder],
    ) -> str:
        """Of the recipe and not the request, so that a default spelt out is the same stage."""
        plugged_in = recipe.pieces["part"].keys() - registry.BUILT_IN.keys()
        plugins = args.plugin if plugged_in else []
        content = [
            _FORMAT,
            recipe.model_dump(mode="json", exclude={"precision", "micro_batch_size", "recompute", "plugins"}),
            args.precision,
            *self._pretrained.cache_key,
            [
                [repr(replace(own.task, columns={})), *(each.fingerprint for each in own.splits)]
                for own in tasks
            ],
            [own.folder.path.name if isinstance(own, StagePlan) else digest(own.weights) for own in after],
            [digest(Path(plugin)) for plugin in plugins],
        ]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _wording(row: Example) -> str:
    """Copies of a benchmark often differ in their spaces and capitals."""
    return "".join("".join(row.fields.values()).casefold().split())


def _secrecy(recipe: Recipe) -> str | None:
    if recipe.privacy:
        return "--epsilon does not cover what a stage learns"
    return "only the clients may read those" if "federation" in recipe.pieces.get("course", {}) else None


def _named_apart(sources: Iterable[Source], targets: Sequence[Source]) -> list[Source]:
    """Two files are often both called train."""
    addresses = {slug(own.name): own.address for own in targets}
    taken: set[str] = set()
    named = []
    for source in sources:
        name, number = source.name, 1
        while slug(name) in taken or (
            not source.run and addresses.get(slug(name), source.address) != source.address
        ):
            number += 1
            name = f"{source.name} ({number})"
        taken.add(slug(name))
        named.append(replace(source, name=name))
    return named


def _with_selection(rows: TaskSplits, recipe: Recipe, tasks: int) -> TaskSplits:
    if recipe.select_on == "none":
        return replace(rows, scored=[])
    wanted = recipe.steps * recipe.batch_size // tasks // _TRAINED_PER_SELECTING_ROW
    most = min(max(wanted, _FEWEST_SELECTING), _MOST_SELECTING)
    sample = [sampling.limit(split, most, 0, whole_groups=True) for split in rows.scored]
    return replace(rows, selection=sample, scored=sample)


def _unfinished(stage: StagePlan | RunFolder) -> Iterator[StagePlan]:
    """Each after those that it needs. What only a finished stage needed is not needed again."""
    if isinstance(stage, StagePlan) and not stage_cache.is_finished(stage.folder):
        for earlier in stage.after:
            yield from _unfinished(earlier)
        yield stage


def _folder(stage: StagePlan | RunFolder) -> RunFolder:
    return stage.folder if isinstance(stage, StagePlan) else stage
