"""Where gluetune keeps what outlives a run: under GLUETUNE_HOME, or else in the platform's own folders."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """Return the folder for downloads and cached results, all of which are safe to delete."""
    return _under_home("cache") or platformdirs.user_cache_path("gluetune")


def ledger_folder() -> Path:
    """Return the folder of the privacy ledgers, which cannot be made again if they are deleted."""
    return _under_home("ledgers") or platformdirs.user_data_path("gluetune") / "ledgers"


def _under_home(name: str) -> Path | None:
    home = os.environ.get("GLUETUNE_HOME")
    return Path(home).expanduser() / name if home else None
