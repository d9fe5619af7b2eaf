"""A reverse proxy in front of Flower's SuperLink, on the only port that sites can reach.

A SuperLink serves sites and operators on one port, and asks operators for no credentials. It therefore stays
on loopback, and this proxy forwards only the calls that a site needs.
"""

import time
from base64 import b64encode
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus

import httpx
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from gluetune.messages import log

KEY_HEADER = "flwr-public-key"
#: The proxy answers this call itself, so that `join` learns whether its key is known. Flower would not say.
PING_PATH = "/v1/fleet/knock"
#: A ping's response has the coordinator's Unix time, because Flower would not say that a clock is wrong.
TIME_HEADER = "gluetune-time"
#: Flower sends arrays in chunks of 5 MiB.
MAX_BODY_BYTES = 16 << 20
_FLEET_CALLS = (
    "activate-node",
    "confirm-message-received",
    "deactivate-node",
    "get-fab",
    "get-run",
    "pull-messages",
    "pull-object",
    "push-messages",
    "push-object",
    "send-node-heartbeat",
)
_ALLOWED_PATHS = {PING_PATH, *(f"/v1/fleet/{call}" for call in _FLEET_CALLS)}
_LOG_LINES = {"/v1/fleet/activate-node": "%s has joined.", "/v1/fleet/deactivate-node": "%s has left."}


def key_header(public_key: str) -> str:
    """Return a site's public key as Flower encodes it in `KEY_HEADER`."""
    return b64encode(public_key.encode()).decode()


def proxy_app(public_keys: Mapping[str, str], superlink: httpx.AsyncClient) -> Starlette:
    """Return the ASGI app that forwards known sites' calls to the SuperLink, and refuses all others.

    Args:
        public_keys: Each site's public key, by name. The SuperLink checks that callers hold the private key.
        superlink: A client for the SuperLink. The app closes it on shutdown.
    """
    names = {key_header(key): name for name, key in public_keys.items()}

    async def forward(request: Request) -> Response:
        path = request.scope["path"]
        if request.method != "POST" or path not in _ALLOWED_PATHS:
            return Response(status_code=HTTPStatus.NOT_FOUND)
        if (name := names.get(request.headers.get(KEY_HEADER, ""))) is None:
            return Response(status_code=HTTPStatus.UNAUTHORIZED)
        if path == PING_PATH:
            return Response(status_code=HTTPStatus.NO_CONTENT, headers={TIME_HEADER: str(time.time())})
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    return Response(status_code=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            reply = await superlink.post(path, content=bytes(body), headers=_forwarded(request.headers))
        except (httpx.TransportError, ClientDisconnect):
            return Response(status_code=HTTPStatus.SERVICE_UNAVAILABLE)  # This makes a site try again.
        if reply.is_success and path in _LOG_LINES:
            log.info(_LOG_LINES[path], name)
        return Response(reply.content, reply.status_code, _forwarded(reply.headers))

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with superlink:
            yield

    every_method = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
    return Starlette(routes=[Route("/{path:path}", forward, methods=every_method)], lifespan=lifespan)


def _forwarded(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the headers that may cross the proxy: Flower's, and those that name the content's type."""
    return {
        name: value
        for name, value in headers.items()
        if (name in ("accept", "content-type") or name.startswith("flwr-")) and value.isascii()
    }
