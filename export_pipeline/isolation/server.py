"""The fork server: it imports TensorFlow once, then forks a child for each request.

A request is four descriptors: a lifeline, the child's channel, its stdout and its stderr. On the
lifeline the server writes the child's id, and later its exit code. A child is killed when its
lifeline closes, and all are when the control socket does, so none outlives its caller.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from export_pipeline.isolation import child
from export_pipeline.isolation.command import python_command


def serve(descriptors: Sequence[int], preload: Sequence[str]) -> NoReturn:
    """Children share what the server has imported."""
    _preload(preload)
    _serve(descriptors[0], child.main)


def serve_by_exec(descriptors: Sequence[int], preload: Sequence[str]) -> NoReturn:
    """The server imports nothing, and each child replaces itself with a new Python."""

    def start(*for_child: int) -> NoReturn:
        for descriptor in for_child:
            os.set_inheritable(descriptor, True)
        os.execv(sys.executable, python_command("be_child", for_child, preload))

    _serve(descriptors[0], start)


def be_child(descriptors: Sequence[int], preload: Sequence[str]) -> NoReturn:
    _preload(preload)
    child.main(*descriptors)


def _serve(descriptor: int, start_child: Callable[..., NoReturn]) -> NoReturn:
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    server = _Server(control, start_child)
    try:
        with contextlib.suppress(ConnectionError):  # The caller has died.
            control.sendall(b"R")
            server.serve()
    finally:
        server.kill_all()
    os._exit(0)


def _preload(modules: Sequence[str]) -> None:
    gc.disable()  # Nearly all that an import makes lives on, so collecting is wasted time.
    for name in modules:
        # The child that needs the module meets the same error, and can report it.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.freeze()  # Otherwise each child's collector would touch, and so copy, every page.
    gc.enable()


class _Server:
    def __init__(self, control: socket.socket, start_child: Callable[..., NoReturn]) -> None:
        self._control, self._start_child = control, start_child
        self._lifelines: dict[int, Connection] = {}
        self._killed: set[int] = set()
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)

    def serve(self) -> None:
        while True:
            watched = {
                line: pid for pid, line in self._lifelines.items() if pid not in self._killed
            }
            ready = wait([self._control, self._signals, *watched])
            for line in watched.keys() & ready:
                self._kill(watched[line])
            if self._signals in ready:
                if signal.SIGTERM in self._signals.recv(4096):
                    return
                self._reap()
            if self._control in ready:
                request, descriptors, _, _ = socket.recv_fds(self._control, 1, 4)
                if not request:
                    return
                self._fork(*descriptors)

    def kill_all(self) -> None:
        for pid in self._lifelines:
            self._kill(pid)
        for pid in list(self._lifelines):
            self._report(*os.waitpid(pid, 0))

    def _fork(self, lifeline: int, *for_child: int) -> None:
        line = Connection(lifeline)
        pid = os.fork()
        if pid == 0:
            try:
                self._leave_behind(line)
                self._start_child(*for_child)
            finally:
                os._exit(1)
        with contextlib.suppress(OSError):  # Both sides do this, as either may run first.
            os.setpgid(pid, pid)
        for descriptor in for_child:
            os.close(descriptor)
        self._lifelines[pid] = line
        with contextlib.suppress(OSError):
            line.send(pid)

    def _leave_behind(self, line: Connection) -> None:
        """In a new child, drops all that belongs to the server."""
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        for end in (self._control, self._signals, self._wakeup):
            end.close()
        for lifeline in (line, *self._lifelines.values()):
            lifeline.close()

    def _kill(self, pid: int) -> None:
        """Kills a child and whatever it started."""
        self._killed.add(pid)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)

    def _reap(self) -> None:
        for pid in list(self._lifelines):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._kill(pid)
                self._report(pid, status)

    def _report(self, pid: int, status: int) -> None:
        self._killed.discard(pid)
        with self._lifelines.pop(pid) as line, contextlib.suppress(OSError):
            line.send(os.waitstatus_to_exitcode(status))
