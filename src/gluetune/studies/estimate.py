"""How long the missing runs will take, from finished ones or else from a few real steps."""

import json
import tempfile
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

from gluetune.analysis.formats import duration
from gluetune.messages import log
from gluetune.runs.folder import RunFolder
from gluetune.studies.cells import Cell, has_stages, is_private, takes_steps
from gluetune.studies.mistakes import Mistakes
from gluetune.studies.orders import Order, Outcome, Pool
from gluetune.studies.plan import Job, Plan
from gluetune.studies.rows import Rows
from gluetune.studies.settings import Settings, request_of

_PILOT_ROWS = 512
_AUTOMATIC_SECONDS = 600.0
#: A step makes a pass forwards and one backwards, which costs twice as much.
_PREDICTED_PER_ROW_TRAINED = 3


def estimate(plan: Plan, pool: Pool) -> float | None:
    """Seconds, at the least if some cell could not be timed. The mistakes that a model reveals are raised."""
    jobs = plan.jobs()
    missing = [job for job in jobs if not plan.is_done(job)]
    if not missing:
        return 0.0
    cells = dict.fromkeys(job.cell for job in missing)
    seconds = {cell: known for cell in cells if (known := _known(plan, cell, jobs)) is not None}
    untimed = [cell for cell in cells if cell not in seconds and _can_be_tried(cell.candidates[0])]
    seconds |= _pilots(plan, pool, untimed)
    timed = [seconds[job.cell] for job in missing if job.cell in seconds]
    total = max(sum(timed) / pool.size, *timed) if timed else None

    trials = sum(job.trial for job in missing)
    message = f"{len(missing)} of {len(jobs)} runs to do"
    if trials:
        message += f" ({trials} are trials)"
    message += f", {min(pool.size, len(missing))} at a time"
    if total is not None:
        message += f": about {duration(total)}"
        if untimed_runs := len(missing) - len(timed):
            message += f", and {untimed_runs} runs that could not be timed"
    log.info("%s.", message)
    return total


def _can_be_tried(settings: Settings) -> bool:
    """A private run spends privacy from its first step, and a staged one takes that only after its stages."""
    return not is_private(settings) and not has_stages(settings)


def _known(plan: Plan, cell: Cell, jobs: list[Job]) -> float | None:
    records = [plan.folder.record(job.key) for job in jobs if job.cell is cell]
    if costs := [record.cost.seconds for record in records if record and record.cost]:
        return mean(costs)
    request, _ = request_of(cell.candidates[0])
    return (request.time_limit or _AUTOMATIC_SECONDS) if request.automatic else None


def _pilots(plan: Plan, pool: Pool, cells: list[Cell]) -> dict[Cell, float]:
    if cells:
        log.info("Timing a few steps of each arm on each task.")
    mistakes, seconds = Mistakes(plan.design.file), {}
    with tempfile.TemporaryDirectory(prefix="gluetune-", ignore_cleanup_errors=True) as scratch:
        by_folder = {Path(scratch, str(number)): cell for number, cell in enumerate(cells)}
        for out, cell in by_folder.items():
            pool.submit(_pilot(cell, plan.rows[cell], out))
        for _ in cells:
            order, outcome = pool.wait()
            cell = by_folder[order.out]
            if outcome.error and outcome.mistake:
                mistakes.add(str(cell), outcome.error.message)
            elif not outcome.error and (found := _extrapolate(cell, plan.rows[cell], order, outcome)):
                seconds[cell] = found
    mistakes.raise_any()
    return seconds


def _pilot(cell: Cell, rows: list[Rows], out: Path) -> Order:
    """The run itself, to be cut short. One that takes no steps is given few rows instead."""
    settings = cell.candidates[0]
    order = Order(cell.entry.tasks, settings, out, pilot=True)
    if takes_steps(settings):
        return order
    few = settings | {"limit": min(_PILOT_ROWS, settings.get("limit", _PILOT_ROWS))}
    share = min(own.held_share for own in rows) if min(own.scored for own in rows) > 2 * _PILOT_ROWS else None
    return replace(order, settings=few, held_share=share)


def _extrapolate(cell: Cell, rows: list[Rows], order: Order, outcome: Outcome) -> float | None:
    run, settings = RunFolder(order.out), cell.candidates[0]
    if not run.exists():
        return None
    record, scored = run.read(), sum(own.scored for own in rows)
    if record.cost and record.result:
        if takes_steps(settings):
            return record.cost.seconds
        more = max(0, scored - record.result.n)
        if not record.cost.rows_per_second:
            return record.cost.seconds * (1 + more / record.result.n)
        if record.protocol.trained_rows >= _PILOT_ROWS:
            more += sum(min(own.training, settings.get("limit", own.training)) for own in rows) - _PILOT_ROWS
        return record.cost.seconds + more / record.cost.rows_per_second
    whole_lines = run.log.read_text().split("\n")[:-1] if run.log.exists() else []
    if len(entries := [json.loads(line) for line in whole_lines]) < 2:
        return None
    # The first step is left out, since it also warms up.
    step = median((b["seconds"] - a["seconds"]) / (b["step"] - a["step"]) for a, b in pairwise(entries))
    predicting = scored / record.recipe["batch_size"] / _PREDICTED_PER_ROW_TRAINED
    return outcome.seconds + step * (record.recipe["steps"] - entries[-1]["step"] + predicting)
