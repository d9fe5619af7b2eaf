"""A leaderboard over labels that entrants never see. Each function mirrors the command of its name.

Entrants' `download` and `submit` need no extra. The organiser's functions need the `board` extra.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gluetune.errors import needing_extra

if TYPE_CHECKING:
    from gluetune.board.accounts import invite, reissue, revoke
    from gluetune.board.client import download, submit
    from gluetune.board.corrections import correct
    from gluetune.board.creation import create
    from gluetune.board.organising import baseline, close, deadline, hide, results
    from gluetune.board.server.running import serve

__all__ = [
    "baseline",
    "close",
    "correct",
    "create",
    "deadline",
    "download",
    "hide",
    "invite",
    "reissue",
    "results",
    "revoke",
    "serve",
    "submit",
]

_HOMES = {
    **dict.fromkeys(("invite", "reissue", "revoke"), "accounts"),
    **dict.fromkeys(("download", "submit"), "client"),
    **dict.fromkeys(("baseline", "close", "deadline", "hide", "results"), "organising"),
    "correct": "corrections",
    "create": "creation",
    "serve": "server.running",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gluetune.board' has no attribute {name!r}")
    with needing_extra("board", "Hosting a board"):
        return getattr(import_module(f"gluetune.board.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
