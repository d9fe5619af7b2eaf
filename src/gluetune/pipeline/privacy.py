"""The checks and the accounting of a private run (`--epsilon`). `runs.disclosure` says what it may record."""

import hashlib
import json
import math
import secrets
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from gluetune.data.dataset import Split
from gluetune.data.tables.options import TableOptions, flag
from gluetune.errors import UsageError
from gluetune.exporting.folder import MANIFEST
from gluetune.messages import Notice, first_few, log
from gluetune.methods import compose
from gluetune.pipeline.leaks import seen_by, unknown_tables, upstream_models
from gluetune.privacy import accountant
from gluetune.privacy.accounts import choose_delta
from gluetune.privacy.ledger import Ledger
from gluetune.recipes.arguments import TrainArguments
from gluetune.recipes.resolve import traits
from gluetune.recipes.spec import Spec
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Privacy, Provenance, Record
from gluetune.runs.seen_rows import SeenRows
from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.catalog import find as find_benchmark
from gluetune.tasks.task import Example, Task

# A private head needs about this many rows, times the budget's noise and the root of the number of classes.
# DP-SGD spreads its noise over far more weights.
_ROWS_PER_NOISE, _BACKBONE_FACTOR = 100, 10


def validate_arguments(args: TrainArguments, named: Sequence[Spec], task: Any, table: TableOptions) -> None:
    """Refuse any option that would look at the private rows outside DP-SGD."""
    if args.epsilon is None:
        if args.delta is not None:
            raise UsageError("bad_option", "--delta belongs to a privacy budget. Give --epsilon too.")
        if args.public_start:
            raise UsageError(
                "bad_option", "--public-start matters only to a private run. Give --epsilon too."
            )
        return
    _check_step(args, named)
    reasons = {
        "--shots": args.shots and "it picks rows by their private labels. Use --limit",
        "--time-limit": args.time_limit and "the noise is set for a known number of steps. Use --epochs",
        "--early-stopping": args.early_stopping
        and "private rows must not decide when to stop. Drop it, and select on public validation rows",
        "--select-on holdout": args.select_on == "holdout"
        and "private rows must not choose a checkpoint. Give public ones with --validation",
    }
    for option, reason in reasons.items():
        if reason:
            raise UsageError("not_private", f"{option} cannot go with --epsilon: {reason}.")
    check_classes_are_declared(task, table, "--epsilon")


def check_classes_are_declared(task: Any, table: TableOptions, option: str) -> None:
    """Refuse to take a table's classes from rows that `option` is meant to protect."""
    is_benchmark = isinstance(task, str) and find_benchmark(task)
    if not (is_benchmark or table.get("classes") or table.get("kind") == "number"):
        raise UsageError(
            "needs_classes",
            f"With {option} the label names cannot be read from the rows, since one row could reveal a name. "
            "Declare them with --classes A,B,C, or give --kind number.",
        )


def _check_step(args: TrainArguments, named: Sequence[Spec]) -> None:
    """Refuse a method that does not backpropagate, and options for the step that DP-SGD replaces."""
    if "one_release" in traits(compose.as_run(args)):
        if given := [flag(name) for name in ("epochs", "steps", "rounds") if getattr(args, name) is not None]:
            raise UsageError("bad_option", f"{args.method} fits its head at once, so leave out {given[0]}.")
    elif "gradients" not in compose.step_of(compose.completed(named)).has:
        raise UsageError(
            "bad_combination",
            f"--epsilon adds its noise to backpropagated gradients, so it cannot use {args.method}. "
            "Choose a method that has them, such as lora, or probe by itself.",
        )
    for name in (spec.name for spec in named if "any_gradient" in spec.has):
        private = compose.step_of(compose.completed(compose.requested(args))).name
        unused = [f"{private}.{key}" for key in args.options.get(private, ()) if key != "clip"]
        if unused := unused + [f"{name}.{key}" for key in args.options.get(name, ()) if key == "clip"]:
            raise UsageError(
                "unused_option",
                f"--set {unused[0]} has no effect. With --epsilon, {private}.clip clips each row's gradient, "
                f"and {name}'s other options govern the update.",
            )
    default_step = compose.step_of(compose.completed([])).name
    if default_step in (*args.options, *(spec.name for spec in named)):
        raise UsageError(
            "bad_option",
            f"With --epsilon the step is dp-sgd, which has {default_step}'s options. Write that instead.",
        )


