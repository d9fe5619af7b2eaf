"""Run one of Flower's programs, and stop it and its children when the parent process ends.

The command is `python -m gluetune.sites.flower.watchdog PROGRAM ARGUMENT...`. Flower alone would not notice
that its parent had been killed.
"""

import os
import signal
import sys
import time
from importlib.metadata import distribution

from gluetune.processes import end_with_parent

_GRACE_SECONDS = 10


def _stop_process_group() -> None:
    os.killpg(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    del sys.argv[0]
    end_with_parent(_stop_process_group)
    distribution("flwr").entry_points[sys.argv[0]].load()()
