"""`submission`: the zip that GLUE's or SuperGLUE's server expects."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from pydantic import BaseModel

from gluetune.analysis.comparison.choosing import Choice, choose_runs, finished_runs, taught_by
from gluetune.analysis.comparison.entries import as_paths
from gluetune.analysis.submitted import Submission, official_file
from gluetune.analysis.submitted.official import as_submitted, departures, majority_labels, official_text
from gluetune.api.outputs import Outcome, check_output
from gluetune.api.results import truncation
from gluetune.data.benchmarks import open_benchmark
from gluetune.data.dataset import Split
from gluetune.errors import RunError, UsageError, unknown, unwritable
from gluetune.files import replacing
from gluetune.messages import Notice, log
from gluetune.methods.registry import load_plugins
from gluetune.pipeline.predictor import OpenModel, open_run
from gluetune.recipes.arguments import PathLike, Runtime, parse
from gluetune.tasks.benchmark import Benchmark, Suite
from gluetune.tasks.catalog import SUITES
from gluetune.tasks.task import Label

_READABLE = 0o644 << 16


class SubmittedFile(BaseModel):
    name: str
    task: str
    n: int
    #: The run that predicted it, or None if it was filled.
    run: str | None
    arm: str | None
    #: That run's validation score, and how many runs it was the best of.
    score: float | None
    chosen_from: int


class Submitted(Outcome):
    """A written archive."""

    suite: str
    split: str
    out: str
    #: Whether every file has the official number of rows, under the official ids.
    complete: bool
    files: list[SubmittedFile]
    warnings: list[Notice]


@dataclass
class _File:
    benchmark: Benchmark
    split: Split
    choice: Choice | None
    labels: Sequence[Label] = ()

    @property
    def name(self) -> str:
        return official_file(self.benchmark, self.split.name)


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
    plugin: PathLike | Sequence[PathLike] | None = None,
    base_model: PathLike | Sequence[PathLike] | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    overwrite: bool = False,
) -> Submitted:
    """Predict every test file of `suite` with `runs`, or the runs in those folders, and zip the answers.

    Of an arm's seeds, the one with the best validation score answers its task. A task with no run is
    refused, unless `fill` is "majority". `split="validation"` makes an archive that `score` can judge.
    """
    given = {name: value for name, value in locals().items() if name in Runtime.model_fields}
    runtime, _ = parse(Runtime, given)
    target = Path(out)
    wanted = _checked(suite, target, fill, split)
    check_output(target, overwrite=overwrite)
    load_plugins(runtime.plugin)
    found, skipped = finished_runs(as_paths(*runs))
    choices = choose_runs(wanted, found, arm, complete=fill is None)
    files, notices = _gather(wanted, choices, split, None if data_dir is None else Path(data_dir))
    unofficial = [notice for file in files for notice in departures(file.benchmark, file.split, file.name)]

    # The draft is opened first, so that a bad --out is found before the slow part.
    with _drafting(target) as draft:
        for choice in choices.values():
            model = open_run(choice.folder, choice.record, runtime, among_others=True)
            notices += [note for file in files if file.choice is choice for note in _predict(file, model)]
        notices += [note for file in files for note in _fit_to_range(file)]
        _write(draft, files)
        _read_back(draft, files)
    return Submitted(
        suite=wanted.name,
        split=split,
        out=str(target),
        complete=not unofficial,
        files=list(map(_describe, files)),
        warnings=skipped + notices + unofficial,
    )


def _checked(suite: str, target: Path, fill: str | None, split: str) -> Suite:
    if suite.casefold() not in SUITES:
        raise unknown("suite", suite, SUITES)
    if fill not in (None, "majority"):
        raise UsageError("bad_option", f"--fill is {fill!r}: the only choice is majority.")
    if split not in ("test", "validation"):
        raise unknown("split", split, ("test", "validation"))
    if target.suffix.casefold() != ".zip" or target.is_dir():
        raise UsageError("bad_output", f"--out {target} is not a zip file. Name a file that ends in .zip.")
    return SUITES[suite.casefold()]


def _gather(
    suite: Suite, choices: dict[str, Choice], split: str, data_dir: Path | None
) -> tuple[list[_File], list[Notice]]:
    """The rows of every file, and the answers of those that no run predicts."""
    files: list[_File] = []
    notices: list[Notice] = []
    faults: list[UsageError] = []
    for benchmark in (*suite.benchmarks, *suite.diagnostics):
        teacher = taught_by(benchmark)
        choice = choices.get(teacher.name)
        try:
            dataset = open_benchmark(benchmark, data_dir)
            own = [_File(benchmark, rows, choice) for rows in dataset.splits(_split_of(benchmark, split))]
            training = None if choice else open_benchmark(teacher, data_dir).split("train")
        except UsageError as error:
            if error.code != "missing_data":
                raise
            faults.append(error)
            continue
        if training:
            for file in own:
                file.labels = majority_labels(benchmark.task, training, file.split)
        files += own
        notices += [notice for notice in dataset.notices if notice.code == "malformed_rows"]
    if faults:
        raise UsageError("missing_data", "\n".join(dict.fromkeys(fault.message for fault in faults)))
    if filled := [file.name for file in files if not file.choice]:
        notices.append(Notice("filled", f"The majority answer, and no model, fills {', '.join(filled)}."))
    return files, notices


def _split_of(benchmark: Benchmark, split: str) -> str:
    return split if "train" in benchmark.sizes else "test"


def _predict(file: _File, model: OpenModel) -> list[Notice]:
    log.info("Predicting the %s rows of %s.", f"{len(file.split):,}", file.name)
    predictor = model.predictor(file.benchmark.task)
    answers = predictor(file.split.examples)
    file.labels = [each.prediction for each in answers.predictions]
    notices = truncation(answers.cut, f"rows of {file.name}", predictor.recipe.max_length)
    if len(set(file.labels)) == 1 < len(file.labels):
        notices.append(Notice("one_class", f"Every prediction in {file.name} is {file.labels[0]!r}."))
    return notices


def _fit_to_range(file: _File) -> Iterator[Notice]:
    task = file.benchmark.task
    if task.bounds:
        low, high = task.bounds
        if outside := sum(isinstance(label, float) and not low <= label <= high for label in file.labels):
            yield Notice(
                "clipped", f"{outside:,} predictions in {file.name} were clipped to {low:g} to {high:g}."
            )
        file.labels = [as_submitted(task, label) for label in file.labels]


@contextmanager
def _drafting(target: Path) -> Iterator[Path]:
    with ExitStack() as stack:
        try:
            draft = stack.enter_context(replacing(target))
            draft.touch()
        except OSError as error:
            raise unwritable(target, error) from error
        yield draft


def _write(path: Path, files: Sequence[_File]) -> None:
    with ZipFile(path, "w") as archive:
        for file in files:
            member = ZipInfo(file.name)  # With no date, so the same predictions give the same bytes.
            member.external_attr = _READABLE
            archive.writestr(member, official_text(file.benchmark, file.split, file.labels), ZIP_DEFLATED)


def _read_back(path: Path, files: Sequence[_File]) -> None:
    """Check the names, ids, counts and label words with the reader that `score` uses."""
    archive = Submission(path)
    for file in files:
        try:
            (read,) = archive.read(file.benchmark, [file.split])
        except UsageError as error:
            raise RunError(
                "failed_check", f"The archive failed its check, and was not kept. {error}"
            ) from error
        if [each.prediction for each in read] != list(file.labels):
            raise RunError("failed_check", f"{file.name} does not read back as predicted, and was not kept.")


def _describe(file: _File) -> SubmittedFile:
    choice = file.choice
    return SubmittedFile(
        name=file.name,
        task=file.benchmark.name,
        n=len(file.split),
        run=str(choice.folder.path) if choice else None,
        arm=choice.arm if choice else None,
        score=choice.score if choice else None,
        chosen_from=choice.among if choice else 0,
    )
