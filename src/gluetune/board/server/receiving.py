"""Take an upload from the request's body to its receipt, for both the page and the API."""

import asyncio
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from fastapi import Request
from pydantic import ValidationError
from starlette.datastructures import FormData, UploadFile

from gluetune.board import deadlines, submissions
from gluetune.board.diagnosis import ACCEPTED
from gluetune.board.models import Entrant
from gluetune.board.schemas import Details, Receipt, too_large
from gluetune.board.server.security import read_form
from gluetune.board.server.state import ServerState, log
from gluetune.board.server.workers import Worker
from gluetune.board.submissions import Upload
from gluetune.board.uploads import clean_filename, read_upload
from gluetune.errors import GluetuneError, UsageError

_BLOCK_BYTES = 1 << 20


async def receive_upload(
    server: ServerState, request: Request, entrant: Entrant, check: Callable[[FormData], None] | None = None
) -> Receipt:
    """Read, score and record the upload of an authenticated entrant.

    Args:
        check: Called with the form before anything is scored, to refuse it.
    """
    limit = server.board.description.limits.upload_bytes
    try:
        async with read_form(request, file_bytes=limit) as form:
            received = deadlines.now()
            if check:
                check(form)
            file = _file(form, limit)
            key = await asyncio.to_thread(_key, form, file)
            upload = Upload(entrant, received, read_details(form), key, clean_filename(file.filename or ""))
            async with server.workers.one() as worker:
                # Admit only once a worker is free, or parallel uploads would all pass before any is counted.
                repeated = await worker.run(submissions.admit, upload)
                receipt = repeated or await _score(worker, upload, file)
    except UsageError as error:
        log.info("Refused an upload of %r: %s.", entrant.name, error.code)
        raise
    log.info("Recorded submission %d of %r.", receipt.number, entrant.name)
    return receipt


def _file(form: FormData, limit: int) -> UploadFile:
    """Return the form's file, refusing a missing or oversized one."""
    file = form.get("file")
    if not isinstance(file, UploadFile) or not file.filename:
        raise UsageError("bad_form", "The form has no `file`. Attach your predictions.")
    if (file.size or 0) > limit:
        raise too_large(limit)
    return file


def read_details(form: FormData) -> Details:
    """Return the method's name and links from the form, refusing invalid ones."""
    try:
        return Details.model_validate({name: form[name] for name in Details.model_fields if form.get(name)})
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        raise UsageError("bad_form", f"The form's `{fault['loc'][0]}` is not valid: {reason}.") from None


def _key(form: FormData, file: UploadFile) -> str | None:
    """Hash the form's idempotency key with the file, since Back may resend an old key with a new file."""
    if not (key := form.get("key")):
        return None
    digest = hashlib.sha256(str(key).encode(errors="replace"))
    while block := file.file.read(_BLOCK_BYTES):
        digest.update(block)
    return digest.hexdigest()


async def _score(worker: Worker, upload: Upload, file: UploadFile) -> Receipt:
    """Read and record an upload in a worker, counting a refused file against the rate limit."""
    try:
        packed = await _read(worker, file, upload.filename)
    except UsageError:
        await worker.run(submissions.count_rejection, upload.entrant)
        raise
    return await worker.run(submissions.record, upload, packed)


async def _read(worker: Worker, file: UploadFile, name: str) -> bytes:
    """Save the upload to a temporary file, and have the worker read it within its time and memory limits."""
    suffix = Path(name).suffix
    with TemporaryDirectory(prefix="gluetune-") as folder:
        path = Path(folder, "upload").with_suffix(suffix if suffix.casefold() in ACCEPTED else "")
        await file.seek(0)
        with path.open("wb") as copy:
            await asyncio.to_thread(shutil.copyfileobj, file.file, copy)
        try:
            async with worker.limited():
                return await worker.run(read_upload, path, name)
        except GluetuneError:
            raise
        except Exception:
            # A file that crashes a reader counts as a rejection too, or it could be sent without limit.
            log.exception("A reader failed on %r.", name)
            raise UsageError("unreadable_file", f"{name} cannot be read. Save it again, as CSV.") from None
