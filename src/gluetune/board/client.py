"""The entrant's HTTP client, for `board download`, `submit` and `nominate`, and the commands to suggest."""

import io
import os
import secrets
import shlex
import time
from collections.abc import Iterator
from functools import partial
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import httpx
from pydantic import BaseModel, ValidationError

from gluetune.board.schemas import (
    Account,
    Description,
    Details,
    Failure,
    Receipt,
    Rules,
    TaskSummary,
    too_large,
)
from gluetune.data.tables.reading import SUFFIXES
from gluetune.errors import GluetuneError, RunError, UsageError
from gluetune.files import replacing
from gluetune.messages import log
from gluetune.recipes.arguments import PathLike, validated

TOKEN_VARIABLE = "GLUETUNE_TOKEN"
#: An upload may queue behind many others.
_TIMEOUT = httpx.Timeout(600, connect=30)
_RETRY_SECONDS = (1, 3, 10)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

_Body = TypeVar("_Body", bound=BaseModel)


class Downloaded(Rules):
    """The board's rules, with the folder and the files that `download` wrote."""

    out: str
    files: list[str]


def download(
    url: str, *, out: PathLike, token: str | None = None, overwrite: bool = False, allow_http: bool = False
) -> Downloaded:
    """Write a board's training rows and unlabelled test rows into a folder.

    Args:
        url: The address of the board's first page.
        out: The folder to write into.
        token: The entrant's token. By default it comes from `GLUETUNE_TOKEN`.
        overwrite: Replace files in `out` that differ from the board's.
        allow_http: Allow sending the token unencrypted to another machine.

    Returns:
        The board's rules, and the files' paths inside `out`.
    """
    target = Path(out).expanduser()
    if target.exists() and not target.is_dir():
        raise UsageError("bad_output", f"--out {target} is a file. Name a folder.")
    board = _BoardClient(url, token, allow_http=allow_http)
    rules = board.read(Rules, "GET", "api/board")
    try:
        archive = ZipFile(io.BytesIO(board.fetch("GET", "api/download")))
        files = {name: archive.read(name) for name in sorted(archive.namelist()) if not name.endswith("/")}
    except BadZipFile:
        raise board.not_a_board() from None
    if any(Path(name).anchor or ".." in Path(name).parts for name in files):
        raise board.not_a_board()
    for name, content in files.items():
        if not overwrite and (path := target / name).exists() and path.read_bytes() != content:
            raise UsageError(
                "file_exists", f"{path} differs from the board's file. Change --out, or add --overwrite."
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
    """Send predictions to a board, retrying if the connection breaks.

    Args:
        url: The address of the board's first page.
        file: A table of predictions or, for several tasks, a zip or a folder of tables.
        method: The method's name, which the ranking shows.
        paper: A link to a paper.
        code: A link to the code.
        extra_data: Whether data beyond the training rows was used.
        token: The entrant's token. By default it comes from `GLUETUNE_TOKEN`.
        allow_http: Allow sending the token unencrypted to another machine.

    Returns:
        The submission's number, the entrant's standing score and the quota that is left.
    """
    details = validated(Details, {"method": method, "paper": paper, "code": code, "extra_data": extra_data})
    board = _BoardClient(url, token, allow_http=allow_http)
    name, content = _read_upload(Path(file).expanduser())
    limit = board.read(Rules, "GET", "api/board").limits.upload_bytes
    if len(content) > limit:
        raise too_large(limit)
    # With one key for all tries, the board counts the submission once, even if a reply was lost.
    fields = details.model_dump() | {"key": secrets.token_hex(16)}
    send = partial(
        board.read, Receipt, "POST", "api/submissions", data=fields, files={"file": (name, content)}
    )
    for pause in _RETRY_SECONDS:
        try:
            return send()
        except RunError as error:
            log.warning("%s Trying again in %s s.", error, pause)
            time.sleep(pause)
    return send()


def nominate(url: str, number: int | None, *, token: str | None = None, allow_http: bool = False) -> Account:
    """Choose which of your submissions counts for the final ranking, and return your account.

    Args:
        url: The address of the board's first page.
        number: The submission's number, or None for whichever stands at closing.
        token: The entrant's token. By default it comes from `GLUETUNE_TOKEN`.
        allow_http: Allow sending the token unencrypted to another machine.
    """
    board = _BoardClient(url, token, allow_http=allow_http)
    if number is None:
        return board.read(Account, "DELETE", "api/nomination")
    return board.read(Account, "PUT", f"api/nomination/{number:d}")


def _read_upload(path: Path) -> tuple[str, bytes]:
    """Return the name and the bytes to upload. A folder's tables are zipped."""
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


class _BoardClient:
    """Sends authenticated requests to one board, and turns every failure into a gluetune error."""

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
        if address.scheme == "http" and address.host not in _LOOPBACK and not allow_http:
            raise UsageError(
                "not_https",
                f"{self._url} is not https, so your token would travel unencrypted. Use the board's https "
                "address or, on a network that you trust, pass --allow-http.",
            )

    def read(self, schema: type[_Body], method: str, route: str, **form: Any) -> _Body:
        """Send a request, and parse its JSON reply as `schema`."""
        try:
            return schema.model_validate_json(self.fetch(method, route, **form))
        except ValidationError:
            raise self.not_a_board() from None

    def fetch(self, method: str, route: str, **form: Any) -> bytes:
        """Send a request, and return the body of a successful reply."""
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
        """Return the error for a failed reply, in the board's words if it sent any."""
        if response.status_code == HTTPStatus.NOT_FOUND:
            return self.not_a_board()
        kind = RunError if response.is_server_error else UsageError
        try:
            notice = Failure.model_validate_json(response.content).error
        except ValidationError:
            status = f"{response.status_code} {response.reason_phrase}"
            return kind("refused", f"{self._url} answered {status}. Tell the organiser.")
        return kind(notice.code, "".join(filter(str.isprintable, notice.message)))


def next_steps(board: Description, url: str, download: str) -> Iterator[str]:
    """Yield the shell commands that take an entrant from the folder `download` to a submission at `url`."""
    data = shlex.quote(download)
    if board.suite:
        yield _command(f"train TASK --data-dir {data}", board.tasks[0].train_options, "--out runs/TASK")
        yield _command(f"submission {board.suite} runs --data-dir {data} --out mine.zip")
        answer = "mine.zip"
    elif len(board.tasks) == 1:
        answer = "mine.csv"
        yield from _train_and_predict(board.tasks[0], download, "run", answer)
    else:
        answer = "mine"
        for task in board.tasks:
            yield from _train_and_predict(task, download, f"runs/{task.title}", f"{answer}/{task.title}.csv")
    yield _command("board submit", shlex.join([url, answer]))


def _train_and_predict(task: TaskSummary, download: str, run: str, answer: str) -> Iterator[str]:
    """Yield the commands that train a run for one task and write its predictions to `answer`."""
    if task.is_benchmark:
        training = [task.name, "--data-dir", download]
        test = [*training, "--split", "test"]
    else:
        file = PurePosixPath(download, task.test_files[0])
        training, test = [str(file.parent)], [str(file)]
    if task.has_training_rows:
        yield _command("train", shlex.join(training), task.train_options, shlex.join(["--out", run]))
    yield _command(
        "predict", shlex.join([run if task.has_training_rows else "MODEL", *test, "--out", answer])
    )


def _command(*parts: str) -> str:
    return " ".join(["gluetune", *filter(None, parts)])
