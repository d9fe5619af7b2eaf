"""Protect the server with limits on request bodies, CSRF checks and security headers."""

import hmac
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Request
from starlette.datastructures import FormData, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gluetune.board.schemas import too_large
from gluetune.errors import UsageError

#: All of a body but its file.
_FORM_BYTES = 64_000
_MAX_FIELDS = 20
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class SecurityHeaders:
    """ASGI middleware that adds the security headers to every response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        await self._app(scope, receive, send_with_headers)


@asynccontextmanager
async def read_form(request: Request, *, file_bytes: int = 0) -> AsyncIterator[FormData]:
    """Parse a request's form, allowing one file of up to `file_bytes`.

    Reading stops at the first chunk past the limit, whatever length the request declared.
    """
    allowed = file_bytes + _FORM_BYTES
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        if (received := received + len(message.get("body", b""))) > allowed:
            raise too_large(file_bytes or allowed)
        return message

    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > allowed:
        raise too_large(file_bytes or allowed)
    try:
        form = await Request(request.scope, receive).form(
            max_files=1 if file_bytes else 0, max_fields=_MAX_FIELDS, max_part_size=_FORM_BYTES
        )
    except (HTTPException, ClientDisconnect, ValueError, LookupError):
        raise UsageError(
            "bad_form", "The body is not a whole form of a few short fields and at most one file."
        ) from None
    try:
        yield form
    finally:
        await form.close()


def check_same_origin(request: Request) -> None:
    """Refuse a form that another site sent. This also guards signing in, which has no CSRF token."""
    if (site := request.headers.get("sec-fetch-site")) is not None:
        same = site in ("same-origin", "none")
    else:
        origin = request.headers.get("origin")
        same = origin is None or origin.partition("://")[2] == request.headers.get("host")
    if not same:
        raise _cross_site()


def csrf_token(token: str) -> str:
    """Derive the CSRF token that the forms carry from an entrant's token."""
    return hmac.new(token.encode(errors="replace"), b"form", "sha256").hexdigest()


def check_csrf_token(token: str, form: FormData) -> None:
    """Refuse a form that lacks the CSRF token of the signed-in entrant."""
    if not hmac.compare_digest(str(form.get("secret")).encode(errors="replace"), csrf_token(token).encode()):
        raise _cross_site()


def _cross_site() -> UsageError:
    return UsageError(
        "cross_site", "That form did not come from this board's page. Reload it, and try again."
    )
