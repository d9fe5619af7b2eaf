"""What gluetune tells people while it works. All of it goes to standard error."""

import logging
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    """A warning about a result, kept with that result."""

    code: str
    message: str


class _StandardError(logging.Handler):
    """Looks the stream up for each line, because progress bars and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


log = logging.getLogger("gluetune")
log.addHandler(_StandardError())
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
