"""The only port that sites reach.

A SuperLink serves sites and operators on one port, and asks operators for no credentials. So it stays on
loopback, and this passes on the calls that a site needs and no others.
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
#: The gate's own call, by which `join` learns whether its key is known. Flower would not say.
KNOCK = "/v1/fleet/knock"
#: In the answer to a knock, the coordinator's time in seconds. Nor would Flower say that a clock is wrong.
TIME_HEADER = "gluetune-time"
#: Arrays travel in pieces of 5 MiB.
LARGEST_BODY = 16 << 20
_CALLS = (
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
_PATHS = {KNOCK, *(f"/v1/fleet/{call}" for call in _CALLS)}
_NEWS = {"/v1/fleet/activate-node": "%s has joined.", "/v1/fleet/deactivate-node": "%s has left."}


def key_header(public_key: str) -> str:
    return b64encode(public_key.encode()).decode()


def gate(sites: Mapping[str, str], link: httpx.AsyncClient) -> Starlette:
    """`sites` has each one's public key. The SuperLink checks that a caller holds the private one."""
    names = {key_header(key): name for name, key in sites.items()}

    async def relay(request: Request) -> Response:
        path = request.scope["path"]
        if request.method != "POST" or path not in _PATHS:
            return Response(status_code=HTTPStatus.NOT_FOUND)
        if (name := names.get(request.headers.get(KEY_HEADER, ""))) is None:
            return Response(status_code=HTTPStatus.UNAUTHORIZED)
        if path == KNOCK:
            return Response(status_code=HTTPStatus.NO_CONTENT, headers={TIME_HEADER: str(time.time())})
        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                if len(body) > LARGEST_BODY:
                    return Response(status_code=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            reply = await link.post(path, content=bytes(body), headers=_end_to_end(request.headers))
        except (httpx.TransportError, ClientDisconnect):
            return Response(status_code=HTTPStatus.SERVICE_UNAVAILABLE)  # On which a site tries again.
        if reply.is_success and path in _NEWS:
            log.info(_NEWS[path], name)
        return Response(reply.content, reply.status_code, _end_to_end(reply.headers))

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with link:
            yield

    every_method = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
    return Starlette(routes=[Route("/{path:path}", relay, methods=every_method)], lifespan=lifespan)


def _end_to_end(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in headers.items()
        if (name in ("accept", "content-type") or name.startswith("flwr-")) and value.isascii()
    }
