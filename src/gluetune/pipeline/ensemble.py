"""Making an ensemble of runs. It is scored from their saved predictions, so no model is loaded."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gluetune.analysis.averaging import EnsembleAverage
from gluetune.data.dataset import Split
from gluetune.errors import UsageError
from gluetune.files import replacing
from gluetune.messages import Notice
from gluetune.pipeline.leaks import seen_by
from gluetune.pipeline.privacy import composed
from gluetune.pipeline.results import Answered, finish, keep_predictions, record_scores
from gluetune.runs.folder import RunFolder
from gluetune.runs.predictions import read_predictions
from gluetune.runs.record import Cost, Privacy, Protocol, Provenance, Record, Rows, versions
from gluetune.runs.seen_rows import SeenRows
from gluetune.tasks.task import Example, Task


def write_ensemble(runs: Sequence[Path], folder: RunFolder, task: str | None, *, overwrite: bool) -> Record:
    """Copy `runs` into `folder` as one run, score their averaged predictions, and return its record."""
    folder.check_free(overwrite=overwrite)
    members = _members(runs, task)
    for member in members:
        folder.check_is_not(member.path)
    record = _combined_record([member.read() for member in members])
    answered = _averaged_predictions(members, record)
    record_scores(record, answered, metric=record.recipe["metric"])
    seen = SeenRows.union(seen_by(member.path) for member in members)
    has_private_member = any(member.read().privacy for member in members)
    record.provenance = seen.provenance
    record.privacy = _joint_privacy([member.read() for member in members], seen.provenance)
    if record.privacy:
        record.recipe["privacy"] = {"epsilon": record.privacy.model_epsilon, "delta": record.privacy.delta}
    with folder.claimed():
        folder.check_free(overwrite=overwrite)
        with folder.rewritten() as new:
            new.begin(record)
            for number, member in enumerate(members, 1):
                copies = map(member.plugin_copy, member.read().plugin_hashes)
                weights = (member.weights, member.blended_weights, member.int8_scales)
                files = (*weights, member.text_hashes, *copies, member.record_file)
                for file in filter(Path.exists, files):
                    with replacing(new.member(number).path / file.relative_to(member.path)) as draft:
                        shutil.copyfile(file, draft)
            seen.save(new)
            keep_predictions(new, answered, private=has_private_member)
            finish(new, record)
    return record


def _members(paths: Sequence[Path], task: str | None) -> list[RunFolder]:
    """Return the runs' folders. Refuse runs that did not learn the same task."""
    if len(paths) < 2 or len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("bad_ensemble", "An ensemble needs two or more runs, each named once.")
    members = [RunFolder(path).for_task(task) for path in paths]
    first, *others = (member.read_single("an ensemble's member").task for member in members)
    for member, other in zip(members[1:], others, strict=True):
        if difference := _difference(first, other):
            raise UsageError(
                "bad_ensemble",
                f"{members[0].path} learned {first.name}, and {member.path} {difference}. "
                "An ensemble's runs must share one task.",
            )
    return members


def _difference(first: Task, other: Task) -> str | None:
    """Say how the task `other` differs from `first`, or return None if it does not."""
    if other.name != first.name:
        return f"learned {other.name}"
    if (other.kind, set(other.classes)) != (first.kind, set(first.classes)):
        return "learned other labels"
    ours, theirs = (
        [(field, task.columns.get(field)) for field in (*task.fields, "label")] for task in (first, other)
    )
    return "read other columns of it" if ours != theirs else None


def _combined_record(members: Sequence[Record]) -> Record:
    """Return the ensemble's record, with its members' costs added up and no score yet."""
    first = members[0]

    def shared(key: str) -> str | None:
        return ", ".join(sorted({member.recipe[key] for member in members if member.recipe[key]})) or None

    costs = [member.cost for member in members if member.cost]
    recipe = {"method": f"ensemble of {len(members)} ({shared('method')})", "model": shared("model")}
    return Record(
        command="ensemble",
        status="running",
        task=first.task,
        source=first.source,
        data=dict(first.data),
        request=recipe | {"members": sorted(_unseeded(member.request) for member in members)},
        recipe=recipe
        | {"seed": min(member.recipe["seed"] for member in members), "metric": first.recipe["metric"]},
        protocol=_least_favourable([member.protocol for member in members]),
        warnings=_inherited_warnings(members),
        cost=Cost(
            seconds=sum(cost.seconds for cost in costs),
            train_seconds=sum(cost.train_seconds for cost in costs),
            peak_memory_mb=max(cost.peak_memory_mb for cost in costs),
            trained_values=sum(cost.trained_values for cost in costs),
            shared_device=any(cost.shared_device for cost in costs),
        ),
        versions=versions(),
    )


