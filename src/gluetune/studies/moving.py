"""Rewriting the paths in what travels between two machines."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def readdress(folder: Path, moves: Mapping[Path, Path]) -> None:
    """A run's record names its model folder, its plug-ins and its table by their paths."""
    for record in folder.rglob("run.json"):
        content = moved(json.loads(record.read_bytes()), moves)
        record.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def moved(value: Any, moves: Mapping[Path, Path]) -> Any:
    if isinstance(value, dict):
        return {key: moved(own, moves) for key, own in value.items()}
    if isinstance(value, list):
        return [moved(own, moves) for own in value]
    if isinstance(value, str):
        # In one pass, so that a new path is never taken for an old one.
        olds = "|".join(map(re.escape, sorted(map(str, moves), key=len, reverse=True)))
        return re.sub(rf"(?<!\S)({olds})(?![\w-])", lambda old: str(moves[Path(old[0])]), value)
    return value
