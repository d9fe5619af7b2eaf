"""The folder that a run is saved in: its files, how they are read, and when they may be replaced."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from gluetune.errors import UsageError, newer_format, unknown, unwritable
from gluetune.files import UNFINISHED_SUFFIX, replacing
from gluetune.runs.record import FORMAT, Json, Record
from gluetune.tasks.catalog import find as find_benchmark

RUNS = Path("runs")
#: A study marks each of its runs with this file.
STUDY_LABEL = "study.json"
#: Within a study's folder, the file that lists its arms in the order of the study's file.
STUDY_ORDER = Path(".store", "arms.json")
_LOCK = ".lock"
_REPLACEMENT = "unfinished-replacement"


def damaged(path: Path, cause: str, remedy: str = "make it again") -> UsageError:
    """Build the error for a run's file that cannot be used. `cause` completes "it is damaged: ..."."""
    return UsageError("damaged_run", f"{path} is damaged: {cause}. Restore the run from a copy, or {remedy}.")


def slug(name: str) -> str:
    """Return `name` in a form that is safe as a file name, with dashes in place of punctuation."""
    return re.sub(r"[^\w+]+", "-", name).strip("-")


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run, which knows the paths of the run's files and reads and writes its record."""

    path: Path
    #: In a multi-task run, the task whose record and predictions are read. None means the first task.
    task: str | None = None

    @classmethod
    def fresh(cls, *words: str) -> "RunFolder":
        """Create an empty folder under `runs/`, named by `words` and the first number that is free."""
        stem = slug("-".join(word.rpartition("/")[2] for word in words))
        for number in count(1):
            with suppress(FileExistsError):
                (path := RUNS / f"{stem}-{number}").mkdir(parents=True)
                break
        return cls(path)

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def weights(self) -> Path:
        return self.path / "weights.safetensors"

    @property
    def blended_weights(self) -> Path:
        return self.path / "blend.safetensors"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def int8_scales(self) -> Path:
        return self.path / "int8-scales.safetensors"

    @property
    def log(self) -> Path:
        return self.path / "log.jsonl"

    @property
    def tracking(self) -> Path:
        """The file that says what each tracker calls this run, and how much of it each has been sent."""
        return self.path / "tracking.json"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def text_hashes(self) -> Path:
        return self.path / "text-hashes.safetensors"

    def plugin_copy(self, method: str) -> Path:
        """Return the path of the run's copy of the plug-in file that defines `method`."""
        return self.path / "plugins" / f"{slug(method)}.py"

    def predictions(self, split: str) -> Path:
        """Return the path of the predictions that were saved for a split of this folder's task."""
        return self.path / "predictions" / slug(self.task or "") / f"{split}.jsonl"

    def member(self, number: int) -> "RunFolder":
        """Return the folder of one member of an ensemble, counting from 1."""
        return RunFolder(self.path / "members" / str(number))

    def members(self) -> list["RunFolder"]:
        """Return the folders of an ensemble's members, each set to its task. Other runs have none."""
        record = self.read()
        count = record.protocol.members if record.command == "ensemble" else None
        return [self.member(number).for_task(record.task.name) for number in range(1, 1 + (count or 0))]

    def by_task(self) -> list["RunFolder"]:
        """Return one view of the run for each task that it learned. Each reads like a single-task run."""
        return [self, *(RunFolder(self.path, extra.task.name) for extra in self.read().further_tasks)]

    def for_task(self, task: str | None) -> "RunFolder":
        """Return the view of the run for the task that a user named, or this folder if `task` is None.

        The task may be named as the run records it, by a benchmark's short name, or by a table's path.
        """
        if task is None:
            return self
        folders = {folder.read().task.name: folder for folder in self.by_task()}
        benchmark = find_benchmark(task)
        if folder := folders.get(task) or folders.get(benchmark.task.name if benchmark else Path(task).stem):
            return folder
        raise unknown("task", task, folders)

    def exists(self) -> bool:
        """Return whether the folder has a `run.json`."""
        return self.record_file.is_file()

    def is_run(self) -> bool:
        """Return whether this is a run, and not a model's folder with another tool's run.json."""
        return self.exists() and not (self.path / "config.json").exists()

    def read(self) -> Record:
        """Read `run.json`, and refuse a record that is missing, damaged or from a later release."""
        if not self.exists():
            raise UsageError("unknown_run", f"{self.path} is not a run: it has no run.json.")
        try:
            content = json.loads(self.record_file.read_bytes())
            if content["format"] > FORMAT:
                raise newer_format(self.path, content["format"], FORMAT)
            record = Record.model_validate(content)
            if self.task is None:
                return record
            task_record = {extra.task.name: extra for extra in record.further_tasks}[self.task]
            return record.model_copy(update=dict(task_record) | {"further_tasks": []})
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise damaged(self.record_file, f"its {place} is missing or wrong") from error
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise damaged(self.record_file, "it is not a run's JSON") from error

    def read_finished(self) -> Record:
        """Read the record, and refuse a run that failed or is still running."""
        record = self.read()
        if record.status != "finished":
            remedy = record.error.message if record.error else "Repeat its command with --resume."
            raise UsageError("unfinished_run", f"{self.path} did not finish. {remedy}")
        return record

    def read_trained(self) -> Record:
        """Read the record, and refuse a run that does not hold a finished model or ensemble."""
        record = self.read_finished()
        if record.command == "ensemble":
            for member in self.members():
                member.read_trained()
            return record
        if record.command != "train":
            raise UsageError(
                "no_model", f"{self.path} holds the scores of `gluetune {record.command}`, and no model."
            )
        if not self.weights.is_file():
            raise damaged(self.weights, "it is missing")
        return record

    def read_predictor(self) -> Record:
        """Read the record of a run that can predict: a trained one, or an evaluation of a language model."""
        record = self.read_finished()
        return record if record.language_model else self.read_trained()

    def read_single(self, purpose: str) -> Record:
        """Read the record of a trained run, and refuse an ensemble. `purpose` names what needs one model."""
        record = self.read_trained()
        if record.command == "ensemble":
            raise UsageError(
                "is_ensemble",
                f"{self.path} is an ensemble, and {purpose} needs one model. Give a member, such as "
                f"{self.member(1).path}, or first distil it with --teacher.",
            )
        return record

    def read_log(self) -> list[Json]:
        """Return all that the training log holds about each step. A run without a log has no steps."""
        steps: dict[int, Json] = {}
        for number, line in enumerate(self.log.read_bytes().splitlines() if self.log.is_file() else [], 1):
            try:
                logged = json.loads(line)
                steps.setdefault(logged["step"], {}).update(logged)
            except (ValueError, TypeError, KeyError) as error:
                raise damaged(self.log, f"line {number} is not the record of a step") from error
        return list(steps.values())

    def write(self, record: Record) -> None:
        """Save `record` as `run.json`, atomically."""
        with replacing(self.record_file) as draft:
            draft.write_text(record.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def begin(self, record: Record) -> None:
        """Write a new run's record, and delete the previous run's files. Files that the user added stay."""
        stale = self._files()
        self.write(record)
        for file in stale:
            file.unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        """Return every file that gluetune writes in a run, apart from the record."""
        files = [self.weights, self.blended_weights, self.int8_scales, self.checkpoint]
        files += [self.log, self.report, self.text_hashes]
        files += [self.tracking, *self.tensorboard.glob("events.out.tfevents.*")]
        with suppress(UsageError):
            for folder in self.by_task():
                result = folder.read().result
                files += map(folder.predictions, result.splits if result else ())
            files += map(self.plugin_copy, self.read().plugin_hashes)
            files += [file for member in self.members() for file in (member.record_file, *member._files())]
        return files

    def owns(self, path: Path) -> bool:
        """Return whether `path` is, or would be, one of the files of the run in this folder."""
        files = (self.record_file, self.path / STUDY_LABEL, *self._files()) if self.exists() else ()
        return any(path.resolve() == file.resolve() or _is_same_file(path, file) for file in files)

    def check_free(self, *, overwrite: bool, remedy: str = "--overwrite") -> None:
        """Refuse a folder whose contents a new run would destroy or be mixed with."""
        if self.exists():
            try:
                self.read()
            except UsageError as error:
                if error.code == "newer_format":
                    raise
                raise UsageError(
                    "not_a_run",
                    f"{self.record_file} is another tool's, or is damaged, so nothing in {self.path} is "
                    "replaced. Choose another --out.",
                ) from None
            if not overwrite:
                raise UsageError(
                    "run_exists", f"{self.path} already holds a run. Pass {remedy}, or another --out."
                )
        elif self.path.is_file() or any(not _is_temporary(entry) for entry in self.path.glob("*")):
            raise UsageError(
                "not_a_run", f"{self.path} exists and is not a run. Choose a new or empty --out."
            )

    @property
    def replacement(self) -> "RunFolder":
        """The folder in which `--overwrite` makes the new run, while the old one stays whole."""
        return RunFolder(self.path / _REPLACEMENT)

    @property
    def destination(self) -> Path:
        """Where this run will be once it has finished, which is the user's `--out`."""
        return self.path.parent if self.path.name == _REPLACEMENT else self.path

    @property
    def resume_flags(self) -> str:
        """What to add to this run's command to go on with it, as a message says it."""
        return f"--out {shlex.quote(self.destination.as_posix())} --resume, and no --overwrite"

    @contextmanager
    def rewritten(self, *, resume: bool = False) -> Iterator["RunFolder"]:
        """Yield the folder to write a new run in, keeping any old run whole until the new one finishes.

        Args:
            resume: Continue the replacement that an earlier attempt left, instead of starting another.
        """
        new = self.replacement
        if not resume:
            new.discard()
            if not self.exists() or (self.read().status != "finished" and not self.checkpoint.exists()):
                yield self
                return
        try:
            new.path.mkdir(exist_ok=True)
            yield new
        except BaseException:
            if not new.checkpoint.exists():
                new.discard()
            raise
        self._adopt(new)

    def _adopt(self, new: "RunFolder") -> None:
        """Move a finished run's files here. If the process dies on the way, `--resume` moves the rest."""
        record = new.read()
        moving = record.model_copy(update={"status": "running"})
        if self.read() != moving:
            self.begin(moving)  # The run stays marked as running until its record moves, last of all.
        files = [file for file in new.path.rglob("*") if file.is_file() and file != new.record_file]
        for file in (*files, new.record_file):
            target = self.path / file.relative_to(new.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
        new.discard()

    def discard(self) -> None:
        """Delete the folder and all that is in it. Call this only on a folder that gluetune made."""
        if self.path.is_symlink():
            self.path.unlink()
        elif self.path.exists():
            shutil.rmtree(self.path)

    def check_is_not(self, source: str | os.PathLike[str]) -> None:
        """Refuse to write a run here if that would replace `source`, which is one of the run's inputs."""
        if Path(source).resolve().is_relative_to(self.path.resolve()):
            raise UsageError(
                "bad_output", f"--out {self.path} would replace {os.fspath(source)}. Choose another."
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create the folder and lock it against other processes. It is removed afterwards if it is empty."""
        lock = FileLock(self.path / _LOCK, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UsageError(
                "run_busy", f"Another process is writing {self.path}. Wait, or use another --out."
            ) from None
        except OSError as error:
            raise unwritable(self.path, error) from None
        try:
            for leftover in self.path.glob(f".*{UNFINISHED_SUFFIX}"):
                leftover.unlink()
            yield
        finally:
            with suppress(OSError):
                (self.path / _LOCK).unlink()
            lock.release()
            with suppress(OSError):
                self.path.rmdir()


def _is_same_file(path: Path, other: Path) -> bool:
    return path.exists() and other.exists() and path.samefile(other)


def _is_temporary(entry: Path) -> bool:
    return entry.name == _LOCK or entry.name.endswith(UNFINISHED_SUFFIX)
