"""Rerun published rows by their own commands, and record the scores that `gluetune published` shows.

    python benchmarks/reproduce.py [ID...] [--own] [--seeds N] [--list]
    python benchmarks/reproduce.py ID... --try "--set vectors.source=glove.txt"

With no ID, it takes the rows of reproduce.toml that have no score yet, cheapest first. An ID may have a `*`.
Several copies can run side by side, on one thread each, and each skips a row that another is working on. The
same command goes on with a run that was cut off. Times are CPU minutes.
"""

import argparse
import contextlib
import hashlib
import os
import shlex
import sys
import time
import tomllib
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

from filelock import FileLock, Timeout

import gluetune
from gluetune import cli
from gluetune.analysis.published import rows as published
from gluetune.analysis.published.rows import REPRODUCTIONS, Reproduction, ResultRow
from gluetune.files import raising_on_sigterm, replacing

PLAN = Path(__file__).with_suffix(".toml")
RECORD = Path(published.__file__).with_name("reproduced.json")
#: A larger gap under a row's own conditions must have a `cause` in the plan.
LARGEST_UNEXPLAINED_GAP = 2.5
#: A change that gives one of these replaces whichever of them the command has.
LENGTHS = {"--epochs", "--steps", "--rounds"}
FIRST_SIGNAL_STATUS = 128


@dataclass(frozen=True)
class Rerun:
    """A published row, and how reproduce.toml says to rerun it."""

    row: ResultRow
    #: The estimated cost of one seed, as planned and without `changes`.
    minutes: float | None = None
    own_minutes: float | None = None
    #: Flags for each `train` step that make it affordable, and the sentence that tells a reader of them.
    changes: str = ""
    departure: str | None = None
    cause: str | None = None

    def unchanged(self) -> "Rerun":
        return Rerun(self.row, self.own_minutes) if self.changes else self

    def steps(self) -> list[list[str]]:
        """Return the words of each step. An archive for a benchmark's server is left out."""
        steps = [shlex.split(step) for step in self.row.command.split(" && ")]
        return [
            changed(step, shlex.split(self.changes)) if step[1] == "train" else step
            for step in steps
            if step[1] != "submission"
        ]

    @property
    def command(self) -> str:
        return " && ".join(map(shlex.join, self.steps()))


def changed(step: list[str], changes: list[str]) -> list[str]:
    """Return a step with each flag of `changes` in place of the step's own. Every such flag has a value."""

    def setting(flag: str, value: str) -> str:
        return value.partition("=")[0] if flag == "--set" else "length" if flag in LENGTHS else flag

    words = list(step)
    for flag, value in zip(changes[::2], changes[1::2], strict=True):
        places = [at for at in range(len(words) - 1) if setting(*words[at : at + 2]) == setting(flag, value)]
        at = places[0] if places else len(words)
        words[at : at + 2] = flag, value
    return words


def read_plan(file: Path) -> dict[str, Rerun]:
    """Return every row that has a command by its id, with what the plan says of it."""
    reruns = {row.id: Rerun(row) for row in published.published_rows() if row.command}
    for id, entry in tomllib.loads(file.read_text("utf-8")).items():
        reruns[id] = replace(reruns[id], **entry)
    return reruns


