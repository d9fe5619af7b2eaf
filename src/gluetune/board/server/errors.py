"""Turn every exception into a reply: JSON for programs, and a page for browsers."""

import math
from http import HTTPStatus

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from gluetune.board import deadlines
from gluetune.board.schemas import Failure
from gluetune.board.server.rendering import render
from gluetune.board.server.security import SECURITY_HEADERS
from gluetune.board.server.state import log
from gluetune.board.submissions import RateLimitError
from gluetune.errors import RunError, UsageError
from gluetune.messages import Notice

_STATUS = {
    "bad_token": HTTPStatus.UNAUTHORIZED,
    "closed": HTTPStatus.FORBIDDEN,
    "cross_site": HTTPStatus.FORBIDDEN,
    "still_open": HTTPStatus.FORBIDDEN,
    "archive_too_large": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "upload_too_large": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "quota_spent": HTTPStatus.TOO_MANY_REQUESTS,
    "too_many_rejections": HTTPStatus.TOO_MANY_REQUESTS,
}
_FOR_PROGRAMS = (
    "This address is for programs",
    "The API page says how to call it. Your entry has the same for a browser.",
)
#: What a page says in place of an HTTP status, as a heading and a message.
_FOR_PEOPLE = {
    HTTPStatus.NOT_FOUND: ("There is no such page", "The address may be mistyped or cut off."),
    HTTPStatus.UNAUTHORIZED: _FOR_PROGRAMS,
    HTTPStatus.METHOD_NOT_ALLOWED: _FOR_PROGRAMS,
    HTTPStatus.SERVICE_UNAVAILABLE: (
        "The board is not available",
        "Try again in a minute. If you were uploading, look in your entry to see whether the file arrived.",
    ),
}


def status_of(code: str) -> HTTPStatus:
    """Return the HTTP status for the code of a user's error."""
    return _STATUS.get(code, HTTPStatus.BAD_REQUEST)


def error_response(request: Request, error: Exception) -> Response:
    """Return the reply to a failed request, as a page if the client accepts HTML, or else as JSON."""
    status, notice = _explain(error)
    headers = dict(SECURITY_HEADERS)  # Starlette answers an unexpected error from outside all middleware.
    if isinstance(error, HTTPException):
        headers |= error.headers or {}
    if status == HTTPStatus.UNAUTHORIZED:
        headers["WWW-Authenticate"] = "Bearer"
    if isinstance(error, RateLimitError):
        headers["Retry-After"] = str(max(math.ceil((error.until - deadlines.now()).total_seconds()), 1))
    if "text/html" not in request.headers.get("accept", ""):
        return JSONResponse(Failure(error=notice).model_dump(), status, headers)
    heading, message = _FOR_PEOPLE.get(status, ("That did not work", notice.message))
    page = render(request, "failure.html", status=status, heading=heading, message=message)
    page.headers.update(headers)
    return page


def _explain(error: Exception) -> tuple[HTTPStatus, Notice]:
    """Return an error's status and message. Server faults may quote labels, so they are only logged."""
    match error:
        case UsageError():
            return status_of(error.code), Notice(error.code, error.message)
        case HTTPException():
            status = HTTPStatus(error.status_code)
            return status, Notice(status.name.lower(), f"{status.description}.")
        case RequestValidationError():
            return HTTPStatus.BAD_REQUEST, Notice("bad_request", "The request is malformed. See /docs.")
        case RunError():
            log.error("%s", error)
            return HTTPStatus.SERVICE_UNAVAILABLE, Notice("unavailable", "The board cannot do that just now.")
    return HTTPStatus.INTERNAL_SERVER_ERROR, Notice("internal_error", "The board failed. Tell the organiser.")
