"""`python -m gluetune.sites.lifeline PROGRAM ARGUMENT...` runs one of Flower's until standard input closes.

That happens even when the parent is killed outright, which Flower alone would not notice.
"""

import os
import signal
import sys
import threading
import time
from importlib.metadata import distribution

_GRACE_SECONDS = 10


def _stop_with_parent() -> None:
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    del sys.argv[0]
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    distribution("flwr").entry_points[sys.argv[0]].load()()
