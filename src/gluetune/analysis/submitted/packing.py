"""Assembles the files of a suite's submission, and writes and checks the zip that holds them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from pydantic import BaseModel

from gluetune.analysis.submitted.archive import Submission
from gluetune.analysis.submitted.official import as_submitted, majority_labels, official_file, official_text
from gluetune.analysis.submitted.selection import SelectedRun, training_benchmark
from gluetune.data.benchmarks import open_benchmark
from gluetune.data.dataset import Split
from gluetune.errors import RunError, UsageError
from gluetune.messages import Notice
from gluetune.tasks.benchmark import Benchmark, Suite
from gluetune.tasks.task import Label

#: The permissions rw-r--r--, in the bits where a zip keeps them.
_READABLE = 0o644 << 16


class SubmittedFile(BaseModel):
    """Describes one file of a written archive, and the run that predicted it."""

    name: str
    task: str
    n: int
    #: The run that predicted it, or None if it was filled.
    run: str | None
    arm: str | None
    #: That run's validation score, and how many runs it was the best of.
    score: float | None
    chosen_from: int


@dataclass
class ArchiveFile:
    """One file to be written to the archive: its rows, the run that predicts them, and the labels."""

    benchmark: Benchmark
    split: Split
    choice: SelectedRun | None
    labels: Sequence[Label] = ()

    @property
    def name(self) -> str:
        return official_file(self.benchmark, self.split.name)

    def describe(self) -> SubmittedFile:
        """Return the file's entry in the result of `submission`."""
        choice = self.choice
        return SubmittedFile(
            name=self.name,
            task=self.benchmark.name,
            n=len(self.split),
            run=str(choice.folder.path) if choice else None,
            arm=choice.arm if choice else None,
            score=choice.score if choice else None,
            chosen_from=choice.among if choice else 0,
        )


def plan_files(
    suite: Suite, choices: dict[str, SelectedRun], split: str, data_dir: Path | None
) -> tuple[list[ArchiveFile], list[Notice]]:
    """Load the rows of every file of the archive, and fill with the majority label those that have no run.

    Args:
        suite: GLUE or SuperGLUE.
        choices: The selected runs by task name.
        split: `test` or `validation`. A diagnostic set has only test rows.
        data_dir: The folder of the official data, if it is not the default one.

    Raises:
        UsageError: Data files are missing. The message names all of them at once.
    """
    files: list[ArchiveFile] = []
    notices: list[Notice] = []
    missing: list[UsageError] = []
    for benchmark in (*suite.benchmarks, *suite.diagnostics):
        trained_on = training_benchmark(benchmark)
        choice = choices.get(trained_on.name)
        try:
            dataset = open_benchmark(benchmark, data_dir)
            splits = dataset.splits(split if "train" in benchmark.sizes else "test")
            training = None if choice else open_benchmark(trained_on, data_dir).split("train")
        except UsageError as error:
            if error.code != "missing_data":
                raise
            missing.append(error)
            continue
        for rows in splits:
            labels = majority_labels(benchmark.task, training, rows) if training else ()
            files.append(ArchiveFile(benchmark, rows, choice, labels))
        notices += [notice for notice in dataset.notices if notice.code == "malformed_rows"]
    if missing:
        raise UsageError("missing_data", "\n".join(dict.fromkeys(error.message for error in missing)))
    if filled := [file.name for file in files if not file.choice]:
        notices.append(Notice("filled", f"The majority answer, and no model, fills {', '.join(filled)}."))
    return files, notices


def clip_predictions(file: ArchiveFile) -> Iterator[Notice]:
    """Clip and round a file's predicted numbers to the task's range, and warn if any lay outside it."""
    task = file.benchmark.task
    if task.bounds:
        low, high = task.bounds
        if outside := sum(isinstance(label, float) and not low <= label <= high for label in file.labels):
            message = f"{outside:,} predictions in {file.name} were clipped to {low:g} to {high:g}."
            yield Notice("clipped", message)
        file.labels = [as_submitted(task, label) for label in file.labels]


def write_archive(path: Path, files: Sequence[ArchiveFile]) -> None:
    """Write the files to a zip, under the official names and in the official formats."""
    with ZipFile(path, "w") as archive:
        for file in files:
            member = ZipInfo(file.name)  # With no date, so the same predictions give the same bytes.
            member.external_attr = _READABLE
            archive.writestr(member, official_text(file.benchmark, file.split, file.labels), ZIP_DEFLATED)


def verify_archive(path: Path, files: Sequence[ArchiveFile]) -> None:
    """Read the zip back as `score` would, and raise `RunError` unless it holds exactly the predictions."""
    archive = Submission(path)
    for file in files:
        try:
            (read,) = archive.read(file.benchmark, [file.split])
        except UsageError as error:
            message = f"The archive failed its check, and was not kept. {error}"
            raise RunError("failed_check", message) from error
        if [each.prediction for each in read] != list(file.labels):
            raise RunError("failed_check", f"{file.name} does not read back as predicted, and was not kept.")