def _joint_privacy(members: Sequence[Record], provenance: Provenance) -> Privacy | None:
    """Return the privacy that an ensemble's members spent, if all are private, assuming shared rows."""
    spent = [member.privacy for member in members if member.privacy]
    if len(spent) < len(members):
        return None
    return composed(max(spent, key=lambda privacy: privacy.total_epsilon), provenance.private_runs)


def _unseeded(request: dict[str, object]) -> str:
    """Describe a member's arguments without the seed, so that ensembles of other seeds form one arm."""
    return ", ".join(f"{key} {value}" for key, value in sorted(request.items()) if key != "seed")


def _least_favourable(protocols: Sequence[Protocol]) -> Protocol:
    """Return the ensemble's protocol, in which whatever helped any member counts as helping it."""
    lists = {
        key: list(dict.fromkeys(item for protocol in protocols for item in getattr(protocol, key)))
        for key in ("warm_starts", "inference_models", "sources", "teachers", "joint_with")
    }
    order = ["none", "holdout", "half", "validation"]
    return Protocol(
        trained_rows=max(protocol.trained_rows for protocol in protocols),
        available_rows=max(protocol.available_rows for protocol in protocols),
        held_out_rows=min(protocol.held_out_rows for protocol in protocols),
        selected_on=max((protocol.selected_on for protocol in protocols), key=order.index),
        estimate=max((protocol.estimate for protocol in protocols), key=lambda how: how != "direct"),
        members=len(protocols),
        labelled_by=" and ".join(sorted({protocol.labelled_by or "" for protocol in protocols} - {""}))
        or None,
        clients=max(protocol.clients or 0 for protocol in protocols) or None,
        **lists,
    )


def _inherited_warnings(members: Sequence[Record]) -> list[Notice]:
    kept = {
        warning.code: warning
        for member in members
        for warning in member.warnings
        if warning.code in ("leak", "leak_unchecked", "selected_on_validation")
    }
    if len({member.privacy is None for member in members}) > 1:
        message = "Some members were trained without privacy, so the ensemble has no guarantee."
        kept["not_private"] = Notice("not_private", message)
    if any(member.handoff for member in members):
        message = "A member's confidence threshold does not hold for the ensemble, which answers every row."
        kept["no_threshold"] = Notice("no_threshold", message)
    return list(kept.values())


def _averaged_predictions(members: Sequence[RunFolder], record: Record) -> Answered:
    """Average the members' saved predictions, on the rows that all of them were scored on."""
    scored = list(map(_scored_rows, members))
    if any(rows != scored[0] for rows in scored) or not scored[0]:
        message = (
            "The members keep no predictions for the same rows, so the ensemble has no score. Use `evaluate`."
        )
        record.warnings.append(Notice("other_rows", message))
        return []
    average, answered = EnsembleAverage.of(members), []
    for name, rows in scored[0].items():
        saved = [zip(*read_predictions(member.predictions(name)), strict=True) for member in members]
        by_id = [{example.id: (example, answer) for example, answer in pairs} for pairs in saved]
        # Each member left out the rows that it had learned.
        shared = [
            [answers[id] for answers in by_id] for id in by_id[0] if all(id in other for other in by_id)
        ]
        leaked = rows.n - len(shared)
        record.leak += leaked
        if shared:
            merged = [_with_any_text([example for example, _ in row]) for row in shared]
            predictions = average([[row[member][1] for row in shared] for member in range(len(members))])
            answered.append((Split(name, merged, rows.full_size - leaked), predictions))
    return answered


def _scored_rows(member: RunFolder) -> dict[str, Rows]:
    """Return the splits that a member has predictions for. Another ensemble's copy of a run has none."""
    record = member.read()
    splits = record.result.splits.keys() if record.result else ()
    return {
        name: rows
        for name, rows in record.data.items()
        if name in splits and member.predictions(name).exists()
    }


def _with_any_text(copies: Sequence[Example]) -> Example:
    """Return a row with its text if any member kept it. A run keeps only the texts of its worst errors."""
    return replace(copies[0], fields=max((copy.fields for copy in copies), key=len))
