"""Sorting runs into arms, which differ only in seed and task, and naming them by what differs."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import chain, count
from pathlib import PurePath

from gluetune.analysis.comparison.entries import Entry
from gluetune.analysis.formats import settings
from gluetune.analysis.grouping import grouped
from gluetune.messages import Notice

Settings = dict[str, str]

#: These may name a file or a run for each task or seed. `_found` and `_source` keep apart what they must.
_NOT_AN_ARM = ("seed", "validation", "init_from")
_OF_A_HUB_MODEL = ("config.json", ".safetensors", ".bin")
_OF_THE_MACHINE = ("seed", "precision", "micro_batch_size", "recompute", "plugins")


def assign_arms(entries: Sequence[Entry]) -> dict[str, Settings]:
    """Give each entry its arm, and return the options that each arm's runs share."""
    for entry in entries:
        entry.arm = entry.record.arm or ""
    scored = [entry for entry in entries if not entry.arm and entry.record.command == "score"]
    _name_by_folder(scored, taken={entry.arm for entry in entries})
    unnamed = [entry for entry in entries if not entry.arm]
    recipes = _recipes(unnamed)
    arms = list(grouped(unnamed, lambda entry: frozenset(recipes[entry].items())).values())
    taken = {entry.arm for entry in entries}
    by_task = grouped(filter(_model, unnamed), lambda entry: entry.task).values()
    models_differ = any(len(set(map(_model, runs))) > 1 for runs in by_task)
    for label, alike in grouped(arms, lambda arm: _label(arm[0], with_model=models_differ)).items():
        differing = _differing(recipes[arm[0]] for arm in alike)
        for arm in alike:
            own = recipes[arm[0]]
            name = " ".join([label, *(f"{key}={own[key]}" for key in differing if key in own)])
            name = _free(name, taken)
            taken.add(name)
            for entry in arm:
                entry.arm = name
    return {
        name: _shared(list(map(_asked, arm)))
        for name, arm in grouped(entries, lambda entry: entry.arm).items()
    }


def check_arms(entries: Sequence[Entry]) -> Iterator[Notice]:
    """Set aside copies of a run, and say where an arm's runs are not just other seeds of one recipe."""
    usable = (entry for entry in entries if not entry.trouble)
    for (arm, task), runs in grouped(usable, lambda entry: (entry.arm, entry.task)).items():
        if differing := [*_differing(map(_asked, runs)), *_differing(_base_models(runs).values())]:
            message = f"The runs of {arm} on {task} count as seeds, but differ in {', '.join(differing)}."
            yield Notice("mixed_arm", message)
        for seed, same in grouped(runs, lambda entry: entry.seed).items():
            if seed is None:
                continue
            versions = grouped(same, lambda run: (run.rows, *(sheet.predicted for sheet in run.sheets)))
            for first, *copies in versions.values():
                for copy in copies:
                    copy.is_copy = True
                    copy.trouble = f"It has the seed and the predictions of {first.folder}."
            if len(versions) > 1:
                message = f"Runs of {arm} on {task} share the seed {seed}, so they may vary too little."
                yield Notice("same_seed", message)


def _name_by_folder(entries: Sequence[Entry], taken: Container[str]) -> None:
    """The folder's name, after as many of its parents' as keep it apart from the rest on its task."""
    for entry in entries:
        parts = entry.folder.resolve().parts
        others = [other.folder.resolve().parts for other in entries if other.task == entry.task]
        depth = next(
            depth for depth in count(1) if sum(own[-depth:] == parts[-depth:] for own in others) == 1
        )
        entry.arm = _free("/".join(parts[-depth:]), taken)