def run_seed(rerun: Rerun, seed: int, folder: Path) -> Path | None:
    """Start or go on with one seed in `folder`. Return the last step's run, or None if a step failed."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(folder):
        for step in rerun.steps():
            trains = step[1] in ("train", "pretrain")
            words = [*step[1:], "--resume" if trains else "--overwrite"]
            words += [] if "--out" in words else ["--out", "runs/last"]
            if trains:  # The members of an ensemble have seeds of their own, which must stay apart.
                own = int(words[words.index("--seed") + 1]) if "--seed" in words else None
                words = changed(words, ["--seed", str(seed if own is None else own + 100 * seed)])
            started = time.process_time()
            with contextlib.redirect_stdout(sys.stderr):
                status = cli.run(words)
            with Path("seconds").open("a") as spent:
                print(time.process_time() - started, file=spent)
            if status >= FIRST_SIGNAL_STATUS:
                sys.exit(status)
            if status:
                return None
    return folder / words[words.index("--out") + 1]


def measure(rerun: Rerun, seeds: int, work: Path) -> Reproduction | None:
    """Run each seed, and return the result, or None if a step failed."""
    # A changed command gets a new folder, so it cannot resume a run of the old one.
    folder = work / rerun.row.id / hashlib.sha256(rerun.command.encode()).hexdigest()[:8]
    runs = []
    for seed in range(seeds):
        if not (run := run_seed(rerun, seed, folder / f"seed-{seed}")):
            return None
        runs.append(run)
    row = rerun.row
    ours = next(each for each in gluetune.published(row.task, with_=runs[0]).rows if each.kind == "run")
    scored = ours
    if seeds > 1:  # This interval allows for the seeds as well as the rows.
        (scored,) = gluetune.compare(*runs).arms
    departures = [rerun.departure] if rerun.changes else []
    if ours.scale != row.scale:
        departures.append(f"The rerun's split is {ours.split}, and the paper's is {row.split}.")
    return Reproduction(
        score=round(scored.score, 2),
        interval=scored.interval and tuple(round(end, 2) for end in scored.interval),
        seeds=list(range(seeds)),
        command=rerun.command,
        gap=round(scored.score - row.score, 2),
        departures=departures,
        minutes=round(sum(map(float, (folder / "seed-0/seconds").read_text().split())) / 60, 1),
    )


def read_record(file: Path) -> dict[str, Reproduction]:
    return REPRODUCTIONS.validate_json(file.read_bytes()) if file.exists() else {}


def record(results: dict[str, Reproduction], plan: dict[str, Rerun], options: argparse.Namespace) -> None:
    """Add `results` to the record, and give each row of `plan` the cause that it has for its command."""
    with FileLock(options.work / "record.lock"):
        results = read_record(options.record) | results
        for id in results.keys() & plan.keys():
            results[id].cause = plan[id].cause if results[id].command == plan[id].command else None
        with replacing(options.record) as draft:
            draft.write_bytes(REPRODUCTIONS.dump_json(dict(sorted(results.items())), indent=2) + b"\n")


def lacks_cause(result: Reproduction) -> bool:
    return abs(result.gap) > LARGEST_UNEXPLAINED_GAP and not (result.departures or result.cause)


def line(rerun: Rerun, result: Reproduction | None) -> str:
    """Return a row of the table that the script prints."""
    cells = [f"`{rerun.row.id}`", f"{rerun.row.score:g}"]
    if result is None:
        cells += ["", "", f"about {rerun.minutes:g}" if rerun.minutes else "", rerun.departure or ""]
    else:
        interval = " ({:.1f} to {:.1f})".format(*result.interval) if result.interval else ""
        remarks = "The gap needs a cause." if lacks_cause(result) else " ".join(result.departures)
        cells += [f"{result.score:.1f}{interval}", f"{result.gap:+z.1f}", f"{result.minutes:g}", remarks]
    return f"| {' | '.join(cells)} |"


def chosen(plan: dict[str, Rerun], options: argparse.Namespace) -> list[Rerun]:
    """Return the reruns that the command line asks for, cheapest first."""
    for pattern in options.ids:
        if not any(fnmatch(id, pattern) for id in plan):
            sys.exit(f"No row with a command has the id {pattern}. `gluetune published --full` shows them.")
    reruns = [
        rerun.unchanged() if options.own else rerun
        for id, rerun in plan.items()
        if (any(fnmatch(id, pattern) for pattern in options.ids) if options.ids else rerun.minutes)
    ]
    if flags := options.trial:
        reruns = [replace(each, changes=f"{each.changes} {flags}", departure=f"`{flags}`") for each in reruns]
    reruns = [each for each in reruns if not options.under or (each.minutes or options.under) < options.under]
    return sorted(reruns, key=lambda rerun: rerun.minutes or float("inf"))


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ids", nargs="*", metavar="ID")
    parser.add_argument("--own", action="store_true", help="leave out the plan's changes, at any cost")
    parser.add_argument("--under", type=float, metavar="MINUTES", help="only rows that are estimated cheaper")
    parser.add_argument("--seeds", type=int, default=1, choices=range(1, 100), metavar="N")
    parser.add_argument("--try", dest="trial", metavar="FLAGS", help="add these, and record nothing")
    parser.add_argument("--list", action="store_true", help="run nothing, and show the scores and the costs")
    parser.add_argument("--work", type=Path, default=Path("runs/reproduce"), help="where the runs are kept")
    parser.add_argument("--plan", type=Path, default=PLAN)
    parser.add_argument("--record", type=Path, default=RECORD)
    options = parser.parse_args(arguments)
    options.work = options.work.resolve()
    return options


def recorded(rerun: Rerun, options: argparse.Namespace) -> Reproduction | None:
    """Return the record's result for this rerun, or one by the row's unchanged command, which is better."""
    result = read_record(options.record).get(rerun.row.id)
    if result is None or options.trial:
        return None
    if result.command == rerun.command:
        return result if len(result.seeds) >= options.seeds else None
    return result if result.command == rerun.unchanged().command else None


def show(reruns: list[Rerun], options: argparse.Namespace) -> None:
    """Print what is recorded, and what the rest would cost."""
    results = [recorded(rerun, options) for rerun in reruns]
    print(*map(line, reruns, results), sep="\n")
    left = [rerun.minutes or 0 for rerun, result in zip(reruns, results, strict=True) if not result]
    print(f"\n{len(left)} rows are left, of about {sum(left) * options.seeds:.0f} minutes.")


def work_on(rerun: Rerun, plan: dict[str, Rerun], options: argparse.Namespace) -> bool:
    """Rerun a row and print its score, unless another copy has the row. Return False if it failed."""
    with contextlib.suppress(Timeout), FileLock(options.work / f"{rerun.row.id}.lock", blocking=False):
        result = recorded(rerun, options) or measure(rerun, options.seeds, options.work)
        if result and not options.trial:
            # The plan may be hours old by now, so the other rows keep the causes that they have.
            record({rerun.row.id: result}, {rerun.row.id: plan[rerun.row.id]}, options)
            result = recorded(rerun, options)
        print(line(rerun, result), flush=True)
        return result is not None
    return True


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    if data := os.environ.get("GLUETUNE_DATA"):  # Each run has its own working directory.
        os.environ["GLUETUNE_DATA"] = str(Path(data).expanduser().resolve())
    plan = read_plan(options.plan)
    reruns = chosen(plan, options)
    options.work.mkdir(parents=True, exist_ok=True)
    record({}, plan, options)
    print("| Row | Paper | Rerun (95% interval) | Gap | Minutes | Remarks |\n|---|--:|--:|--:|--:|---|")
    if options.list:
        show(reruns, options)
        return 0
    failed = [rerun.row.id for rerun in reruns if not work_on(rerun, plan, options)]
    if failed:
        print(f"\nThese failed: {' '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    with raising_on_sigterm():
        sys.exit(main())
