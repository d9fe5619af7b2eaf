"""`python -m gluetune.sites.lifeline PROGRAM ARGUMENT...` runs one of Flower's until standard input closes.

That happens even when the parent is killed outright, which Flower alone would not notice.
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
