"""The life of one forked child: it becomes like a fresh process, makes one call and leaves."""

import atexit
import contextlib
import ctypes
import faulthandler
import os
import pickle
import pkgutil
import signal
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from export_pipeline.isolation import debugging
from export_pipeline.isolation.caller import forbid_running
from export_pipeline.isolation.keras_choice import reopen_keras_choice
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.progress import listening

_PR_SET_PDEATHSIG = 1
_SECONDS_BETWEEN_REPORTS = 0.1


@dataclass(frozen=True)
class Request:
    """A call, and the surroundings that it would have had in the caller's process."""

    function: str
    pickled_arguments: bytes
    """Unpickled only once `import_path` is in place."""
    environment: dict[str, str]
    directory: str
    import_path: list[str]
    off_limits: list[str]
    """The caller's own files, which the child must not run."""


@dataclass(frozen=True)
class Advanced:
    label: str
    done: int
    total: int


@dataclass(frozen=True)
class Returned:
    value: Any


def main(channel: int, stdout: int, stderr: int) -> NoReturn:
    os.set_inheritable(channel, False)
    for descriptor, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    _be_expendable()
    caller = _Caller(Connection(channel))
    request = caller.request()
    _adopt(request)
    with listening(caller.advanced):
        caller.send(_outcome(request))
    atexit._run_exitfuncs()  # AutoGraph removes its temporary files here.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    # A normal exit would wait for users' threads, and segfaults after a tf.Transform analysis.
    os._exit(0)


def _be_expendable() -> None:
    """Asks Linux to kill us when the server dies, and before others when memory runs out."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def _adopt(request: Request) -> None:
    """Takes on the caller's surroundings, and forgets what is left of the server's."""
    os.environ.clear()
    os.environ.update(request.environment)
    os.chdir(request.directory)
    sys.path[:] = request.import_path
    sys.dont_write_bytecode = True  # Users' folders stay as they were.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    tempfile.tempdir = None
    atexit._clear()
    if debugging.enabled():
        faulthandler.enable()
    if random := sys.modules.get("numpy.random"):
        random.seed()  # Or every child would draw the same numbers.
    reopen_keras_choice()
    forbid_running(request.off_limits)


def _outcome(request: Request) -> bytes:
    try:
        function = pkgutil.resolve_name(request.function)
        return pickle.dumps(Returned(function(*pickle.loads(request.pickled_arguments))))
    except BaseException as error:
        debugging.show_traceback(error)
        if isinstance(error, ExportError):
            with contextlib.suppress(Exception):  # Not every subclass survives the journey.
                pickled = pickle.dumps(error)
                pickle.loads(pickled)
                return pickled
        return pickle.dumps(ExportError(debugging.explain(error)))


class _Caller:
    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._next_report = 0.0

    def request(self) -> Request:
        self._channel.send_bytes(b"ready")
        return self._channel.recv()

    def send(self, message: bytes) -> None:
        with self._lock:
            self._channel.send_bytes(message)

    def advanced(self, label: str, done: int, total: int) -> None:
        if done >= total or time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
            self.send(pickle.dumps(Advanced(label, done, total)))
