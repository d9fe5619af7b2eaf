"""The folder that `pretrain` writes: a model for transformers, and the record of how it was made."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from gluetune.errors import UsageError, newer_format
from gluetune.files import UNFINISHED_SUFFIX, replacing
from gluetune.messages import Notice
from gluetune.runs.folder import RunFolder, damaged
from gluetune.runs.record import Cost, Json, PinnedModel, Provenance

FORMAT = 1
_CONFIG = "config.json"


class TextSummary(BaseModel):
    """How many texts were learned and left out. A long document counts as several texts."""

    name: str
    fingerprint: str
    texts: int
    #: The pieces, each within the length limit, that the texts were cut into.
    passages: int = 0
    held_out: int
    #: The texts that were not learned because they share wording with the held-out ones.
    overlapping: int
    #: The texts and lines that were not learned because they hold a scored row.
    excluded: int


class PretrainingRecord(BaseModel):
    """Everything that `pretraining.json` holds. The field names are stored keys."""

    format: int = FORMAT
    status: Literal["running", "finished"] = "running"
    #: The options as given, which `--resume` must be given again.
    request: Json
    text: TextSummary
    objective: str = ""
    #: The options with every default filled in.
    recipe: Json = {}
    #: The checkpoint that it started from.
    backbone: PinnedModel | None = None
    #: The name and the options of a new network.
    network: Json | None = None
    #: A hash of each local file or folder that those options name, which `--resume` must find unchanged.
    network_inputs: dict[str, str] = {}
    #: With `--time-limit`, the seconds that the steps may take.
    budget: float | None = None
    #: How many batches of held-out text are measured, and each term of their loss before and after.
    held_out_batches: int = 0
    initial_terms: dict[str, float] = {}
    terms: dict[str, float] = {}
    steps: int = 0
    epochs: float = 0.0
    provenance: Provenance = Provenance()
    cost: Cost | None = None
    warnings: list[Notice] = []
    #: The model's files, which `--overwrite` replaces. Any others in the folder are the user's.
    files: list[str] = []
    versions: dict[str, str] = {}
    hardware: Json = {}


@dataclass(frozen=True)
class _TrainingFiles(RunFolder):
    @property
    def text_hashes(self) -> Path:
        """Other tools, and the hash of a model's weights, take every safetensors file for weights."""
        return self.path / "text-hashes.dat"


@dataclass(frozen=True)
class PretrainingFolder:
    """Knows the paths of a pretrained model's files. It has a config.json only once the model is whole."""

    path: Path

    @property
    def training(self) -> RunFolder:
        """The paths of the log, the checkpoint and the hashes, and the lock."""
        return _TrainingFiles(self.path)

    @property
    def record_file(self) -> Path:
        return self.path / "pretraining.json"

    @property
    def initial_model(self) -> Path:
        """Where a new network's random weights and its tokenizer are until training ends."""
        return self.path / "unfinished-start"

    @property
    def replacement(self) -> "PretrainingFolder":
        """The folder in which `--overwrite` trains, while the old model stays whole."""
        return PretrainingFolder(self.training.replacement.path)

    def exists(self) -> bool:
        return self.record_file.is_file()

    def read(self) -> PretrainingRecord:
        try:
            content = json.loads(self.record_file.read_bytes())
            if content["format"] > FORMAT:
                raise newer_format(self.path, content["format"], FORMAT)
            return PretrainingRecord.model_validate(content)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise damaged(self.record_file, "it is not the JSON that `gluetune pretrain` wrote") from error

    def write(self, record: PretrainingRecord) -> None:
        with replacing(self.record_file) as draft:
            draft.write_text(record.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def check_free(self, *, overwrite: bool) -> None:
        """Refuse a folder whose contents a new model would destroy or be mixed with."""
        if self.exists():
            self.read()
            if not overwrite:
                raise UsageError(
                    "run_exists",
                    f"{self.path} holds a pretraining. Pass --resume or --overwrite, or another --out.",
                )
            return
        names = (entry.name for entry in self.path.glob("*"))
        if self.path.is_file() or any(
            name != ".lock" and not name.endswith(UNFINISHED_SUFFIX) for name in names
        ):
            raise UsageError(
                "not_a_run",
                f"{self.path} exists, and `pretrain` did not write it. Choose a new or empty --out.",
            )

    @contextmanager
    def working(self, *, resumed: "PretrainingFolder | None") -> Iterator["PretrainingFolder"]:
        """Yield the folder to train in. If that fails before a checkpoint, nothing of it is left."""
        work = resumed
        if work is None:
            self.replacement.training.discard()
            is_precious = (self.path / _CONFIG).exists() or self.training.checkpoint.exists()
            work = self.replacement if is_precious else self
        try:
            yield work
        except BaseException:
            if not work.training.checkpoint.exists() and not (work.path / _CONFIG).exists():
                work._clear()
            raise

    def _clear(self) -> None:
        if self.path != self.training.destination:
            self.training.discard()
            return
        RunFolder(self.initial_model).discard()
        for file in (self.training.log, self.training.text_hashes, self.record_file):
            file.unlink(missing_ok=True)

    @contextmanager
    def publishing(self, work: "PretrainingFolder", record: PretrainingRecord) -> Iterator[Path]:
        """Yield a folder to save the model to, and then move it here with the log and hashes of `work`.

        If the process dies on the way, the checkpoint in `work` is still there for `--resume`.
        """
        draft = RunFolder(work.path / "unfinished-model")
        draft.discard()
        try:
            yield draft.path
            stale = self.read().files if self.exists() else []
            made = [file.relative_to(draft.path) for file in draft.path.rglob("*") if file.is_file()]
            record.files = sorted(file.as_posix() for file in made)
            for name in (_CONFIG, *stale):
                if (self.path / name).parent.resolve().is_relative_to(self.path.resolve()):
                    (self.path / name).unlink(missing_ok=True)
            if work != self:
                self.training.checkpoint.unlink(missing_ok=True)
                shutil.copy(work.training.log, self.training.log)
                shutil.copy(work.training.text_hashes, self.training.text_hashes)
            self.write(record)
            for file in sorted(made, key=lambda file: file.name == _CONFIG):
                (self.path / file).parent.mkdir(exist_ok=True)
                (draft.path / file).replace(self.path / file)
        finally:
            draft.discard()
        record.status = "finished"
        self.write(record)
        self.training.checkpoint.unlink(missing_ok=True)
        RunFolder(self.initial_model).discard()
        self.replacement.training.discard()
