"""An entrant's side: `board download` and `board submit`. It needs only the standard library's HTTP."""

import filecmp
import io
import json
import os
import secrets
import shutil
import time
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from pydantic import BaseModel, ValidationError

from gluetune.board.views import Details, Receipt, Rules
from gluetune.data.tables.sheet import SUFFIXES
from gluetune.errors import GluetuneError, RunError, UsageError
from gluetune.messages import log
from gluetune.recipes.request import PathLike, validated

TOKEN_VARIABLE = "GLUETUNE_TOKEN"
_SECONDS_TO_WAIT = 600
_PAUSES = (1, 3, 10)

_Body = TypeVar("_Body", bound=BaseModel)


class Downloaded(Rules):
    out: str
    files: list[str]


def download(url: str, *, out: PathLike, token: str | None = None, overwrite: bool = False) -> Downloaded:
    """Write a board's training rows and unlabelled test rows into the folder `out`."""
    target = Path(out)
    if target.exists() and not target.is_dir():
        raise UsageError("bad_output", f"--out {target} is a file. Name a folder.")
    board = _Remote(url, token)
    rules = board.read(Rules, "api/board")
    with TemporaryDirectory(prefix="gluetune-") as scratch:
        try:
            with ZipFile(io.BytesIO(board.fetch("api/download"))) as archive:
                archive.extractall(scratch)
        except BadZipFile:
            raise board.not_a_board() from None
        files = sorted(path.relative_to(scratch) for path in Path(scratch).rglob("*") if path.is_file())
        for file in files:
            theirs = target / file
            if not overwrite and theirs.exists() and not filecmp.cmp(theirs, scratch / file, shallow=False):
                raise UsageError(
                    "file_exists",
                    f"{theirs} exists and is not the board's. Change --out, or add --overwrite.",
                )
        shutil.copytree(scratch, target, dirs_exist_ok=True)
    return Downloaded(**dict(rules), out=str(target), files=[file.as_posix() for file in files])


def submit(
    url: str,
    file: PathLike,
    *,
    method: str = "",
    paper: str = "",
    code: str = "",
    extra_data: bool = False,
    token: str | None = None,
) -> Receipt:
    """Send a table of predictions, or a zip or folder of them. A broken connection is tried again."""
    details = validated(Details, {"method": method, "paper": paper, "code": code, "extra_data": extra_data})
    board = _Remote(url, token)
    name, content = _upload(Path(file))
    limit = board.read(Rules, "api/board").limits.upload_bytes
    if len(content) > limit:
        raise UsageError(
            "upload_too_large",
            f"{file} is past this board's limit of {limit / 1e6:g} MB. Keep only `id` and `prediction`.",
        )
    # With one key for all tries, the board counts the submission once, even if a reply was lost.
    key = secrets.token_hex(16)
    fields = {field: str(value) for field, value in details} | {"key": key}
    form = _multipart(key, fields, name, content), f"multipart/form-data; boundary={key}"
    for pause in _PAUSES:
        try:
            return board.read(Receipt, "api/submissions", form)
        except RunError as error:
            log.warning("%s Trying again in %s s.", error, pause)
            time.sleep(pause)
    return board.read(Receipt, "api/submissions", form)


def _upload(path: Path) -> tuple[str, bytes]:
    try:
        if not path.is_dir():
            return path.name, path.read_bytes()
        with ZipFile(packed := io.BytesIO(), "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
            for table in sorted(path.iterdir()):
                if table.suffix.casefold() in SUFFIXES:
                    archive.write(table, table.name)
        return f"{path.resolve().name}.zip", packed.getvalue()
    except OSError as error:
        raise UsageError(
            "unreadable_file", f"{path} cannot be read: {error.strerror}. Check the path."
        ) from None


def _multipart(boundary: str, fields: dict[str, str], name: str, content: bytes) -> bytes:
    plain_name = "".join(each if each.isprintable() and each not in '"\\' else "_" for each in name)
    parts = [(f'name="{field}"', value.encode()) for field, value in fields.items()]
    parts.append((f'name="file"; filename="{plain_name}"', content))
    heads = [
        f"--{boundary}\r\nContent-Disposition: form-data; {names}\r\n\r\n".encode() for names, _ in parts
    ]
    body = b"".join(head + value + b"\r\n" for head, (_, value) in zip(heads, parts, strict=True))
    return body + f"--{boundary}--\r\n".encode()


class _Remote:
    def __init__(self, url: str, token: str | None) -> None:
        self._url = url.strip().rstrip("/")
        try:
            parts = urlsplit(self._url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or not self._url.isascii():
            raise UsageError(
                "bad_url", f"{url!r} is not a board's address. Write it like https://example.org."
            )
        self._token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
        if not (self._token.isascii() and self._token.isidentifier()):
            problem = "does not hold a token" if self._token else "is not set"
            raise UsageError(
                "bad_token", f"{TOKEN_VARIABLE} {problem}. Set it to the one from the organiser."
            )
        if parts.scheme == "http" and parts.hostname not in ("localhost", "127.0.0.1", "::1"):
            log.warning("%s is not https, so your token travels unencrypted.", self._url)

    def read(self, schema: type[_Body], route: str, form: tuple[bytes, str] | None = None) -> _Body:
        try:
            return schema.model_validate_json(self.fetch(route, form))
        except ValidationError:
            raise self.not_a_board() from None

    def fetch(self, route: str, form: tuple[bytes, str] | None = None) -> bytes:
        request = Request(f"{self._url}/{route}", form and form[0], {"Content-Type": form[1]} if form else {})
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            response: HTTPResponse
            with urlopen(request, timeout=_SECONDS_TO_WAIT) as response:
                if response.url != request.full_url:
                    moved = response.url.removesuffix(f"/{route}")
                    raise UsageError("board_moved", f"{self._url} redirects to {moved}. Give that address.")
                return response.read()
        except HTTPError as error:
            with error:
                raise self._refusal(error) from None
        except (OSError, HTTPException) as error:
            raise RunError(
                "board_unreachable",
                f"{self._url} did not answer ({getattr(error, 'reason', error)}). Check the address, and "
                "that the board is running.",
            ) from None

    def not_a_board(self) -> UsageError:
        return UsageError("not_a_board", f"{self._url} does not answer as a board does. Check the address.")

    def _refusal(self, error: HTTPError) -> GluetuneError:
        kind = RunError if error.code >= HTTPStatus.INTERNAL_SERVER_ERROR else UsageError
        if error.code == HTTPStatus.NOT_FOUND:
            return self.not_a_board()
        try:
            told = json.load(error)["error"]
            return kind(str(told["code"]), "".join(filter(str.isprintable, str(told["message"]))))
        except (ValueError, KeyError, TypeError, OSError):
            return kind("refused", f"{self._url} answered {error.code} {error.reason}. Tell the organiser.")
