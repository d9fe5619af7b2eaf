"""Letting Ctrl-C and SIGTERM wait for the end of a step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gluetune.messages import log


@contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Yields a list that receives the first such signal. A second one acts at once, as it always would."""
    received: list[int] = []
    stops = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual = {number: signal.getsignal(number) for number in stops}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def defer(number: int, _frame: object) -> None:
        received.append(number)
        restore()
        log.info("Stopping after this step, to save a checkpoint.")

    for number in usual:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        restore()
