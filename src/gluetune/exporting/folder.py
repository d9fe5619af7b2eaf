"""An export's folder: its manifest, and who may replace it."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gluetune.errors import UsageError, unwritable
from gluetune.files import UNFINISHED_SUFFIX

MANIFEST = "gluetune.json"
_FORMAT = 1


def write_manifest(folder: Path, content: Mapping[str, Any]) -> None:
    files = sorted({"README.md", *(file.name for file in folder.iterdir())} - {MANIFEST})
    manifest = {"format": _FORMAT, **content, "files": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


@dataclass(frozen=True)
class ExportFolder:
    path: Path
    overwrite: bool

    def check_free(self) -> None:
        if self._earlier_files() is not None:
            if not self.overwrite:
                raise UsageError(
                    "export_exists",
                    f"{self.path} already holds an export. Pass --overwrite, or another --out.",
                )
        elif self.path.is_file() or any(self.path.glob("*")):
            raise UsageError(
                "not_an_export", f"{self.path} exists and is not an export. Choose a new or empty --out."
            )

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """Yield a folder beside this one, which takes its place only if the block succeeds."""
        target = self.path.resolve()
        draft = target.parent / f".{target.name}.{os.getpid()}{UNFINISHED_SUFFIX}"
        try:
            draft.mkdir(parents=True)
        except OSError as error:
            raise unwritable(self.path, error) from None
        try:
            yield draft
            self.check_free()
            if target.exists():
                self._refill(draft)
            else:
                draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _refill(self, draft: Path) -> None:
        """The folder itself stays, and so does whatever else was put there, such as a repository."""
        earlier = self._earlier_files() or []
        for file in list(self.path.iterdir()):
            if file.name in earlier and file.is_file():
                file.unlink()
        for file in list(draft.iterdir()):
            shutil.move(file, self.path / file.name)

    def _earlier_files(self) -> list[str] | None:
        try:
            return list(json.loads((self.path / MANIFEST).read_bytes())["files"])
        except (OSError, ValueError, KeyError, TypeError):
            return None
