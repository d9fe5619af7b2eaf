"""Federated training across real machines. Each function mirrors the `federate` command of its name.

Flower only carries bytes. `run` plays the rounds and `join` trains, each in the user's own process.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gluetune.errors import needing_extra

if TYPE_CHECKING:
    from gluetune.sites.founding import init
    from gluetune.sites.joining import join
    from gluetune.sites.running import run
    from gluetune.sites.serving import serve

__all__ = ["init", "join", "run", "serve"]

_HOMES = {"init": "founding", "join": "joining", "run": "running", "serve": "serving"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gluetune.sites' has no attribute {name!r}")
    with needing_extra("federated", "A federation of real sites"):
        import_module("gluetune.sites.flower")
        return getattr(import_module(f"gluetune.sites.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
