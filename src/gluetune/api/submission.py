"""The `submission` function, which writes the zip that GLUE's or SuperGLUE's server expects."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gluetune.analysis.comparison.arms import finished_runs
from gluetune.analysis.comparison.runs import as_paths
from gluetune.analysis.submitted.official import check_official_rows
from gluetune.analysis.submitted.packing import (
    ArchiveFile,
    SubmittedFile,
    clip_predictions,
    plan_files,
    verify_archive,
    write_archive,
)
from gluetune.analysis.submitted.selection import choose_runs
from gluetune.api.outputs import Outcome, check_output
from gluetune.errors import UsageError, unknown, unwritable
from gluetune.files import replacing
from gluetune.messages import Notice, log
from gluetune.methods.registry import load_plugins
from gluetune.pipeline.opening import open_run
from gluetune.pipeline.predictor import OpenModel
from gluetune.pipeline.results import truncation
from gluetune.recipes.arguments import PathLike, Runtime, parse
from gluetune.tasks.benchmark import Suite
from gluetune.tasks.catalog import SUITES
from gluetune.tasks.task import NO_ANSWER, Example, Label, Task


class Submitted(Outcome):
    """The result of `submission`: the archive that was written, and the run behind each of its files."""

    suite: str
    split: str
    out: str
    #: Whether every file has the official number of rows, under the official ids.
    complete: bool
    files: list[SubmittedFile]
    warnings: list[Notice]


def submission(
    suite: str,
    *runs: PathLike | Sequence[PathLike],
    out: PathLike,
    arm: str | None = None,
    fill: str | None = None,
    split: str = "test",
    data_dir: PathLike | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    quantize: str | None = None,
    compile: bool = False,
    plugin: PathLike | Sequence[PathLike] | None = None,
    base_model: PathLike | Sequence[PathLike] | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    base_url: str | None = None,
    concurrency: int | None = None,
    requests_per_minute: float | None = None,
    request_timeout: float | None = None,
    overwrite: bool = False,
) -> Submitted:
    """Predict every test file of a suite with trained runs, and zip the predictions for its server.

    Each task is predicted by the run that has the best validation score among its arm's seeds.

    Args:
        suite: `glue` or `superglue`.
        *runs: Run folders, or folders that hold runs.
        out: The `.zip` file to write.
        arm: Use only the runs of this arm, named as `compare` names it.
        fill: With `majority`, a task that has no run gets its commonest training label. Otherwise it is
            refused.
        split: `test`, or `validation` for an archive that `score` can score.
        data_dir: The folder of the official data, in place of `GLUETUNE_DATA`.
        batch_size: How many rows to predict at a time.
        max_length: The most tokens to read of each row.
        device: The device to predict on, such as `cpu` or `cuda`.
        precision: The number format to predict in, such as `fp32` or `bf16`.
        quantize: `int8` or `nf4`, to keep the frozen layers in 8 or 4 bits.
        compile: Compile the models' blocks with `torch.compile`.
        plugin: The Python files that define the runs' custom methods.
        base_model: Where the runs' base models are now, if they have moved.
        trust_remote_code: Allow a model to run the code that comes with it.
        allow_pickle: Allow pickled weights that are not called pytorch_model.bin.
        base_url: The API that the runs of an `openai:NAME` model asked.
        concurrency: How many requests to it are open at once.
        requests_per_minute: The most requests to start in a minute.
        request_timeout: The seconds after which a request is sent again.
        overwrite: Replace `out` if it exists.

    Returns:
        The archive's path and files, and whether its rows are the official ones.
    """
    given = {name: value for name, value in locals().items() if name in Runtime.model_fields}
    runtime, _ = parse(Runtime, given)
    target = Path(out)
    wanted = _check_arguments(suite, target, fill, split)
    check_output(target, overwrite=overwrite)
    load_plugins(runtime.plugin)
    found, skipped = finished_runs(as_paths(*runs))
    choices = choose_runs(wanted, found, arm, complete=fill is None)
    files, notices = plan_files(wanted, choices, split, None if data_dir is None else Path(data_dir))
    unofficial = [notice for file in files for notice in check_official_rows(file.benchmark, file.split)]

    # The draft is opened first, so that a bad --out is found before the slow part.
    with _draft_of(target) as draft:
        for choice in choices.values():
            model = open_run(choice.folder, choice.record, runtime, among_others=True)
            notices += [notice for file in files if file.choice is choice for notice in _predict(file, model)]
        notices += [notice for file in files for notice in clip_predictions(file)]
        write_archive(draft, files)
        verify_archive(draft, files)
    return Submitted(
        suite=wanted.name,
        split=split,
        out=str(target),
        complete=not unofficial,
        files=[file.describe() for file in files],
        warnings=skipped + notices + unofficial,
    )


def _check_arguments(suite: str, target: Path, fill: str | None, split: str) -> Suite:
    """Refuse an unknown suite, fill or split, or an `out` that is not a zip, and return the suite."""
    if suite.casefold() not in SUITES:
        raise unknown("suite", suite, SUITES)
    if fill not in (None, "majority"):
        raise UsageError("bad_option", f"--fill {fill} is not known. The only choice is --fill majority.")
    if split not in ("test", "validation"):
        raise unknown("split", split, ("test", "validation"))
    if target.suffix.casefold() != ".zip" or target.is_dir():
        raise UsageError("bad_output", f"--out {target} is not a zip file. Name a file that ends in .zip.")
    return SUITES[suite.casefold()]


def _predict(file: ArchiveFile, model: OpenModel) -> list[Notice]:
    """Set a file's labels to the model's predictions, and return warnings about them."""
    log.info("Predicting the %s rows of %s.", f"{len(file.split):,}", file.name)
    predictor = model.predictor(file.benchmark.task)
    answers = predictor(file.split.examples)
    task, rows = file.benchmark.task, zip(file.split.examples, answers.predictions, strict=True)
    file.labels = [_stand_in(task, row) if each == NO_ANSWER else each.prediction for row, each in rows]
    notices = truncation(answers.cut, f"rows of {file.name}", predictor.recipe.max_length)
    if unparsed := answers.predictions.count(NO_ANSWER):
        message = (
            f"{unparsed:,} replies for {file.name} held no clear answer, and got a fixed one in its place."
        )
        notices.append(Notice("unparsed", message))
    if len(set(file.labels)) == 1 < len(file.labels):
        notices.append(Notice("one_class", f"Every prediction in {file.name} is {file.labels[0]!r}."))
    return notices


def _stand_in(task: Task, example: Example) -> Label:
    """Return the label for a reply that held none, since the server refuses a file with a gap."""
    return sum(task.bounds) / 2 if task.bounds else task.answers(example)[0]


@contextmanager
def _draft_of(target: Path) -> Iterator[Path]:
    """Yield a temporary file that replaces `target` if the block succeeds."""
    with ExitStack() as stack:
        try:
            draft = stack.enter_context(replacing(target))
            draft.touch()
        except OSError as error:
            raise unwritable(target, error) from error
        yield draft
