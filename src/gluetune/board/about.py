"""Check what the organiser says about a board: its description in Markdown, its contact and its privacy."""

import io
from pathlib import Path
from typing import Any

from gluetune.board.schemas import Contact
from gluetune.data.tables.text_file import TextFile
from gluetune.errors import UsageError
from gluetune.recipes.arguments import Keywords, PathLike, validated

MAX_ABOUT_BYTES = 100_000


class _Options(Keywords):
    contact: Contact | None
    members_only: bool | None


def read_settings(about: PathLike | None, contact: str | None, members_only: bool | None) -> dict[str, Any]:
    """Return the settings that were given, by their names in `BoardState`. An empty `about` clears it."""
    settings = dict(validated(_Options, {"contact": contact, "members_only": members_only}))
    if about is not None:
        settings["about"] = "" if about == "" else _read_markdown(Path(about).expanduser())
    return {name: value for name, value in settings.items() if value is not None}


def _read_markdown(path: Path) -> str:
    """Return the text of the file that `--about` names, refusing one that is too large or is not text."""

    def refusal(cause: str) -> UsageError:
        return UsageError("bad_about", f"--about {str(path)[:200]} {cause}.")

    try:
        with path.open("rb") as file:
            content = file.read(MAX_ABOUT_BYTES + 1)
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}. Give the path of a Markdown file") from None
    if len(content) > MAX_ABOUT_BYTES:
        raise refusal(f"is past the limit of {MAX_ABOUT_BYTES:,} bytes. Shorten it, and link to the rest")
    try:
        text = TextFile(str(path), io.BytesIO(content), None).read()
    except UsageError:
        text = None
    if text is None or "\0" in text or text.startswith(("%PDF-", "{\\rtf")):
        raise refusal("is not plain text. Save the description as Markdown, in UTF-8")
    return text.strip()
