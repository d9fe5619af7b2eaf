"""Federated training across real machines. Each function mirrors the `federate` command of its name.

`run` drives the FedAvg rounds at the coordinator and `join` trains at a site, each in the user's process.
They exchange the messages of `messages.py`, and the code in `flower/` only carries those as bytes.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from gluetune.errors import needing_extra

if TYPE_CHECKING:
    from gluetune.sites.commands.init import init
    from gluetune.sites.commands.join import join
    from gluetune.sites.commands.run import run
    from gluetune.sites.commands.serve import serve

__all__ = ["init", "join", "run", "serve"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'gluetune.sites' has no attribute {name!r}")
    with needing_extra("federated", "A federation of real sites"):
        if find_spec("flwr") is None:
            raise ModuleNotFoundError(name="flwr")
        return getattr(import_module(f"gluetune.sites.commands.{name}"), name)


def __dir__() -> list[str]:
    return __all__
