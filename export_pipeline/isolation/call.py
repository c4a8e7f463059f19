"""One call in a child process, as its caller sees it."""

import contextlib
import math
import os
import pickle
import re
import signal
import socket
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from export_pipeline.isolation import debugging
from export_pipeline.isolation.caller import running_scripts
from export_pipeline.isolation.child import Advanced, Request, Returned
from export_pipeline.isolation.keras_choice import environment_for_child
from export_pipeline.isolation.launch import ForkServer, prepare_children
from export_pipeline.isolation.printing import OutputStream
from export_pipeline.isolation.stopping import SECONDS_TO_STOP, STOP
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.progress import Progress

_SECONDS_TO_LEAVE = 5
_LONGEST_WAIT = 3600
_NOISE = re.compile(r"[IWE]\d{4} [\d:.]+ +\d+ |WARNING:|\s*$")


class ChildDied(ExportError):
    """The child ended without an answer. `code` is minus the signal's number, if there was one."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class ChildTimedOut(ExportError):
    """The child was killed because its time was up."""


def run_in_child(
    function: str,
    *arguments: Any,
    timeout: float | None = None,
    import_path: Sequence[str] = (),
    off_limits: Sequence[str] = (),
) -> Any:
    """Calls `module:function` in a new process, and returns what it returns.

    Arguments and result are pickled. Whatever goes wrong is raised here as an `ExportError`. What
    the child prints on stdout goes to our stderr; its own stderr shows only after a crash or with
    `--debug`. Its `Progress` reaches this thread's listener. `timeout` leaves out the time that
    TensorFlow takes to import, and `import_path` is searched for modules before `sys.path`.
    The child refuses to run the caller's script, and the files in `off_limits`.
    """
    request = Request(
        function,
        pickle.dumps(arguments),
        environment_for_child(),
        str(Path.cwd()),
        [*import_path, *sys.path],
        [*running_scripts(), *off_limits],
    )
    with contextlib.closing(_Child(prepare_children())) as child:
        return child.call(request, timeout)


class _Child:
    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._lifeline, their_lifeline = Pipe()
        self._channel, their_channel = Pipe()
        stdout, their_stdout = os.pipe()
        stderr, their_stderr = os.pipe()
        self._errors = OutputStream(echo=debugging.enabled())
        self._streams = {stdout: OutputStream(echo=True), stderr: self._errors}
        self._open: list[Connection | int] = [self._channel, stdout, stderr]
        self._running = False
        self._pid = 0
        self._outcome: Returned | ExportError | None = None
        self._progress: dict[tuple[str, int], tuple[Progress, int]] = {}
        with their_lifeline, their_channel, contextlib.suppress(OSError):
            ends = [their_lifeline.fileno(), their_channel.fileno(), their_stdout, their_stderr]
            server.fork(ends)  # If the server has gone, the lifeline says so.
        os.close(their_stdout)
        os.close(their_stderr)

    def call(self, request: Request, timeout: float | None) -> Any:
        self._pid = self._hear_from_server()
        self._running = True
        with contextlib.suppress(EOFError, OSError):
            self._channel.recv_bytes()  # Its time starts once it has done its imports.
            self._channel.send(request)
        in_time = self._follow(math.inf if timeout is None else time.monotonic() + timeout)
        if not in_time:
            self._stop()
        code = self._hear_from_server()
        self._running = False
        self._drain()
        match self._outcome:
            case Returned(value):
                return value
            case ExportError() as error:
                raise error
        if not in_time:
            raise ChildTimedOut(f"Timed out after {timeout:g} s.")
        raise ChildDied(_exit_message(code, self._errors.tail), code)

    def close(self) -> None:
        if self._running:  # After Ctrl-C, the caller will clear away a folder that it writes to.
            with contextlib.suppress(OSError):
                self._stop()
                self._lifeline.poll(_SECONDS_TO_LEAVE)
                self._open = [source for source in self._open if source is not self._channel]
                self._drain()
        self._lifeline.close()
        self._channel.close()
        for descriptor in self._streams:
            os.close(descriptor)

    def _hear_from_server(self) -> int:
        try:
            return self._lifeline.recv()
        except (EOFError, OSError):
            raise self._server.failure() from None

    def _stop(self) -> None:
        """Asks the child to end, and then has the server kill it. The exit code is still heard."""
        try:
            if not self._outcome and not self._lifeline.poll():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pid, STOP)
                self._lifeline.poll(SECONDS_TO_STOP)
        finally:
            with socket.socket(fileno=os.dup(self._lifeline.fileno())) as line:
                line.shutdown(socket.SHUT_WR)

    def _follow(self, deadline: float) -> bool:
        """Listens until the child ends, or returns False at the deadline."""
        while (left := deadline - time.monotonic()) > 0:
            ready = wait([self._lifeline, *self._open], min(left, _LONGEST_WAIT))
            if self._lifeline in ready:
                return True
            self._read(ready)
            if self._outcome:
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_LEAVE)
        return False

    def _drain(self) -> None:
        while self._open and (ready := wait(self._open, 0)):
            self._read(ready)
        for stream in self._streams.values():
            stream.finish()

    def _read(self, ready: Sequence[Any]) -> None:
        for source in ready:
            if source is self._channel:
                self._receive()
            elif data := os.read(source, 1 << 16):
                self._streams[source].feed(data)
            else:
                self._open.remove(source)

    def _receive(self) -> None:
        try:
            message = self._channel.recv()
        except (EOFError, OSError):
            self._open.remove(self._channel)
            return
        if isinstance(message, Advanced):
            self._advance(message)
        else:
            self._outcome = message

    def _advance(self, report: Advanced) -> None:
        """Repeats the child's progress in this thread."""
        work = (report.label, report.total)
        progress, done = self._progress.get(work) or (Progress(*work), 0)
        progress.advance(report.done - done)
        self._progress[work] = (progress, report.done)


def _exit_message(code: int, errors: list[str]) -> str:
    if code >= 0:
        cause = f"The process exited with code {code} before it had finished."
    elif -code == signal.SIGKILL:
        cause = "The process was killed by SIGKILL, which usually means that memory ran out."
    else:
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        cause = f"The process died on {name} ({signal.strsignal(-code)}). --debug shows where."
    last_words = [line for line in errors if not _NOISE.match(line)]
    return "\n  ".join([cause, *last_words])
