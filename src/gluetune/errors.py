"""The exceptions that gluetune raises, and builders for the errors that many modules share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from os import PathLike
from typing import ClassVar

_LISTED_IN_FULL = 12


class GluetuneError(Exception):
    """A failure with a stable `code` for programs and a `message` for people."""

    exit_status: ClassVar[int]

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class UsageError(GluetuneError):
    """The command or call cannot work as given. Its message names the cause, the place and the remedy."""

    exit_status = 2


class RunError(GluetuneError):
    """A valid command or call failed while it ran, for example because the disk was full."""

    exit_status = 1


def unknown(kind: str, name: str, valid: Iterable[str], *, code: str | None = None) -> UsageError:
    """Build the error for a name that does not exist, and suggest the closest valid names.

    Args:
        kind: What the name should be, such as `column`. The error's code is `unknown_<kind>`.
        name: What the user typed.
        valid: The names that exist. A short list is shown in full.
        code: The error's code, where programs know it under another name.
    """
    names = list(valid)
    by_folded = {valid_name.casefold(): valid_name for valid_name in names}
    few = len(names) <= _LISTED_IN_FULL
    nearest = get_close_matches(name.casefold(), by_folded, n=3, cutoff=0.6 if few else 0)
    message = f"Unknown {kind} {name!r}."
    if nearest:
        message += f" Did you mean {' or '.join(by_folded[match] for match in nearest)}?"
    if few:
        message += f" The choices are: {', '.join(names) or 'none'}."
    return UsageError(code or f"unknown_{kind.replace(' ', '_')}", message)


def unwritable(out: PathLike[str], error: OSError) -> UsageError:
    """Build the error for an `--out` path that cannot be written."""
    return UsageError("bad_output", f"--out {out} cannot be written: {error.strerror}. Choose another.")


def disk_full(path: PathLike[str], error: OSError, remedy: str = "repeat the command") -> RunError:
    """Build the error for a write that ran out of space. `remedy` says what to do after freeing some."""
    return RunError(
        "disk_full", f"{path} cannot be written: {error.strerror}. Free some space, and {remedy}."
    )


def newer_format(path: PathLike[str], found: int, supported: int) -> UsageError:
    """Build the error for a file that a later release of gluetune wrote."""
    message = f"{path} has format {found}, and this gluetune reads up to {supported}. Upgrade gluetune."
    return UsageError("newer_format", message)


def missing_extra(extra: str, purpose: str, module: str | None) -> UsageError:
    """Build the error that says which pip extra installs the `module` that `purpose` needs."""
    return UsageError(
        "missing_extra", f'{purpose} needs {module}. Install it with: pip install "gluetune[{extra}]"'
    )


@contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import inside the block into an error that names the pip extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_extra(extra, purpose, error.name) from None


class Interrupted(KeyboardInterrupt):
    """A signal asked the command to stop. It passes through `except Exception`, as Ctrl-C does."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
