"""Turning each way in which a command can fail into a message and an exit status."""

import json
import signal
import sys
import traceback
from typing import Any

from gluetune.errors import GluetuneError, Interrupted
from gluetune.files import is_disk_full
from gluetune.messages import printable
from gluetune.recipes.usual_names import USUAL_NAMES

_KILLED_BY_SIGNAL = 128


class Stopped(Exception):
    """Carries a `KeyboardInterrupt` past the parser, which would swallow its message."""


def report(error: Exception, *, as_json: bool) -> int:
    """Print an error, as JSON too if asked, and return the exit status for it."""
    code, message, status = _explain(error)
    print(printable(message if message.startswith("Usage:") else f"Error: {message}"), file=sys.stderr)
    if as_json:
        print(json.dumps({"error": {"code": code, "message": message}}))
    return status


def _explain(error: Exception) -> tuple[str, str, int]:
    if isinstance(error, GluetuneError):
        return error.code, error.message, error.exit_status
    if isinstance(error, Stopped):
        if isinstance(cause := error.__cause__, Interrupted):
            return "interrupted", str(cause), _KILLED_BY_SIGNAL + cause.signal_number
        return "interrupted", "Stopped.", _KILLED_BY_SIGNAL + signal.SIGINT
    if hasattr(error, "format_message"):  # The parser's own errors, whose class typer does not export.
        return "bad_usage", error.format_message() + _our_flag(error), 2
    if isinstance(error, OSError):
        if is_disk_full(error):
            return "disk_full", f"{error}. Free some space, and repeat the command.", 1
        return "system_error", str(error), 1
    print(printable("".join(traceback.format_exception(error))), end="", file=sys.stderr)
    return "internal_error", f"{type(error).__name__}: {error}", 1


def _our_flag(error: Any) -> str:
    """Return a sentence that names this command's flag, if the unknown one is what transformers calls it."""
    ours = USUAL_NAMES.get(getattr(error, "option_name", "").lstrip("-").replace("-", "_"))
    if ours and any(parameter.name == ours for parameter in error.ctx.command.params):
        return f" Use --{ours.replace('_', '-')} for that."
    return ""