def few_rows_warning(args: TrainArguments, task: Task, rows: int) -> list[Notice]:
    """Say at once if the noise will probably drown the rows, and return that warning for the run's record.

    It goes only by public figures: the budget, and the numbers of rows, classes and clients.
    """
    if not (args.epsilon and rows):
        return []
    noise = accountant.gaussian_noise(args.epsilon, choose_delta(args.delta, rows))
    # Each client adds noise of its own.
    for_head = _ROWS_PER_NOISE * noise * math.sqrt(max(2, len(task.classes)) * (args.simulate_clients or 1))
    fits_head = "one_release" in traits(compose.as_run(args))
    needed = for_head * (1 if fits_head else _BACKBONE_FACTOR)
    if rows >= needed:
        return []
    remedy = "Add rows or raise --epsilon"
    if not fits_head and not args.simulate_clients:
        remedy += f", or try --method probe, which needs about {_rounded(for_head):,}"
    message = (
        f"At ε = {args.epsilon:g}, {rows:,} rows are probably too few to learn much: as a rule of thumb, "
        f"this run needs {_rounded(needed):,}. {remedy}."
    )
    log.warning("%s This run has spent no privacy yet, and Ctrl-C stops it.", message)
    return [Notice("few_private_rows", message)]


def _rounded(rows: float) -> int:
    """Round up to two significant digits."""
    unit = 10 ** max(0, len(str(int(rows))) - 2)
    return int(math.ceil(rows / unit) * unit)


def check_label_range(task: Task, args: TrainArguments) -> None:
    """Refuse to predict a table's numbers without their range, when the rows themselves may not tell it."""
    if task.kind == "number" and task.columns and args.label_range is None:
        raise UsageError(
            "needs_label_range",
            "The model must know the scale of the numbers to predict, and may not read it from these "
            "training rows. Declare it with --label-range LOW,HIGH.",
        )


def check_validation(task: Task, training: Split, scored: Sequence[Split]) -> None:
    """Refuse validation rows that repeat private training rows, since validation rows count as public."""
    private_rows = SeenRows.of(task, training.examples)
    for split in scored:
        if shared := list(compress(split.examples, private_rows.has_learned(split.examples))):
            raise UsageError(
                "not_private",
                f"The validation split has copies or near-copies of training rows ({_ids(shared)}; "
                f"{len(shared):,} in all), and --epsilon does not protect validation rows. Remove them from "
                "one of the two, or give --validation 0.",
            )


def check_upstream(args: TrainArguments, task: Task, training: Split) -> None:
    """Refuse to learn from a model that saw, or may have seen, any of the private rows without noise.

    Where `training` is empty, the rows are at the sites of a federation, and cannot be compared.
    """
    for model in upstream_models(args):
        seen = seen_by(model) if len(training) else seen_by(model).without_hashes()
        if shared := list(compress(training.examples, seen.has_read(training.examples))):
            raise _exposed(model, f"{len(shared):,} of these rows ({_ids(shared)}) or near-copies of them")
        same_benchmark = task.name in BENCHMARKS and task.name in seen.provenance.unhashed_tasks
        if same_benchmark or training.fingerprint in _fingerprints(model):
            raise _exposed(model, "these same rows")
        tables = unknown_tables(seen) or (["a table"] if is_another_tools_classifier(model) else [])
        if tables and not args.public_start:
            raise UsageError(
                "not_private",
                f"{model} learned from {', '.join(tables)} without privacy, and those rows cannot be "
                "compared with the private ones. If they were public and include none of the private rows, "
                "declare that with --public-start.",
            )


