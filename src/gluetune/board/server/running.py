"""`board serve`."""

import gc
import os
import socket
from contextlib import suppress
from typing import Annotated, Any

import python_multipart  # noqa: F401 - Starlette would miss it only at the first upload.
import uvicorn
from pydantic import Field

from gluetune.board.server.app import application
from gluetune.board.server.site import log
from gluetune.board.store import Board
from gluetune.errors import RunError, UsageError
from gluetune.recipes.arguments import Keywords, PathLike, validated

_LOGGING: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "line": {"format": "%(asctime)s %(levelname)s %(message)s", "datefmt": "%Y-%m-%dT%H:%M:%S%z"}
    },
    "handlers": {
        "errors": {"class": "logging.StreamHandler", "formatter": "line", "stream": "ext://sys.stderr"}
    },
    "loggers": {
        name: {"handlers": ["errors"], "level": level, "propagate": False}
        for name, level in {"uvicorn.error": "WARNING", "uvicorn.access": "INFO", log.name: "INFO"}.items()
    },
}
_MOST_WORKERS_BY_DEFAULT = 4


class _Options(Keywords):
    port: Annotated[int, Field(ge=0, le=65535)]
    workers: Annotated[int, Field(ge=0, le=64)]


def serve(folder: PathLike, *, host: str = "127.0.0.1", port: int = 8000, workers: int | None = None) -> str:
    """Serve the board until interrupted, and return the address that it had. Port 0 takes any free one.

    `workers` processes do the scoring, so a script must call this under `if __name__ == "__main__"`.
    """
    if workers is None:
        workers = min(max(os.cpu_count() or 0, 2), _MOST_WORKERS_BY_DEFAULT)
    validated(_Options, {"port": port, "workers": workers})
    with Board(folder) as board, _listen(host, port) as listener:
        server = uvicorn.Server(
            uvicorn.Config(application(board, workers), log_config=_LOGGING, lifespan="on")
        )
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        log.info("Serving %s at %s", board.description.title, url)
        gc.freeze()  # Or each full collection walks all that was imported, and stalls every request.
        with suppress(KeyboardInterrupt):
            server.run([listener])
        if not server.started:
            raise RunError("server_failed", "The server could not start. Its log, above, has the cause.")
    return url


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise UsageError(
            "cannot_listen",
            f"Cannot listen on {host}, port {port}: {error.strerror}. Change --port or --host.",
        ) from None
    # Otherwise each reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