def _recipes(entries: Sequence[Entry]) -> dict[Entry, Settings]:
    """What was asked for, and whatever else turns out to vary among such runs of one task."""
    recipes = {entry: _asked(entry) for entry in entries}

    def alike() -> Iterable[list[Entry]]:
        usable = (entry for entry in entries if not entry.trouble)
        return grouped(usable, lambda entry: (entry.task, frozenset(recipes[entry].items()))).values()

    for runs in alike():
        differing = _differing(map(_found, runs))
        for run in runs:
            recipes[run] |= {key: value for key, value in _found(run).items() if key in differing}
    for runs in alike():
        if _differing((models := _base_models(runs)).values()):
            for run, model in models.items():
                recipes[run] |= model
    for runs in alike():
        if any(_differing(map(_source, same)) for same in grouped(runs, lambda run: run.seed).values()):
            for run in runs:
                recipes[run] |= _source(run)
    return recipes


def _asked(entry: Entry) -> Settings:
    """Defaults are left out, because many follow from the task or the machine."""
    record = entry.record
    asked = {key: value for key, value in record.request.items() if key not in _NOT_AN_ARM}
    if record.command == "evaluate":
        asked |= {"command": "evaluate", "model": record.recipe.get("model")}
    if record.command == "train" and not record.request.keys() & {"model", "method", "init_from"}:
        asked["method"] = "automatic"
    asked.setdefault("method", record.recipe.get("method"))
    options = asked.pop("options", {})
    history = {"after": record.protocol.warm_starts, "joint": "+".join(sorted(entry.joint)) or None}
    return dict(settings(asked | options | history))


def _found(entry: Entry) -> Settings:
    """What may change from task to task, but not from seed to seed."""
    record = entry.record
    found = {"rows": f"#{(entry.rows or 0) + 1}"}
    found |= {f"{method}.code": digest[:6] for method, digest in record.plugin_hashes.items()}
    if "train" in record.data:
        found["data"] = record.data["train"].fingerprint[:6]
    if record.command == "evaluate":  # Only the recipe says how its model was made.
        recipe = {key: value for key, value in record.recipe.items() if key not in _OF_THE_MACHINE}
        pieces = {name: own for slot in recipe.pop("pieces", {}).values() for name, own in slot.items()}
        found |= settings(recipe | pieces | {"available_rows": record.protocol.available_rows})
    elif _asked(entry).get("method") != "automatic":
        found |= settings({"model": record.recipe.get("model")})
    return found


def _base_models(runs: Sequence[Entry]) -> dict[Entry, Settings]:
    """Return a hash of each run's base model, whose files may have changed under the same name.

    A run of format 1 did not record them. Of a hub model, only the files that are always fetched count.
    """
    found = {}
    for run in runs:
        if (base := run.record.backbone) and base.files:
            if PurePath(base.id).is_absolute():
                files = base.files | {"weights": base.revision or ""}
            else:
                files = {
                    name: digest for name, digest in base.files.items() if name.endswith(_OF_A_HUB_MODEL)
                }
            found[run] = {"model_files": sha256(repr(sorted(files.items())).encode()).hexdigest()[:6]}
    return found


def _source(entry: Entry) -> Settings:
    """Each seed may have a source of its own. Two sources for one seed are two arms."""
    if entry.record.command == "evaluate":
        return {"run": str(entry.folder)}
    return dict(settings({"init_from": entry.record.request.get("init_from")}))


def _label(entry: Entry, *, with_model: bool) -> str:
    method, model = _asked(entry).get("method", entry.record.command), _model(entry)
    return f"{method} on {PurePath(model).name}" if model and with_model else method


def _model(entry: Entry) -> str | None:
    return None if _asked(entry).get("method") == "automatic" else entry.record.recipe.get("model")


def _differing(recipes: Iterable[Mapping[str, str]]) -> list[str]:
    every = list(recipes)
    keys = dict.fromkeys(key for recipe in every for key in recipe)
    return [key for key in keys if len({recipe.get(key) for recipe in every}) > 1]


def _shared(recipes: Sequence[Settings]) -> Settings:
    differing = _differing(recipes)
    return {key: value for key, value in recipes[0].items() if key not in differing}


def _free(name: str, taken: Container[str]) -> str:
    numbered = (f"{name} ({number})" for number in count(2))
    return next(each for each in chain([name], numbered) if each not in taken)
