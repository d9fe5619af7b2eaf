"""End a child process when its parent ends, so that a killed parent leaves no orphan behind."""

import multiprocessing
import os
import threading
from collections.abc import Callable


def end_with_parent(shut_down: Callable[[], None] | None = None) -> None:
    """Start a background thread that ends this process once its parent has ended, even by SIGKILL.

    Call it in the child. A child of `multiprocessing` knows its parent. Any other child needs a pipe from
    the parent as its standard input, and takes the closing of that pipe as the sign.

    Args:
        shut_down: Called first, for a process that has more to stop than itself.
    """

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        else:
            os.read(0, 1)
        if shut_down:
            shut_down()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
