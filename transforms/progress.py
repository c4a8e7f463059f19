"""How long work says how far it is, without knowing who is watching."""

import contextlib
import threading
from collections.abc import Callable, Iterator

Listener = Callable[[str, int, int], None]
"""Takes what is being done, the amount done and the total."""

_watching = threading.local()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Sends `listener` the progress of all work that this thread starts."""
    before = getattr(_watching, "listener", None)
    _watching.listener = listener
    try:
        yield
    finally:
        _watching.listener = before


class Progress:
    """One piece of work of a known size. Any thread may advance it."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._listener: Listener | None = getattr(_watching, "listener", None)
        self._lock = threading.Lock()

    def advance(self, amount: int = 1) -> None:
        if self._listener:
            with self._lock:
                self._done += amount
                self._listener(self._label, self._done, self._total)
