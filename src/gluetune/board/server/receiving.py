"""An upload's way from the first byte to the receipt, for the page and the API alike."""

import asyncio
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from fastapi import Request
from pydantic import ValidationError
from starlette.datastructures import FormData, UploadFile

from gluetune.board import deadlines, submissions
from gluetune.board.models import Entrant
from gluetune.board.server.guards import read_form
from gluetune.board.server.site import Site, log
from gluetune.board.server.workers import Worker
from gluetune.board.submissions import Envelope
from gluetune.board.uploads import read_upload, shown_name
from gluetune.board.views import Details, Receipt, too_large
from gluetune.errors import GluetuneError, UsageError

_BLOCK_BYTES = 1 << 20


async def receive_upload(
    site: Site, request: Request, entrant: Entrant, check: Callable[[FormData], None] | None = None
) -> Receipt:
    """The body is read only here, once its sender is known."""
    limit = site.board.description.limits.upload_bytes
    try:
        async with read_form(request, file_bytes=limit) as form:
            received = deadlines.now()
            if check:
                check(form)
            file = _file(form, limit)
            envelope = Envelope(entrant, received, _details(form), await asyncio.to_thread(_key, form, file))
            async with site.workers.one() as worker:
                # Only now, so that uploads sent at once cannot all be let in before any is counted.
                repeated = await worker.run(submissions.admit, envelope)
                receipt = repeated or await _score(worker, envelope, file)
    except UsageError as error:
        log.info("Refused an upload of %r: %s.", entrant.name, error.code)
        raise
    log.info("Recorded submission %d of %r.", receipt.number, entrant.name)
    return receipt


def _file(form: FormData, limit: int) -> UploadFile:
    file = form.get("file")
    if not isinstance(file, UploadFile) or not file.filename:
        raise UsageError("bad_form", "The form has no `file`. Attach your predictions.")
    if (file.size or 0) > limit:
        raise too_large(limit)
    return file


def _details(form: FormData) -> Details:
    try:
        return Details.model_validate({name: form[name] for name in Details.model_fields if form.get(name)})
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        raise UsageError("bad_form", f"The form's `{fault['loc'][0]}` is not valid: {reason}.") from None


def _key(form: FormData, file: UploadFile) -> str | None:
    """With the file's bytes in it, since a browser's Back button may send an old key with a new file."""
    if not (key := form.get("key")):
        return None
    digest = hashlib.sha256(str(key).encode(errors="replace"))
    while block := file.file.read(_BLOCK_BYTES):
        digest.update(block)
    return digest.hexdigest()


async def _score(worker: Worker, envelope: Envelope, file: UploadFile) -> Receipt:
    try:
        packed = await _read(worker, file)
    except UsageError:
        await worker.run(submissions.count_rejection, envelope.entrant)
        raise
    return await worker.run(submissions.record, envelope, packed)


async def _read(worker: Worker, file: UploadFile) -> bytes:
    name = shown_name(file.filename or "")
    with TemporaryDirectory(prefix="gluetune-") as folder:
        path = Path(folder, "upload").with_suffix(Path(name).suffix)
        await asyncio.to_thread(_save, file.file, path)
        try:
            async with worker.limited():
                return await worker.run(read_upload, path, name)
        except GluetuneError:
            raise
        except Exception:
            # A file that trips a reader is still a rejection, or it could be sent without limit.
            log.exception("A reader failed on %r.", name)
            raise UsageError("unreadable_file", f"{name} cannot be read. Save it again, as CSV.") from None


def _save(content: BinaryIO, path: Path) -> None:
    content.seek(0)
    with path.open("wb") as copy:
        shutil.copyfileobj(content, copy)