def is_another_tools_classifier(model: str) -> bool:
    """Return whether a folder holds a model that was fine-tuned on labels, with no record of which."""
    folder = Path(model).expanduser()
    try:
        kinds = json.loads((folder / "config.json").read_bytes())["architectures"]
        return any("ForSequenceClassification" in kind for kind in kinds) and not (folder / MANIFEST).exists()
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _fingerprints(model: str) -> set[str]:
    """Return the fingerprints of the splits that a run read without noise, which is all that format 1 has."""
    if not (folder := RunFolder(Path(model))).is_run():
        return set()
    return {rows.fingerprint for task in folder.read().learned for rows in task.data.values() if rows.n}


def _exposed(model: str, rows: str) -> UsageError:
    return UsageError(
        "not_private",
        f"{model}, or a model that it learned from, saw {rows} without privacy, so --epsilon would not "
        "protect them. Start from a model that saw only public rows, or remove those rows.",
    )


def _ids(rows: Sequence[Example]) -> str:
    return f"ids {first_few((row.id for row in rows), 5)}"


def register_run(ledger: Ledger, training: Split) -> str:
    """Tell the ledger that a run starts on exactly these rows, and return the salt that the run must keep."""
    salt = secrets.token_hex(16)
    ledger.register_run(salt)
    ledger.register_run(_ledger_key(salt, training.fingerprint))
    return salt


def _ledger_key(salt: str, fingerprint: str) -> str:
    return hashlib.sha256(f"{salt} {fingerprint}".encode()).hexdigest()


def had_other_rows(earlier: Record, ledger: Ledger, fingerprint: str) -> bool:
    """Return whether this machine's ledgers show that a run was started on rows with another fingerprint."""
    if not (salt := earlier.ledger_salt) or ledger.knows_run(_ledger_key(salt, fingerprint)):
        return False
    return any(each.knows_run(salt) for each in (ledger, *ledger.neighbours()))


def has_same_rows(earlier: Record, folder: RunFolder, ledger: Ledger, training: Split) -> bool:
    """Return whether a private run was started on these rows, of which only the ledger keeps a hash."""
    if earlier.ledger_salt:
        return ledger.knows_run(_ledger_key(earlier.ledger_salt, training.fingerprint))
    # A run of format 1 did not register. Its steps must at least be in the ledger of these texts.
    untrained = earlier.status != "finished" and not folder.checkpoint.exists()
    noise = earlier.recipe["privacy"]["noise_multiplier"]
    return untrained or any(noise in (None, event.noise_multiplier) for *_, event in ledger.charges())


def with_upstream(privacy: Privacy, upstream: Provenance) -> Privacy:
    """Add the ε of the private runs that a model learned from, assuming that they used the same rows."""
    if not upstream.private_runs:
        return privacy
    this_run = (privacy.noise_multiplier, privacy.sample_rate, privacy.steps)
    return composed(privacy, [*upstream.private_runs, this_run])


def composed(privacy: Privacy, runs: Sequence[tuple[float, float, int]]) -> Privacy:
    """Return `privacy` with the ε of several runs composed. Each is a noise multiplier, a rate and steps."""
    epsilon = accountant.spent(tuple(accountant.Event(*run) for run in runs), privacy.delta).epsilon
    total = max(privacy.total_epsilon, epsilon)
    return privacy.model_copy(update={"model_epsilon": epsilon, "total_epsilon": total})


def in_words(privacy: Privacy, *, federated: bool) -> str:
    """State a run's privacy guarantee in one sentence."""
    seen = "any client's uploads" if federated else "this run"
    if privacy.model_epsilon:
        seen += ", with the private runs that it learned from,"
    return (
        f"Adding or removing any one training row changes the odds of what {seen} can show only within "
        f"ε = {privacy.model_epsilon or privacy.epsilon:.2f} at δ = {privacy.delta:g}; validation rows are "
        "not protected."
    )
