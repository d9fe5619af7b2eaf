"""Reading a study's file, with no download and no model."""

import tomllib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gluetune.data.sources import EXAMPLES, HUB_PREFIX
from gluetune.errors import UsageError, unknown
from gluetune.runs.folder import RunFolder, slug
from gluetune.studies.cells import Cell, Entry, candidates, merged
from gluetune.studies.mistakes import Mistakes, dotted
from gluetune.studies.reading import beside, read_settings
from gluetune.studies.settings import Choices, Settings
from gluetune.tasks import catalog

FORMAT = 1
_TOP_KEYS = ("format", "tasks", "seeds", "baseline", "train", "arms")
_LONGEST_FOLDER_NAME = 60


@dataclass(frozen=True)
class Design:
    file: Path
    #: A cell comes after the one that it starts from.
    cells: list[Cell]
    baseline: str | None


def folder_name(name: str) -> str:
    return slug(name)[:_LONGEST_FOLDER_NAME] or "unnamed"


def read_design(file: Path) -> Design:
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
    def __init__(self, file: Path, content: dict[str, Any]) -> None:
        self.file, self.content, self.mistakes = file, content, Mistakes(file)
        self.entries = self._entries(content.get("tasks"))
        self.seeds = self._seeds(content.get("seeds", [0]))
        self.shared = read_settings(self._table(content.get("train", {}), "train"), "train", self.mistakes)

    def design(self) -> Design:
        content, mistakes = self.content, self.mistakes
        for key in (key for key in content if key not in _TOP_KEYS):
            mistakes.add(dotted(key), unknown("key", key, _TOP_KEYS).message)
        if content.get("format") != FORMAT:
            mistakes.add("format", f"Begin the file with format = {FORMAT}.")
        if "seed" in self.shared and "seeds" in content:
            mistakes.add("train.seed", "It would replace `seeds` in every arm. Keep one of the two.")
        if not content.get("arms"):
            mistakes.add("arms", 'A study needs an arm, such as [arms.lora] with method = "lora".')
        arms = self._table(content.get("arms", {}), "arms")
        self._refuse_lookalikes("arms", arms)
        if (baseline := content.get("baseline")) not in (None, *arms):
            mistakes.add("baseline", unknown("arm", str(baseline), arms).message)
        cells = [cell for arm, table in arms.items() for cell in self._arm(arm, table)]
        mistakes.raise_any()
        return Design(self.file, cells, baseline)

    def _table(self, value: Any, place: str) -> dict[str, Any]:
        if isinstance(value, dict):
            return dict(value)
        self.mistakes.add(place, f"It is {value!r}, and should be a table: [{place}].")
        return {}

    def _seeds(self, seeds: Any) -> tuple[int, ...]:
        whole = isinstance(seeds, list) and all(type(seed) is int and seed >= 0 for seed in seeds)
        if whole and 0 < len(seeds) == len(set(seeds)):
            return tuple(seeds)
        self.mistakes.add("seeds", f"It is {seeds!r}. List different whole numbers, as in [1, 2, 3].")
        return (0,)

    def _entries(self, items: Any) -> list[Entry]:
        if not isinstance(items, list) or not items:
            self.mistakes.add("tasks", 'List the tasks, as in tasks = ["glue/rte", "reviews.csv"].')
            return []
        entries = []
        for item in items:
            suite = catalog.SUITES.get(item.casefold()) if isinstance(item, str) else None
            for own in [benchmark.name for benchmark in suite.benchmarks] if suite else [item]:
                with self.mistakes.at("tasks"):
                    entries.append(self._entry(own if isinstance(own, list) and own else [own]))
        self._refuse_lookalikes("tasks", (_name(task) for entry in entries for task in entry.tasks))
        return entries

    def _entry(self, items: list[Any]) -> Entry:
        tasks = tuple(map(self._task, items))
        return Entry("+".join(map(_name, tasks)), tasks)

    def _task(self, item: Any) -> str | Path:
        if not isinstance(item, str):
            raise UsageError("bad_study", f"{item!r} is not a task. Give a name or a path, in quotes.")
        if benchmark := catalog.find(item):
            return benchmark.name
        if item in EXAMPLES or item.startswith(HUB_PREFIX):
            return item
        if path := beside(self.file.parent, item):
            return path
        nearest = unknown("task", item, [*catalog.BENCHMARKS, *catalog.SUITES, *EXAMPLES])
        raise UsageError("bad_study", f"{nearest} There is no {self.file.parent / item} either.")

    def _refuse_lookalikes(self, place: str, names: Iterable[str]) -> None:
        seen: dict[str, str] = {}
        for name in names:
            if (folder := folder_name(name).casefold()) in seen:
                self.mistakes.add(place, f"{seen[folder]!r} and {name!r} are too alike. Drop or rename one.")
            seen[folder] = name

    def _arm(self, arm: str, table: Any) -> list[Cell]:
        place = dotted("arms", arm)
        table = self._table(table, place)
        by_task = self._table(table.pop("tasks", {}), f"{place}.tasks")
        common = read_settings(table, place, self.mistakes)
        # With its method misspelt, all that could be said of an arm's other keys would mislead.
        sound = "method" in common or "method" not in table
        own: dict[str, tuple[str, Settings]] = {}
        for spelled, values in by_task.items():
            own_place = dotted("arms", arm, "tasks", spelled)
            settings = read_settings(self._table(values, own_place), own_place, self.mistakes)
            if (name := self._known_as(spelled)) in own:
                self.mistakes.add(own_place, f"{name} already has a table in this arm. Keep one.")
            own[name] = own_place, settings
        cells: dict[str, Cell | None] = {}

        def cell_of(entry: Entry, waiting: tuple[str, ...] = ()) -> Cell | None:
            if entry.name in waiting:
                raise UsageError("bad_study", f"init_from goes in a circle: {', '.join(waiting)}.")
            if entry.name not in cells:
                own_place, last = own.get(entry.name, (place, {}))
                cell = None
                with self.mistakes.at(own_place):
                    cell = self._cell(
                        arm, entry, [common, last], lambda source: cell_of(source, (*waiting, entry.name))
                    )
                cells[entry.name] = cell
            return cells[entry.name]

        for entry in self.entries if sound else ():
            cell_of(entry)
        for name in (name for name in own if cells and name not in cells):
            self.mistakes.add(own[name][0], unknown("task", name, cells).message)
        return [cell for cell in cells.values() if cell]

    def _known_as(self, spelled: str) -> str:
        """The name of the entry that an arm's table of a task is for, however it was spelt."""
        for items in ([spelled], spelled.split("+")):
            try:
                return self._entry(items).name
            except UsageError:
                continue
        return spelled

    def _cell(
        self, arm: str, entry: Entry, tables: list[Settings], cell_of: Callable[[Entry], Cell | None]
    ) -> Cell:
        settings, source = merged([self.shared, *tables]), None
        seeds = (settings.pop("seed"),) if "seed" in settings else self.seeds
        if start := settings.pop("init_from", None):
            if (path := beside(self.file.parent, start)) and RunFolder(path).exists():
                RunFolder(path).read_trained()
                settings["init_from"] = path
            elif (earlier := self._entry([start])).name != entry.name:
                source = cell_of(earlier)
        tried = candidates(settings, self.shared.keys() - merged(tables).keys(), entry)
        reported = entry in self.entries
        if reported and settings.get("validation") == 0:
            raise UsageError("bad_study", "validation = 0 leaves no rows to compare the arms on.")
        searched = tuple(key for key, value in settings.items() if isinstance(value, Choices))
        return Cell(arm, entry, seeds, tried, searched if len(tried) > 1 else (), source, reported)


def _name(task: str | Path) -> str:
    if isinstance(task, Path):
        return task.name if task.is_dir() else task.stem
    return task.removeprefix(HUB_PREFIX)
