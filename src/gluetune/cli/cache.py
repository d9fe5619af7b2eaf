"""The command `gluetune cache`."""

from pathlib import Path
from typing import Any

import gluetune
from gluetune.cli import printing
from gluetune.cli.flags import Flag, Output, command


@command({"clear": Flag(bool, None, "Remove them. Runs and privacy ledgers are not affected.")})
def cache(**given: Any) -> Output:
    """List the source stages, teachers' answers and paraphrases that are kept for reuse, or clear them."""
    found = gluetune.cache(**given)
    kept = [stage for stage in found.stages if not stage.removed]
    removed = [stage for stage in found.stages if stage.removed]
    lines = []
    if removed:
        freed = sum(stage.bytes for stage in removed) / 1e6
        lines.append(f"Removed {len(removed):,} stage(s), {freed:,.1f} MB, from {found.folder}.")
    if kept:
        rows = [
            [
                Path(item.run).name,
                item.tasks,
                item.model or "",
                item.steps or "",
                f"{item.bytes / 1e6:,.1f}",
                item.status,
            ]
            for item in kept
        ]
        lines.append("Still being trained, so kept:" if given.get("clear") else f"In {found.folder}:")
        lines += printing.table([["stage", "tasks", "model", "steps", "MB", "status"], *rows], "  ")
    if found.memos:
        verb, size = "Removed" if given.get("clear") else "Keeping", sum(item.bytes for item in found.memos)
        lines.append(
            f"{verb} {len(found.memos):,} other result(s), such as a teacher's answers, {size / 1e6:,.1f} MB."
        )
    return Output(found.to_json(), "\n".join(lines) or f"There are no stages in {found.folder}.")
