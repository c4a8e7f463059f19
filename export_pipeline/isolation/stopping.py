"""Lets a child finish something, such as cancelling a remote job, before it is killed."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

STOP = signal.SIGUSR1
"""What a caller sends first. It ends a child at once, unless that is `interruptible`."""

SECONDS_TO_STOP = 60


class _Stop(KeyboardInterrupt):
    pass


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """In a child: if the caller gives up, the block is left as by Ctrl-C, and the child ends."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(STOP, _raise)
    try:
        yield
    except _Stop:
        os._exit(128 + STOP)
    finally:
        signal.signal(STOP, before)


def _raise(*_: object) -> NoReturn:
    sys.stderr = sys.stdout  # Only that reaches the user, who must hear of a job left running.
    raise _Stop
