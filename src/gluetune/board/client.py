"""An entrant's side: `board download` and `board submit`."""

import io
import os
import secrets
import time
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import httpx
from pydantic import BaseModel, ValidationError

from gluetune.board.views import Details, Failure, Receipt, Rules, too_large
from gluetune.data.tables.reading import SUFFIXES
from gluetune.errors import GluetuneError, RunError, UsageError
from gluetune.files import replacing
from gluetune.messages import log
from gluetune.recipes.arguments import PathLike, validated

TOKEN_VARIABLE = "GLUETUNE_TOKEN"
#: An upload may queue behind many others.
_TIMEOUT = httpx.Timeout(600, connect=30)
_PAUSES = (1, 3, 10)

_Body = TypeVar("_Body", bound=BaseModel)


class Downloaded(Rules):
    out: str
    files: list[str]


def download(
    url: str, *, out: PathLike, token: str | None = None, overwrite: bool = False, allow_http: bool = False
) -> Downloaded:
    """Write a board's training rows and unlabelled test rows into the folder `out`."""
    target = Path(out).expanduser()
    if target.exists() and not target.is_dir():
        raise UsageError("bad_output", f"--out {target} is a file. Name a folder.")
    board = _Remote(url, token, allow_http=allow_http)
    rules = board.read(Rules, "GET", "api/board")
    try:
        archive = ZipFile(io.BytesIO(board.fetch("GET", "api/download")))
        files = {name: archive.read(name) for name in sorted(archive.namelist()) if not name.endswith("/")}
    except BadZipFile:
        raise board.not_a_board() from None
    if any(Path(name).anchor or ".." in Path(name).parts for name in files):
        raise board.not_a_board()
    for name, content in files.items():
        if not overwrite and (theirs := target / name).exists() and theirs.read_bytes() != content:
            raise UsageError(
                "file_exists", f"{theirs} exists and is not the board's. Change --out, or add --overwrite."
            )
    for name, content in files.items():
        with replacing(target / name) as draft:
            draft.write_bytes(content)
    return Downloaded(**dict(rules), out=str(target), files=list(files))


def submit(
    url: str,
    file: PathLike,
    *,
    method: str = "",
    paper: str = "",
    code: str = "",
    extra_data: bool = False,
    token: str | None = None,
    allow_http: bool = False,
) -> Receipt:
    """Send a table of predictions, or a zip or folder of them. A broken connection is tried again."""
    details = validated(Details, {"method": method, "paper": paper, "code": code, "extra_data": extra_data})
    board = _Remote(url, token, allow_http=allow_http)
    name, content = _upload(Path(file).expanduser())
    limit = board.read(Rules, "GET", "api/board").limits.upload_bytes
    if len(content) > limit:
        raise too_large(limit)
    # With one key for all tries, the board counts the submission once, even if a reply was lost.
    fields = details.model_dump() | {"key": secrets.token_hex(16)}
    send = partial(
        board.read, Receipt, "POST", "api/submissions", data=fields, files={"file": (name, content)}
    )
    for pause in _PAUSES:
        try:
            return send()
        except RunError as error:
            log.warning("%s Trying again in %s s.", error, pause)
            time.sleep(pause)
    return send()


def _upload(path: Path) -> tuple[str, bytes]:
    try:
        if not path.is_dir():
            return path.name.encode(errors="replace").decode(), path.read_bytes()
        with ZipFile(packed := io.BytesIO(), "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
            for table in sorted(path.iterdir()):
                if table.suffix.casefold() in SUFFIXES:
                    archive.write(table, table.name)
        return f"{path.resolve().name}.zip", packed.getvalue()
    except OSError as error:
        raise UsageError(
            "unreadable_file", f"{path} cannot be read: {error.strerror}. Check the path."
        ) from None


class _Remote:
    def __init__(self, url: str, token: str | None, *, allow_http: bool) -> None:
        self._url = url.strip().rstrip("/")
        try:
            address = httpx.URL(self._url)
            usable = address.scheme in ("http", "https") and address.host and 0 < (address.port or 1) < 65536
        except (httpx.InvalidURL, ValueError):
            usable = False
        if not usable:
            raise UsageError(
                "bad_url", f"{url!r} is not a board's address. Write it like https://example.org."
            )
        self._token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
        if not (self._token.isascii() and self._token.isidentifier()):
            problem = "does not hold a token" if self._token else "is not set"
            raise UsageError(
                "bad_token", f"{TOKEN_VARIABLE} {problem}. Set it to the one from the organiser."
            )
        if (
            address.scheme == "http"
            and address.host not in ("localhost", "127.0.0.1", "::1")
            and not allow_http
        ):
            raise UsageError(
                "not_https",
                f"{self._url} is not https, so your token would travel unencrypted. Use the board's https "
                "address or, on a network that you trust, pass --allow-http.",
            )

    def read(self, schema: type[_Body], method: str, route: str, **form: Any) -> _Body:
        try:
            return schema.model_validate_json(self.fetch(method, route, **form))
        except ValidationError:
            raise self.not_a_board() from None

    def fetch(self, method: str, route: str, **form: Any) -> bytes:
        headers = {"Authorization": f"Bearer {self._token}"}
        try:
            response = httpx.request(
                method, f"{self._url}/{route}", headers=headers, timeout=_TIMEOUT, **form
            )
        except httpx.RequestError as error:
            raise RunError(
                "board_unreachable",
                f"{self._url} did not answer ({error}). Check the address, and that the board is running.",
            ) from None
        if response.next_request:
            moved = str(response.next_request.url).removesuffix(f"/{route}")
            raise UsageError("board_moved", f"{self._url} redirects to {moved}. Give that address.")
        if not response.is_success:
            raise self._refusal(response)
        return response.content

    def not_a_board(self) -> UsageError:
        return UsageError(
            "not_a_board", f"{self._url} does not answer as a board does. Give the address of its first page."
        )

    def _refusal(self, response: httpx.Response) -> GluetuneError:
        if response.status_code == HTTPStatus.NOT_FOUND:
            return self.not_a_board()
        kind = RunError if response.is_server_error else UsageError
        try:
            told = Failure.model_validate_json(response.content).error
        except ValidationError:
            status = f"{response.status_code} {response.reason_phrase}"
            return kind("refused", f"{self._url} answered {status}. Tell the organiser.")
        return kind(told.code, "".join(filter(str.isprintable, told.message)))
