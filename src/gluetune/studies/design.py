"""Read a study's TOML file into its design, without downloading anything or loading a model."""

import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gluetune.data.sources import EXAMPLES, HUB_PREFIX
from gluetune.errors import UsageError, unknown
from gluetune.runs.folder import RunFolder, slug
from gluetune.studies.cells import Cell, TaskGroup, expand_grid, merge_settings
from gluetune.studies.config_errors import ConfigErrors, dotted_key
from gluetune.studies.parsing import find_path, parse_table
from gluetune.studies.settings import Choices, Settings
from gluetune.tasks import catalog

FORMAT = 1
_TOP_KEYS = ("format", "tasks", "seeds", "baseline", "train", "arms")
_MAX_FOLDER_NAME = 60


@dataclass(frozen=True)
class Design:
    """The experiment that a study's file describes: a cell for each arm on each task."""

    file: Path
    #: A cell comes after the one that it starts from.
    cells: list[Cell]
    baseline: str | None


def folder_name(name: str) -> str:
    """Return a short, safe folder name for an arm or a task."""
    return slug(name)[:_MAX_FOLDER_NAME] or "unnamed"


def read_design(file: Path) -> Design:
    """Read and check a study's file. If it has errors, one `UsageError` lists all of them."""
    try:
        content = tomllib.loads(file.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError("bad_study", f"{file} cannot be read as UTF-8 TOML: {error}.") from None
    if type(number := content.get("format")) is int and number > FORMAT:
        raise UsageError(
            "newer_format",
            f"{file} has format {number}, and this gluetune reads up to {FORMAT}. Upgrade gluetune.",
        )
    return _Reader(file, content).design()


class _Reader:
    """Turns a parsed study file into a `Design`, and carries on past errors so as to report all of them."""

    def __init__(self, file: Path, content: dict[str, Any]) -> None:
        self.file, self.content, self.errors = file, content, ConfigErrors(file)
        self.task_groups = self._task_groups(content.get("tasks"))
        self.seeds = self._seeds(content.get("seeds", [0]))
        self.shared = parse_table(self._table(content.get("train", {}), "train"), "train", self.errors)

    def design(self) -> Design:
        content, errors = self.content, self.errors
        for key in content:
            if key not in _TOP_KEYS:
                errors.add(dotted_key(key), unknown("key", key, _TOP_KEYS).message)
        if content.get("format") != FORMAT:
            errors.add("format", f"Begin the file with format = {FORMAT}.")
        if "seed" in self.shared and "seeds" in content:
            errors.add("train.seed", "It would replace `seeds` in every arm. Keep one of the two.")
        if not content.get("arms"):
            errors.add("arms", 'A study needs an arm, such as [arms.lora] with method = "lora".')
        arms = self._table(content.get("arms", {}), "arms")
        self._check_folder_names("arms", arms)
        if (baseline := content.get("baseline")) not in (None, *arms):
            errors.add("baseline", unknown("arm", str(baseline), arms).message)
        cells = [cell for arm, table in arms.items() for cell in self._cells_of_arm(arm, table)]
        errors.raise_any()
        return Design(self.file, cells, baseline)

    def _table(self, value: Any, place: str) -> dict[str, Any]:
        if isinstance(value, dict):
            return dict(value)
        self.errors.add(place, f"It is {value!r}, and should be a table: [{place}].")
        return {}

    def _seeds(self, seeds: Any) -> tuple[int, ...]:
        are_whole = isinstance(seeds, list) and all(type(seed) is int and seed >= 0 for seed in seeds)
        if are_whole and 0 < len(seeds) == len(set(seeds)):
            return tuple(seeds)
        self.errors.add("seeds", f"It is {seeds!r}. List different whole numbers, as in [1, 2, 3].")
        return (0,)

    def _task_groups(self, items: Any) -> list[TaskGroup]:
        """Read the file's `tasks`, expanding a suite such as `glue` into its benchmarks."""
        if not isinstance(items, list) or not items:
            self.errors.add("tasks", 'List the tasks, as in tasks = ["glue/rte", "reviews.csv"].')
            return []
        groups = []
        for item in items:
            suite = catalog.SUITES.get(item.casefold()) if isinstance(item, str) else None
            for names in [benchmark.name for benchmark in suite.benchmarks] if suite else [item]:
                with self.errors.at("tasks"):
                    groups.append(self._task_group(names if isinstance(names, list) and names else [names]))
        self._check_folder_names("tasks", (_task_name(task) for group in groups for task in group.tasks))
        return groups

    def _task_group(self, items: list[Any]) -> TaskGroup:
        tasks = tuple(map(self._task, items))
        return TaskGroup("+".join(map(_task_name, tasks)), tasks)

    def _task(self, item: Any) -> str | Path:
        """Return the full name of a benchmark, example or hub data set, or else the path of a table."""
        if not isinstance(item, str):
            raise UsageError("bad_study", f"{item!r} is not a task. Give a name or a path, in quotes.")
        if benchmark := catalog.find(item):
            return benchmark.name
        if item in EXAMPLES or item.startswith(HUB_PREFIX):
            return item
        if path := find_path(self.file.parent, item):
            return path
        nearest = unknown("task", item, [*catalog.BENCHMARKS, *catalog.SUITES, *EXAMPLES])
        raise UsageError("bad_study", f"{nearest} There is no {self.file.parent / item} either.")

    def _check_folder_names(self, place: str, names: Iterable[str]) -> None:
        """Record an error for any two names that would share a folder on a case-insensitive disk."""
        seen: dict[str, str] = {}
        for name in names:
            if (folder := folder_name(name).casefold()) in seen:
                self.errors.add(place, f"{seen[folder]!r} and {name!r} are too alike. Drop or rename one.")
            seen[folder] = name

    def _cells_of_arm(self, arm: str, table: Any) -> list[Cell]:
        """Return an arm's cell on each of the study's tasks, and on each task that those start from."""
        place = dotted_key("arms", arm)
        table = self._table(table, place)
        task_tables = self._table(table.pop("tasks", {}), f"{place}.tasks")
        arm_settings = parse_table(table, place, self.errors)
        overrides: dict[str, tuple[str, Settings]] = {}
        for spelling, values in task_tables.items():
            task_place = dotted_key("arms", arm, "tasks", spelling)
            settings = parse_table(self._table(values, task_place), task_place, self.errors)
            if (name := self._canonical_name(spelling)) in overrides:
                self.errors.add(task_place, f"{name} already has a table in this arm. Keep one.")
            overrides[name] = task_place, settings
        if "method" in table and "method" not in arm_settings:
            return []  # The method is misspelt, so errors about the arm's other keys would mislead.
        cells: dict[str, Cell | None] = {}

        def cell_of(group: TaskGroup, dependents: tuple[str, ...] = ()) -> Cell | None:
            if group.name in dependents:
                raise UsageError("bad_study", f"init_from goes in a circle: {', '.join(dependents)}.")
            if group.name not in cells:
                task_place, override = overrides.get(group.name, (place, {}))
                source_of, cell = partial(cell_of, dependents=(*dependents, group.name)), None
                with self.errors.at(task_place):
                    cell = self._cell(arm, group, [arm_settings, override], source_of)
                cells[group.name] = cell
            return cells[group.name]

        for group in self.task_groups:
            cell_of(group)
        for name, (task_place, _) in overrides.items():
            if cells and name not in cells:
                self.errors.add(task_place, unknown("task", name, cells).message)
        return [cell for cell in cells.values() if cell]

    def _canonical_name(self, spelling: str) -> str:
        """Return the full task name for a key under `arms.NAME.tasks`, such as `glue/rte` for `RTE`."""
        for items in ([spelling], spelling.split("+")):
            with suppress(UsageError):
                return self._task_group(items).name
        return spelling

    def _cell(
        self, arm: str, group: TaskGroup, tables: list[Settings], cell_of: Callable[[TaskGroup], Cell | None]
    ) -> Cell:
        """Build one cell from `[train]` and the arm's `tables`. `cell_of` builds its warm start's cell."""
        settings, source = merge_settings([self.shared, *tables]), None
        seeds = (settings.pop("seed"),) if "seed" in settings else self.seeds
        if init_from := settings.pop("init_from", None):
            if (path := find_path(self.file.parent, init_from)) and RunFolder(path).exists():
                RunFolder(path).read_trained()
                settings["init_from"] = path
            elif (source_group := self._task_group([init_from])).name != group.name:
                source = cell_of(source_group)
        candidates = expand_grid(settings, self.shared.keys() - merge_settings(tables).keys(), group)
        reported = group in self.task_groups
        if reported and settings.get("validation") == 0:
            raise UsageError("bad_study", "validation = 0 leaves no rows to compare the arms on.")
        searched = tuple(key for key, value in settings.items() if isinstance(value, Choices))
        return Cell(arm, group, seeds, candidates, searched if len(candidates) > 1 else (), source, reported)


def _task_name(task: str | Path) -> str:
    if isinstance(task, Path):
        return task.name if task.is_dir() else task.stem
    return task.removeprefix(HUB_PREFIX)
