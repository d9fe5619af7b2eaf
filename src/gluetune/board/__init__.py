"""Host or enter a leaderboard whose test labels entrants never see.

Each function does what the `gluetune board` command of its name does. `download`, `submit` and `nominate` are
for entrants, and need no extra. The organiser's functions need the `board` extra, so all are imported on
first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gluetune.errors import needing_extra

if TYPE_CHECKING:
    from gluetune.board.accounts import invite, reissue, revoke
    from gluetune.board.admin import baseline, close, deadline, edit, hide, results
    from gluetune.board.client import download, nominate, submit
    from gluetune.board.corrections import correct
    from gluetune.board.creation import create
    from gluetune.board.server.app import serve

__all__ = [
    "baseline",
    "close",
    "correct",
    "create",
    "deadline",
    "download",
    "edit",
    "hide",
    "invite",
    "nominate",
    "reissue",
    "results",
    "revoke",
    "serve",
    "submit",
]

_MODULES = {
    **dict.fromkeys(("invite", "reissue", "revoke"), "accounts"),
    **dict.fromkeys(("download", "nominate", "submit"), "client"),
    **dict.fromkeys(("baseline", "close", "deadline", "edit", "hide", "results"), "admin"),
    "correct": "corrections",
    "create": "creation",
    "serve": "server.app",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gluetune.board' has no attribute {name!r}")
    with needing_extra("board", "Hosting a board"):
        return getattr(import_module(f"gluetune.board.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
