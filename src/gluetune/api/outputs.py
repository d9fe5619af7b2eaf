"""What a function gives: an outcome to its caller, and a file where `out` says."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gluetune.errors import UsageError, unwritable
from gluetune.files import replacing
from gluetune.runs.folder import RunFolder

PAGE_SUFFIXES = (".html", ".htm")


class Outcome(BaseModel):
    """Its attributes are the keys of the command's JSON."""

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def refuse_run_file(target: Path) -> None:
    if any(RunFolder(folder).owns(target) for folder in target.resolve().parents[:2]):
        raise UsageError("bad_output", f"--out {target} is one of a run's own files. Choose another name.")


def write_text(target: Path, text: str) -> None:
    try:
        with replacing(target) as draft:
            draft.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise unwritable(target, error) from error
